//! The kinds of fault, and what each can strike.

use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::api::error::{Result, error, require};

/// A kind's name.
#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Effect {
    /// MEDIUM ERROR until the block is rewritten; needs --lba
    BadSector,
    /// CHECK CONDITION, with --sense if given
    Error,
    /// BUSY status
    Busy,
    /// That command is late by --delay; the others are not
    Delay,
    /// No answer, until an abort, `fault clear` or the disk's timeout
    Hang,
    /// GOOD status and a flipped bit
    Corrupt,
    /// GOOD status and nothing written
    LostWrite,
    /// NOT READY, to TEST UNIT READY too
    Offline,
    /// GOOD status and half of a read, with a residual
    Short,
    /// TASK SET FULL status
    QueueFull,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum On {
    Read,
    Write,
    Flush,
    Any,
}

/// A kind, with what only that kind has.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    BadSector,
    /// With its sense key, code and qualifier, unless those are the default.
    Error(Option<[u8; 3]>),
    Busy,
    Delay(Duration),
    Hang,
    Corrupt,
    LostWrite,
    Offline,
    Short,
    QueueFull,
}

/// What follows from a kind.
pub struct Traits {
    pub name: Effect,
    pub default_on: On,
    /// It strikes nothing but `default_on`, and this says why.
    pub only: Option<&'static str>,
    /// It strikes only commands that carry data.
    pub needs_data: bool,
    /// It fails the request, so a block that it strikes cannot be copied or compared either.
    pub strikes_inputs: bool,
    /// It may keep a request waiting.
    pub can_hold: bool,
    /// The graver fault strikes first, so that a slow disk still shows its bad sectors.
    pub rank: u8,
    /// What a release must know to serve a disk with such a rule, if the first one does not.
    pub feature: Option<&'static str>,
}

impl Fault {
    pub(super) fn new(
        kind: Effect,
        sense: Option<[u8; 3]>,
        delay: Option<Duration>,
    ) -> Result<Fault> {
        require!(
            kind == Effect::Delay || delay.is_none(),
            Invalid,
            "`delay` goes only with the kind delay"
        );
        require!(
            kind == Effect::Error || sense.is_none(),
            Invalid,
            "`sense` goes only with the kind error"
        );
        Ok(match kind {
            Effect::BadSector => Fault::BadSector,
            Effect::Error => Fault::Error(sense),
            Effect::Busy => Fault::Busy,
            Effect::Delay => Fault::Delay(
                delay.ok_or_else(|| error!(Invalid, "delay needs `delay`, as in `delay=10ms`"))?,
            ),
            Effect::Hang => Fault::Hang,
            Effect::Corrupt => Fault::Corrupt,
            Effect::LostWrite => Fault::LostWrite,
            Effect::Offline => Fault::Offline,
            Effect::Short => Fault::Short,
            Effect::QueueFull => Fault::QueueFull,
        })
    }

    /// NO SENSE and RECOVERED ERROR say that the command was done.
    pub fn only_reports(self) -> bool {
        matches!(self, Fault::Error(Some([0x0 | 0x1, ..])))
    }

    #[inline]
    pub fn traits(self) -> Traits {
        let fails = |name| Traits {
            name,
            default_on: On::Any,
            only: None,
            needs_data: false,
            strikes_inputs: true,
            can_hold: false,
            rank: 0,
            feature: None,
        };
        let holds = |name, rank| Traits {
            can_hold: true,
            rank,
            ..fails(name)
        };
        let distorts = |name, default_on| Traits {
            default_on,
            needs_data: true,
            strikes_inputs: false,
            rank: 2,
            ..fails(name)
        };
        match self {
            Fault::BadSector => Traits {
                default_on: On::Read,
                needs_data: true,
                ..fails(Effect::BadSector)
            },
            Fault::Error(_) => Traits {
                rank: if self.only_reports() { 3 } else { 0 },
                ..fails(Effect::Error)
            },
            Fault::Busy => holds(Effect::Busy, 0),
            Fault::Delay(_) => holds(Effect::Delay, 4),
            Fault::Hang => holds(Effect::Hang, 1),
            Fault::Corrupt => distorts(Effect::Corrupt, On::Read),
            Fault::LostWrite => Traits {
                only: Some("lost-write strikes only writes"),
                ..distorts(Effect::LostWrite, On::Write)
            },
            Fault::Offline => fails(Effect::Offline),
            Fault::Short => Traits {
                only: Some("short strikes only reads, since TCMU reports no residual for a write"),
                feature: Some("fault-short"),
                ..distorts(Effect::Short, On::Read)
            },
            Fault::QueueFull => Traits {
                feature: Some("fault-queue-full"),
                ..holds(Effect::QueueFull, 0)
            },
        }
    }

    /// Whether a manifest's feature is that of a kind.
    pub fn has_feature(feature: &str) -> bool {
        let mut kinds = Effect::value_variants()
            .iter()
            .filter_map(|&kind| Fault::new(kind, None, None).ok());
        kinds.any(|fault| fault.traits().feature == Some(feature))
    }
}
