//! Between a disk's metadata and its manifest.

mod format;
#[cfg(test)]
mod format_1;
#[cfg(test)]
mod tests;

pub use format::Disk as Manifest;

use std::collections::BTreeSet;

use scsi::{SelfTest, Tray};

use super::config::Config;
use super::fault::{Active, Faults};
use super::metadata::{Metadata, Phase};
use super::store::Description;
use crate::api::limits::MAX_SIZE;
use crate::api::{
    Blocks, Cut, DeviceOptions, Effect, Health, ImageOptions, NbdAddress, Options, Result, Rule,
    check_block_size, parse_choice, require,
};
use crate::host::Process;

/// How the reason ends where the first release has stored a failure that would have passed.
const PASSING_FAILURE: &str = "; restart the daemon";

/// Builds a struct from another with the same fields: those before `;` as they are, and those after it
/// by converting what is in their `Option`.
macro_rules! convert {
    ($from:expr => $($to:ident)::+ { $($same:ident),*; $($optional:ident),* $(; $($field:ident: $value:expr),*)? }) => {
        $($to)::+ {
            $($same: $from.$same.clone(),)*
            $($optional: $from.$optional.map(Into::into),)*
            $($($field: $value,)*)?
        }
    };
}

impl From<Blocks> for format::Blocks {
    fn from(Blocks { first, last }: Blocks) -> Self {
        format::Blocks { first, last }
    }
}

impl From<format::Blocks> for Blocks {
    fn from(format::Blocks { first, last }: format::Blocks) -> Self {
        Blocks { first, last }
    }
}

fn runs<From: Copy + Into<To>, To>(runs: &Option<Vec<From>>) -> Option<Vec<To>> {
    runs.as_ref()
        .map(|runs| runs.iter().map(|&run| run.into()).collect())
}

impl Manifest {
    pub fn of(metadata: &Metadata) -> Manifest {
        let (config, faults) = (&metadata.config, &metadata.faults);
        let rules = faults.rules().iter().map(|active| format::ActiveRule {
            id: active.id,
            slot: active.slot,
            rule: convert!(active.rule => format::Rule { after, count, chance, seed, sense, delay; on, lba; kind: active.rule.kind.into() }),
            blocks: runs(&active.blocks),
        });
        let listeners = metadata.nbd_listeners.iter().map(|address| match address {
            NbdAddress::Unix(path) => format::Listener::Unix(path.clone()),
            NbdAddress::Tcp(address) => format::Listener::Tcp(*address),
        });
        let model = config.options.model.items().into_iter();
        let model = model.map(|(key, value)| (key.to_owned(), value));
        let image = config.options.image;
        let self_tests = metadata
            .self_tests
            .iter()
            .map(|test| (test.code, test.passed));
        let health = convert!(metadata.health => format::Health { temperature, predict_failure, fail_self_test;; self_tests: self_tests.collect() });
        Manifest {
            ejected: metadata.tray.ejected,
            locked: metadata.tray.locked,
            health: (health != format::Health::default()).then_some(health),
            name: config.name.clone(),
            size: config.size,
            block_size: config.block_size,
            options: convert!(config.options => format::Options { physical, limit, serial, vendor, product, read_only, rotational, allow_erase, from, persist; cache, origin; model: model.collect(), format: image.format.map(|format| format.to_string()), allow_backing: image.allow_backing }),
            own_serial: config.own_serial.clone(),
            timeout_seconds: config.timeout_seconds,
            phase: match &metadata.phase {
                Phase::Creating => format::Phase::Making,
                Phase::Loading => format::Phase::Loading,
                Phase::Ready => format::Phase::Ready,
                Phase::Off => format::Phase::Off,
                Phase::Failed(reason) => format::Phase::Unusable(reason.clone()),
            },
            has_backstore: metadata.has_backstore,
            owner: metadata
                .owner
                .map(|Process { pid, started }| format::Owner { pid, started }),
            scsi_settings: metadata.scsi_settings,
            faults: format::Faults {
                rules: rules.collect(),
                last_id: faults.last_id(),
                armed: faults.armed.map(
                    |cut| convert!(cut => format::Cut { seed, after;; keep: cut.keep.into() }),
                ),
            },
            nbd_listeners: listeners.collect(),
        }
    }

    fn model(&self) -> Result<DeviceOptions> {
        let mut model = DeviceOptions::default();
        for (key, value) in &self.options.model {
            let known = model
                .set(key, Some(value))
                .map_err(|error| error.during(key))?;
            require!(known, Invalid, "no disk has the option {key:?}");
        }
        Ok(model)
    }

