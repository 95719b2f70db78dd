//! The stage that logs what a request has changed, before the request completes.

use std::ops::Range;

use scsi::StoreError;

use super::Responder;
use super::distorted::Distorted;
use crate::api::{LogEntry, LogKind};
use crate::engine::disk::Session;
use crate::engine::fault::Distortion;
use crate::engine::request::{Failure, Operation, Outcome, Request};
use crate::engine::store::{PAGE_SIZE, Volume};

fn kind_of(operation: Operation, distortion: Option<Distortion>) -> LogKind {
    match operation {
        Operation::Discard => LogKind::Discard,
        // A rule may have left something else than zeros there.
        Operation::Zero { .. } if distortion.is_none() => LogKind::Zero,
        _ => LogKind::Write,
    }
}

/// The ranges that may have changed.
fn changed(request: &Request, outcome: Outcome) -> impl Iterator<Item = Range<u64>> {
    let most = match (outcome, request.operation) {
        (_, operation) if !operation.changes_data() => 0,
        // These two do not say how far they have come.
        (
            Outcome::Failed {
                failure: Failure::Transfer,
                ..
            },
            _,
        )
        | (_, Operation::Copy) => u64::MAX,
        (Outcome::Failed { done, .. }, _) => done,
        _ => u64::MAX,
    };
    let cut =
        move |bytes: &Range<u64>| bytes.start..bytes.end.min(bytes.start.saturating_add(most));
    request.ranges().map(cut).filter(|bytes| !bytes.is_empty())
}

fn reserve(volume: &mut Volume, request: &Request, kind: LogKind) -> Result<(), StoreError> {
    let pages = |bytes: &Range<u64>| bytes.end.div_ceil(PAGE_SIZE) - bytes.start / PAGE_SIZE;
    let has_data = kind == LogKind::Write && request.operation.changes_data();
    let pages = if has_data {
        request.ranges().map(pages).sum()
    } else {
        0
    };
    volume.reserve_log(request.ranges().count() as u64, pages)
}

fn run_and_log<R: Responder>(
    session: &mut Session,
    responder: &mut R,
    ticket: &R::Ticket,
    request: &Request,
    (distortion, arrival): (Option<Distortion>, Option<u64>),
) -> Result<Outcome, StoreError> {
    let completed = session
        .completed_log_entries()
        .min(arrival.unwrap_or(u64::MAX));
    let (operation, kind) = (request.operation, kind_of(request.operation, distortion));
    if operation.changes_data() {
        reserve(session.volume_to_change()?, request, kind)?;
    }
    let (mut persisted, mut flushed) = (false, false);
    let outcome = Distorted::run(session, request, distortion, |medium| {
        let result = responder.execute(ticket, request, medium);
        (persisted, flushed) = (medium.has_persisted, medium.has_flushed);
        result
    });
    let volume = &mut session.exclusive().volume;
    let atomic = matches!(operation, Operation::WriteAtomic | Operation::Compare);
    let in_flight = |volume: &Volume| u8::try_from(volume.log_len() - completed).unwrap_or(u8::MAX);
    for bytes in changed(request, outcome) {
        volume.append_log(&LogEntry {
            fua: outcome.failure().is_none() && (persisted || atomic),
            atomic,
            in_flight: in_flight(volume),
            ..LogEntry::new(kind, bytes)
        })?;
    }
    // Stopping the disk flushes too, and so does turning its cache off.
    if flushed {
        let entry = LogEntry {
            covers: Some(completed),
            in_flight: in_flight(volume),
            ..LogEntry::new(LogKind::Flush, 0..0)
        };
        // Each write leaves room for one flush, so only one with nothing new to cover can find none.
        if volume
            .reserve_log_flush()
            .and_then(|()| volume.append_log(&entry))
            .is_err()
        {
            volume.note_log_full();
        }
    }
    Ok(outcome)
}

/// A write for which the log has no room does not run. `arrival` is the log's length when a held request came.
pub fn run<R: Responder>(
    session: &mut Session,
    responder: &mut R,
    ticket: &R::Ticket,
    request: &Request,
    distortion: Option<Distortion>,
    arrival: Option<u64>,
) -> Outcome {
    let outcome = run_and_log(session, responder, ticket, request, (distortion, arrival))
        .unwrap_or_else(|error| Failure::from(error).into());
    let no_space = [
        Failure::NoSpace,
        scsi::Sense::SPACE_ALLOCATION_FAILED.into(),
    ];
    if outcome
        .failure()
        .is_some_and(|failure| no_space.contains(&failure))
    {
        session.exclusive().volume.note_log_full();
    }
    outcome
}
