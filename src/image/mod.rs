//! Image files: reading one into a disk, and saving a disk as one.

mod archive;
mod container;
mod decode;
mod draft;
mod encode;
mod frames;
mod qemu_img;
mod recognise;
mod runs;
mod save;
mod source;
mod stream;
mod tar;
#[cfg(test)]
mod tests;
mod zip;
mod zones;

pub use draft::Draft;
pub use frames::{can_send_from_file, lend_pool, send_from_file, send_ranges, widen};
pub use recognise::looks_raw;
pub use runs::{PIECE, for_each_run};
pub use save::Output;
pub use source::Image;
