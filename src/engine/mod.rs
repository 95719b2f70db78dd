//! A disk: the request pipeline, its faults and its store. It knows no kernel interface and no socket.

mod clock;
mod config;
mod disk;
mod fault;
mod manifest;
mod metadata;
mod pipeline;
mod request;
mod stats;
mod storage;
mod store;
#[cfg(any(test, feature = "_fuzzing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod throttle;
mod trace;
mod zones;

pub use config::Config;
pub use disk::{Disk, Hidden, Session, State, Watcher};
pub use metadata::{Endpoint, Metadata, Phase};
pub use pipeline::{Data, Medium, Pipeline, Responder};
pub use request::{Failure, Operation, Outcome, Request};
pub use storage::{Storage, new_id};
pub use store::{Contents, Frozen, PAGE_SIZE, Pieces, Window};
pub use trace::Trace;
