//! The one road from a request to its outcome:
//!
//! ```text
//! validate ─► power ─► faults ─► throttle ─► zones or log ─► store ─► account
//!                        └─► held ◄─┘
//! ```
//!
//! A plain disk has no use for the stages between the first and the store, and skips them with one branch.

mod distorted;
mod held;
#[cfg(test)]
mod limit_tests;
mod medium;
mod recorded;
mod single_pages;
#[cfg(test)]
mod throttle_tests;
mod zoned;
#[cfg(test)]
mod zoned_tests;

use std::borrow::Borrow;
use std::time::{Duration, Instant};

pub use medium::{Data, Medium};

use super::disk::{Session, State};
use super::fault::{Distortion, Verdict};
use super::request::{Failure, Operation, Outcome, Request};
use distorted::Distorted;
use held::{Fate, Held, Wait, Waiting};

/// A transport's side of a request.
pub trait Responder {
    /// What it needs to finish a request. A held request keeps a copy.
    type Ticket: ToOwned + ?Sized;
    /// Why it can answer nothing any more.
    type Error;
    /// Whether its protocol can tell a client to try again. If not, the pipeline tries again itself.
    const CAN_SAY_BUSY: bool = false;

    /// Whether it can tell a client that writes to a zone must be whole physical blocks. If not, they need not be.
    const STATES_WRITE_GRANULARITY: bool = true;

    /// Moves the request's data to or from the medium.
    fn execute(
        &mut self,
        ticket: &Self::Ticket,
        request: &Request,
        medium: &mut impl Medium,
    ) -> Result<(), Failure>;

    fn respond(
        &mut self,
        ticket: &Self::Ticket,
        request: &Request,
        outcome: Outcome,
    ) -> Result<(), Self::Error>;

    /// The clock of every wait.
    fn now(&self) -> Instant {
        Instant::now()
    }

    /// When the client's clock for a request that comes now has started, and how long it runs.
    fn timeout(&self, state: &State) -> (Instant, Duration) {
        (self.now(), state.config().timeout())
    }

    /// Whether its replies have to be sent before another held request is released.
    fn is_full(&self) -> bool {
        false
    }
}

/// Each queue has one, for the sake of the requests that it holds.
pub struct Pipeline<T: ToOwned + ?Sized> {
    held: Held<T::Owned>,
}

impl<T: ToOwned + ?Sized> Default for Pipeline<T> {
    fn default() -> Self {
        Pipeline {
            held: Held::default(),
        }
    }
}

#[inline]
fn validate(state: &State, request: &Request) -> Result<(), Failure> {
    let (bounds, changes_data) = (state.bounds(), request.operation.changes_data());
    request
        .ranges()
        .try_for_each(|bytes| bounds.check(bytes, changes_data))?;
    request
        .sources
        .iter()
        .try_for_each(|bytes| bounds.check(bytes, false))
}

/// In an outage only what does not touch the medium may run.
fn check_power(state: &State, request: &Request) -> Result<(), Failure> {
    state
        .outage()
        .filter(|_| request.operation != Operation::Other)
        .map_or(Ok(()), Err)
}

fn judge(
    session: &mut Session,
    request: &Request,
    now: impl Fn() -> Instant,
) -> Result<Verdict, Failure> {
    if session.state().metadata().faults.any_has_ended(&now) {
        session.clear_ended_rules(now());
    }
    let state = session.state();
    validate(state, request)?;
    check_power(state, request)?;
    if state.is_zone_probe(request) {
        return Err(Failure::UnalignedWrite { pointer: None });
    }
    if state.runtime.removals > 0 {
        return Ok(Verdict::Run(None));
    }
    if state
        .metadata()
        .faults
        .cut_is_due(request.operation, state.volume.counters())
    {
        session.cut_power_as_armed();
        check_power(session.state(), request)?;
    }
    let state = session.state();
    if state.runtime.draining
        && (request.operation.changes_data() || request.operation == Operation::Flush)
    {
        return Ok(Verdict::Run(None));
    }
    Ok(state
        .metadata()
        .faults
        .judge(request, state.config().block_size, state.volume.counters()))
}

