//! What each kind of fault does to a request that it strikes.

use std::ops::Range;
use std::time::Duration;

use scsi::Sense;

use super::draw::draw;
use super::rules::Active;
use crate::api::Fault;
use crate::engine::request::{Failure, Request};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Verdict {
    /// Run it, perhaps wrongly.
    Run(Option<Distortion>),
    Fail(Failure),
    Hold(Hold),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Distortion {
    /// Flip a bit of the byte at this offset of the disk, as it is read or written.
    Flip {
        offset: u64,
        mask: u8,
    },
    LoseWrite,
    /// Transfer what lies before this offset of the disk, and fail there.
    StopAt {
        offset: u64,
        failure: Failure,
    },
    /// Do it all, and report this.
    Report(Sense),
    /// Read it all, and count only this many bytes.
    Shorten(u64),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Hold {
    /// The wait ends early if this rule is cleared.
    pub rule: u64,
    /// None for a hang.
    pub delay: Option<Duration>,
}

/// Where a rule meets a request.
pub(super) struct Contact {
    pub bytes: Range<u64>,
    /// The request reads them.
    pub reading: bool,
}

impl Active {
    /// `position` counts the requests that the rule has seen before this one.
    pub(super) fn verdict(
        &self,
        request: &Request,
        contact: &Contact,
        shift: u32,
        position: u64,
    ) -> Verdict {
        let (Range { start, end }, fault) = (contact.bytes.clone(), self.rule.fault());
        let distort = |distortion| Verdict::Run(Some(distortion));
        let hold = |delay| {
            Verdict::Hold(Hold {
                rule: self.id,
                delay,
            })
        };
        match fault {
            Fault::BadSector => {
                let failure = Failure::BadBlock {
                    lba: start >> shift,
                    writing: !contact.reading,
                };
                match request.operation.can_be_partial() {
                    true => distort(Distortion::StopAt {
                        offset: start,
                        failure,
                    }),
                    false => Verdict::Fail(failure),
                }
            }
            Fault::Error(named) => {
                let sense = named
                    .map_or(Sense::INTERNAL_TARGET_FAILURE, |[key, code, qualifier]| {
                        Sense::new(key, code, qualifier)
                    });
                match fault.only_reports() {
                    true => distort(Distortion::Report(sense)),
                    false => Verdict::Fail(Failure::Sense(sense)),
                }
            }
            Fault::Busy => Verdict::Fail(Failure::Busy),
            Fault::QueueFull => Verdict::Fail(Failure::QueueFull),
            Fault::Offline => Verdict::Fail(Failure::Offline),
            Fault::Delay(delay) => hold(Some(delay)),
            Fault::Hang => hold(None),
            Fault::Corrupt => {
                let bit = draw(!self.rule.scope().seed, position) % ((end - start) * 8);
                distort(Distortion::Flip {
                    offset: start + bit / 8,
                    mask: 1 << (bit % 8),
                })
            }
            Fault::LostWrite => distort(Distortion::LoseWrite),
            Fault::Short => distort(Distortion::Shorten(request.len() >> (shift + 1) << shift)),
        }
    }
}
