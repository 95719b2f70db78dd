//! `list` and `fault list`.

use anyhow::Result;

use super::connect::ask;
use super::output::{print_json, print_lines, print_table};
use crate::api::{DiskReport, Error, Request, RuleReport, human_size};

fn rows(disk: &DiskReport) -> Vec<Vec<String>> {
    let row = |name: &str, size, used, own: u64, paths: String, state: String| {
        vec![
            name.to_owned(),
            human_size(size),
            human_size(own),
            human_size(u64::saturating_sub(used, own)),
            paths,
            state,
        ]
    };
    let paths: Vec<_> = disk.paths.iter().map(|path| path.device.as_str()).collect();
    let state = match (&disk.problem, disk.faults) {
        (Some(problem), _) => format!("{}: {problem}", disk.state.replace('-', " ")),
        (None, 0) => disk.state.clone(),
        (None, _) => format!("{}, with faults", disk.state),
    };
    let state = state
        + if disk.throttle.is_some() {
            ", throttled"
        } else {
            ""
        };
    let itself = row(
        &disk.name,
        disk.size,
        disk.used,
        disk.own,
        if paths.is_empty() {
            "-".to_owned()
        } else {
            paths.join(",")
        },
        state,
    );
    let snapshots = disk.snapshots.iter().map(|taken| {
        row(
            &taken.name,
            taken.size,
            taken.used,
            taken.own,
            "-".into(),
            "snapshot".into(),
        )
    });
    [itself].into_iter().chain(snapshots).collect()
}

pub fn disks(json: bool) -> Result<()> {
    let disks: Vec<DiskReport> = ask(&Request::List)?;
    if json {
        return print_json(&disks);
    }
    print_table(
        &["NAME", ">SIZE", ">OWN", ">SHARED", "DEVICE", "STATE"],
        disks.iter().flat_map(rows),
    )
}

/// Prints the new paths of disks, or with `json` all of each disk.
pub fn paths(names: &[String], paths: Vec<String>, json: bool) -> Result<()> {
    if !json {
        return print_lines(paths);
    }
    let disks: Vec<DiskReport> = ask(&Request::List)?;
    names.iter().try_for_each(|name| {
        print_json(
            disks
                .iter()
                .find(|disk| disk.name == *name)
                .ok_or_else(|| Error::deleted(name))?,
        )
    })
}

pub fn faults(name: String, json: bool) -> Result<()> {
    let rules: Vec<RuleReport> = ask(&Request::FaultList { name })?;
    if json {
        return print_json(&rules);
    }
    let row = |rule: &RuleReport| {
        let left = rule
            .bad_blocks
            .map(|blocks| format!(" ({blocks} still bad)"))
            .unwrap_or_default();
        vec![
            rule.id.to_string(),
            rule.seen.to_string(),
            rule.hits.to_string(),
            format!("{}{left}", rule.rule),
        ]
    };
    print_table(&[">ID", ">SEEN", ">HITS", "RULE"], rules.iter().map(row))
}
