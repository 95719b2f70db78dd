//! The logical unit: its state, the checks that all commands share, and dispatch.

use crate::attention::Pending;
use crate::command::Command;
use crate::data::send;
use crate::model::Profile;
use crate::opcodes::Op;
use crate::removable::MediaEvent;
use crate::xcopy::HeldResults;
use crate::{Access, Attention, Config, DataIn, DataOut, Identity, Kind, Sense, Settings, Store};
use crate::{Health, Model, SelfTest, Tray};
use crate::{inquiry, log, mmc, report, status, xcopy};

use crate::{Age, SelfTestDetail, defects};

/// A checked range of the store, in bytes.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Span {
    pub offset: u64,
    pub len: u64,
}

impl Span {
    pub fn range(self) -> std::ops::Range<u64> {
        self.offset..self.offset + self.len
    }
}

/// One SCSI disk.
#[derive(Debug)]
pub struct Unit {
    pub(crate) config: Profile,
    pub(crate) settings: Settings,
    pub(crate) copies: HeldResults,
    /// `config.blocks()`, kept so that a READ does not divide.
    capacity: u64,
    attentions: Pending,
    /// What `set_not_ready` has said.
    pub(crate) outage: Option<Sense>,
    /// That, or else the want of a medium or of a start.
    pub(crate) not_ready: Option<Sense>,
    pub(crate) tray: Tray,
    pub(crate) media_event: Option<MediaEvent>,
    pub(crate) eject_requested: bool,
    pub(crate) health: Health,
    pub(crate) age: Age,
    pub(crate) self_tests: Vec<SelfTest>,
    /// One for each of those.
    pub(crate) self_test_details: Vec<SelfTestDetail>,
    pub(crate) can_stop: bool,
}

impl Unit {
    /// A ready disk with default settings and no attention pending.
    ///
    /// # Panics
    /// If the block size is not a power of two from 512 to 4096.
    pub fn new(config: Config) -> Unit {
        Unit::with_model(config, Model::default())
    }

    /// Likewise for another kind of device. It turns off the features of `config` that the model rules
    /// out: only a [`DeviceType::Disk`](crate::DeviceType::Disk) is thin, atomic or erasable.
    pub fn with_model(config: Config, model: Model) -> Unit {
        assert!(
            matches!(config.block_size, 512 | 1024 | 2048 | 4096),
            "unsupported block size"
        );
        Unit {
            capacity: config.blocks(),
            config: Profile::new(config, model),
            settings: Settings::default(),
            copies: HeldResults::default(),
            attentions: Pending::default(),
            outage: None,
            not_ready: None,
            tray: Tray::default(),
            media_event: None,
            eject_requested: false,
            health: Health::default(),
            age: Age::default(),
            self_tests: Vec::new(),
            self_test_details: Vec::new(),
            can_stop: false,
        }
    }

    /// Runs one command. `Ok` is GOOD status and says what was touched; `Err` is CHECK CONDITION.
    ///
    /// Bytes of `cdb` past the command's length are ignored. A READ or WRITE allocates nothing, and
    /// is quickest when `cdb` has at least 16 bytes.
    #[inline(always)]
    pub fn execute<D: DataIn + DataOut, S: Store>(
        &mut self,
        cdb: &[u8],
        data: &mut D,
        store: &mut S,
    ) -> Result<Access, Sense> {
        if let Some(command) = Command::identify(cdb)
            && command.reserved_bits() == 0
            && self.attentions.is_empty()
            && self.not_ready.is_none()
        {
            if command.opcode.op == Op::Read {
                let access = command.transfer(Kind::Read);
                return self.read(access, data, store).map(|()| access);
            }
            if command.opcode.op == Op::Write && !self.is_write_protected() {
                let access = command.transfer(Kind::Write);
                return self.write(access, data, store).map(|()| access);
            }
        }
        self.execute_any(cdb, data, store)
    }

