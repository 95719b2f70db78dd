//! MODE SENSE, MODE SELECT and the pages that they share.

use crate::command::Command;
use crate::data::{be, framed, is_zero, receive, set_be};
use crate::model::Profile;
use crate::settings::Modes;
use crate::{DataOut, Sense, Store, Unit, mmc};

const CACHING: u8 = 0x08;
const CONTROL: u8 = 0x0a;
const EXCEPTIONS: u8 = 0x1c;
const ALL_PAGES: u8 = 0x3f;
const ALL_SUBPAGES: u8 = 0xff;

/// A page's first byte has this when a subpage code follows.
const SPF: u8 = 0x40;
const WCE: u8 = 0x04;
const D_SENSE: u8 = 0x04;
const GLTSD: u8 = 0x02;
const SWP: u8 = 0x08;
const DEXCPT: u8 = 0x08;
const EWASC: u8 = 0x10;

/// The page code, the subpage code and the header's length.
fn address(page: &[u8]) -> (u8, u8, usize) {
    if page[0] & SPF == 0 {
        (page[0] & 0x3f, 0, 2)
    } else {
        (page[0] & 0x3f, page[1], 4)
    }
}

fn pages(unit: &Unit, modes: Modes) -> Vec<Vec<u8>> {
    let config = &unit.config;
    let blank = |code: u8, len: u8| [vec![code, len], vec![0; len.into()]].concat();
    let bit = |on: bool, bit: u8| if on { bit } else { 0 };

    let error_recovery = blank(0x01, 10);

    let mut caching = blank(CACHING, 18);
    caching[2] = bit(config.write_cache && !modes.write_through, WCE);
    caching[12] = 0x20; // DRA: no read-ahead

    let mut control = blank(CONTROL, 10);
    control[2] = bit(!(config.model.smart && modes.saves_logs), GLTSD)
        | bit(modes.descriptor_sense, D_SENSE);
    control[3] = 0x10; // commands may be reordered
    control[4] = bit(modes.write_protect, SWP);
    control[5] = bit(config.behind_lio, 0x40); // TAS, as LIO does by default
    control[8..10].fill(0xff); // BUSY may last any time

    if config.is_cdrom() {
        return vec![error_recovery, control, mmc::capabilities(unit.tray.locked)];
    }

    let (mut exceptions, smart) = (blank(EXCEPTIONS, 10), config.model.smart);
    exceptions[2] =
        bit(!smart || modes.no_prediction, DEXCPT) | bit(smart && modes.warnings, EWASC);
    exceptions[3] = bit(smart, 6); // MRIE: only on request

    let mut pages = vec![error_recovery, caching, control, exceptions];
    if config.thin {
        // Logical block provisioning, with no threshold armed.
        pages.push(framed([SPF | EXCEPTIONS, 0x02], &[0; 12]));
    }
    pages
}

/// The pages with a one for each bit that some setting moves.
fn changeable_pages(unit: &Unit) -> Vec<Vec<u8>> {
    let mut masks = pages(unit, Modes::default());
    for (mask, moved) in masks
        .iter_mut()
        .zip(pages(unit, Modes::from_bits(u32::MAX)))
    {
        let (.., header_len) = address(mask);
        mask.iter_mut()
            .zip(moved)
            .skip(header_len)
            .for_each(|(default, moved)| *default ^= moved);
    }
    masks
}

fn block_descriptor(config: &Profile, long: bool) -> Vec<u8> {
    let (count, size) = if long { (0..8, 12..16) } else { (0..4, 5..8) };
    let mut descriptor = vec![0; size.end];
    set_be(&mut descriptor[count], config.blocks());
    set_be(&mut descriptor[size], config.block_size.into());
    descriptor
}

impl Unit {
    pub(crate) fn mode_sense(&self, command: &Command) -> Result<Vec<u8>, Sense> {
        const DBD: u8 = 0x08;
        const LLBAA: u8 = 0x10;
        const DPOFUA: u8 = 0x10;
        const SAVEABLE: u8 = 0x80;

        let [_, flags, control_and_code, subcode, ..] = command.cdb;
        let code = control_and_code & 0x3f;
        let mut pages = match control_and_code >> 6 {
            0 => pages(self, self.settings.current),
            1 => changeable_pages(self),
            2 => pages(self, Modes::default()),
            _ => pages(self, self.settings.saved),
        };
        pages.retain(|page| code == ALL_PAGES || address(page).0 == code);
        if pages.is_empty() {
            return Err(Sense::bad_cdb(2));
        }
        pages.retain(|page| subcode == ALL_SUBPAGES || address(page).1 == subcode);
        if pages.is_empty() || code == ALL_PAGES && !matches!(subcode, 0 | ALL_SUBPAGES) {
            return Err(Sense::bad_cdb(3));
        }

        pages.iter_mut().for_each(|page| page[0] |= SAVEABLE);

        // MMC has neither a block descriptor nor a device-specific byte.
        let is_disk = !self.config.is_cdrom();
        let long = is_disk && flags & (DBD | LLBAA) == LLBAA;
        let descriptor = if is_disk && flags & DBD == 0 {
            block_descriptor(&self.config, long)
        } else {
            vec![]
        };
        let device = (u8::from(self.is_write_protected()) << 7 | DPOFUA) * u8::from(is_disk);
        let (header, length_len) = if command.is_short() {
            (vec![0, 0, device, descriptor.len() as u8], 1)
        } else {
            (
                vec![0, 0, 0, device, long.into(), 0, 0, descriptor.len() as u8],
                2,
            )
        };
        let mut reply = [header, descriptor, pages.concat()].concat();
        let len = reply.len() - length_len;
        set_be(&mut reply[..length_len], len as u64);
        Ok(reply)
    }

