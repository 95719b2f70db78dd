//! Taking a step against the real daemon, and looking at what it holds.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

use serde_json::Value;
use tcmu_mem::api::{
    Cut, DiskOrSnapshot, DiskReport, Frame, Health, HealthChange, Keep, Log, LogKind, NbdAddress,
    Request, SaveHeader, Transport,
};
use tcmu_mem::{Client, Disk, DiskSpec, ErrorKind, Result};

use crate::choose::SOCKETS;
use crate::model::{Bytes, FIRST_UNITS, Name, Outcome, Source, Step, UNIT, Visible};
use crate::nbd::{self, Nbd};

/// The library's disks, by the model's ids.
pub type Held = Mutex<BTreeMap<u32, Disk>>;

fn path(socket: Name) -> PathBuf {
    std::path::absolute(socket).unwrap()
}

fn url(socket: Name) -> String {
    NbdAddress::Unix(path(socket)).to_string()
}

fn expand(bytes: &[u8]) -> Vec<u8> {
    bytes
        .iter()
        .flat_map(|&byte| [byte; UNIT as usize])
        .collect()
}

fn condense(bytes: &[u8]) -> Bytes {
    let units: Bytes = bytes.iter().step_by(UNIT as usize).copied().collect();
    assert!(expand(&units) == bytes, "a unit holds a mixture");
    units
}

fn ask(client: &Client, request: Request, image: Option<&Bytes>) -> Result<()> {
    let mut connection = client.connect()?;
    let answer = connection.ask::<Value>(&request).and_then(|answer| {
        let Some(image) = image.map(|image| expand(image)) else {
            return Ok(answer);
        };
        // A daemon that stops reading has said why.
        let _ = (connection.send_frame(Frame::Bytes(0, &image)))
            .and_then(|()| connection.send_frame(Frame::End(image.len() as u64)));
        connection.receive_reply()
    });
    connection.close();
    answer.map(drop)
}

fn describe(source: &Source, owned: bool, id: u32) -> Result<(DiskSpec, Option<&Bytes>)> {
    let (kind, image) = match source {
        Source::New(kind, image) => (kind, image.as_ref()),
        Source::Clone(parent, tag, is_solid) => {
            let spec = DiskSpec::clone_of(
                &tag.map_or(parent.to_string(), |tag| format!("{parent}@{tag}")),
            )?;
            return Ok((
                spec.options(if *is_solid {
                    "rotational=no"
                } else {
                    "default"
                })?,
                None,
            ));
        }
    };
    let mut spec = match image {
        Some(image) if owned => {
            std::fs::write(format!("{id}.raw"), expand(image))?;
            DiskSpec::from_image(format!("{id}.raw")).options("format=raw")?
        }
        Some(_) => DiskSpec {
            source: tcmu_mem::api::Source::Image(None),
            ..DiskSpec::default()
        },
        None => DiskSpec::new(FIRST_UNITS as u64 * UNIT),
    };
    spec = spec.options(&format!(
        "removable={};record={};rotational={}",
        kind.removable, kind.records, kind.rotational
    ))?;
    Ok((
        if kind.volatile {
            spec.volatile_cache()
        } else {
            spec
        },
        image,
    ))
}

fn command(client: &Client, held: &Held, step: &Step) -> Result<()> {
    let what = |name: Name, tag: Option<Name>| DiskOrSnapshot {
        name: name.into(),
        tag: tag.map(Into::into),
    };
    let request = match *step {
        Step::Create {
            name,
            id,
            ref source,
            socket,
            owned,
        } => {
            let (spec, image) = describe(source, owned, id)?;
            let spec = match socket {
                Some(socket) => spec.name(name).paths(1).listen(path(socket)),
                None => spec.name(name).paths(0),
            };
            return match owned {
                true => client
                    .create(spec)
                    .map(|disk| drop(held.lock().unwrap().insert(id, disk))),
                false => ask(client, Request::Create(Box::new(spec)), image),
            };
        }
        Step::Insert(name, ref image) => {
            return ask(
                client,
                Request::Insert {
                    name: name.into(),
                    image: image.is_some(),
                },
                image.as_ref(),
            );
        }
        Step::Drop(id) => {
            let disk = held.lock().unwrap().remove(&id);
            return disk.expect("the caller has checked").remove();
        }
        Step::Delete(name, force) => Request::Delete {
            what: what(name, None),
            force,
        },
        Step::DeleteSnapshot(name, tag) => Request::Delete {
            what: what(name, Some(tag)),
            force: false,
        },
        Step::Snapshot(name, tag) => Request::Snapshot {
            name: name.into(),
            tag: tag.into(),
        },
        Step::Rollback(name, tag) => Request::Rollback {
            name: name.into(),
            tag: tag.into(),
        },
        Step::Resize(name, units) => Request::Resize {
            name: name.into(),
            size: units as u64 * UNIT,
        },
        Step::Attach(name, socket) => Request::Attach {
            name: name.into(),
            transport: Transport::NbdListener(NbdAddress::Unix(path(socket))),
        },
        Step::Detach(name, socket) => Request::Detach {
            name: name.into(),
            device: socket.map(url),
        },
        Step::Eject(name) => Request::Eject {
            name: name.into(),
            force: false,
        },
        Step::Health(name, degrees) => {
            let set = Health {
                temperature: Some(degrees),
                ..Health::default()
            };
            Request::Health {
                name: name.into(),
                change: HealthChange { set, reset: false },
            }
        }
        Step::AddFault(name) => Request::FaultAdd {
            name: name.into(),
            rule: "error --after 1000000000".parse()?,
        },
        Step::ClearFaults(name) => Request::FaultClear {
            name: name.into(),
            id: None,
        },
        Step::PowerCut(name) => Request::PowerCut {
            name: name.into(),
            cut: Cut {
                keep: Keep::None,
                seed: 0,
                after: None,
            },
        },
        Step::PowerOn(name) => Request::PowerOn {
            name: name.into(),
            force: false,
        },
        Step::Mark(name) => Request::Mark {
            name: name.into(),
            text: "m".into(),
        },
        Step::Write { .. } | Step::Flush(_) => unreachable!("they are no commands"),
    };
    ask(client, request, None)
}

