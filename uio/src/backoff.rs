//! Trying something less and less often while it does not pay.

/// After this many misses in a row, it is tried only once in 2^N times.
const MOST_MISSES: u32 = 8;

#[derive(Debug, Default)]
pub struct Backoff {
    misses: u32,
    to_skip: u32,
}

impl Backoff {
    /// Whether to leave it out this time.
    #[inline]
    pub fn skips(&mut self) -> bool {
        let skips = self.to_skip > 0;
        self.to_skip -= u32::from(skips);
        skips
    }

    pub fn record(&mut self, paid: bool) {
        if paid {
            self.misses = 0;
        } else {
            self.to_skip = (1 << self.misses) - 1;
            self.misses = (self.misses + 1).min(MOST_MISSES);
        }
    }
}
