//! A ring's SCSI unit, kept in step with its disk.

use std::cell::Cell;
use std::time::{Duration, Instant};

use scsi::{Attention, Config, Health, SelfTest, Sense, Settings, Tray, Unit};
use uio::{Backstore, SENSE_LEN};

use super::identity::{identity, is_reserved, port_groups, shown_serial, timeout_of};
use super::model::model_of;
use super::translate::sense_of;
use crate::engine::{Disk, Failure, Operation, Session};

/// Never the revision of a disk.
const UNSEEN: u64 = 0;

/// A throttle asks for the timeout with every command. It changes only while the backstore has no path.
const TIMEOUT_KEPT: Duration = Duration::from_millis(100);

pub struct Target {
    pub unit: Unit,
    pub backstore: Option<Backstore>,
    pub sense: [u8; SENSE_LEN],
    /// The ring has failed once, and answers NOT READY.
    has_failed: bool,
    /// What the disk's metadata had when the unit last caught up with it.
    recorded_settings: u32,
    recorded_tray: Tray,
    recorded_self_tests: Vec<(SelfTest, scsi::SelfTestDetail)>,
    seen_attentions: u64,
    seen_revision: u64,
    /// The backstore's, and when it was read.
    timeout: Cell<Option<(Duration, Instant)>>,
    /// The same while the disk is plain, so that one comparison chooses the fast path.
    pub plain_revision: u64,
}

impl Target {
    pub fn new(disk: &Disk, backstore: Option<Backstore>, optimal_transfer_blocks: u32) -> Target {
        let config = disk.config();
        let mut base = Config {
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
        };
        if let Some(size) = config.options.device.max_transfer {
            base.max_transfer_blocks = (size / u64::from(config.block_size)) as u32;
        }
        Target {
            unit: Unit::with_model(base, model_of(&config)),
            backstore,
            sense: [0; SENSE_LEN],
            has_failed: false,
            recorded_settings: 0,
            recorded_tray: Tray::default(),
            recorded_self_tests: Vec::new(),
            seen_attentions: disk.state().attentions_taken(),
            seen_revision: UNSEEN,
            timeout: Cell::new(None),
            plain_revision: UNSEEN,
        }
    }

    pub fn timeout(&self, now: Instant) -> Option<Duration> {
        let backstore = self.backstore.as_ref()?;
        let known = self
            .timeout
            .get()
            .filter(|&(_, read)| now < read + TIMEOUT_KEPT);
        self.timeout
            .set(known.or_else(|| Some((timeout_of(backstore), now))));
        self.timeout.get().map(|(timeout, _)| timeout)
    }

    pub fn fail(&mut self) {
        (self.has_failed, self.seen_revision, self.plain_revision) = (true, UNSEEN, UNSEEN);
    }

    pub fn reread_identity(&mut self, session: &Session) {
        let config = session.state().config();
        let identity = identity(config, self.backstore.as_ref());
        self.unit
            .set_shown_serial(Some(shown_serial(config, &identity)));
        self.unit.set_identity(identity);
        if let Some(backstore) = &self.backstore {
            let (own, groups) = port_groups(session.state().config(), backstore);
            self.unit.set_port_groups(own, groups);
        }
    }

    /// The ring does not say whether a stop comes from the holder of a reservation, or from one that it has fenced.
    pub fn reread_reservation(&mut self) {
        self.unit
            .set_can_stop(!self.backstore.as_ref().is_some_and(is_reserved));
    }

    fn self_tests(&self) -> impl Iterator<Item = (SelfTest, scsi::SelfTestDetail)> {
        self.unit
            .self_tests()
            .iter()
            .copied()
            .zip(self.unit.self_test_details().iter().copied())
    }

    /// Brings the unit up to date with the disk.
    pub fn catch_up(&mut self, session: &mut Session) {
        if session.state().revision() == self.seen_revision {
            return;
        }
        let mut powered_on = false;
        if session.state().has_attentions_after(self.seen_attentions) {
            for attention in session
                .exclusive()
                .take_attentions(&mut self.seen_attentions)
            {
                powered_on |= attention == Attention::PowerOn;
                self.unit.raise(attention);
            }
        }
        if session.state().is_eject_requested() && session.exclusive().take_eject_request() {
            self.unit.request_eject();
        }
        let state = session.state();
        // The unit knows of its tray, and has to run the command that loads it.
        let outage = state
            .outage()
            .filter(|&failure| failure != Failure::NoMedium)
            .and_then(|failure| sense_of(failure, Operation::TestReady));
        self.unit.resize(state.config().size);
        self.unit.set_not_ready(
            outage.or(self
                .has_failed
                .then_some(Sense::MANUAL_INTERVENTION_REQUIRED)),
        );
        self.recorded_settings = state.metadata().scsi_settings;
        self.unit
            .restore(Settings::from_bits(self.recorded_settings));
        let metadata = state.metadata();
        self.recorded_tray = metadata.tray;
        self.unit.set_tray(metadata.tray);
        let (tests, details): (Vec<_>, Vec<_>) = metadata.self_tests.iter().copied().unzip();
        self.unit.restore_self_tests(&tests);
        self.unit.restore_self_test_details(&details);
        self.recorded_self_tests = self.self_tests().collect();
        self.unit.set_age(scsi::Age {
            power_on_hours: metadata.health.power_on_hours.unwrap_or(0),
            wear: metadata.health.wear.unwrap_or(0),
        });
        self.unit.set_health(Health {
            temperature: metadata.health.temperature,
            predicts_failure: metadata.health.predict_failure,
            fails_self_tests: metadata.health.fail_self_test,
        });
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

    /// Mode pages return to their saved values, and the medium is unlocked.
    pub fn reset(&mut self, session: &mut Session) {
        self.unit.reset();
        self.record_settings(session);
    }

    /// Records only what a command has changed: an administrator may have changed the rest meanwhile.
    pub fn record_settings(&mut self, session: &mut Session) {
        let settings = self.unit.settings().to_bits();
        if settings != self.recorded_settings {
            self.recorded_settings = settings;
            session
                .exclusive()
                .edit_regardless(|metadata| metadata.scsi_settings = settings);
        }
        let tray = self.unit.tray();
        if tray != self.recorded_tray {
            let before = std::mem::replace(&mut self.recorded_tray, tray);
            session.exclusive().edit_regardless(|metadata| {
                if tray.ejected != before.ejected {
                    metadata.tray.ejected = tray.ejected;
                }
                metadata.tray.locked = tray.locked;
            });
        }
        if !self
            .self_tests()
            .eq(self.recorded_self_tests.iter().copied())
        {
            self.recorded_self_tests = self.self_tests().collect();
            let tests = self.recorded_self_tests.clone();
            session
                .exclusive()
                .edit_regardless(|metadata| metadata.self_tests = tests);
        }
    }
}
