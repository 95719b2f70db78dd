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
    distortion: Option<Distortion>,
) -> Result<Outcome, StoreError> {
    let (operation, completed) = (request.operation, session.completed_log_entries());
    let kind = kind_of(operation, distortion);
    if operation != Operation::Other {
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
    for bytes in changed(request, outcome) {
        volume.append_log(&LogEntry {
            fua: outcome.failure().is_none() && (persisted || atomic),
            atomic,
            ..LogEntry::new(kind, bytes)
        })?;
    }
    // Stopping the disk flushes too, and so does turning its cache off.
    if flushed {
        volume.reserve_log(1, 0)?;
        volume.append_log(&LogEntry {
            covers: Some(completed),
            ..LogEntry::new(LogKind::Flush, 0..0)
        })?;
    }
    Ok(outcome)
}

/// A request for which the log has no room does not run.
pub fn run<R: Responder>(
    session: &mut Session,
    responder: &mut R,
    ticket: &R::Ticket,
    request: &Request,
    distortion: Option<Distortion>,
) -> Outcome {
    let outcome = run_and_log(session, responder, ticket, request, distortion)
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
