//! Raw images: reading one into a disk, and saving a disk as one.

mod decode;
mod frames;
mod runs;
mod save;
mod source;
#[cfg(test)]
mod tests;

pub use frames::{can_send_from_file, send_from_file, widen};
pub use runs::{PIECE, for_each_run};
pub use save::Draft;
pub use source::Image;
