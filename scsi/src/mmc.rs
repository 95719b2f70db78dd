//! MMC's commands, for a drive that reads a pressed disc of one session and one data track.

use crate::command::Command;
use crate::data::{counted, framed, set_be};
use crate::removable::MediaEvent;
use crate::{Sense, Unit};

const FRAME_BYTES: u64 = 2048;
/// Block 0 lies two seconds into the disc.
const PREGAP_FRAMES: u64 = 150;
const LEAD_OUT: u8 = 0xaa;
/// ADR 1, and a data track.
const DATA_TRACK: u8 = 0x14;
const CD_ROM_PROFILE: u8 = 0x08;
/// A tray that can eject and be locked.
const MECHANISM: u8 = 0x29;

/// The length of `body` in two bytes, and `body`.
fn sized(body: &[u8]) -> Vec<u8> {
    framed([0, 0], body).split_off(2)
}

/// Minutes, seconds and frames, or the latest that three bytes can tell.
fn msf(bytes: u64) -> [u8; 3] {
    let frames = bytes.div_ceil(FRAME_BYTES) + PREGAP_FRAMES;
    match u8::try_from(frames / 75 / 60) {
        Ok(minutes) => [minutes, (frames / 75 % 60) as u8, (frames % 75) as u8],
        Err(_) => [0xff, 59, 74],
    }
}

/// The capabilities and mechanical status mode page.
pub(crate) fn capabilities(locked: bool) -> Vec<u8> {
    /// 52 times an audio disc's, in kB/s. Initiators want some figure.
    const SPEED: u64 = 52 * 176;
    let mut page = vec![0; 22];
    page[..2].copy_from_slice(&[0x2a, 20]);
    page[6] = MECHANISM | u8::from(locked) << 1;
    set_be(&mut page[8..10], SPEED);
    set_be(&mut page[14..16], SPEED);
    page
}

/// READ CD gives the user data of a mode 1 sector, and nothing else of it.
pub(crate) fn check_read_cd(command: &Command) -> Result<(), Sense> {
    const USER_DATA: u8 = 0x10;
    match (command.cdb[1] >> 2, command.cdb[9]) {
        (0 | 2, USER_DATA) => Ok(()),
        (0 | 2, _) => Err(Sense::bad_cdb(9)),
        (1 | 3..=5, _) => Err(Sense::ILLEGAL_MODE_FOR_THIS_TRACK),
        _ => Err(Sense::bad_cdb(1)),
    }
}

impl Unit {
    pub(crate) fn table_of_contents(&self, command: &Command) -> Result<Vec<u8>, Sense> {
        const MSF: u8 = 0x02;

        let size = self.config.size;
        let track = |number: u8, bytes: u64| {
            let mut descriptor = vec![0, DATA_TRACK, number, 0, 0, 0, 0, 0];
            if command.cdb[1] & MSF != 0 {
                descriptor[5..].copy_from_slice(&msf(bytes));
            } else {
                set_be(&mut descriptor[4..], self.config.blocks_in(bytes));
            }
            descriptor
        };
        let point = |point: u8, [minute, second, frame]: [u8; 3]| {
            vec![1, DATA_TRACK, 0, point, 0, 0, 0, 0, minute, second, frame]
        };
        // Linux still puts the format where SFF-8020 had it, in the control byte.
        let format = match command.cdb[2] {
            0 => command.cdb[9] >> 6,
            format => format,
        };
        let descriptors = match (format, command.cdb[6]) {
            (0, 0 | 1) => vec![track(1, 0), track(LEAD_OUT, size)],
            (0, LEAD_OUT) => vec![track(LEAD_OUT, size)],
            (1, _) => vec![track(1, 0)],
            // The first track, the last track, the lead-out, and track 1.
            (2, 0 | 1) => vec![
                point(0xa0, [1, 0, 0]),
                point(0xa1, [1, 0, 0]),
                point(0xa2, msf(size)),
                point(1, msf(0)),
            ],
            (0 | 2, _) => return Err(Sense::bad_cdb(6)),
            _ => return Err(Sense::bad_cdb(2)),
        };
        Ok(sized(&[vec![1, 1], descriptors.concat()].concat()))
    }