    /// Applies the whole list or none of it.
    pub(crate) fn mode_select(
        &mut self,
        command: &Command,
        data: &mut dyn DataOut,
        store: &mut impl Store,
    ) -> Result<(), Sense> {
        const PAGE_FORMAT: u8 = 0x10;
        const SAVE_PAGES: u8 = 0x01;

        let list = receive(
            data,
            command.field(if command.is_short() { 4..5 } else { 7..9 }),
        )?;
        // Not even a save: a command without data may come from a fenced initiator.
        if list.is_empty() {
            return Ok(());
        }
        let mut at = self.check_header(&list, command.is_short())?;
        if at < list.len() && command.cdb[1] & PAGE_FORMAT == 0 {
            return Err(Sense::bad_cdb(1));
        }
        let mut modes = self.settings.current;
        while at < list.len() {
            let page = self.check_page(&list, at)?;
            match address(page).0 {
                CACHING => modes.write_through = self.config.write_cache && page[2] & WCE == 0,
                CONTROL => {
                    modes.descriptor_sense = page[2] & D_SENSE != 0;
                    modes.saves_logs = page[2] & GLTSD == 0;
                    modes.write_protect = page[4] & SWP != 0;
                }
                EXCEPTIONS if self.config.model.smart && page[0] & SPF == 0 => {
                    modes.no_prediction = page[2] & DEXCPT != 0;
                    modes.warnings = page[2] & EWASC != 0;
                }
                _ => {}
            }
            at += page.len();
        }
        // Cached writes reach the medium before the cache goes or the medium is protected.
        if modes.write_through && !self.settings.current.write_through
            || modes.write_protect && !self.settings.current.write_protect
        {
            store.flush()?;
        }
        self.settings.current = modes;
        if command.cdb[1] & SAVE_PAGES != 0 {
            self.settings.saved = modes;
        }
        Ok(())
    }

    /// Accepts a header whose block descriptor, if any, keeps the geometry. Returns where pages start.
    fn check_header(&self, list: &[u8], short: bool) -> Result<usize, Sense> {
        let (start, long, len) = match *list {
            [_, _, _, len, ..] if short => (4, false, len.into()),
            [_, _, _, _, flags, _, high, low, ..] => (8, flags & 1 != 0, be(&[high, low]) as usize),
            _ => return Err(Sense::PARAMETER_LIST_LENGTH_ERROR),
        };
        let sent = list
            .get(start..start + len)
            .ok_or(Sense::PARAMETER_LIST_LENGTH_ERROR)?;
        let current = block_descriptor(&self.config, long);
        // The first half is the block count, where zero means no change.
        let half = current.len() / 2;
        let unchanged = sent.is_empty()
            || sent == current
            || len == current.len() && is_zero(&sent[..half]) && sent[half..] == current[half..];
        if unchanged {
            Ok(start + len)
        } else {
            Err(Sense::bad_parameter(start))
        }
    }

    /// The page at `at`, if it is one of ours and differs only in changeable bits.
    fn check_page<'a>(&self, list: &'a [u8], at: usize) -> Result<&'a [u8], Sense> {
        let rest = &list[at..];
        if rest.len() < 2 {
            return Err(Sense::PARAMETER_LIST_LENGTH_ERROR);
        }
        let (current, mask) = pages(self, self.settings.current)
            .into_iter()
            .zip(changeable_pages(self))
            .find(|(page, _)| address(page) == address(rest))
            .ok_or(Sense::bad_parameter(at))?;
        // Byte 0 has matched but for PS, which initiators often echo.
        let (.., header_len) = address(rest);
        let free_bits = |i: usize| if i < header_len { 0 } else { mask[i] };
        let differs = |&i: &usize| (rest[i] ^ current[i]) & !free_bits(i) != 0;
        if let Some(byte) = (1..current.len().min(rest.len())).find(differs) {
            return Err(Sense::bad_parameter(at + byte));
        }
        rest.get(..current.len())
            .ok_or(Sense::PARAMETER_LIST_LENGTH_ERROR)
    }
}