    #[cold]
    #[inline(never)]
    fn execute_any<D: DataIn + DataOut, S: Store>(
        &mut self,
        cdb: &[u8],
        data: &mut D,
        store: &mut S,
    ) -> Result<Access, Sense> {
        let command = &Command::parse(cdb, &self.config)?;
        let op = command.opcode.op;
        self.admit(op)?;
        let mut access = command.access();
        let (config, room) = (&self.config, data.room());
        let mut reply = |bytes: Vec<u8>, allocation| send(data, &bytes, command.field(allocation));
        match op {
            Op::Read => self.read(access, data, store)?,
            Op::Write => self.write(access, data, store)?,
            Op::WriteAtomic => self.write_atomic(access, data, store)?,
            Op::PreFetch => self.span(access.lba, access.blocks).map(drop)?,
            Op::SynchronizeCache => self.synchronize_cache(access, store)?,
            Op::Verify => self.verify(command, data, store)?,
            Op::WriteAndVerify => self.write_and_verify(access, data, store)?,
            Op::CompareAndWrite => self.compare_and_write(access, data, store)?,
            Op::OrWrite => self.or_write(access, data, store)?,
            Op::WriteSame => access = self.write_same(command, data, store)?,
            Op::Unmap => (access.lba, access.blocks) = self.unmap(command, data, store)?,
            Op::GetLbaStatus => reply(self.lba_status(command, store)?, 10..14),
            Op::FormatUnit => {
                self.check_format(command, data)?;
                access.blocks = self.erase(&[0], store)?;
            }
            Op::SanitizeOverwrite => {
                access.blocks = self.erase(&self.check_overwrite(command, data)?, store)?;
            }
            Op::SanitizeBlockErase => access.blocks = self.erase(&[0], store)?,
            Op::ExtendedCopy => (access.lba, access.blocks) = self.copy(command, data, store)?,
            Op::CopyStatus => reply(self.copies.report(command)?, 10..14),
            Op::CopyParameters => reply(xcopy::operating_parameters(config), 10..14),
            // A sanitize that fails leaves no mode to exit.
            Op::TestUnitReady | Op::SanitizeExitFailure => {}
            Op::RequestSense => {
                let sense = self
                    .attentions
                    .take()
                    .or(self.not_ready)
                    .or(self.exception());
                reply(status::request_sense(command, sense), 4..5);
            }
            Op::StartStopUnit => self.start_stop(command, store)?,
            Op::PreventAllow => self.prevent_allow(command),
            Op::SendDiagnostic => self.self_test(command, store)?,
            Op::ReadCapacity10 => send(data, &status::capacity_10(config), u64::MAX),
            Op::ReadCapacity16 => reply(status::capacity_16(config), 10..14),
            Op::ReadDefectData => defects::defect_data(command, config, &store.defects(), data)?,
            Op::Inquiry => reply(inquiry::inquiry(command, config)?, 3..5),
            Op::ModeSense if command.is_short() => reply(self.mode_sense(command)?, 4..5),
            Op::ModeSense => reply(self.mode_sense(command)?, 7..9),
            Op::ModeSelect => self.mode_select(command, data, store)?,
            Op::LogSense => reply(log::log_sense(command, self, store)?, 7..9),
            Op::ReportPortGroups => reply(config.ports.report(command), 6..10),
            Op::ReportOpcodes => reply(report::operation_codes(command, config)?, 6..10),
            Op::ReportZones => reply(self.report_zones(command, room, store)?, 10..14),
            Op::OpenZone | Op::CloseZone | Op::FinishZone | Op::ResetZone => {
                let start = self.check_zone_id(command)?.map(|zone| zone.offset);
                store.manage_zones(op.zone_action().ok_or(Sense::INVALID_OPCODE)?, start)?;
            }
            Op::ReadCd => {
                mmc::check_read_cd(command)?;
                self.read(access, data, store)?;
            }
            Op::Seek => self.span(command.field(2..6), 1).map(drop)?,
            Op::ReadToc => reply(self.table_of_contents(command)?, 7..9),
            Op::GetConfiguration => reply(self.configuration(command)?, 7..9),
            Op::GetEventStatus => reply(self.event_status(command)?, 7..9),
            Op::ReadDiscInformation => reply(mmc::disc_information(), 7..9),
            Op::ReadTrackInformation => reply(self.track_information(command)?, 7..9),
            // It is idle and no changer, and has one speed.
            Op::MechanismStatus => reply(
                vec![0, u8::from(self.tray_is_open()) << 4, 0, 0, 0, 0, 0, 0],
                8..10,
            ),
            Op::SetCdSpeed => {}
            Op::Lio => return Err(Sense::INVALID_OPCODE),
        }
        Ok(access)
    }

