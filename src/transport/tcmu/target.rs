//! A ring's SCSI unit, kept in step with its disk.

use scsi::{Attention, Config, Sense, Settings, Unit};
use uio::{Backstore, SENSE_LEN};

use super::identity::identity;
use super::translate::sense_of;
use crate::engine::{Disk, Operation, Session};

/// Never the revision of a disk.
const UNSEEN: u64 = 0;

pub struct Target {
    pub unit: Unit,
    pub backstore: Option<Backstore>,
    pub sense: [u8; SENSE_LEN],
    /// The ring has failed once, and answers NOT READY.
    has_failed: bool,
    recorded_settings: u32,
    seen_revision: u64,
    /// The same while the disk is plain, so that one comparison chooses the fast path.
    pub plain_revision: u64,
}

impl Target {
    pub fn new(disk: &Disk, backstore: Option<Backstore>, optimal_transfer_blocks: u32) -> Target {
        let config = disk.config();
        let unit = Unit::new(Config {
            physical_block_size: config.physical_block_size(),
            optimal_transfer_blocks,
            read_only: config.options.is_read_only(),
            rotational: config.options.rotational,
            allow_erase: config.options.allow_erase,
            write_cache: config.options.is_volatile(),
            thin: true,
            atomic: true,
            behind_lio: true,
            ..Config::new(
                config.size,
                config.block_size,
                identity(&config, backstore.as_ref()),
            )
        });
        Target {
            unit,
            backstore,
            sense: [0; SENSE_LEN],
            has_failed: false,
            recorded_settings: 0,
            seen_revision: UNSEEN,
            plain_revision: UNSEEN,
        }
    }

    pub fn fail(&mut self) {
        (self.has_failed, self.seen_revision, self.plain_revision) = (true, UNSEEN, UNSEEN);
    }

    pub fn reread_identity(&mut self, session: &Session) {
        self.unit
            .set_identity(identity(session.state().config(), self.backstore.as_ref()));
    }

    /// Brings the unit up to date with the disk.
    pub fn catch_up(&mut self, session: &mut Session) {
        if session.state().revision() == self.seen_revision {
            return;
        }
        let mut powered_on = false;
        if session.state().has_attentions() {
            for attention in session.exclusive().take_attentions() {
                powered_on |= attention == Attention::PowerOn;
                self.unit.raise(attention);
            }
        }
        let state = session.state();
        let outage = state
            .outage()
            .and_then(|failure| sense_of(failure, Operation::TestReady));
        self.unit.resize(state.config().size);
        self.unit.set_not_ready(
            outage.or(self
                .has_failed
                .then_some(Sense::MANUAL_INTERVENTION_REQUIRED)),
        );
        self.recorded_settings = state.record().scsi_settings;
        self.unit
            .restore(Settings::from_bits(self.recorded_settings));
        self.seen_revision = state.revision();
        self.plain_revision = if state.is_plain() {
            state.revision()
        } else {
            UNSEEN
        };
        if powered_on {
            self.reset(session);
        }
    }

    /// Mode pages return to their saved values.
    pub fn reset(&mut self, session: &mut Session) {
        self.unit.reset();
        self.record_settings(session);
    }

    pub fn record_settings(&mut self, session: &mut Session) {
        let settings = self.unit.settings().to_bits();
        if settings != self.recorded_settings {
            self.recorded_settings = settings;
            session
                .exclusive()
                .edit_regardless(|record| record.scsi_settings = settings);
        }
    }
}
