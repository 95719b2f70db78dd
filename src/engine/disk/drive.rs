//! What an administrator does to the drive: taking its medium out, putting one in, and its health.

use std::sync::Arc;

use scsi::{Attention, Tray};

use super::{Disk, State};
use crate::api::{Health, HealthChange, Result, refuse, require};
use crate::engine::config::Config;
use crate::engine::metadata::{Metadata, Phase};
use crate::host::Process;

impl State {
    fn require_removable(&self) -> Result<()> {
        self.require_data()?;
        let name = &self.config().name;
        require!(
            self.config().options.device.is_removable(),
            Invalid,
            "{name:?} has a fixed medium; create it with `removable` or `type=cdrom`"
        );
        Ok(())
    }

    fn require_empty_drive(&self) -> Result<()> {
        self.require_removable()?;
        let name = &self.config().name;
        require!(
            self.metadata().tray.ejected,
            InUse,
            "{name:?} has a medium, whose data another would replace; run 'tcmu-mem eject' first"
        );
        require!(
            self.metadata().phase == Phase::Ready,
            NotReady,
            "{name:?} is off; run 'tcmu-mem power-on' first"
        );
        Ok(())
    }

    /// For a medium of this size.
    fn require_room_for(&self, size: u64) -> Result<()> {
        self.require_empty_drive()?;
        let blocks = size / u64::from(self.config().block_size);
        let mut rules = self.metadata().faults.rules().iter();
        match rules.find(|active| {
            active
                .rule
                .scope()
                .lba
                .is_some_and(|lba| lba.last >= blocks)
        }) {
            Some(active) => refuse!(
                Invalid,
                "rule {} names blocks past the end of the new medium; remove it with 'tcmu-mem fault clear'",
                active.id
            ),
            None => Ok(()),
        }
    }

    /// No request that is held for one medium may run on the next.
    fn announce_medium(&mut self) {
        self.fail_held();
        self.runtime.eject_requested = false;
        self.raise(Attention::MediumChanged);
    }
}

impl Disk {
    /// Refuses a disk whose medium is fixed.
    pub fn tray(&self) -> Result<Tray> {
        let state = self.state();
        state.require_removable().map(|()| state.metadata().tray)
    }

    /// Presses a CD-ROM's button.
    pub fn request_eject(&self) {
        self.change(|state| state.runtime.eject_requested = true);
    }

    /// The write cache is flushed first. `force` breaks a lock.
    pub fn eject(&self, force: bool) -> Result<()> {
        self.change(|state| {
            state.require_removable()?;
            let (name, tray) = (&state.config().name, state.metadata().tray);
            require!(
                force || tray.ejected || !tray.locked,
                InUse,
                "an initiator has locked the medium of {name:?}; close its device or unlock it, or add `force`"
            );
            let (volatile, locked) = (state.config().options.is_volatile(), tray.locked && !force);
            state.check_can_edit()?;
            if volatile {
                state.volume.flush();
            }
            state.fail_held();
            state.runtime.eject_requested = false;
            // Linux would pull the disc in from an open tray at the next open.
            let settings = scsi::Settings::from_bits(state.metadata().scsi_settings);
            state.edit_regardless(|metadata| {
                metadata.tray = Tray {
                    ejected: true,
                    locked,
                };
                metadata.scsi_settings = settings.with_tray_closed().to_bits();
            });
            Ok(())
        })
    }

    /// Puts back the medium that it had.
    pub fn insert(&self) -> Result<()> {
        self.change(|state| {
            state.require_removable()?;
            if state.metadata().tray.ejected {
                state.edit(|metadata| metadata.tray.ejected = false)?;
                state.announce_medium();
            }
            Ok(())
        })
    }

    /// An empty disk in the same pool, to load the next medium into. A failure there leaves this one whole.
    pub fn make_next_medium(&self, id: String, owner: Process) -> Result<Arc<Disk>> {
        self.state().require_empty_drive()?;
        let config = Config {
            name: id.clone(),
            size: 0,
            ..self.config()
        };
        let metadata = Metadata {
            owner: Some(owner),
            ..Metadata::new(config, Phase::Creating)
        };
        let empty = self.state().volume.empty_instant();
        self.make_clone(&empty, id, metadata)
    }

    pub fn check_insert(&self, next: &Disk) -> Result<()> {
        let size = next.config().size;
        self.state().require_room_for(size)
    }

    /// Inserts what `next` holds. The disk takes its size.
    pub fn insert_other(&self, next: &Disk) -> Result<()> {
        let medium = next.freeze(None)?;
        self.change_and_collect(|state| {
            state.require_room_for(medium.size)?;
            state.roll_to_and_edit(&medium, |metadata| {
                (metadata.config.size, metadata.tray.ejected) = (medium.size, false)
            })?;
            state.announce_medium();
            Ok(())
        })
    }

    /// Returns its health from now on.
    pub fn change_health(&self, change: HealthChange) -> Result<Health> {
        self.change(|state| {
            state.require_data()?;
            let config = state.config();
            require!(
                !config.options.device.is_cdrom(),
                Invalid,
                "{:?} is a CD-ROM, which has no SMART; use a disk",
                config.name
            );
            require!(
                change.set.wear.is_none() || !config.options.rotational,
                Invalid,
                "{:?} is rotational, and only a solid-state disk reports wear; leave `wear` out",
                config.name
            );
            let health = state.edit(|metadata| {
                metadata.health = change.applied_to(metadata.health);
                metadata.self_tests.retain(|_| !change.reset);
                metadata.health
            })?;
            if change.reset {
                state.forget_errors();
            }
            Ok(health)
        })
    }
}