    /// Refuses a command that the unit's state does not allow.
    pub(crate) fn admit(&mut self, op: Op) -> Result<(), Sense> {
        if !op.passes_attentions()
            && let Some(attention) = self.attentions.take()
        {
            return Err(attention);
        }
        match self.not_ready {
            Some(sense) if op.needs_medium() => Err(sense),
            _ if self.tray.ejected && matches!(op, Op::ReadCapacity10 | Op::ReadCapacity16) => {
                Err(Sense::MEDIUM_NOT_PRESENT)
            }
            _ if !op.changes_data() => Ok(()),
            _ if self.config.read_only => Err(Sense::WRITE_PROTECTED),
            _ if self.settings.current.write_protect => Err(Sense::SOFTWARE_WRITE_PROTECTED),
            _ => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn is_write_protected(&self) -> bool {
        self.config.read_only | self.settings.current.write_protect
    }

    /// The only way from blocks to bytes, so that no range reaches the store unchecked.
    #[inline]
    pub(crate) fn span(&self, lba: u64, blocks: u64) -> Result<Span, Sense> {
        if lba > self.capacity || blocks > self.capacity - lba {
            return Err(Sense::LBA_OUT_OF_RANGE);
        }
        let block_size = u64::from(self.config.block_size);
        Ok(Span {
            offset: lba * block_size,
            len: blocks * block_size,
        })
    }

    /// Writes the sense data in the format that the control mode page selects, zeroes the rest of
    /// `out`, and returns the data's length.
    pub fn encode_sense(&self, sense: Sense, out: &mut [u8; 96]) -> usize {
        sense.encode(
            self.settings.current.descriptor_sense && !sense.is_always_fixed(),
            out,
        )
    }

    /// The disk's geometry and features.
    #[inline]
    pub fn config(&self) -> &Config {
        &self.config.base
    }

    /// Renames the disk.
    pub fn set_identity(&mut self, identity: Identity) {
        self.config.base.identity = identity;
    }

    /// Changes [`Model::shown_serial`].
    pub fn set_shown_serial(&mut self, serial: Option<String>) {
        self.config.model.shown_serial = serial;
    }

    /// Sets the size in bytes, and raises [`Attention::CapacityChanged`] if it differs.
    pub fn resize(&mut self, size: u64) {
        if size != self.config.size {
            self.config.base.size = size;
            self.capacity = self.config.blocks();
            self.raise(Attention::CapacityChanged);
        }
    }

    /// Fails the next command, other than INQUIRY and REQUEST SENSE, with this news.
    pub fn raise(&mut self, attention: Attention) {
        if attention == Attention::MediumChanged {
            (self.media_event, self.eject_requested) = (Some(MediaEvent::NewMedia), false);
        }
        self.attentions.raise(attention);
    }

    /// While set, TEST UNIT READY and every command that touches the medium fail with this sense.
    pub fn set_not_ready(&mut self, sense: Option<Sense>) {
        self.outage = sense;
        self.not_ready = sense
            .or(self.tray.ejected.then_some(Sense::MEDIUM_NOT_PRESENT))
            .or(self
                .settings
                .stopped
                .then_some(Sense::INITIALIZING_COMMAND_REQUIRED));
    }

    /// A logical unit reset: settings return to their saved values, held copy results go, and the medium
    /// is unlocked.
    ///
    /// It raises nothing, because LIO tells each initiator itself. Under another transport, follow
    /// it with [`Attention::Reset`].
    pub fn reset(&mut self) {
        self.settings.current = self.settings.saved;
        self.copies = HeldResults::default();
        self.tray.locked = false;
    }

    /// What MODE SELECT and START STOP UNIT have changed.
    #[inline]
    pub fn settings(&self) -> Settings {
        self.settings
    }

    /// Brings back settings from an earlier [`Unit::settings`].
    pub fn restore(&mut self, settings: Settings) {
        self.settings = settings;
        self.set_not_ready(self.outage);
    }
}