    pub(crate) fn configuration(&self, command: &Command) -> Result<Vec<u8>, Sense> {
        const CURRENT: u8 = 0x01;
        const ALWAYS: u8 = 0x03;

        let loaded = u8::from(!self.tray.ejected);
        let [.., high, low] = self.config.block_size.to_be_bytes();
        let features: [(u8, u8, &[u8]); 6] = [
            (0x00, ALWAYS, &[0, CD_ROM_PROFILE, loaded, 0]), // the profiles
            (0x01, ALWAYS, &[0, 0, 0, 1]),                   // core: the SCSI family
            (0x02, ALWAYS, &[0; 4]),                         // morphing: events are polled
            (0x03, ALWAYS, &[MECHANISM, 0, 0, 0]),           // removable medium
            (0x10, loaded, &[0, 0, high, low, 0, 1, 1, 0]),  // random readable
            (0x1e, loaded, &[0; 4]),                         // CD read
        ];
        let first = command.field(2..4);
        let mut body = vec![0, 0, 0, CD_ROM_PROFILE * loaded];
        for (code, flags, data) in features {
            let is_wanted = match command.cdb[1] {
                0 => u64::from(code) >= first,
                1 => u64::from(code) >= first && flags & CURRENT != 0,
                2 => u64::from(code) == first,
                _ => return Err(Sense::bad_cdb(1)),
            };
            if is_wanted {
                body.extend([&[0, code, flags, data.len() as u8], data].concat());
            }
        }
        Ok(counted(&body))
    }

    pub(crate) fn tray_is_open(&self) -> bool {
        self.tray.ejected && self.settings.tray_is_open
    }

    pub(crate) fn event_status(&mut self, command: &Command) -> Result<Vec<u8>, Sense> {
        const POLLED: u8 = 0x01;
        const MEDIA: u8 = 4;
        const NO_EVENT_AVAILABLE: u8 = 0x80;

        if command.cdb[1] & POLLED == 0 {
            return Err(Sense::bad_cdb(1));
        }
        if command.cdb[4] & 1 << MEDIA == 0 {
            return Ok(sized(&[NO_EVENT_AVAILABLE, 1 << MEDIA]));
        }
        // An event is spent only once the initiator has had room for it.
        let event = match command.field(7..9) {
            0..=4 => None,
            _ => self.media_event.take().or_else(|| {
                let requested = std::mem::take(&mut self.eject_requested);
                requested.then_some(MediaEvent::EjectRequest)
            }),
        };
        let (event, present) = (event.map_or(0, |event| event as u8), !self.tray.ejected);
        Ok(sized(&[
            MEDIA,
            1 << MEDIA,
            event,
            u8::from(present) << 1 | u8::from(self.tray_is_open()),
            0,
            0,
        ]))
    }

    pub(crate) fn track_information(&self, command: &Command) -> Result<Vec<u8>, Sense> {
        match (command.cdb[1], command.field(2..6)) {
            (0, lba) => self.span(lba, 1).map(drop)?,
            // By its number, or by its session's.
            (1 | 2, 1) => {}
            _ => return Err(Sense::bad_cdb(2)),
        }
        let mut body = [0; 34];
        body[..5].copy_from_slice(&[1, 1, 0, DATA_TRACK & 0x0f, 0x01]); // mode 1
        set_be(&mut body[22..26], self.config.blocks());
        Ok(sized(&body))
    }
}

pub(crate) fn disc_information() -> Vec<u8> {
    const FINALIZED_AND_COMPLETE: u8 = 0x0e;
    let mut body = [0; 32];
    body[..6].copy_from_slice(&[FINALIZED_AND_COMPLETE, 1, 1, 1, 1, 0x20]); // unrestricted use
    body[14..22].fill(0xff); // no room for another session
    sized(&body)
}
