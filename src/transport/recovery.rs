//! Finding the ublk and NBD devices that any instance has made.

use super::path::Abandoned;
use super::{nbd, ublk};

pub fn marked_devices() -> Vec<Box<dyn Abandoned>> {
    let nbd = nbd::marked()
        .into_iter()
        .map(|device| Box::new(device) as _);
    let ublk = ublk::marked()
        .into_iter()
        .map(|device| Box::new(device) as _);
    nbd.chain(ublk).collect()
}