/// Nothing slows the removal of a disk, or the writes that a rollback is about to undo.
#[inline]
fn meets_throttle(state: &State) -> bool {
    state.is_throttled() && state.runtime.removals == 0 && !state.runtime.draining
}

fn run<R: Responder>(
    session: &mut Session,
    responder: &mut R,
    ticket: &R::Ticket,
    request: &Request,
    distortion: Option<Distortion>,
    waited: Option<Wait>,
) -> Outcome {
    if session.state().zones.is_some() {
        return zoned::run(session, responder, ticket, request, distortion)
            .unwrap_or_else(Outcome::from);
    }
    if session.state().config().options.device.record
        && !matches!(request.operation, Operation::Read | Operation::TestReady)
    {
        return recorded::run(
            session,
            responder,
            ticket,
            request,
            distortion,
            waited.map(|wait| wait.log_len),
        );
    }
    Distorted::run(session, request, distortion, |medium| {
        responder.execute(ticket, request, medium)
    })
}

/// `since` is when the request came, and is None where no trace can be running.
#[inline]
fn finish<R: Responder>(
    session: &mut Session,
    responder: &mut R,
    ticket: &R::Ticket,
    request: &Request,
    (outcome, since): (Outcome, Option<Instant>),
) -> Result<(), R::Error> {
    let block_size = session.state().config().block_size;
    let mut access = request.access(block_size);
    match outcome {
        Outcome::Done => {}
        Outcome::Short(len) => access.blocks = len / u64::from(block_size),
        _ => session.state().count_error(request.operation, outcome),
    }
    session.account(&access, outcome.failure().is_none(), since);
    responder.respond(ticket, request, outcome)
}

impl<T: ToOwned + ?Sized> Pipeline<T> {
    /// Has `responder` answer the request, now or from a later `release`.
    #[inline]
    pub fn submit<R: Responder<Ticket = T>>(
        &mut self,
        session: &mut Session,
        responder: &mut R,
        ticket: &T,
        request: Request,
    ) -> Result<(), R::Error> {
        if !session.state().is_plain() {
            return self.run_all_stages(session, responder, ticket, request, None);
        }
        let result = validate(session.state(), &request)
            .and_then(|()| responder.execute(ticket, &request, session));
        finish(session, responder, ticket, &request, (result.into(), None))
    }

    /// `earlier` is the wait that a request comes back from, if it was busy.
    #[inline(never)]
    fn run_all_stages<R: Responder<Ticket = T>>(
        &mut self,
        session: &mut Session,
        responder: &mut R,
        ticket: &T,
        mut request: Request,
        earlier: Option<Wait>,
    ) -> Result<(), R::Error> {
        zoned::place_append(session, &mut request);
        let since = earlier.map(|wait| wait.since).or_else(|| {
            session
                .state()
                .runtime
                .trace
                .as_ref()
                .map(|_| responder.now())
        });
        let new_wait = |session: &Session, responder: &R| {
            earlier.unwrap_or_else(|| {
                Wait::new(session, responder.now(), responder.timeout(session.state()))
            })
        };
        let wait = match self.held.take_returned(&request, session.state()) {
            Some(wait) => wait,
            None => {
                match judge(session, &request, || responder.now()).unwrap_or_else(Verdict::Fail) {
                    Verdict::Hold(hold) => new_wait(session, responder).for_rule(
                        hold,
                        session.state(),
                        responder.now(),
                    ),
                    Verdict::Fail(Failure::Busy | Failure::QueueFull) if !R::CAN_SAY_BUSY => {
                        new_wait(session, responder).for_retry(responder.now())
                    }
                    Verdict::Fail(failure) => {
                        return finish(
                            session,
                            responder,
                            ticket,
                            &request,
                            (failure.into(), since),
                        );
                    }
                    Verdict::Run(distortion) => {
                        let state = session.state();
                        let wait = meets_throttle(state).then(|| {
                            new_wait(session, responder).for_throttle(
                                &request,
                                distortion,
                                state,
                                responder.now(),
                            )
                        });
                        let Some(wait) = wait.flatten() else {
                            let outcome =
                                run(session, responder, ticket, &request, distortion, earlier);
                            return finish(session, responder, ticket, &request, (outcome, since));
                        };
                        wait
                    }
                }
            }
        };
        self.held.push(Waiting {
            ticket: ticket.to_owned(),
            request,
            wait,
        });
        Ok(())
    }

