//! Making a failing state as small as it can be.

use anyhow::Result;

use super::timeline::Timeline;
use crate::api::{LogKind, Lost, Point};

/// The same bytes and marks, with the crash as early as that allows: a last write that is lost never came.
pub fn earliest(log: &Timeline, point: &Point) -> Point {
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

/// Takes items away, many at a time and then one by one, until `holds` needs each that is left.
pub fn minimize<T: Clone>(
    mut items: Vec<T>,
    mut holds: impl FnMut(&[T]) -> Result<bool>,
) -> Result<Vec<T>> {
    let mut step = items.len().next_power_of_two();
    loop {
        let (mut index, before) = (0, items.len());
        while index < items.len() {
            let mut fewer = items.clone();
            fewer.drain(index..items.len().min(index + step));
            if holds(&fewer)? {
                items = fewer;
            } else {
                index += step;
            }
        }
        if step == 1 && items.len() == before {
            return Ok(items);
        }
        step = step.div_ceil(2).min(items.len().max(1));
    }
}

/// Puts lost writes back until none can be without a pass.
pub fn shrink(
    log: &Timeline,
    point: &Point,
    mut still_fails: impl FnMut(&Point) -> Result<bool>,
) -> Result<Point> {
    let Point { at, lost } = earliest(log, point);
    let without = |writes: &[&[Lost]]| Point {
        at,
        lost: writes.concat(),
    };
    let writes = lost.chunk_by(|one, next| one.entry == next.entry).collect();
    let needed = minimize(writes, |fewer| still_fails(&without(fewer)))?;
    Ok(earliest(log, &without(&needed)))
}