pub fn take(client: &Client, held: &Held, step: &Step) -> Outcome {
    let io = |socket, command, fua, offset, data: &mut [u8]| match Nbd::connect(&path(socket))
        .and_then(|mut nbd| nbd.request(command, fua, offset, data))
    {
        Ok(true) => Outcome::Done,
        Ok(false) => Outcome::Refused,
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Outcome::Refused,
        Err(_) => Outcome::Unknown,
    };
    match *step {
        Step::Write {
            socket,
            unit,
            byte,
            fua,
        } => {
            let command = if byte == 0 { nbd::TRIM } else { nbd::WRITE };
            io(
                socket,
                command,
                fua,
                unit as u64 * UNIT,
                &mut expand(&[byte]),
            )
        }
        Step::Flush(socket) => io(socket, nbd::FLUSH, false, 0, &mut []),
        _ => match command(client, held, step) {
            Ok(()) => Outcome::Done,
            Err(error) if matches!(error.kind, ErrorKind::Disconnected | ErrorKind::NoDaemon) => {
                Outcome::Unknown
            }
            // The library has tried to start a daemon.
            Err(error) if error.message.contains("/nonexistent") => Outcome::Unknown,
            Err(_) => Outcome::Refused,
        },
    }
}

fn saved(client: &Client, name: &str, tag: Option<&str>) -> Result<Bytes> {
    let mut connection = client.connect()?;
    let header: SaveHeader = connection.ask(&Request::Save(DiskOrSnapshot {
        name: name.into(),
        tag: tag.map(Into::into),
    }))?;
    let mut image = vec![0; header.size as usize];
    while let Frame::Bytes(offset, bytes @ [_, ..]) = connection.receive_frame()? {
        image[offset as usize..][..bytes.len()].copy_from_slice(bytes);
    }
    connection.close();
    Ok(condense(&image))
}

fn look_at(client: &Client, report: &DiskReport) -> Result<Visible> {
    let name = || report.name.clone();
    assert!(
        ["ready", "off", "ejected"].contains(&&*report.state),
        "{report:?}"
    );
    let health: Health = client.ask(&Request::Health {
        name: name(),
        change: HealthChange::default(),
    })?;
    let log = report
        .options
        .record
        .then(|| client.ask::<Log>(&Request::Log { name: name() }))
        .transpose()?;
    let snapshots = report.snapshots.iter().map(|taken| {
        Ok((
            taken.tag.clone(),
            saved(client, &report.name, Some(&taken.tag))?,
        ))
    });
    let is_listed = |socket: &Name| report.paths.iter().any(|path| path.device == url(socket));
    let seen = Visible {
        bytes: saved(client, &report.name, None)?,
        snapshots: snapshots.collect::<Result<_>>()?,
        off: report.state == "off",
        ejected: report.state == "ejected",
        rotational: report.rotational,
        rules: report.faults,
        temperature: health.temperature,
        marks: log
            .iter()
            .flat_map(|log| &log.entries)
            .filter(|entry| entry.kind == LogKind::Mark)
            .count(),
        sockets: SOCKETS.into_iter().filter(is_listed).collect(),
    };
    for socket in &seen.sockets {
        let mut nbd = Nbd::connect(&path(socket))?;
        let mut bytes = vec![0; nbd.size as usize];
        let read = nbd
            .request(nbd::READ, false, 0, &mut bytes)?
            .then(|| condense(&bytes));
        assert_eq!(
            read.as_ref(),
            (!seen.off).then_some(&seen.bytes),
            "{socket} is not a path to {}",
            report.name
        );
    }
    Ok(seen)
}

/// Every disk. A socket's file exists only while a disk has it.
pub fn look(client: &Client) -> BTreeMap<String, Visible> {
    let reports: Vec<DiskReport> = client.ask(&Request::List).unwrap();
    let seen: BTreeMap<_, _> = reports
        .iter()
        .map(|report| (report.name.clone(), look_at(client, report).unwrap()))
        .collect();
    for socket in SOCKETS {
        let users = seen.values().filter(|disk| disk.sockets.contains(socket));
        assert_eq!(
            users.count(),
            usize::from(path(socket).exists()),
            "the disks that have {socket}"
        );
    }
    seen
}
