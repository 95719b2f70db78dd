//! Finding the ublk and NBD devices that any instance has made.

use super::path::Abandoned;
use super::{nbd, ublk};

pub fn labelled_devices() -> Vec<Box<dyn Abandoned>> {
    let nbd = nbd::labelled()
        .into_iter()
        .map(|device| Box::new(device) as _);
    let ublk = ublk::labelled()
        .into_iter()
        .map(|device| Box::new(device) as _);
    nbd.chain(ublk).collect()
}
