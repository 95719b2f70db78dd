//! Times that outlive the daemon.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::host::monotonic_time;

/// An `Instant` is a reading of this same clock, but does not give its value.
static ORIGIN: LazyLock<(Instant, Duration)> =
    LazyLock::new(|| (Instant::now(), Duration::from_nanos(monotonic_time())));

/// How long the machine has been up by then. No store outlives a boot.
pub fn uptime(at: Instant) -> Duration {
    let (origin, reading) = *ORIGIN;
    (reading + at.saturating_duration_since(origin))
        .saturating_sub(origin.saturating_duration_since(at))
}
