//! Unit attentions: news that the next command hears in place of running.

use crate::Sense;

/// Something that initiators must learn. Several may wait, and come out in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Attention {
    /// POWER ON OCCURRED.
    PowerOn,
    /// BUS DEVICE RESET FUNCTION OCCURRED.
    Reset,
    /// CAPACITY DATA HAS CHANGED.
    CapacityChanged,
    /// NOT READY TO READY CHANGE, MEDIUM MAY HAVE CHANGED.
    MediumChanged,
    /// MODE PARAMETERS CHANGED.
    ModeParametersChanged,
}

/// Indexed by `Attention`.
const SENSES: [Sense; 5] = [
    Sense::POWER_ON_OCCURRED,
    Sense::RESET_OCCURRED,
    Sense::CAPACITY_CHANGED,
    Sense::MEDIUM_CHANGED,
    Sense::MODE_PARAMETERS_CHANGED,
];

/// The set of attentions not yet reported.
#[derive(Debug, Default)]
pub(crate) struct Pending(u8);

impl Pending {
    pub fn raise(&mut self, attention: Attention) {
        self.0 |= 1 << attention as u8;
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0 == 0
    }

    pub fn take(&mut self) -> Option<Sense> {
        let sense = *SENSES.get(self.0.trailing_zeros() as usize)?;
        self.0 &= self.0 - 1;
        Some(sense)
    }
}
