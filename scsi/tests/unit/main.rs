//! Tests of the crate through its public interface, in one program so that they link once.

mod blocks;
mod copy;
mod documented;
mod kinds;
mod mode;
mod properties;
mod reports;
mod rig;
mod state;
