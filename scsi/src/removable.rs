//! The medium: START STOP UNIT and PREVENT ALLOW MEDIUM REMOVAL.

use crate::command::Command;
use crate::{Attention, Sense, Store, Unit};

/// Where a removable medium is. It is part of the disk, so a server that restarts should keep it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Tray {
    /// Commands that need the medium end MEDIUM NOT PRESENT.
    pub ejected: bool,
    /// An initiator has prevented its removal.
    pub locked: bool,
}

/// MMC's media event codes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum MediaEvent {
    EjectRequest = 1,
    NewMedia = 2,
    Removal = 3,
}

impl Unit {
    /// What initiators, or [`Unit::set_tray`], have done to the medium.
    pub fn tray(&self) -> Tray {
        self.tray
    }

    /// Moves the medium as an operator would, whatever the lock. Follow the insertion of a medium with
    /// [`Attention::MediumChanged`].
    pub fn set_tray(&mut self, tray: Tray) {
        if tray.ejected && !self.tray.ejected {
            self.media_event = Some(MediaEvent::Removal);
        }
        self.tray = tray;
        self.set_not_ready(self.outage);
    }

    /// Presses a CD-ROM's button. An initiator that polls for events decides whether to eject.
    pub fn request_eject(&mut self) {
        self.eject_requested = true;
    }

    /// Whether a stop leaves a fixed disk not ready until it is started. By default it only flushes.
    ///
    /// The command carries no data, so it passes LIO's reservations. While there is one, a fenced initiator
    /// could stop the disk.
    pub fn set_can_stop(&mut self, can_stop: bool) {
        self.can_stop = can_stop;
    }

    pub(crate) fn prevent_allow(&mut self, command: &Command) {
        self.tray.locked = self.config.model.removable && command.cdb[4] & 1 != 0;
    }

    /// Flushes before a stop, a standby or an eject. A drive with a removable medium starts again by itself.
    pub(crate) fn start_stop(
        &mut self,
        command: &Command,
        store: &mut impl Store,
    ) -> Result<(), Sense> {
        const START: u8 = 0x01;
        const LOEJ: u8 = 0x02;
        const NO_FLUSH: u8 = 0x04;

        let (flags, removable) = (command.cdb[4], self.config.model.removable);
        let heeds_loej = removable || !self.config.model.ignores_eject;
        let moves_medium = heeds_loej && flags >> 4 == 0 && flags & LOEJ != 0;
        let powers_down = match flags >> 4 {
            0x0 if moves_medium && !removable => return Err(Sense::bad_cdb(4)),
            0x0 => flags & START == 0,
            // ACTIVE, IDLE, LU_CONTROL and FORCE_IDLE_0.
            0x1 | 0x2 | 0x7 | 0xa => false,
            // STANDBY and FORCE_STANDBY_0.
            0x3 | 0xb => true,
            // libiscsi wants a removable disk to take the reserved conditions too.
            _ if removable => false,
            _ => return Err(Sense::bad_cdb(4)),
        };
        // MMC lets a disc into a locked drive.
        if moves_medium && self.tray.locked && (powers_down || !self.config.is_cdrom()) {
            return Err(match self.tray.ejected && self.config.is_cdrom() {
                true => Sense::NOT_READY_REMOVAL_PREVENTED,
                false => Sense::REMOVAL_PREVENTED,
            });
        }
        let absent = (self.tray.ejected && !moves_medium).then_some(Sense::MEDIUM_NOT_PRESENT);
        match self.outage.or(absent) {
            Some(sense) if moves_medium || !powers_down => return Err(sense),
            None if powers_down && flags & NO_FLUSH == 0 && !self.tray.ejected => store.flush()?,
            _ => {}
        }
        if !removable && self.outage.is_none() && flags & LOEJ == 0 {
            self.settings.stopped =
                flags >> 4 == 0 && powers_down && (self.can_stop || self.settings.stopped);
            self.set_not_ready(None);
        }
        if moves_medium {
            // A disk's attention would be for the other initiators, and the unit cannot tell them apart.
            if self.tray.ejected && !powers_down && self.config.is_cdrom() {
                self.raise(Attention::MediumChanged);
            }
            self.settings.tray_is_open = powers_down && self.config.is_cdrom();
            self.set_tray(Tray {
                ejected: powers_down,
                ..self.tray
            });
        }
        Ok(())
    }
}
