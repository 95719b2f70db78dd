//! Faults on demand: rules that decide a request's fate before it runs.

mod draw;
mod judge;
mod rules;
#[cfg(test)]
mod tests;

pub use draw::draw;
pub use judge::{Distortion, Hold, Verdict};
pub use rules::{Active, Faults};
