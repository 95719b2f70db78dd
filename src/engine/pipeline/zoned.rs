//! The stage that holds a zoned disk's reads and writes to its zones, and moves the write pointers.

use scsi::{MAX_TRANSFER_BYTES, Store, ZoneCondition};

use super::Responder;
use super::distorted::Distorted;
use crate::engine::disk::Session;
use crate::engine::fault::Distortion;
use crate::engine::request::{Failure, Operation, Outcome, Request};
use crate::engine::zones::Write;

/// Moves a zone append to its zone's pointer, which then stays there until the batch ends or it runs.
/// One that does not fit stays where it is, and is refused as a write there would be.
#[inline]
pub fn place_append(session: &mut Session, request: &mut Request) {
    if request.operation != Operation::Append {
        return;
    }
    session.exclusive();
    let len = request.len();
    let zone = session.zone(request.range.start);
    if let Some(zone) = zone.filter(|zone| zone.pointer + len <= zone.end) {
        request.range = zone.pointer..zone.pointer + len;
    }
}

#[inline(never)]
pub fn run<R: Responder>(
    session: &mut Session,
    responder: &mut R,
    ticket: &R::Ticket,
    request: &Request,
    distortion: Option<Distortion>,
) -> Result<Outcome, Failure> {
    let bytes = &request.range;
    let write = match request.operation {
        Operation::Read => {
            let zones = session.state().zones.as_ref();
            zones.map_or(Ok(()), |zones| zones.check_read(bytes))?;
            None
        }
        Operation::Write | Operation::Append | Operation::Zero { .. } => {
            Some(begin_write(session, request, R::STATES_WRITE_GRANULARITY)?)
        }
        Operation::Zone { .. } | Operation::Flush | Operation::TestReady | Operation::Other => None,
        // No transport offers them on a zoned disk.
        _ => return Err(Failure::Unsupported),
    };
    let mut persisted = false;
    let outcome = match write {
        Some(Write::Repeat(refusal)) => {
            check_repeat(session, responder, ticket, request, refusal)?;
            persisted = true;
            Outcome::Done
        }
        _ => Distorted::run(session, request, distortion, |medium| {
            let result = responder.execute(ticket, request, medium);
            persisted = medium.has_persisted;
            result
        }),
    };
    if write == Some(Write::AtPointer) {
        let done = match outcome {
            Outcome::Failed { done, .. } => done,
            _ => request.len(),
        };
        let (zones, volume) = session.zones_to_change()?;
        zones.end_write(volume, bytes, done)?;
    }
    if persisted && session.state().config().options.is_volatile() {
        let (zones, volume) = session.zones_to_change()?;
        zones.persist(volume, bytes)?;
    }
    Ok(outcome)
}

fn begin_write(
    session: &mut Session,
    request: &Request,
    is_strict: bool,
) -> Result<Write, Failure> {
    let block_size = session.state().config().block_size.into();
    let is_conventional = |zone: scsi::Zone| zone.condition == ZoneCondition::Conventional;
    if request.operation == Operation::Append
        && session
            .zone(request.range.start)
            .is_some_and(is_conventional)
    {
        return Err(Failure::InvalidZone);
    }
    let (zones, volume) = session.zones_to_change()?;
    zones.begin_write(volume, &request.range, block_size, is_strict)
}

/// Accepts a write that would change nothing. It tries it in a transaction, which it then gives up.
fn check_repeat<R: Responder>(
    session: &mut Session,
    responder: &mut R,
    ticket: &R::Ticket,
    request: &Request,
    refusal: Failure,
) -> Result<(), Failure> {
    if request.len() > MAX_TRANSFER_BYTES.into() {
        return Err(refusal);
    }
    let read = |session: &mut Session| {
        let mut bytes = vec![0; request.len() as usize];
        session
            .read(request.range.start, &mut bytes)
            .map(|()| bytes)
    };
    let before = read(session)?;
    session.begin()?;
    let after = (responder.execute(ticket, request, session)).and_then(|()| Ok(read(session)?));
    let _ = session.end(Err::<(), Failure>(refusal));
    (after? == before).then_some(()).ok_or(refusal)
}
