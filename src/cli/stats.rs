//! `stats`: totals as a table, as JSON or for Prometheus, and rates as they change.

use std::fmt::Write;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::args::StatsArgs;
use super::connect::ask;
use super::output::{print_json, print_lines, print_table};
use crate::api::{Request, StatsReport, Totals, human_size};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);

pub fn show(arguments: &StatsArgs) -> Result<()> {
    let fetch = || {
        ask::<Vec<StatsReport>>(&Request::Stats {
            name: arguments.name.clone(),
        })
    };
    let (mut before, mut then) = (fetch()?, Instant::now());
    match arguments {
        StatsArgs {
            prometheus: true, ..
        } => return print_lines(prometheus(&before).lines()),
        StatsArgs {
            watch: false,
            json: true,
            ..
        } => return print_json(&before),
        StatsArgs { watch: false, .. } => {
            return print_totals(&before)
                .and_then(|()| print_lines(before.iter().filter_map(throttle_line)));
        }
        StatsArgs { json: true, .. } => print_lines([serde_json::to_string(&before)?])?,
        _ => {}
    }
    loop {
        std::thread::sleep(WATCH_INTERVAL);
        let (disks, now) = (fetch()?, Instant::now());
        if arguments.json {
            print_lines([serde_json::to_string(&disks)?])?;
        } else {
            print_rates(&disks, &before, (now - then).as_secs_f64())?;
        }
        (before, then) = (disks, now);
    }
}

pub fn human_time(microseconds: f64) -> String {
    match microseconds {
        ..10.0 => format!("{microseconds:.1}us"),
        ..1e3 => format!("{microseconds:.0}us"),
        ..1e6 => format!("{:.1}ms", microseconds / 1e3),
        _ => format!("{:.1}s", microseconds / 1e6),
    }
}

fn print_totals(disks: &[StatsReport]) -> Result<()> {
    let headings = [
        "NAME",
        ">READS",
        ">READ",
        ">WRITES",
        ">WRITTEN",
        ">DISCARDS",
        ">FLUSHES",
        ">ERRORS",
        ">P50",
        ">P99",
        ">P99.9",
        ">MEMORY",
        ">CMDS/DOORBELL",
    ];
    print_table(
        &headings,
        disks.iter().map(
            |StatsReport {
                 name, used, totals, ..
             }| {
                let latency = &totals.latency_us;
                let traffic = [
                    totals.reads.to_string(),
                    human_size(totals.bytes_read),
                    totals.writes.to_string(),
                    human_size(totals.bytes_written),
                ];
                let others =
                    [totals.discards, totals.flushes, totals.errors].map(|count| count.to_string());
                let rest = [
                    human_size(*used),
                    format!("{:.1}", totals.commands_per_doorbell),
                ];
                [
                    std::slice::from_ref(name),
                    &traffic,
                    &others,
                    &[latency.p50, latency.p99, latency.p999].map(human_time),
                    &rest,
                ]
                .concat()
            },
        ),
    )
}

fn throttle_line(disk: &StatsReport) -> Option<String> {
    let line = format!("{} is throttled: {}", disk.name, disk.throttle.as_ref()?);
    Some(match disk.over_limit {
        0 => line,
        count => format!("{line}; {count} requests ran early, at the disk's timeout"),
    })
}

fn print_rates(disks: &[StatsReport], before: &[StatsReport], seconds: f64) -> Result<()> {
    let headings = [
        "NAME",
        ">READS/s",
        ">READ/s",
        ">WRITES/s",
        ">WRITTEN/s",
        ">ERRORS/s",
        ">MEMORY",
        ">CMDS/DOORBELL",
    ];
    print_table(
        &headings,
        disks.iter().map(|disk| {
            let earlier = before.iter().find(|earlier| earlier.name == disk.name);
            let gain = |count: fn(&Totals) -> u64| {
                count(&disk.totals)
                    .saturating_sub(earlier.map_or(0, |earlier| count(&earlier.totals)))
                    as f64
            };
            let rate = |count| (gain(count) / seconds).round() as u64;
            vec![
                disk.name.clone(),
                rate(|totals| totals.reads).to_string(),
                human_size(rate(|totals| totals.bytes_read)),
                rate(|totals| totals.writes).to_string(),
                human_size(rate(|totals| totals.bytes_written)),
                rate(|totals| totals.errors).to_string(),
                human_size(disk.used),
                format!(
                    "{:.1}",
                    gain(|totals| totals.commands) / gain(|totals| totals.doorbells).max(1.0)
                ),
            ]
        }),
    )
}

