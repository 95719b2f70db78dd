//! Throttles and timed rules, on a clock that jumps to the next release.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use super::{Data, Medium, Pipeline, Responder};
use crate::api::Rule;
use crate::engine::testing::{TestDisk, draw};
use crate::engine::{Failure, Operation, Outcome, Request};

const SIZE: u64 = 1 << 40;

struct Client {
    now: Instant,
    /// Each request's latency, and how it has failed.
    answers: Vec<(Duration, Option<Failure>)>,
}

impl Responder for Client {
    /// When it was sent.
    type Ticket = Instant;
    type Error = Infallible;

    fn execute(
        &mut self,
        _: &Instant,
        request: &Request,
        medium: &mut impl Medium,
    ) -> Result<(), Failure> {
        let mut bytes = vec![1; request.len() as usize];
        match request.operation {
            Operation::Read => request.apply(medium, Data::Into(&mut bytes)),
            Operation::Write => request.apply(medium, Data::From(&bytes)),
            _ => request.apply(medium, Data::None),
        }
    }

    fn respond(
        &mut self,
        &sent: &Instant,
        _: &Request,
        outcome: Outcome,
    ) -> Result<(), Infallible> {
        self.answers.push((self.now - sent, outcome.failure()));
        Ok(())
    }

    fn now(&self) -> Instant {
        self.now
    }
}

struct Rig {
    test: TestDisk,
    queues: [Pipeline<Instant>; 2],
    client: Client,
    sent: usize,
}

fn random_read(number: usize) -> Request {
    Request::new(
        Operation::Read,
        draw(0, number as u64) % (SIZE / 4096) * 4096,
        4096,
        false,
    )
}

impl Rig {
    fn new(words: &str) -> Rig {
        let client = Client {
            now: Instant::now(),
            answers: Vec::new(),
        };
        let rig = Rig {
            test: TestDisk::new(SIZE),
            queues: Default::default(),
            client,
            sent: 0,
        };
        rig.throttle(words);
        rig
    }

    fn throttle(&self, words: &str) {
        self.test
            .disk
            .change_throttle(&words.parse().unwrap())
            .unwrap();
    }

    fn send(&mut self, request: Request) {
        let (session, now) = (&mut self.test.disk.enter(), self.client.now);
        let Ok(()) = self.queues[self.sent % 2].submit(session, &mut self.client, &now, request);
        self.sent += 1;
    }

    fn release(&mut self) {
        for queue in &mut self.queues {
            let Ok(_) = queue.release(&mut self.test.disk.enter(), &mut self.client);
        }
    }

    fn await_next(&mut self) {
        self.client.now = self
            .queues
            .iter()
            .filter_map(|queue| queue.held.next())
            .min()
            .unwrap();
        self.release();
    }

    /// Requests a second. Each takes 20 us to come.
    fn rate(&mut self, count: usize, depth: usize, request: impl Fn(usize) -> Request) -> f64 {
        let (began, end) = (self.client.now, self.sent + count);
        while self.client.answers.len() < end {
            if self.sent < end && self.sent - self.client.answers.len() < depth {
                self.client.now += Duration::from_micros(20) / depth as u32;
                self.send(request(self.sent));
            } else {
                self.await_next();
            }
        }
        count as f64 / (self.client.now - began).as_secs_f64()
    }

    fn latencies(&self) -> Vec<Duration> {
        assert!(self.client.answers.iter().all(|answer| answer.1.is_none()));
        self.client.answers.iter().map(|answer| answer.0).collect()
    }
}

#[track_caller]
fn assert_near(found: f64, wanted: f64, share: f64) {
    assert!(
        (found / wanted - 1.0).abs() <= share,
        "{found} for {wanted}"
    );
}

#[test]
fn limits_hold_over_all_queues_at_any_depth() {
    for depth in [1, 2, 64] {
        for words in [
            "--iops 500",
            "--bandwidth 2000K",
            "--iops 9000+500@read+1@write --latency 1ms",
        ] {
            assert_near(Rig::new(words).rate(1000, depth, random_read), 500.0, 0.01);
        }
    }
}

#[test]
fn a_seed_repeats_latencies_of_the_median_and_the_tail() {
    let latencies = |seed: u64, count| {
        let mut rig = Rig::new(&format!("--latency 300us:9ms --latency-seed {seed}"));
        rig.rate(count, 1, random_read);
        rig.latencies()
    };
    assert_eq!(latencies(1, 50), latencies(1, 50));
    assert_ne!(latencies(1, 50), latencies(2, 50));
    let mut all = latencies(0, 20_000);
    all.sort();
    assert_near(all[10_000].as_secs_f64(), 300e-6, 0.05);
    assert_near(all[19_800].as_secs_f64(), 9e-3, 0.1);
}

