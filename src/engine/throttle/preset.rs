//! The figures of the presets. docs/speed.md names their sources.

use std::time::Duration;

use crate::api::{ByClass, Bytes, Figure, On, Preset, Spread, ThrottleOptions};

/// What a throttle keeps to: a preset's figures, with those that are given in their place.
#[derive(Default)]
pub struct Figures {
    pub iops: ByClass<u64>,
    pub bandwidth: ByClass<Bytes>,
    pub latency: ByClass<Spread>,
    pub has_head: bool,
    pub seed: u64,
}

const TURN: Duration = Duration::from_nanos(60_000_000_000 / 7200);
const MEAN_SEEK: Duration = Duration::from_micros(8200);
/// The mean square root of the distance between two random places, in a disk of length 1.
const MEAN_ROOT: f64 = 8.0 / 15.0;
const PLATTER_BYTES_A_SECOND: f64 = 175e6;

/// An arm speeds up for half of its way and brakes for the rest. Then it waits for a part of a turn.
pub fn positioning(distance: f64, turn: f64) -> Duration {
    MEAN_SEEK.mul_f64(distance.sqrt() / MEAN_ROOT) + TURN.mul_f64(turn)
}

pub fn transfer(bytes: u64) -> Duration {
    Duration::from_secs_f64(bytes as f64 / PLATTER_BYTES_A_SECOND)
}

fn pair<T: Figure>(read: T, write: T) -> ByClass<T> {
    ByClass::default()
        .with(On::Read, read)
        .with(On::Write, write)
}

fn fixed(ns: u64) -> Spread {
    Spread {
        median_ns: ns,
        p99_ns: ns,
    }
}

/// A figure for all requests replaces all of the preset's.
fn overlay<T: Figure>(preset: ByClass<T>, given: Option<ByClass<T>>) -> ByClass<T> {
    match given {
        None => preset,
        Some(given) if given.any.is_some() => given,
        Some(given) => ByClass {
            any: preset.any,
            read: given.read.or(preset.read),
            write: given.write.or(preset.write),
            flush: given.flush.or(preset.flush),
        },
    }
}

impl Figures {
    pub fn of(options: &ThrottleOptions) -> Figures {
        let preset = match options.like {
            None | Some(Preset::Hdd) => Figures::default(),
            Some(Preset::Ssd) => Figures {
                iops: pair(98_000, 88_000),
                bandwidth: pair(Bytes(560_000_000), Bytes(530_000_000)),
                latency: pair(fixed(1_000_000_000 / 13_000), fixed(1_000_000_000 / 36_000)),
                ..Figures::default()
            },
            Some(Preset::Gp3) => Figures {
                iops: ByClass::default().with(On::Any, 3000),
                bandwidth: ByClass::default().with(On::Any, Bytes(125 << 20)),
                latency: pair(fixed(1_000_000), fixed(1_000_000)),
                ..Figures::default()
            },
        };
        Figures {
            iops: overlay(preset.iops, options.iops),
            bandwidth: overlay(preset.bandwidth, options.bandwidth),
            latency: overlay(preset.latency, options.latency),
            has_head: options.like == Some(Preset::Hdd),
            seed: options.latency_seed.unwrap_or(0),
        }
    }
}
