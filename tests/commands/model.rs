//! What each command does to the disks, as the manual describes it.

use std::collections::{BTreeMap, BTreeSet};

/// A byte of the model stands for so many of a disk: half a page, so that writes share pages.
pub const UNIT: u64 = 2048;
pub const FIRST_UNITS: usize = 8;

pub type Name = &'static str;
pub type Bytes = Vec<u8>;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Kind {
    pub volatile: bool,
    pub removable: bool,
    pub records: bool,
    pub rotational: bool,
}

#[derive(Debug, Clone)]
pub enum Source {
    New(Kind, Option<Bytes>),
    /// The last says whether it turns `rotational` off.
    Clone(Name, Option<Name>, bool),
}

#[derive(Debug, Clone)]
pub enum Step {
    /// With `owned`, through the library, whose `Disk` is kept under the id.
    Create {
        name: Name,
        id: u32,
        source: Source,
        socket: Option<Name>,
        owned: bool,
    },
    Drop(u32),
    Delete(Name, bool),
    DeleteSnapshot(Name, Name),
    Snapshot(Name, Name),
    Rollback(Name, Name),
    Resize(Name, usize),
    Attach(Name, Name),
    Detach(Name, Option<Name>),
    Eject(Name),
    Insert(Name, Option<Bytes>),
    Health(Name, u8),
    AddFault(Name),
    ClearFaults(Name),
    PowerCut(Name),
    PowerOn(Name),
    Mark(Name),
    /// A byte of 0 is a discard.
    Write {
        socket: Name,
        unit: usize,
        byte: u8,
        fua: bool,
    },
    Flush(Name),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Outcome {
    Done,
    Refused,
    /// The answer never came.
    Unknown,
}

/// What commands and clients can see of a disk.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Visible {
    pub bytes: Bytes,
    pub snapshots: BTreeMap<String, Bytes>,
    pub off: bool,
    pub ejected: bool,
    pub rotational: bool,
    pub rules: usize,
    pub temperature: Option<u8>,
    pub marks: usize,
    pub sockets: BTreeSet<Name>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Disk {
    pub seen: Visible,
    pub kind: Kind,
    pub id: u32,
    pub pool: u32,
    pub owned: bool,
    /// Listeners whose files have been removed.
    pub orphans: usize,
    flushed: Bytes,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct World(pub BTreeMap<Name, Disk>);

fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}

impl Disk {
    fn replace(&mut self, bytes: Bytes) {
        self.flushed.clone_from(&bytes);
        self.seen.bytes = bytes;
    }

    fn flush(&mut self) {
        self.replace(self.seen.bytes.clone());
    }

    fn apply(&mut self, step: &Step) -> Option<()> {
        let (seen, kind) = (&mut self.seen, self.kind);
        match step {
            Step::DeleteSnapshot(_, tag) => drop(seen.snapshots.remove(*tag)?),
            Step::Snapshot(_, tag) => require(
                seen.snapshots
                    .insert(tag.to_string(), seen.bytes.clone())
                    .is_none(),
            )?,
            Step::Rollback(_, tag) => {
                let mut bytes = seen.snapshots.get(*tag)?.clone();
                require(!kind.records && bytes.len() <= seen.bytes.len())?;
                bytes.resize(seen.bytes.len(), 0);
                self.replace(bytes);
            }
            Step::Resize(_, units) => {
                require(*units >= seen.bytes.len())?;
                seen.bytes.resize(*units, 0);
                self.flushed.resize(*units, 0);
            }
            Step::Attach(_, socket) => require(!kind.removable && seen.sockets.insert(socket))?,
            Step::Detach(_, Some(socket)) => require(seen.sockets.remove(socket))?,
            Step::Detach(_, None) => (seen.sockets, self.orphans) = Default::default(),
            Step::Eject(_) => {
                require(kind.removable)?;
                seen.ejected = true;
                self.flush();
            }
            Step::Insert(_, image) => {
                require(kind.removable && (image.is_none() || seen.ejected && !seen.off))?;
                seen.ejected = false;
                image.iter().for_each(|image| self.replace(image.clone()));
            }
            Step::Health(_, degrees) => seen.temperature = Some(*degrees),
            Step::AddFault(_) => seen.rules += 1,
            Step::ClearFaults(_) => seen.rules = 0,
            Step::PowerCut(_) => {
                require(kind.volatile && !kind.records)?;
                (seen.off, seen.bytes) = (true, self.flushed.clone());
            }
            Step::PowerOn(_) => seen.off = false,
            Step::Mark(_) => seen.marks += require(kind.records).map(|()| 1)?,
            Step::Write {
                unit, byte, fua, ..
            } => {
                require(!seen.off)?;
                seen.bytes[*unit] = *byte;
                if *fua {
                    self.flushed[*unit] = *byte;
                }
            }
            Step::Flush(_) => require(!seen.off).map(|()| self.flush())?,
            Step::Create { .. } | Step::Drop(_) | Step::Delete(..) => {
                unreachable!("they are the world's")
            }
        }
        Some(())
    }
}

impl World {
    pub fn behind(&self, socket: Name) -> Option<Name> {
        self.0
            .iter()
            .find_map(|(name, disk)| disk.seen.sockets.contains(socket).then_some(*name))
    }