#[test]
fn depth_helps_an_ssd_and_order_helps_an_hdd() {
    let rate = |like: &str, count, depth| {
        Rig::new(&format!("--like {like}")).rate(count, depth, random_read)
    };
    assert_near(rate("ssd", 1000, 1), 1e6 / (76.9 + 20.0), 0.01);
    let mut ssd = Rig::new("--like ssd");
    // The first ones have a burst.
    ssd.rate(8000, 32, random_read);
    assert_near(ssd.rate(4000, 32, random_read), 98_000.0, 0.02);
    assert_near(rate("gp3", 6000, 32), 3000.0, 0.01);
    for depth in [1, 32] {
        assert_near(rate("hdd", 2000, depth), 1e3 / (8.2 + 4.17), 0.03);
    }
    let in_order = |number| Request::new(Operation::Read, (number as u64) << 20, 1 << 20, false);
    assert_near(
        Rig::new("--like hdd").rate(20, 4, in_order),
        175e6 / f64::from(1 << 20),
        0.01,
    );
}

#[test]
fn an_overloaded_disk_fails_nothing_and_says_so() {
    let mut rig = Rig::new("--iops 1");
    rig.rate(200, 100, random_read);
    assert!(
        rig.latencies()
            .iter()
            .all(|latency| latency.as_secs() <= 27)
    );
    assert!(rig.test.disk.state().over_limit() > 100);
}

#[test]
fn a_change_reaches_the_requests_that_wait() {
    let mut rig = Rig::new("--iops 1");
    (0..10).for_each(|number| rig.send(random_read(number)));
    rig.throttle("--iops 10");
    rig.release();
    while rig.client.answers.len() < 5 {
        rig.await_next();
    }
    rig.throttle("--off");
    rig.release();
    assert_eq!(rig.latencies().len(), 10);
    assert_eq!(
        rig.latencies().into_iter().max(),
        Some(Duration::from_millis(490))
    );
    assert!(rig.test.disk.state().is_plain());
}

#[test]
fn a_fault_strikes_a_slow_request_once() {
    let mut rig = Rig::new("--latency 2ms");
    rig.test.add_rule("delay --delay 300us --on read");
    rig.test.add_rule("lost-write");
    rig.rate(1, 1, random_read);
    rig.rate(1, 1, |_| Request::new(Operation::Write, 0, 512, false));
    assert_eq!(rig.latencies(), [2300, 2000].map(Duration::from_micros));
    assert_eq!(rig.test.disk.state().used_bytes(), 0);
    assert!(
        rig.test
            .disk
            .report_faults()
            .iter()
            .all(|rule| rule.hits == 1)
    );
}

#[test]
fn a_rollback_fails_what_waits_and_frees_its_time() {
    let mut rig = Rig::new("--iops 1");
    rig.test.disk.snapshot("s").unwrap();
    (0..10).for_each(|_| rig.send(Request::new(Operation::Write, 0, 512, false)));
    rig.test
        .disk
        .rollback(rig.test.disk.check_rollback("s").unwrap())
        .unwrap();
    rig.release();
    assert!(
        rig.client
            .answers
            .iter()
            .all(|answer| answer.1 == Some(Failure::Stale))
    );
    assert_eq!(rig.test.disk.state().used_bytes(), 0);
    assert_near(rig.rate(1, 1, random_read), 1.0, 0.02);
}

#[test]
fn every_nth_request_fails() {
    let mut rig = Rig::new("--off");
    rig.test.add_rule("error --every 3 --after 1");
    (0..8).for_each(|number| rig.send(random_read(number)));
    let failed = (0..8).filter(|&number| rig.client.answers[number].1.is_some());
    assert_eq!(failed.collect::<Vec<_>>(), [3, 6]);
}

#[test]
fn a_stall_of_ten_minutes_ends_with_no_error_if_the_timeout_allows_it() {
    let (mut rig, rule) = (Rig::new("--off"), Rule::parse("hang --for 10m").unwrap());
    assert!(
        rig.test
            .disk
            .add_fault(rule.clone())
            .unwrap_err()
            .message
            .contains("longer `timeout`")
    );
    rig.test
        .disk
        .edit(|metadata| metadata.config.timeout_seconds = 900)
        .unwrap();
    rig.test.disk.add_fault(rule).unwrap();
    rig.client.now = Instant::now();
    rig.rate(2, 1, random_read);
    assert_near(rig.latencies()[0].as_secs_f64(), 600.0, 0.02);
    assert_eq!(rig.latencies()[1], Duration::ZERO);
    assert!(rig.test.disk.state().is_plain());
}
