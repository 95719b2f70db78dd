//! What `list` and `stats` are told.

use anyhow::Result;

use super::entry::Entry;
use super::supervisor::Supervisor;
use crate::control::{DiskReport, SnapshotReport, StatsReport};
use crate::disk::Phase;
use crate::frontend::tcmu::identity;
use crate::host::Link;
use crate::lio::Export;

impl Entry {
    fn report(&self, all: &[Export]) -> DiskReport {
        let paths = self.paths(all);
        let state = self.disk.state();
        let (record, volume, options) = (&state.record, &state.volume, &state.record.options);
        let identity = identity(record, self.backstore.as_ref());
        let own_bytes = |tag| {
            let mut survey = crate::store::Survey::default();
            loop {
                if let Some(bytes) = volume.survey(tag, &mut survey) {
                    return bytes;
                }
            }
        };
        let (used, own) = (volume.used_bytes(), own_bytes(None));
        let link = Link(record.name.clone());
        let snapshots = volume.snapshots().iter().map(|snapshot| {
            let (used, own) = (snapshot.used_bytes(), own_bytes(Some(&snapshot.tag)));
            SnapshotReport {
                name: format!("{}@{}", record.name, snapshot.tag),
                tag: snapshot.tag.clone(),
                size: snapshot.size,
                used,
                own,
            }
        });
        let (phase, problem) = match &record.phase {
            Phase::Making | Phase::Loading => ("loading", None),
            Phase::Ready => ("ready", None),
            Phase::Off => ("off", None),
            Phase::Unusable(reason) => ("not-ready", Some(reason.clone())),
        };
        DiskReport {
            name: record.name.clone(),
            size: record.size,
            used,
            own,
            shared: used.saturating_sub(own),
            limit: options.limit,
            device: paths.first().map(|path| path.device.clone()),
            link: link
                .target()
                .map(|_| link.path().to_string_lossy().into_owned()),
            paths,
            state: phase.to_owned(),
            problem,
            block_size: record.block_size,
            physical: record.physical_block_size(),
            wwid: identity
                .naa()
                .iter()
                .fold("3".to_owned(), |text, byte| format!("{text}{byte:02x}")),
            serial: identity.serial,
            vendor: identity.vendor,
            product: identity.product,
            read_only: options.read_only,
            rotational: options.rotational,
            allow_erase: options.allow_erase,
            cache: options.cache.unwrap_or_default(),
            faults: record.faults.report(volume.counters()).len(),
            snapshots: snapshots.collect(),
        }
    }

    fn stats(&self) -> StatsReport {
        let state = self.disk.state();
        let record = &state.record;
        StatsReport {
            name: record.name.clone(),
            size: record.size,
            used: state.volume.used_bytes(),
            totals: self.disk.stats.totals(record.block_size),
        }
    }
}

impl Supervisor {
    pub fn list(&mut self) -> Vec<DiskReport> {
        // What targetcli did a moment ago should show, although its news may still be on the way.
        self.catch_up_with_kernel();
        let all = Export::all();
        self.entries
            .values()
            .map(|entry| entry.report(&all))
            .collect()
    }

    pub fn stats(&self, name: Option<&str>) -> Result<Vec<StatsReport>> {
        match name {
            Some(name) => Ok(vec![self.entry(name)?.stats()]),
            None => Ok(self.entries.values().map(Entry::stats).collect()),
        }
    }
}
