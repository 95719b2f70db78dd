//! Crash testing: it records a program, and checks the states that a power cut could have left.
//!
//! | Step | Modules |
//! |---|---|
//! | Record | `runs`, `record`, `trace`, `schedule` and `marks` make a `recording`, which can be a `file` |
//! | Choose | `timeline`, `states`, `selection` and `shrink`, which are pure |
//! | Check | `search` hands states to `jobs`, which `check` them on their `disks` |
//! | Explain | `causes`, `fates`, `diagnose` and `describe` make the `report` |

mod blind_spots;
mod calls;
mod causes;
mod check;
mod describe;
mod diagnose;
mod disks;
mod fates;
mod file;
mod files;
mod isolation;
mod jobs;
mod marks;
mod record;
mod recording;
mod report;
mod rules;
mod runs;
mod schedule;
mod search;
mod selection;
mod server;
mod shrink;
mod spec;
mod states;
mod sys;
mod tester;
#[cfg(test)]
mod tests;
mod timeline;
mod trace;
mod writeback;

pub use calls::{Frame, count};
pub use check::Verdict;
pub use disks::HANDOVER_VARIABLE;
pub use fates::Fate;
pub use file::Header;
pub use marks::send_mark;
pub use record::LogIsFull;
pub use recording::Plan;
pub use report::{Cause, Class, Event, EventKind, Failure, LostWrite, Report};
pub use spec::{Attached, Chosen, CrashSpec, Fault, FaultKind, Schedule, Script, Server, Shard};
pub use tester::test;
