//! When a request would end on a slow disk. All queues book their requests here, and each waits for its own.
//! It reads no clock.

mod preset;

use std::f64::consts::TAU;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::fault::draw;
use super::request::{Operation, Request};
use crate::api::{On, Spread, ThrottleOptions};
use preset::Figures;

/// How far a limit makes up for time in which nothing came. Without it, the way to the client and back would
/// count against the rate.
const BURST: Duration = Duration::from_millis(10);
/// The 99th percentile of the standard normal distribution.
const Z_99: f64 = 2.326_348;
/// It keeps every sum of times far from overflow, and is past any timeout.
const LONGEST_SECONDS: f64 = 1e6;

#[derive(Default)]
pub struct Throttle {
    options: ThrottleOptions,
    figures: Figures,
    /// Grows with every change, after which the requests that wait are booked again.
    pub epoch: u64,
    bookings: Mutex<Bookings>,
}

/// Until when a limit or the head is taken.
#[derive(Clone, Copy, Default)]
struct Busy(Option<Instant>);

/// The arrays are indexed by `On`.
#[derive(Default)]
struct Bookings {
    iops: [Busy; 4],
    bandwidth: [Busy; 4],
    head: Busy,
    /// The offset that the head will be at by then.
    position: u64,
    /// Each class draws its own numbers, so that its latencies do not depend on the others' timing.
    booked: [u64; 4],
    over_limit: u64,
}

impl Busy {
    /// A queue that cannot drain by `latest` must not grow for ever.
    fn book(&mut self, earliest: Instant, cost: Duration, latest: Instant) -> Instant {
        let end = self.0.map_or(earliest, |busy| busy.max(earliest)) + cost;
        self.0 = self.0.max(Some(end.min(latest)));
        end
    }
}

fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds.min(LONGEST_SECONDS))
}

/// Box and Muller's transform, from two numbers in (0, 1].
fn sample(spread: Spread, one: f64, other: f64) -> Duration {
    if spread.p99_ns == spread.median_ns {
        return Duration::from_nanos(spread.median_ns);
    }
    let normal = (-2.0 * one.ln()).sqrt() * (TAU * other).cos();
    let median = spread.median_ns as f64;
    seconds(median / 1e9 * (spread.p99_ns as f64 / median).powf(normal / Z_99))
}

/// Its class and the bytes that it moves, unless it does not reach the medium.
fn load_of(request: &Request) -> Option<(On, u64)> {
    match request.operation {
        Operation::TestReady | Operation::Other => None,
        Operation::Flush => Some((On::Flush, 0)),
        Operation::Discard | Operation::Zone { .. } | Operation::Zero { .. } => {
            Some((On::Write, 0))
        }
        Operation::Read => Some((On::Read, request.len())),
        _ => Some((
            On::Write,
            request.ranges().map(|bytes| bytes.end - bytes.start).sum(),
        )),
    }
}

impl Throttle {
    /// Takes the disk's options, and starts afresh if they have changed.
    pub fn follow(&mut self, options: &ThrottleOptions) {
        if self.options != *options {
            let over_limit = self.over_limit();
            *self = Throttle {
                options: *options,
                figures: Figures::of(options),
                epoch: self.epoch + 1,
                bookings: Mutex::new(Bookings {
                    over_limit,
                    ..Bookings::default()
                }),
            };
        }
    }

    /// For when every request that waits is failed: those no longer take the disk's time.
    pub fn cancel_bookings(&mut self) {
        let Bookings {
            iops,
            bandwidth,
            head,
            ..
        } = self.bookings.get_mut();
        (*iops, *bandwidth, *head) = Default::default();
    }

    pub fn over_limit(&self) -> u64 {
        self.bookings.lock().over_limit
    }

    /// When a request that comes `now` ends, on a disk of this size. That is never after `latest`.
    pub fn book(&self, request: &Request, size: u64, now: Instant, latest: Instant) -> Instant {
        let Some((class, bytes)) = load_of(request) else {
            return now;
        };
        let (figures, bookings) = (&self.figures, &mut *self.bookings.lock());
        let number = bookings.booked[class as usize];
        bookings.booked[class as usize] += 1;
        let random = |index: u64| {
            ((draw(figures.seed ^ (class as u64) << 32, 3 * number + index) >> 11) + 1) as f64
                / (1u64 << 53) as f64
        };

        let latency = figures.latency.get(class).or(figures.latency.any);
        let mut end = now
            + latency.map_or(Duration::ZERO, |spread| {
                sample(spread, random(0), random(1))
            });
        let earliest = now.checked_sub(BURST).unwrap_or(now);
        for on in [On::Any, class] {
            let limits = [
                (&mut bookings.iops, 1, figures.iops.get(on)),
                (
                    &mut bookings.bandwidth,
                    bytes,
                    figures.bandwidth.get(on).map(|rate| rate.0),
                ),
            ];
            for (busy, amount, rate) in limits {
                if let Some(rate @ 1..) = rate.filter(|_| amount > 0) {
                    end = end.max(busy[on as usize].book(
                        earliest,
                        seconds(amount as f64 / rate as f64),
                        latest,
                    ));
                }
            }
        }
        if figures.has_head {
            let mut cost = preset::transfer(bytes);
            if bytes > 0 {
                let distance = std::mem::replace(&mut bookings.position, request.range.end)
                    .abs_diff(request.range.start);
                if distance > 0 {
                    cost +=
                        preset::positioning(distance as f64 / size.max(distance) as f64, random(2));
                }
            }
            end = end.max(bookings.head.book(now, cost, latest));
        }
        bookings.over_limit += u64::from(end > latest);
        end.min(latest)
    }
}
