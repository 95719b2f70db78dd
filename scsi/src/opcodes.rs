//! The one table of commands. It drives parsing, the reserved-bit check, REPORT SUPPORTED OPERATION
//! CODES and the test of the documented list.

use crate::limits::MAX_FILL_BYTES;
use crate::model::Profile;
use crate::{Config, Model, ZoneAction};

/// What a command does, whatever the length of its CDB.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Op {
    Read,
    Write,
    WriteAtomic,
    WriteAndVerify,
    CompareAndWrite,
    OrWrite,
    WriteSame,
    Unmap,
    FormatUnit,
    SanitizeOverwrite,
    SanitizeBlockErase,
    ExtendedCopy,
    SanitizeExitFailure,
    Verify,
    PreFetch,
    SynchronizeCache,
    GetLbaStatus,
    TestUnitReady,
    SendDiagnostic,
    ReadDefectData,
    StartStopUnit,
    RequestSense,
    Inquiry,
    ReadCapacity10,
    ReadCapacity16,
    ModeSense,
    ModeSelect,
    LogSense,
    CopyStatus,
    CopyParameters,
    ReportPortGroups,
    ReportOpcodes,
    PreventAllow,
    ReportZones,
    OpenZone,
    CloseZone,
    FinishZone,
    ResetZone,
    ReadCd,
    Seek,
    ReadToc,
    GetConfiguration,
    GetEventStatus,
    ReadDiscInformation,
    ReadTrackInformation,
    MechanismStatus,
    SetCdSpeed,
    /// Answered by LIO, and never passed on.
    Lio,
}

impl Op {
    pub fn zone_action(self) -> Option<ZoneAction> {
        match self {
            Op::OpenZone => Some(ZoneAction::Open),
            Op::CloseZone => Some(ZoneAction::Close),
            Op::FinishZone => Some(ZoneAction::Finish),
            Op::ResetZone => Some(ZoneAction::Reset),
            _ => None,
        }
    }

    /// It runs with a unit attention pending, and leaves that for the next command.
    pub fn passes_attentions(self) -> bool {
        use Op::*;
        matches!(
            self,
            Inquiry | RequestSense | GetConfiguration | GetEventStatus
        )
    }

    /// Write protection refuses it.
    pub fn changes_data(self) -> bool {
        use Op::*;
        matches!(
            self,
            Write
                | WriteAtomic
                | WriteAndVerify
                | CompareAndWrite
                | OrWrite
                | WriteSame
                | Unmap
                | FormatUnit
                | SanitizeOverwrite
                | SanitizeBlockErase
                | ExtendedCopy
        ) || self.zone_action().is_some()
    }

    /// A disk that is not ready refuses it.
    pub fn needs_medium(self) -> bool {
        use Op::*;
        self.changes_data()
            || matches!(
                self,
                Read | Verify
                    | PreFetch
                    | SynchronizeCache
                    | GetLbaStatus
                    | TestUnitReady
                    | SendDiagnostic
                    | ReadDefectData
                    | ReportZones
                    | ReadCd
                    | Seek
                    | ReadToc
                    | ReadDiscInformation
                    | ReadTrackInformation
            )
    }

    pub fn is_offered(self, config: &Profile) -> bool {
        use Op::*;
        let can_fill = config.size <= MAX_FILL_BYTES;
        match self {
            ReadCd => config.is_cdrom() && config.block_size == 2048,
            Seek | ReadToc | GetConfiguration | GetEventStatus | ReadDiscInformation
            | ReadTrackInformation | MechanismStatus | SetCdSpeed => config.is_cdrom(),
            Write | WriteAndVerify | WriteSame | GetLbaStatus | ReadDefectData | PreFetch => {
                !config.is_cdrom()
            }
            ReportZones | OpenZone | CloseZone | FinishZone | ResetZone => config.is_zoned(),
            PreventAllow => config.model.removable || config.model.ignores_eject,
            Unmap => config.thin && config.model.unmap,
            WriteAtomic | CompareAndWrite | OrWrite => config.atomic,
            ExtendedCopy | CopyStatus | CopyParameters => config.atomic,
            FormatUnit | SanitizeExitFailure => config.allow_erase && (config.thin || can_fill),
            SanitizeOverwrite => config.allow_erase && can_fill,
            SanitizeBlockErase => config.allow_erase && config.thin,
            Lio => config.behind_lio,
            _ => true,
        }
    }
}

