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
use super::fault::{Active, Faults, Runs};
use super::metadata::{Endpoint, Metadata, Phase};
use super::store::Description;
use crate::api::limits::MAX_SIZE;
use crate::api::{
    Blocks, Cut, Fault, Health, ImageOptions, Options, Result, RuleArgs, check_block_size, error,
    parse_choice, require,
};
use crate::host::{FileId, Mount, Process};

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

/// The options of `format::Options` that have fields of their own, and are features.
const OWN_FIELDS: [&str; 3] = ["persist", "format", "allow-backing"];
/// With more, blocks that are healed go to the journal.
pub const MOST_RUNS_WITHOUT_JOURNAL: usize = 32;

impl format::ActiveRule {
    fn of(active: &Active) -> Self {
        let rule = RuleArgs::from(active.rule.clone());
        format::ActiveRule {
            id: active.id,
            slot: active.slot,
            ends: active.ends,
            rule: convert!(rule => format::Rule { after, count, chance, seed, sense, delay, every, lasts; on, lba; kind: rule.kind.into() }),
            blocks: active
                .blocks
                .as_ref()
                .map(|runs| runs.iter().map(Into::into).collect()),
        }
    }

    fn restore(&self) -> Result<Active> {
        let rule = convert!(self.rule => RuleArgs { after, count, chance, seed, sense, delay, every, lasts; on, lba; kind: self.rule.kind.into() });
        let runs = |runs: &Vec<format::Blocks>| {
            let runs: Vec<Blocks> = runs.iter().map(|&run| run.into()).collect();
            Runs::of(&runs).ok_or_else(|| error!(Invalid, "rule {} makes no sense", self.id))
        };
        Ok(Active {
            id: self.id,
            slot: self.slot,
            ends: self.ends,
            rule: rule.try_into()?,
            blocks: self.blocks.as_ref().map(runs).transpose()?,
        })
    }
}

impl Manifest {
    pub fn of(metadata: &Metadata) -> Manifest {
        let (config, faults) = (&metadata.config, &metadata.faults);
        let rules = faults.rules().iter().map(format::ActiveRule::of);
        let endpoints = metadata.endpoints.iter().map(|endpoint| convert!(endpoint => format::Endpoint { transport, address;; file: endpoint.file.map(|id| id.0) }));
        let by_key = config
            .options
            .given()
            .filter(|(row, _)| row.is_feature && !OWN_FIELDS.contains(&row.key));
        let model = by_key.map(|(row, value)| (row.key.to_owned(), value));
        let image = &config.options.image;
        let self_tests = metadata
            .self_tests
            .iter()
            .map(|(test, _)| (test.code, test.passed));
        let details = metadata
            .self_tests
            .iter()
            .map(|(_, detail)| (detail.hours, detail.bad_block));
        let has_details = details.clone().any(|detail| detail != (0, None));
        let health = convert!(metadata.health => format::Health { temperature, predict_failure, fail_self_test, power_on_hours, wear;;
            self_tests: self_tests.collect(), self_test_details: details.filter(|_| has_details).collect() });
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
            nbd_listeners: Vec::new(),
            endpoints: endpoints.collect(),
            mount: metadata.mount.as_ref().map(|mount| {
                convert!(mount => format::Mount {
                    options, point, namespace;; fs: mount.fs.into(), made: mount.made.map(|id| id.0)
                })
            }),
        }
    }

    fn options(&self) -> Result<Options> {
        let image = ImageOptions {
            format: self
                .options
                .format
                .as_deref()
                .map(parse_choice)
                .transpose()?,
            allow_backing: self.options.allow_backing,
            member: None,
        };
        let mut options = convert!(self.options => Options {
            physical, limit, serial, vendor, product, read_only, rotational, allow_erase, from, persist; cache, origin;
            device: Default::default(), throttle: Default::default(), image: image
        });
        for (key, value) in &self.options.model {
            let row = Options::row(key)
                .ok_or_else(|| error!(Invalid, "no disk has the option {key:?}"))?;
            (row.set)(&mut options, Some(value)).map_err(|error| error.during(key))?;
        }
        Ok(options)
    }

    fn endpoints(&self) -> Vec<Endpoint> {
        let earlier = self.nbd_listeners.iter().map(|listener| Endpoint {
            transport: "nbd".to_owned(),
            address: match listener {
                format::Listener::Unix(path) => path.display().to_string(),
                format::Listener::Tcp(address) => address.to_string(),
            },
            file: None,
        });
        let endpoints = self.endpoints.iter().map(|endpoint| convert!(endpoint => Endpoint { transport, address;; file: endpoint.file.map(FileId) }));
        earlier.chain(endpoints).collect()
    }

    /// Refuses values that no release writes.
    pub fn metadata(&self) -> Result<Metadata> {
        let config = Config {
            name: self.name.clone(),
            size: self.size,
            block_size: check_block_size(self.block_size.into())?,
            options: self.options()?,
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
        let rules = self.faults.rules.iter().map(format::ActiveRule::restore);
        let armed = self
            .faults
            .armed
            .map(|cut| convert!(cut => Cut { seed, after;; keep: cut.keep.into() }));

        require!(
            !self.ejected && !self.locked || config.options.device.is_removable(),
            Invalid,
            "a fixed medium is neither ejected nor locked"
        );
        let healthy = format::Health::default();
        let health = self.health.as_ref().unwrap_or(&healthy);
        let self_tests = health
            .self_tests
            .iter()
            .map(|&(code, passed)| SelfTest { code, passed });
        let details = health
            .self_test_details
            .iter()
            .map(|&(hours, bad_block)| scsi::SelfTestDetail { hours, bad_block });
        let self_tests = self_tests.zip(details.chain(std::iter::repeat(Default::default())));
        Ok(Metadata {
            tray: convert!(self => Tray { ejected, locked; }),
            health: convert!(health => Health { temperature, predict_failure, fail_self_test, power_on_hours, wear; }),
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
                rules.collect::<Result<_>>()?,
                self.faults.last_id,
                armed,
                self.size / u64::from(self.block_size),
            )?,
            endpoints: self.endpoints(),
            mount: self.mount.as_ref().map(|mount| {
                convert!(mount => Mount {
                    options, point, namespace;;
                    fs: mount.fs.into(),
                    made: mount.made.map(FileId)
                })
            }),
            config,
        })
    }
}

