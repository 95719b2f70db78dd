//! Raw images: reading one into a disk, and saving a disk as one.

mod decode;
mod runs;
mod save;
mod source;
#[cfg(test)]
mod tests;

pub use runs::PIECE;
pub use save::Draft;
pub use source::Image;
