//! Faults on demand: rules that decide a request's fate before it runs.

mod draw;
mod judge;
mod rules;
mod runs;
#[cfg(test)]
mod tests;
mod verdict;

pub use draw::draw;
pub use rules::{Active, Faults};
pub use runs::Runs;
pub use verdict::{Distortion, Hold, Verdict};