/// Where a CDB keeps its block address and count.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Layout {
    NoBlocks,
    Six,
    Ten,
    Twelve,
    Sixteen,
}

/// A command that a disk may support.
#[derive(Debug)]
pub struct Opcode {
    name: &'static str,
    pub(crate) op: Op,
    pub(crate) layout: Layout,
    /// SPC's CDB usage data: the operation code, any service action, and a one for each other bit
    /// that may be set.
    usage: [u8; 16],
    /// The bits that must be zero, with byte 0 lowest. Protection fields and NACA are among them.
    pub(crate) reserved: u128,
    len: u8,
    has_action: bool,
}

impl Opcode {
    /// The standard's name for it.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The operation code.
    pub fn code(&self) -> u8 {
        self.usage[0]
    }

    /// The service action, if the operation code has them.
    #[inline]
    pub fn service_action(&self) -> Option<u8> {
        self.has_action.then_some(self.usage[1] & 0x1f)
    }

    /// The CDB usage data, as long as the CDB.
    pub fn usage(&self) -> &[u8] {
        &self.usage[..self.len.into()]
    }

    /// Whether a disk with this configuration, and the default [`Model`], supports it.
    pub fn is_offered(&self, config: &Config) -> bool {
        self.op
            .is_offered(&Profile::new(config.clone(), Model::default()))
    }
}

/// Every command that some disk supports, by operation code.
pub fn opcodes() -> &'static [Opcode] {
    TABLE
}

/// The first row with this operation code.
#[inline]
pub(crate) fn first_with(code: u8) -> Option<&'static Opcode> {
    static FIRST: [Option<&Opcode>; 256] = {
        let mut first = [None; 256];
        let mut row = TABLE.len();
        while row > 0 {
            row -= 1;
            first[TABLE[row].usage[0] as usize] = Some(&TABLE[row]);
        }
        first
    };
    FIRST[usize::from(code)]
}

pub(crate) fn offered(config: &Profile) -> impl Iterator<Item = &'static Opcode> {
    TABLE.iter().filter(|opcode| opcode.op.is_offered(config))
}

/// Builds a row from usage data in hexadecimal, with a space between fields. A `/` after the
/// operation code marks the low five bits of the next byte as a service action.
const fn row(name: &'static str, op: Op, layout: Layout, hex: &str) -> Opcode {
    let hex = hex.as_bytes();
    let mut usage = [0; 16];
    let (mut at, mut digits) = (0, 0);
    while at < hex.len() {
        if let Some(digit) = (hex[at] as char).to_digit(16) {
            usage[digits / 2] = usage[digits / 2] << 4 | digit as u8;
            digits += 1;
        }
        at += 1;
    }
    let len = digits / 2;
    assert!(len == crate::cdb_len(&usage));
    let reserved = !u128::from_le_bytes(usage) & u128::MAX >> (128 - 8 * len);
    Opcode {
        name,
        op,
        layout,
        usage,
        reserved,
        len: len as u8,
        has_action: hex[2] == b'/',
    }
}