    /// The disk that a step is for, if there is one.
    fn subject(&self, step: &Step) -> Option<Name> {
        use Step::*;
        match *step {
            Drop(id) => self
                .0
                .iter()
                .find_map(|(name, disk)| (disk.id == id).then_some(*name)),
            Write { socket, .. } | Flush(socket) => self.behind(socket),
            Create { name, .. }
            | Delete(name, _)
            | DeleteSnapshot(name, _)
            | Snapshot(name, _)
            | Rollback(name, _)
            | Resize(name, _)
            | Attach(name, _)
            | Detach(name, _)
            | Eject(name)
            | Insert(name, _)
            | Health(name, _)
            | AddFault(name)
            | ClearFaults(name)
            | PowerCut(name)
            | PowerOn(name)
            | Mark(name) => Some(name),
        }
    }

    /// The disks and sockets that a step names, and the disk behind its socket: to try a socket is to be its client.
    fn names(&self, step: &Step) -> BTreeSet<Name> {
        let (parent, socket) = match *step {
            Step::Create {
                source: Source::Clone(parent, ..),
                socket,
                ..
            } => (Some(parent), socket),
            Step::Create { socket, .. } => (None, socket),
            Step::Attach(_, socket) | Step::Write { socket, .. } | Step::Flush(socket) => {
                (None, Some(socket))
            }
            _ => (None, None),
        };
        let behind = socket.and_then(|socket| self.behind(socket));
        [self.subject(step), parent, socket, behind]
            .into_iter()
            .flatten()
            .collect()
    }

    fn new_disk(&self, id: u32, source: &Source) -> Option<Disk> {
        let (kind, pool, bytes) = match source {
            Source::New(kind, image) => (*kind, id, image.clone().unwrap_or(vec![0; FIRST_UNITS])),
            Source::Clone(parent, tag, is_solid) => {
                let Disk {
                    seen, kind, pool, ..
                } = self.0.get(parent)?;
                let bytes = tag.map_or(Some(&seen.bytes), |tag| seen.snapshots.get(tag))?;
                (
                    Kind {
                        records: false,
                        rotational: kind.rotational && !is_solid,
                        ..*kind
                    },
                    *pool,
                    bytes.clone(),
                )
            }
        };
        let mut disk = Disk {
            kind,
            id,
            pool,
            ..Disk::default()
        };
        disk.seen.rotational = kind.rotational;
        disk.replace(bytes);
        Some(disk)
    }

