//! Fixed newstyle negotiation.

use std::io::{self, Read, Write};

use byteorder::{BigEndian, ReadBytesExt};

use super::transmission::Terms;
use super::wire::{ALLOCATION_CONTEXT, Limits, transmission_flags};
use crate::engine::{Config, PAGE_SIZE};

const OPTION_MAGIC: &[u8; 8] = b"IHAVEOPT";
const REPLY_MAGIC: u64 = 0x0003_E889_0455_65A9;
const FIXED_NEWSTYLE: u16 = 1;
const NO_ZEROES: u16 = 2;
const MAX_OPTION_LEN: u32 = 64 << 10;
/// No client needs as many, and one that never finishes must not keep its place.
const MAX_OPTIONS: usize = 100;
const ALLOCATION: &[u8] = b"base:allocation";

mod option {
    pub const EXPORT_NAME: u32 = 1;
    pub const ABORT: u32 = 2;
    pub const LIST: u32 = 3;
    pub const INFO: u32 = 6;
    pub const GO: u32 = 7;
    pub const STRUCTURED_REPLY: u32 = 8;
    pub const LIST_META_CONTEXT: u32 = 9;
    pub const SET_META_CONTEXT: u32 = 10;
}

mod reply {
    pub const ACK: u32 = 1;
    pub const SERVER: u32 = 2;
    pub const INFO: u32 = 3;
    pub const META_CONTEXT: u32 = 4;
    pub const UNSUPPORTED: u32 = 1 << 31 | 1;
    pub const INVALID: u32 = 1 << 31 | 3;
    pub const UNKNOWN_EXPORT: u32 = 1 << 31 | 6;

    pub const INFO_EXPORT: [u8; 2] = [0, 0];
    pub const INFO_BLOCK_SIZE: [u8; 2] = [0, 3];
}

/// The replies that come before the acknowledgement, or the error in its place.
type Answer = Result<Vec<(u32, Vec<u8>)>, u32>;

/// Takes a string that has its length in front.
fn take_string<'a>(data: &mut &'a [u8]) -> Result<&'a [u8], u32> {
    let len = data.read_u32::<BigEndian>().map_err(|_| reply::INVALID)?;
    data.split_off(..len as usize).ok_or(reply::INVALID)
}

struct Negotiation<'a> {
    config: &'a Config,
    terms: Terms,
}