#[rustfmt::skip]
static TABLE: &[Opcode] = {
    use {Layout::*, Op::*};
    &[
        row("TEST UNIT READY", TestUnitReady, NoBlocks, "00 00000000 00"),
        row("REQUEST SENSE", RequestSense, NoBlocks, "03 01 0000 ff 00"),
        row("FORMAT UNIT", FormatUnit, NoBlocks, "04 3f 00 0000 00"),
        row("READ(6)", Read, Six, "08 1fffff ff 00"),
        row("WRITE(6)", Write, Six, "0a 1fffff ff 00"),
        row("INQUIRY", Inquiry, NoBlocks, "12 01 ff ffff 00"),
        row("MODE SELECT(6)", ModeSelect, NoBlocks, "15 11 0000 ff 00"),
        row("RESERVE(6)", Lio, NoBlocks, "16 00000000 00"),
        row("RELEASE(6)", Lio, NoBlocks, "17 00000000 00"),
        row("MODE SENSE(6)", ModeSense, NoBlocks, "1a 08 ff ff ff 00"),
        row("START STOP UNIT", StartStopUnit, NoBlocks, "1b 01 00 0f f7 00"),
        row("SEND DIAGNOSTIC", SendDiagnostic, NoBlocks, "1d f7 00 0000 00"),
        row("PREVENT ALLOW MEDIUM REMOVAL", PreventAllow, NoBlocks, "1e 000000 01 00"),
        row("READ CAPACITY(10)", ReadCapacity10, NoBlocks, "25 00 ffffffff 0000 01 00"),
        row("READ(10)", Read, Ten, "28 1a ffffffff 1f ffff 00"),
        row("WRITE(10)", Write, Ten, "2a 1a ffffffff 1f ffff 00"),
        row("SEEK(10)", Seek, NoBlocks, "2b 00 ffffffff 000000 00"),
        row("WRITE AND VERIFY(10)", WriteAndVerify, Ten, "2e 12 ffffffff 1f ffff 00"),
        row("VERIFY(10)", Verify, Ten, "2f 16 ffffffff 1f ffff 00"),
        row("PRE-FETCH(10)", PreFetch, Ten, "34 02 ffffffff 1f ffff 00"),
        row("SYNCHRONIZE CACHE(10)", SynchronizeCache, Ten, "35 06 ffffffff 1f ffff 00"),
        row("READ DEFECT DATA(10)", ReadDefectData, NoBlocks, "37 00 1f 00000000 ffff 00"),
        row("WRITE SAME(10)", WriteSame, Ten, "41 08 ffffffff 1f ffff 00"),
        row("UNMAP", Unmap, NoBlocks, "42 00 00000000 1f ffff 00"),
        row("READ TOC/PMA/ATIP", ReadToc, NoBlocks, "43 02 0f 000000 ff ffff c0"),
        row("GET CONFIGURATION", GetConfiguration, NoBlocks, "46 03 ffff 000000 ffff 00"),
        row("SANITIZE: OVERWRITE", SanitizeOverwrite, NoBlocks, "48/a1 0000000000 ffff 00"),
        row("SANITIZE: BLOCK ERASE", SanitizeBlockErase, NoBlocks, "48/a2 0000000000 0000 00"),
        row("SANITIZE: EXIT FAILURE MODE", SanitizeExitFailure, NoBlocks, "48/bf 0000000000 0000 00"),
        row("GET EVENT STATUS NOTIFICATION", GetEventStatus, NoBlocks, "4a 01 0000 ff 0000 ffff 00"),
        row("LOG SENSE", LogSense, NoBlocks, "4d 00 ff ff 00 ffff ffff 00"),
        row("READ DISC INFORMATION", ReadDiscInformation, NoBlocks, "51 00 0000000000 ffff 00"),
        row("READ TRACK INFORMATION", ReadTrackInformation, NoBlocks, "52 03 ffffffff 00 ffff 00"),
        row("MODE SELECT(10)", ModeSelect, NoBlocks, "55 11 0000000000 ffff 00"),
        row("RESERVE(10)", Lio, NoBlocks, "56 000000000000 ffff 00"),
        row("RELEASE(10)", Lio, NoBlocks, "57 000000000000 ffff 00"),
        row("MODE SENSE(10)", ModeSense, NoBlocks, "5a 18 ff ff 000000 ffff 00"),
        row("PERSISTENT RESERVE IN: READ KEYS", Lio, NoBlocks, "5e/00 0000000000 ffff 00"),
        row("PERSISTENT RESERVE IN: READ RESERVATION", Lio, NoBlocks, "5e/01 0000000000 ffff 00"),
        row("PERSISTENT RESERVE IN: REPORT CAPABILITIES", Lio, NoBlocks, "5e/02 0000000000 ffff 00"),
        row("PERSISTENT RESERVE IN: READ FULL STATUS", Lio, NoBlocks, "5e/03 0000000000 ffff 00"),
        row("PERSISTENT RESERVE OUT: REGISTER", Lio, NoBlocks, "5f/00 ff 0000 ffffffff 00"),
        row("PERSISTENT RESERVE OUT: RESERVE", Lio, NoBlocks, "5f/01 ff 0000 ffffffff 00"),
        row("PERSISTENT RESERVE OUT: RELEASE", Lio, NoBlocks, "5f/02 ff 0000 ffffffff 00"),
        row("PERSISTENT RESERVE OUT: CLEAR", Lio, NoBlocks, "5f/03 ff 0000 ffffffff 00"),
        row("PERSISTENT RESERVE OUT: PREEMPT", Lio, NoBlocks, "5f/04 ff 0000 ffffffff 00"),
        row("PERSISTENT RESERVE OUT: PREEMPT AND ABORT", Lio, NoBlocks, "5f/05 ff 0000 ffffffff 00"),
        row("PERSISTENT RESERVE OUT: REGISTER AND IGNORE EXISTING KEY", Lio, NoBlocks, "5f/06 ff 0000 ffffffff 00"),
        row("PERSISTENT RESERVE OUT: REGISTER AND MOVE", Lio, NoBlocks, "5f/07 ff 0000 ffffffff 00"),
        row("EXTENDED COPY", ExtendedCopy, NoBlocks, "83/00 0000000000000000 ffffffff 00 00"),
        row("RECEIVE COPY RESULTS: COPY STATUS", CopyStatus, NoBlocks, "84/00 ff 00000000000000 ffffffff 00 00"),
        row("RECEIVE COPY RESULTS: OPERATING PARAMETERS", CopyParameters, NoBlocks, "84/03 ff 00000000000000 ffffffff 00 00"),
        row("READ(16)", Read, Sixteen, "88 1a ffffffffffffffff ffffffff 1f 00"),
        row("COMPARE AND WRITE", CompareAndWrite, Sixteen, "89 1a ffffffffffffffff 000000 ff 1f 00"),
        row("WRITE(16)", Write, Sixteen, "8a 1a ffffffffffffffff ffffffff 1f 00"),
        row("ORWRITE(16)", OrWrite, Sixteen, "8b 1a ffffffffffffffff ffffffff 1f 00"),
        row("WRITE AND VERIFY(16)", WriteAndVerify, Sixteen, "8e 12 ffffffffffffffff ffffffff 1f 00"),
        row("VERIFY(16)", Verify, Sixteen, "8f 16 ffffffffffffffff ffffffff 1f 00"),
        row("PRE-FETCH(16)", PreFetch, Sixteen, "90 02 ffffffffffffffff ffffffff 1f 00"),
        row("SYNCHRONIZE CACHE(16)", SynchronizeCache, Sixteen, "91 06 ffffffffffffffff ffffffff 1f 00"),
        row("WRITE SAME(16)", WriteSame, Sixteen, "93 09 ffffffffffffffff ffffffff 1f 00"),
        row("CLOSE ZONE", CloseZone, NoBlocks, "94/01 ffffffffffffffff 00000000 01 00"),
        row("FINISH ZONE", FinishZone, NoBlocks, "94/02 ffffffffffffffff 00000000 01 00"),
        row("OPEN ZONE", OpenZone, NoBlocks, "94/03 ffffffffffffffff 00000000 01 00"),
        row("RESET WRITE POINTER", ResetZone, NoBlocks, "94/04 ffffffffffffffff 00000000 01 00"),
        row("REPORT ZONES", ReportZones, NoBlocks, "95/00 ffffffffffffffff ffffffff bf 00"),
        row("WRITE ATOMIC(16)", WriteAtomic, Sixteen, "9c 18 ffffffffffffffff 0000 ffff 1f 00"),
        row("READ CAPACITY(16)", ReadCapacity16, NoBlocks, "9e/10 ffffffffffffffff ffffffff 01 00"),
        row("GET LBA STATUS", GetLbaStatus, NoBlocks, "9e/12 ffffffffffffffff ffffffff 00 00"),
        row("REPORT LUNS", Lio, NoBlocks, "a0 00 ff 000000 ffffffff 00 00"),
        row("REPORT TARGET PORT GROUPS", ReportPortGroups, NoBlocks, "a3/2a 00000000 ffffffff 00 00"),
        row("REPORT SUPPORTED OPERATION CODES", ReportOpcodes, NoBlocks, "a3/0c 87 ff ffff ffffffff 00 00"),
        row("READ(12)", Read, Twelve, "a8 1a ffffffff ffffffff 1f 00"),
        row("WRITE(12)", Write, Twelve, "aa 1a ffffffff ffffffff 1f 00"),
        row("WRITE AND VERIFY(12)", WriteAndVerify, Twelve, "ae 12 ffffffff ffffffff 1f 00"),
        row("VERIFY(12)", Verify, Twelve, "af 16 ffffffff ffffffff 1f 00"),
        row("READ DEFECT DATA(12)", ReadDefectData, NoBlocks, "b7 1f ffffffff ffffffff 00 00"),
        row("SET CD SPEED", SetCdSpeed, NoBlocks, "bb 03 ffff ffff 0000000000 00"),
        row("MECHANISM STATUS", MechanismStatus, NoBlocks, "bd 00000000000000 ffff 00 00"),
        row("READ CD", ReadCd, NoBlocks, "be 1c ffffffff ffffff fe 00 00"),
    ]
};