    /// None if the step is refused.
    fn after(&self, step: &Step) -> Option<World> {
        let (mut next, name) = (self.clone(), self.subject(step)?);
        match step {
            Step::Create {
                id,
                source,
                socket,
                owned,
                ..
            } => {
                require(
                    next.0
                        .insert(
                            name,
                            Disk {
                                owned: *owned,
                                ..self.new_disk(*id, source)?
                            },
                        )
                        .is_none(),
                )?;
                return socket.map_or(Some(next.clone()), |socket| {
                    next.after(&Step::Attach(name, socket))
                });
            }
            Step::Drop(_) | Step::Delete(..) => drop(next.0.remove(name)?),
            Step::Attach(_, socket) if self.behind(socket).is_some() => return None,
            _ => next.0.get_mut(name)?.apply(step)?,
        }
        Some(next)
    }

    /// What a kill may leave of a step, other than all or nothing. None of it shows, or else it is whole paths.
    fn after_part(&self, step: &Step) -> Vec<World> {
        let Some((name, disk)) = self
            .subject(step)
            .and_then(|name| self.0.get_key_value(name))
        else {
            return Vec::new();
        };
        match *step {
            Step::Write {
                socket, unit, byte, ..
            } => self
                .after(&Step::Write {
                    socket,
                    unit,
                    byte,
                    fua: false,
                })
                .into_iter()
                .collect(),
            Step::Eject(_) if disk.kind.removable => {
                let mut next = self.clone();
                next.0.entry(name).and_modify(Disk::flush);
                vec![next]
            }
            Step::Detach(_, None) => {
                let each = disk
                    .seen
                    .sockets
                    .iter()
                    .filter_map(|socket| self.after(&Step::Detach(name, Some(socket))));
                each.flat_map(|next| next.after_part(step).into_iter().chain([next]))
                    .collect()
            }
            _ => Vec::new(),
        }
    }

    /// A step may be refused for the sake of another that is under way on what it names.
    fn explaining(&self, (step, outcome): &(Step, Outcome), is_contested: bool) -> Vec<World> {
        let done = self.after(step);
        match outcome {
            Outcome::Done => done.into_iter().collect(),
            Outcome::Refused if done.is_some() && !is_contested => Vec::new(),
            Outcome::Refused => vec![self.clone()],
            Outcome::Unknown => done
                .into_iter()
                .chain([self.clone()])
                .chain(self.after_part(step))
                .collect(),
        }
    }

    /// Every world that two steps at once, with these outcomes, may have left.
    pub fn after_pair(&self, [one, other]: &[(Step, Outcome); 2]) -> Vec<World> {
        let is_contested = !self.names(&one.0).is_disjoint(&self.names(&other.0));
        let mut worlds = Vec::new();
        for (first, second) in [(one, other), (other, one)] {
            for between in self.explaining(first, is_contested) {
                worlds.extend(between.explaining(second, is_contested));
            }
            // A disk that is being made can be deleted, or written through its new socket.
            if let (Step::Create { id, .. }, Outcome::Refused | Outcome::Unknown) = first
                && matches!(
                    second.0,
                    Step::Delete(..) | Step::Write { .. } | Step::Flush(_)
                )
            {
                let mut unfinished = self.after(&first.0).map_or(Vec::new(), |between| {
                    between.explaining(second, is_contested)
                });
                unfinished
                    .iter_mut()
                    .for_each(|world| world.0.retain(|_, disk| disk.id != *id));
                worlds.extend(unfinished);
            }
            worlds.extend(self.after_clone_in_parents_place(first, second));
        }
        worlds
    }

    /// A clone takes its bytes first and its socket last, so that may be the socket of a parent deleted in between.
    fn after_clone_in_parents_place(
        &self,
        clone: &(Step, Outcome),
        delete: &(Step, Outcome),
    ) -> Option<World> {
        let Step::Create {
            source: Source::Clone(parent, ..),
            socket: Some(socket),
            ..
        } = clone.0
        else {
            return None;
        };
        require(
            matches!(delete.0, Step::Delete(..) | Step::Drop(_))
                && self.subject(&delete.0) == Some(parent),
        )?;
        require(clone.1 != Outcome::Refused && delete.1 != Outcome::Refused)?;
        self.after(&Step::Detach(parent, Some(socket)))?
            .after(&clone.0)?
            .after(&delete.0)
    }
}