    /// Refuses values that no release writes.
    pub fn metadata(&self) -> Result<Metadata> {
        let format = self.options.format.as_deref();
        let image = ImageOptions {
            format: format.map(parse_choice).transpose()?,
            allow_backing: self.options.allow_backing,
        };
        let config = Config {
            name: self.name.clone(),
            size: self.size,
            block_size: check_block_size(self.block_size.into())?,
            options: convert!(self.options => Options { physical, limit, serial, vendor, product, read_only, rotational, allow_erase, from, persist; cache, origin; model: self.model()?, image: image }),
            own_serial: self.own_serial.clone(),
            timeout_seconds: self.timeout_seconds,
        };
        config.options.validate(config.block_size)?;
        require!(
            self.size <= MAX_SIZE && self.size.is_multiple_of(self.block_size.into()),
            Invalid,
            "no disk has a size of {}",
            self.size
        );
        if self.size > 0 {
            config.options.capacity(self.size, self.block_size)?;
        }
        let rules = self.faults.rules.iter().map(|active| Active {
            id: active.id,
            slot: active.slot,
            rule: convert!(active.rule => Rule { after, count, chance, seed, sense, delay; on, lba; kind: active.rule.kind.into() }),
            blocks: runs(&active.blocks),
        });
        let armed = self
            .faults
            .armed
            .map(|cut| convert!(cut => Cut { seed, after;; keep: cut.keep.into() }));
        let listeners = self.nbd_listeners.iter().map(|listener| match listener {
            format::Listener::Unix(path) => NbdAddress::Unix(path.clone()),
            format::Listener::Tcp(address) => NbdAddress::Tcp(*address),
        });
        require!(
            !self.ejected && !self.locked || config.options.model.is_removable(),
            Invalid,
            "a fixed medium is neither ejected nor locked"
        );
        let healthy = format::Health::default();
        let health = self.health.as_ref().unwrap_or(&healthy);
        let self_tests = health
            .self_tests
            .iter()
            .map(|&(code, passed)| SelfTest { code, passed });
        Ok(Metadata {
            tray: convert!(self => Tray { ejected, locked; }),
            health: convert!(health => Health { temperature, predict_failure, fail_self_test; }),
            self_tests: self_tests.collect(),
            phase: match self.phase.clone() {
                format::Phase::Making => Phase::Creating,
                format::Phase::Loading => Phase::Loading,
                format::Phase::Ready => Phase::Ready,
                format::Phase::Off => Phase::Off,
                format::Phase::Unusable(reason) if reason.ends_with(PASSING_FAILURE) => {
                    Phase::Ready
                }
                format::Phase::Unusable(reason) => Phase::Failed(reason),
            },
            has_backstore: self.has_backstore,
            owner: self
                .owner
                .map(|format::Owner { pid, started }| Process { pid, started }),
            scsi_settings: self.scsi_settings,
            faults: Faults::restore(
                rules.collect(),
                self.faults.last_id,
                armed,
                self.size / u64::from(self.block_size),
            )?,
            nbd_listeners: listeners.collect(),
            config,
        })
    }
}

const PERSIST: &str = "persist";
const FORMAT: &str = "format";
const ALLOW_BACKING: &str = "allow-backing";
const HEALTH: &str = "health";
const PADDED_IDENTITY: &str = "padded-identity";

impl Description for Manifest {
    const FEATURES: &[&str] = &{
        const OTHERS: &[&str] = &[
            PERSIST,
            PADDED_IDENTITY,
            HEALTH,
            FORMAT,
            ALLOW_BACKING,
            Effect::Short.feature().unwrap(),
            Effect::QueueFull.feature().unwrap(),
        ];
        let mut all = [""; DeviceOptions::KEYS.len() + OTHERS.len()];
        let (keys, rest) = all.split_at_mut(DeviceOptions::KEYS.len());
        keys.copy_from_slice(DeviceOptions::KEYS);
        rest.copy_from_slice(OTHERS);
        all
    };

    fn requires(&self) -> Vec<&'static str> {
        let names = Options {
            serial: self.options.serial.clone(),
            vendor: self.options.vendor.clone(),
            product: self.options.product.clone(),
            ..Options::default()
        };
        let others = [
            (PERSIST, self.options.persist),
            (PADDED_IDENTITY, names.has_padded_identity()),
            (HEALTH, self.health.is_some()),
            (FORMAT, self.options.format.is_some()),
            (ALLOW_BACKING, self.options.allow_backing),
        ];
        let keys = DeviceOptions::KEYS
            .iter()
            .map(|&key| (key, self.options.model.contains_key(key)));
        let rules = self.faults.rules.iter();
        let kinds: BTreeSet<_> = rules
            .filter_map(|active| Effect::from(active.rule.kind).feature())
            .collect();
        keys.chain(others)
            .filter_map(|(feature, used)| used.then_some(feature))
            .chain(kinds)
            .collect()
    }

    fn check(&self) -> Result<(), String> {
        self.metadata().map(drop).map_err(|error| error.message)
    }
}
