//! `log`, `mark` and `diff`, and the point that `--at` and `--drop` name.

use anyhow::Result;

use super::args::PointArgs;
use super::connect::ask;
use super::output::{print_json, print_table, warn};
use super::status::BadUsage;
use crate::api::{
    Difference, DiskOrSnapshot, Log, LogEntry, LogKind, Point, Request, error, refuse,
};

fn fetch(name: &str) -> Result<Log> {
    ask(&Request::Log {
        name: name.to_owned(),
    })
}

pub fn kind_name(kind: LogKind) -> String {
    format!("{kind:?}").to_lowercase()
}

fn row(entry: &LogEntry) -> Vec<String> {
    let number = |value: u64| {
        if entry.changes_data() {
            value.to_string()
        } else {
            "-".to_owned()
        }
    };
    let note = match (&entry.text, entry.covers) {
        (Some(text), _) => text.clone(),
        (_, Some(last)) if last + 1 < entry.number => format!("covers up to {last}"),
        _ if entry.atomic => "atomic".to_owned(),
        _ if entry.fua => "FUA".to_owned(),
        _ => String::new(),
    };
    vec![
        entry.number.to_string(),
        kind_name(entry.kind),
        number(entry.offset),
        number(entry.length),
        note,
    ]
}

pub fn show(name: &str, json: bool) -> Result<()> {
    let log = fetch(name)?;
    if log.was_full {
        warn(
            "the disk has refused requests for want of room; they changed nothing, and are not in the log",
        );
    }
    if json {
        return print_json(&log.entries);
    }
    print_table(
        &[">N", "KIND", ">OFFSET", ">BYTES", "NOTE"],
        log.entries.iter().map(row),
    )
}

pub fn mark(text: String, disk: Option<String>) -> Result<()> {
    let name = disk.or_else(|| std::env::var("DISK_NAME").ok()).ok_or_else(|| {
        BadUsage(error!(Invalid, "there is no disk to mark; run this inside 'crash --run' or 'run --record', or give --disk"))
    })?;
    if crate::crash::send_mark(&name, &text)? {
        return Ok(());
    }
    ask(&Request::Mark { name, text })
}

pub fn diff(one: DiskOrSnapshot, other: DiskOrSnapshot, json: bool) -> Result<()> {
    let ranges: Vec<Difference> = ask(&Request::Diff { one, other })?;
    if json {
        return print_json(&ranges);
    }
    let row = |range: &Difference| vec![range.offset.to_string(), range.length.to_string()];
    print_table(&[">OFFSET", ">BYTES"], ranges.iter().map(row))
}

impl PointArgs {
    /// None without `--at`. A number is an entry's, even if a mark has that text.
    pub fn find(&self, disk: &str) -> Result<Option<Point>> {
        let Some(text) = &self.at else {
            return Ok(None);
        };
        let at = match text.parse() {
            Ok(number) => number,
            Err(_) => {
                let mut marks = fetch(disk)?.entries;
                marks.retain(|entry| entry.text.as_ref() == Some(text));
                match &marks[..] {
                    [mark] => mark.number,
                    [] => refuse!(
                        NotFound,
                        "the log has no mark {text:?}; 'tcmu-mem log' lists its entries"
                    ),
                    [first, second, ..] => refuse!(
                        Invalid,
                        "entries {} and {} are both the mark {text:?}; give a number",
                        first.number,
                        second.number
                    ),
                }
            }
        };
        Ok(Some(Point {
            at,
            lost: self.lost.clone(),
        }))
    }
}
