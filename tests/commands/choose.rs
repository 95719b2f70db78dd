//! Random steps on a few disks, so that most pairs meet.

use fastrand::Rng;

use crate::model::{Bytes, FIRST_UNITS, Kind, Name, Source, Step, World};

const DISKS: [Name; 3] = ["a", "b", "c"];
const TAGS: [Name; 2] = ["s", "t"];
pub const SOCKETS: [Name; 3] = ["1.sock", "2.sock", "3.sock"];

fn image(random: &mut Rng) -> Bytes {
    (0..random.usize(FIRST_UNITS..2 * FIRST_UNITS))
        .map(|_| random.u8(..))
        .collect()
}

/// Mostly it is for `focus`, and suits that disk's state.
pub fn step(random: &mut Rng, world: &World, focus: Name, id: u32) -> Step {
    let name = if random.u8(..4) == 0 {
        disk(random)
    } else {
        focus
    };
    let (tag, mut socket) = (TAGS[random.usize(..2)], SOCKETS[random.usize(..3)]);
    let create = |random: &mut Rng, name, source| Step::Create {
        name,
        id,
        source,
        socket: random.bool().then_some(socket),
        owned: random.u8(..4) == 0,
    };
    let Some(disk) = world.0.get(name).filter(|_| random.u8(..20) > 0) else {
        let (removable, records) =
            [(false, false), (false, false), (true, false), (false, true)][random.usize(..4)];
        let kind = Kind {
            volatile: !records && random.bool(),
            removable,
            records,
            rotational: random.bool(),
        };
        let image = (removable || random.bool()).then(|| image(random));
        return create(random, name, Source::New(kind, image));
    };
    match random.u8(..32) {
        0..4 => {
            let new = DISKS
                .into_iter()
                .find(|name| !world.0.contains_key(name))
                .unwrap_or(self::disk(random));
            let source = Source::Clone(name, random.bool().then_some(tag), random.bool());
            create(random, new, source)
        }
        4..7 => Step::Delete(name, random.bool()),
        7 => Step::Drop(if random.bool() {
            disk.id
        } else {
            id.saturating_sub(random.u32(..60))
        }),
        8 => Step::DeleteSnapshot(name, tag),
        9..12 => Step::Snapshot(name, tag),
        12..14 => Step::Rollback(name, tag),
        14 => Step::Resize(name, random.usize(FIRST_UNITS..3 * FIRST_UNITS)),
        15 => Step::Detach(name, random.bool().then_some(socket)),
        16 => Step::Health(name, random.u8(..100)),
        17 => Step::AddFault(name),
        18 => Step::ClearFaults(name),
        19 => Step::Mark(name),
        20 | 21 if !disk.seen.off => Step::PowerCut(name),
        20..23 => Step::PowerOn(name),
        23..26 if disk.kind.removable => Step::Eject(name),
        _ if disk.kind.removable => Step::Insert(name, (random.u8(..4) > 0).then(|| image(random))),
        choice if choice == 23 || disk.seen.sockets.is_empty() => Step::Attach(name, socket),
        choice => {
            socket = random.choice(&disk.seen.sockets).unwrap();
            let byte = if choice == 24 { 0 } else { random.u8(1..) };
            match choice {
                25 => Step::Flush(socket),
                _ => Step::Write {
                    socket,
                    unit: random.usize(..FIRST_UNITS),
                    byte,
                    fua: random.bool(),
                },
            }
        }
    }
}

pub fn disk(random: &mut Rng) -> Name {
    DISKS[random.usize(..DISKS.len())]
}
