//! Making a failing state as small as it can be.

use anyhow::Result;

use crate::api::{Log, LogKind, Lost, Point};

/// The same bytes and marks, with the crash as early as that allows: a last write that is lost never came.
pub fn earliest(log: &Log, point: &Point) -> Point {
    let Point { mut at, mut lost } = point.clone();
    lost.sort_by_key(|lost| (lost.entry, lost.part));
    let mut earliest = Point {
        at,
        lost: lost.clone(),
    };
    while let Some(last) = at
        .checked_sub(1)
        .and_then(|index| log.entries.get(index as usize))
    {
        let own = lost.split_off(lost.partition_point(|lost| lost.entry < at));
        let missing: u64 = own
            .iter()
            .map(|lost| lost.part.map_or(last.length, |(_, length)| length))
            .sum();
        if last.kind == LogKind::Mark || missing < last.length {
            break;
        }
        at -= 1;
        // A flush is passed only on the way to another such write.
        if last.changes_data() {
            earliest.at = at;
        }
    }
    earliest.lost.retain(|lost| lost.entry <= earliest.at);
    earliest
}

/// Puts lost writes back, many at a time and then one by one, until none can be without a pass.
pub fn shrink(
    log: &Log,
    point: &Point,
    mut still_fails: impl FnMut(&Point) -> Result<bool>,
) -> Result<Point> {
    let Point { at, lost } = earliest(log, point);
    let mut writes: Vec<&[Lost]> = lost.chunk_by(|one, next| one.entry == next.entry).collect();
    let mut step = writes.len().next_power_of_two();
    loop {
        let (mut index, before) = (0, writes.len());
        while index < writes.len() {
            let mut fewer = writes.clone();
            fewer.drain(index..writes.len().min(index + step));
            if still_fails(&Point {
                at,
                lost: fewer.concat(),
            })? {
                writes = fewer;
            } else {
                index += step;
            }
        }
        if step == 1 && writes.len() == before {
            return Ok(earliest(
                log,
                &Point {
                    at,
                    lost: writes.concat(),
                },
            ));
        }
        step = step.div_ceil(2).min(writes.len().max(1));
    }
}