/// A metric's samples for one disk, each with its further labels.
type Samples = fn(&StatsReport) -> Vec<(&'static str, f64)>;

fn prometheus(disks: &[StatsReport]) -> String {
    let metrics: [(&str, &str, &str, Samples); 8] = [
        (
            "commands_total",
            "counter",
            "Commands completed.",
            |StatsReport { totals, .. }| {
                let other = totals.commands
                    - totals.reads
                    - totals.writes
                    - totals.discards
                    - totals.flushes;
                let kinds = [
                    r#",kind="read""#,
                    r#",kind="write""#,
                    r#",kind="discard""#,
                    r#",kind="flush""#,
                    r#",kind="other""#,
                ];
                kinds
                    .into_iter()
                    .zip(
                        [
                            totals.reads,
                            totals.writes,
                            totals.discards,
                            totals.flushes,
                            other,
                        ]
                        .map(|count| count as f64),
                    )
                    .collect()
            },
        ),
        (
            "bytes_total",
            "counter",
            "Bytes that commands covered.",
            |StatsReport { totals, .. }| {
                let kinds = [r#",kind="read""#, r#",kind="write""#, r#",kind="discard""#];
                kinds
                    .into_iter()
                    .zip(
                        [
                            totals.bytes_read,
                            totals.bytes_written,
                            totals.bytes_discarded,
                        ]
                        .map(|bytes| bytes as f64),
                    )
                    .collect()
            },
        ),
        (
            "errors_total",
            "counter",
            "Reads, writes, discards and flushes that failed.",
            |disk| vec![("", disk.totals.errors as f64)],
        ),
        (
            "refused_total",
            "counter",
            "Other commands that failed.",
            |disk| vec![("", disk.totals.refused as f64)],
        ),
        ("doorbells_total", "counter", "Batches completed.", |disk| {
            vec![("", disk.totals.doorbells as f64)]
        }),
        (
            "latency_seconds",
            "summary",
            "Time from the start of a command's batch to its completion.",
            |disk| {
                let latency = &disk.totals.latency_us;
                let quantiles = [
                    r#",quantile="0.5""#,
                    r#",quantile="0.9""#,
                    r#",quantile="0.99""#,
                    r#",quantile="0.999""#,
                ];
                quantiles
                    .into_iter()
                    .zip(
                        [latency.p50, latency.p90, latency.p99, latency.p999]
                            .map(|time| time / 1e6),
                    )
                    .collect()
            },
        ),
        ("size_bytes", "gauge", "Capacity.", |disk| {
            vec![("", disk.size as f64)]
        }),
        (
            "used_bytes",
            "gauge",
            "Memory that the disk refers to.",
            |disk| vec![("", disk.used as f64)],
        ),
    ];
    let mut text = String::new();
    for (name, kind, help, samples) in metrics {
        let _ = writeln!(
            text,
            "# HELP tcmu_mem_{name} {help}\n# TYPE tcmu_mem_{name} {kind}"
        );
        for disk in disks {
            let label = disk
                .name
                .replace('\\', r"\\")
                .replace('"', "\\\"")
                .replace('\n', r"\n");
            for (labels, value) in samples(disk) {
                let _ = writeln!(text, "tcmu_mem_{name}{{disk=\"{label}\"{labels}}} {value}");
            }
        }
    }
    text
}