/// Each feature that is neither an option nor a kind of fault, and whether a manifest uses it.
const FEATURES: [(&str, Uses); 8] = [
    ("padded-identity", |disk| {
        disk.options()
            .is_ok_and(|options| options.has_padded_identity())
    }),
    ("health", |disk| disk.health.is_some()),
    ("health-details", |disk| {
        disk.health.as_ref().is_some_and(|health| {
            health.power_on_hours.is_some()
                || health.wear.is_some()
                || !health.self_test_details.is_empty()
        })
    }),
    ("endpoints", |disk| !disk.endpoints.is_empty()),
    ("mount", |disk| disk.mount.is_some()),
    ("fault-every", |disk| {
        disk.faults
            .rules
            .iter()
            .any(|active| active.rule.every.is_some())
    }),
    ("fault-for", |disk| {
        disk.faults.rules.iter().any(|active| active.ends.is_some())
    }),
    ("journal", |disk| {
        let runs = disk.faults.rules.iter().flat_map(|active| &active.blocks);
        runs.map(Vec::len).sum::<usize>() > MOST_RUNS_WITHOUT_JOURNAL
    }),
];
type Uses = fn(&Manifest) -> bool;

impl Description for Manifest {
    fn knows(feature: &str) -> bool {
        FEATURES.iter().any(|(name, _)| *name == feature)
            || Fault::has_feature(feature)
            || Options::row(feature).is_some_and(|row| row.is_feature && row.key == feature)
    }

    fn requires(&self) -> Vec<&'static str> {
        let options = self.options().unwrap_or_default();
        let keys = options
            .given()
            .filter_map(|(row, _)| row.is_feature.then_some(row.key));
        let others = FEATURES
            .iter()
            .filter_map(|(name, uses)| uses(self).then_some(*name));
        let rules = self
            .faults
            .rules
            .iter()
            .filter_map(|active| active.restore().ok());
        let kinds: BTreeSet<_> = rules
            .filter_map(|active| active.rule.fault().traits().feature)
            .collect();
        keys.chain(others).chain(kinds).collect()
    }

    fn check(&self) -> Result<(), String> {
        self.metadata().map(drop).map_err(|error| error.message)
    }
}
