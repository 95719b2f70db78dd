//! FORMAT UNIT and SANITIZE. Each ends before it answers, with IMMED too.

use crate::command::Command;
use crate::data::{be, is_zero, receive};
use crate::{DataOut, Sense, Store, Unit};

impl Unit {
    /// Repeats `pattern` from the start of every block, durably. Returns the count of blocks.
    pub(crate) fn erase(&self, pattern: &[u8], store: &mut impl Store) -> Result<u64, Sense> {
        let block_size = self.config.block_size as usize;
        let block: Vec<u8> = pattern.iter().copied().cycle().take(block_size).collect();
        self.fill(self.span(0, self.config.blocks())?, &block, store)?;
        store.flush()?;
        Ok(self.config.blocks())
    }

    pub(crate) fn check_format(
        &self,
        command: &Command,
        data: &mut dyn DataOut,
    ) -> Result<(), Sense> {
        const LONGLIST: u8 = 0x20;
        const FMTDATA: u8 = 0x10;
        const FOV: u8 = 0x80;
        /// DPRY, DCRT and STPF, which are about defects, and need FOV.
        const DEFECT_OPTIONS: u8 = 0x70;
        const PATTERN_FOLLOWS: u8 = 0x08;

        if command.cdb[1] & FMTDATA != 0 {
            let header = receive(data, if command.cdb[1] & LONGLIST != 0 { 8 } else { 4 })?;
            let options = header[1];
            if header[0] != 0 {
                return Err(Sense::bad_parameter(0)); // protection
            }
            if options & PATTERN_FOLLOWS != 0 || options & FOV == 0 && options & DEFECT_OPTIONS != 0
            {
                return Err(Sense::bad_parameter(1));
            }
            if !is_zero(&header[2..]) {
                return Err(Sense::bad_parameter(2)); // a defect list
            }
        }
        Ok(())
    }

    /// The pattern of SANITIZE with OVERWRITE: that of its last pass, since no other can be seen.
    pub(crate) fn check_overwrite(
        &self,
        command: &Command,
        data: &mut dyn DataOut,
    ) -> Result<Vec<u8>, Sense> {
        const INVERT: u8 = 0x80;
        const TEST: u8 = 0x60;

        let len = command.field(7..9);
        if !(5..=u64::from(self.config.block_size) + 4).contains(&len) {
            return Err(Sense::bad_cdb(7));
        }
        let mut list = receive(data, len)?;
        let (header, rest) = list.split_at_mut(4);
        let passes = header[0] & 0x1f;
        if passes == 0 || header[0] & TEST != 0 {
            return Err(Sense::bad_parameter(0));
        }
        let pattern = rest
            .get_mut(..be(&header[2..]) as usize)
            .filter(|pattern| !pattern.is_empty())
            .ok_or(Sense::bad_parameter(2))?;
        if header[0] & INVERT != 0 && passes % 2 == 0 {
            pattern.iter_mut().for_each(|byte| *byte = !*byte);
        }
        Ok(pattern.to_vec())
    }
}
