//! Requests that a rule or the throttle keeps waiting while others pass them.

use std::time::{Duration, Instant};

use crate::api::longest_hold;
use crate::engine::disk::{Session, State};
use crate::engine::fault::{Distortion, Hold};
use crate::engine::request::{Failure, Operation, Request};

/// As a SCSI initiator would pause after BUSY.
const RETRY_PAUSE: Duration = Duration::from_millis(10);
/// How long a request that was answered with BUSY has to come back.
const RETURN_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fate {
    Run(Option<Distortion>),
    /// The rules have let it pass, and the throttle comes next.
    Throttle(Option<Distortion>),
    /// The rules judge it again.
    Retry,
    Fail(Failure),
}

#[derive(Clone, Copy)]
enum Cause {
    /// It waits to be tried again.
    Busy,
    Rule(u64),
    Throttle {
        epoch: u64,
        distortion: Option<Distortion>,
    },
}

#[derive(Clone, Copy)]
pub struct Wait {
    pub since: Instant,
    /// The entries of the disk's log that had completed by then.
    pub log_len: u64,
    cause: Cause,
    ends: Option<Instant>,
    deadline: Instant,
    /// Nothing may land after this.
    last_chance: Instant,
    generation: u64,
}

impl Wait {
    /// The client's clock started at `sent`, and gives up after `timeout`.
    pub fn new(session: &Session, now: Instant, (sent, timeout): (Instant, Duration)) -> Wait {
        Wait {
            log_len: session.completed_log_entries_so_far(),
            since: now,
            cause: Cause::Busy,
            ends: None,
            deadline: sent + longest_hold(timeout),
            last_chance: sent + (longest_hold(timeout) + timeout) / 2,
            generation: session.state().runtime.generation,
        }
    }

    pub fn for_rule(self, hold: Hold, state: &State, now: Instant) -> Wait {
        let left = state.metadata().faults.time_left(hold.rule, now);
        Wait {
            cause: Cause::Rule(hold.rule),
            ends: hold
                .delay
                .into_iter()
                .chain(left)
                .min()
                .map(|time| now + time),
            ..self
        }
    }

    pub fn for_retry(self, now: Instant) -> Wait {
        Wait {
            cause: Cause::Busy,
            ends: Some(now + RETRY_PAUSE),
            ..self
        }
    }

    /// Books the request with the throttle. None if it may run at once.
    pub fn for_throttle(
        self,
        request: &Request,
        distortion: Option<Distortion>,
        state: &State,
        now: Instant,
    ) -> Option<Wait> {
        let throttle = &state.runtime.throttle;
        let ends = throttle.book(request, state.config().size, now, self.deadline);
        (ends > now).then_some(Wait {
            cause: Cause::Throttle {
                epoch: throttle.epoch,
                distortion,
            },
            ends: Some(ends),
            ..self
        })
    }

    fn fate(&self, state: &State, now: Instant) -> Option<Fate> {
        let is_over = self.ends.is_some_and(|ends| now >= ends);
        match self.cause {
            _ if self.generation != state.runtime.generation => Some(Fate::Fail(Failure::Stale)),
            // A slow disk fails nothing, unless the daemon has stood still until the client may have given up.
            Cause::Throttle { distortion, .. } if is_over && now < self.last_chance => {
                Some(Fate::Run(distortion))
            }
            _ if now >= self.deadline => Some(Fate::Fail(Failure::TimedOut)),
            Cause::Throttle { epoch, distortion } => {
                (epoch != state.runtime.throttle.epoch).then_some(Fate::Throttle(distortion))
            }
            Cause::Rule(rule) => {
                (is_over || !state.metadata().faults.has_rule(rule)).then_some(Fate::Throttle(None))
            }
            Cause::Busy => is_over.then_some(Fate::Retry),
        }
    }
}

pub struct Waiting<T> {
    pub ticket: T,
    pub request: Request,
    pub wait: Wait,
}

impl<T> Waiting<T> {
    fn written_bytes(&self) -> u64 {
        if self.request.operation == Operation::Write {
            self.request.len()
        } else {
            0
        }
    }
}

pub struct Held<T> {
    /// The oldest first.
    waiting: Vec<Waiting<T>>,
    written_bytes: u64,
    /// Those that went back to their client, each with the time until which it is expected.
    returned: Vec<(Request, Wait, Instant)>,
}

impl<T> Default for Held<T> {
    fn default() -> Self {
        Held {
            waiting: Vec::new(),
            written_bytes: 0,
            returned: Vec::new(),
        }
    }
}

impl<T> Held<T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    #[inline]
    pub fn written_bytes(&self) -> u64 {
        self.written_bytes
    }

    pub fn push(&mut self, waiting: Waiting<T>) {
        self.written_bytes += waiting.written_bytes();
        self.waiting.push(waiting);
    }

    #[inline]
    pub fn next(&self) -> Option<Instant> {
        let next = |Waiting { wait, .. }: &Waiting<T>| {
            wait.ends
                .map_or(wait.deadline, |ends| ends.min(wait.deadline))
        };
        self.waiting.iter().map(next).min()
    }

    fn first_due(&self, state: &State, now: Instant) -> Option<(usize, Fate)> {
        let mut fates = self
            .waiting
            .iter()
            .map(|waiting| waiting.wait.fate(state, now))
            .enumerate();
        fates.find_map(|(index, fate)| Some((index, fate?)))
    }

    pub fn any_due(&self, state: &State, now: Instant) -> bool {
        self.first_due(state, now).is_some()
    }

    /// Takes the oldest request whose wait was over by `now`.
    pub fn take_due(&mut self, state: &State, now: Instant) -> Option<(Waiting<T>, Fate)> {
        let (index, fate) = self.first_due(state, now)?;
        let waiting = self.waiting.remove(index);
        self.written_bytes -= waiting.written_bytes();
        Some((waiting, fate))
    }

    pub fn take_if(&mut self, chosen: impl Fn(&T) -> bool) -> Vec<Waiting<T>> {
        let taken: Vec<_> = self
            .waiting
            .extract_if(.., |waiting| chosen(&waiting.ticket))
            .collect();
        self.written_bytes -= taken.iter().map(Waiting::written_bytes).sum::<u64>();
        taken
    }

    pub fn expect_return(&mut self, request: Request, wait: Wait) {
        self.returned
            .push((request, wait, Instant::now() + RETURN_TIMEOUT));
    }

    /// The wait that this request had before it was returned, if it was.
    #[inline]
    pub fn take_returned(&mut self, request: &Request, state: &State) -> Option<Wait> {
        self.returned.retain(|(_, wait, until)| {
            wait.generation == state.runtime.generation && Instant::now() < *until
        });
        let index = self
            .returned
            .iter()
            .position(|(returned, ..)| returned == request)?;
        Some(self.returned.remove(index).1)
    }
}