impl Negotiation<'_> {
    /// The disk is the default export, and goes by its own name too.
    fn check_name(&self, name: &[u8]) -> Result<(), u32> {
        if name.is_empty() || name == self.config.name.as_bytes() {
            Ok(())
        } else {
            Err(reply::UNKNOWN_EXPORT)
        }
    }

    fn size_and_flags(&self) -> Vec<u8> {
        [
            &self.config.size.to_be_bytes()[..],
            &transmission_flags(self.config, true).to_be_bytes(),
        ]
        .concat()
    }

    fn describe(&self, mut data: &[u8]) -> Answer {
        let name = take_string(&mut data)?;
        if data
            .read_u16::<BigEndian>()
            .ok()
            .is_none_or(|wishes| data.len() != 2 * usize::from(wishes))
        {
            return Err(reply::INVALID);
        }
        self.check_name(name)?;
        let (options, most) = (&self.config.options, Limits::of(self.config).max_transfer);
        let stated = options
            .device
            .io_min
            .map(|size| size as u32)
            .or(options.physical);
        let preferred = stated.unwrap_or(PAGE_SIZE as u32).min(1 << most.ilog2());
        let sizes = [1, preferred, most].map(u32::to_be_bytes).concat();
        Ok(vec![
            (
                reply::INFO,
                [&reply::INFO_EXPORT[..], &self.size_and_flags()].concat(),
            ),
            (reply::INFO, [&reply::INFO_BLOCK_SIZE[..], &sizes].concat()),
        ])
    }

    fn contexts(&mut self, mut data: &[u8], set: bool) -> Answer {
        self.terms.allocation &= !set;
        let name = take_string(&mut data)?;
        let count = data.read_u32::<BigEndian>().map_err(|_| reply::INVALID)?;
        let mut wanted = count == 0 && !set;
        for _ in 0..count {
            let query = take_string(&mut data)?;
            wanted |= query == ALLOCATION || query == b"base:" && !set;
        }
        if !data.is_empty() || set && !self.terms.structured {
            return Err(reply::INVALID);
        }
        self.check_name(name)?;
        self.terms.allocation |= set && wanted;
        let id = if set { ALLOCATION_CONTEXT } else { 0 };
        Ok(wanted
            .then(|| {
                (
                    reply::META_CONTEXT,
                    [&id.to_be_bytes(), ALLOCATION].concat(),
                )
            })
            .into_iter()
            .collect())
    }

    fn answer(&mut self, option: u32, data: &[u8]) -> Answer {
        match option {
            option::LIST | option::STRUCTURED_REPLY if !data.is_empty() => Err(reply::INVALID),
            option::LIST => {
                let name = self.config.name.as_bytes();
                Ok(vec![(
                    reply::SERVER,
                    [&(name.len() as u32).to_be_bytes(), name].concat(),
                )])
            }
            option::STRUCTURED_REPLY => {
                self.terms.structured = true;
                Ok(Vec::new())
            }
            option::ABORT => Ok(Vec::new()),
            option::INFO | option::GO => self.describe(data),
            option::LIST_META_CONTEXT | option::SET_META_CONTEXT => {
                self.contexts(data, option == option::SET_META_CONTEXT)
            }
            _ => Err(reply::UNSUPPORTED),
        }
    }
}

/// None if the client leaves, or has to be left.
pub fn negotiate(stream: &mut (impl Read + Write), config: &Config) -> io::Result<Option<Terms>> {
    stream.write_all(
        &[
            b"NBDMAGIC",
            &OPTION_MAGIC[..],
            &(FIXED_NEWSTYLE | NO_ZEROES).to_be_bytes(),
        ]
        .concat(),
    )?;
    let client_flags = stream.read_u32::<BigEndian>()?;
    if client_flags & !u32::from(FIXED_NEWSTYLE | NO_ZEROES) != 0 {
        return Ok(None);
    }
    let mut negotiation = Negotiation {
        config,
        terms: Terms::default(),
    };
    for _ in 0..MAX_OPTIONS {
        let magic = stream.read_u64::<BigEndian>()?.to_be_bytes();
        let (option, len) = (
            stream.read_u32::<BigEndian>()?,
            stream.read_u32::<BigEndian>()?,
        );
        if &magic != OPTION_MAGIC || len > MAX_OPTION_LEN {
            break;
        }
        let mut data = vec![0; len as usize];
        stream.read_exact(&mut data)?;
        if option == option::EXPORT_NAME {
            // This oldest option has no way to refuse but to hang up.
            if negotiation.check_name(&data).is_err() {
                break;
            }
            let padding = if client_flags & u32::from(NO_ZEROES) == 0 {
                124
            } else {
                0
            };
            stream.write_all(&[negotiation.size_and_flags(), vec![0; padding]].concat())?;
            return Ok(Some(negotiation.terms));
        }
        let answer = negotiation.answer(option, &data);
        let last = (
            answer.as_ref().err().copied().unwrap_or(reply::ACK),
            Vec::new(),
        );
        for (kind, payload) in answer.iter().flatten().chain([&last]) {
            stream.write_all(
                &[
                    &REPLY_MAGIC.to_be_bytes()[..],
                    &[option, *kind, payload.len() as u32]
                        .map(u32::to_be_bytes)
                        .concat(),
                    payload,
                ]
                .concat(),
            )?;
        }
        match option {
            option::GO if answer.is_ok() => return Ok(Some(negotiation.terms)),
            option::ABORT => break,
            _ => {}
        }
    }
    Ok(None)
}