    #[inline]
    pub fn holds_any(&self) -> bool {
        self.held.len() > 0
    }

    /// The requests that it holds, and the bytes that the writes among them carry.
    #[inline]
    pub fn held_load(&self) -> (usize, u64) {
        (self.held.len(), self.held.written_bytes())
    }

    /// How long until the clock decides a held request's fate.
    #[inline]
    pub fn time_to_next_release(&self) -> Option<Duration> {
        let next = self.held.next()?;
        Some(next.saturating_duration_since(Instant::now()))
    }

    /// Ends the held requests whose wait is over, and returns when the first of them came.
    #[cold]
    pub fn release<R: Responder<Ticket = T>>(
        &mut self,
        session: &mut Session,
        responder: &mut R,
    ) -> Result<Option<Instant>, R::Error> {
        if !self.held.any_due(session.state(), responder.now()) {
            return Ok(None);
        }
        // A write that took the lock only as it ran would let a rollback pass between its fate and its data.
        session.exclusive();
        // With a running clock, requests that are tried again could keep the lock for ever.
        let (mut first, now) = (None, responder.now());
        while !responder.is_full()
            && let Some((
                Waiting {
                    ticket,
                    mut request,
                    wait,
                },
                fate,
            )) = self.held.take_due(session.state(), now)
        {
            if let Fate::Throttle(distortion) = fate
                && meets_throttle(session.state())
                && let Some(wait) = wait.for_throttle(&request, distortion, session.state(), now)
            {
                self.held.push(Waiting {
                    ticket,
                    request,
                    wait,
                });
                continue;
            }
            first = first.or(Some(wait.since));
            let ticket = ticket.borrow();
            zoned::place_append(session, &mut request);
            let outcome = match (check_power(session.state(), &request), fate) {
                (Err(failure), _) | (_, Fate::Fail(failure)) => failure.into(),
                (_, Fate::Run(distortion) | Fate::Throttle(distortion)) => {
                    run(session, responder, ticket, &request, distortion, Some(wait))
                }
                (_, Fate::Retry) => {
                    self.run_all_stages(session, responder, ticket, request, Some(wait))?;
                    continue;
                }
            };
            session
                .waits
                .push(now.saturating_duration_since(wait.since));
            finish(
                session,
                responder,
                ticket,
                &request,
                (outcome, Some(wait.since)),
            )?;
        }
        Ok(first)
    }

    /// Fails the chosen ones of the held requests.
    #[cold]
    pub fn abort<R: Responder<Ticket = T>>(
        &mut self,
        session: &mut Session,
        responder: &mut R,
        chosen: impl Fn(&T) -> bool,
    ) -> Result<(), R::Error> {
        self.held
            .take_if(|ticket| chosen(ticket.borrow()))
            .into_iter()
            .try_for_each(
                |Waiting {
                     ticket,
                     request,
                     wait,
                 }| {
                    finish(
                        session,
                        responder,
                        ticket.borrow(),
                        &request,
                        (Failure::Aborted.into(), Some(wait.since)),
                    )
                },
            )
    }

    /// Answers every held request with BUSY. One that is sent again at once takes up its wait where it
    /// left it, and no rule sees it twice. Returns whether there were any.
    #[cold]
    pub fn return_held<R: Responder<Ticket = T>>(
        &mut self,
        responder: &mut R,
    ) -> Result<bool, R::Error> {
        let any = self.holds_any();
        for Waiting {
            ticket,
            request,
            wait,
        } in self.held.take_if(|_| true)
        {
            responder.respond(ticket.borrow(), &request, Failure::Busy.into())?;
            self.held.expect_return(request, wait);
        }
        Ok(any)
    }
}
