//! The guest's kernel: installed, fetched, or the user's own.

mod apt;
mod choice;
mod compression;
mod image;
mod modules;
mod package;
mod tree;

pub use choice::Kernel;
pub use modules::{Modules, read_module};
