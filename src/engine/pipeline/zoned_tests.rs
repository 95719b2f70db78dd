//! A zoned disk against a plain model of ZBC, through kills, rollbacks and power cuts.

use std::convert::Infallible;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use scsi::ZoneCondition::{self, *};
use scsi::{Store, ZoneAction};

use super::{Data, Medium, Pipeline, Responder};
use crate::api::{Cut, Keep, Options};
use crate::engine::disk::Disk;
use crate::engine::request::{Failure, Operation, Outcome, Request};
use crate::engine::storage::Storage;
use crate::engine::testing::TestDisk;

const ZONE: u64 = 64 << 10;
const PHYSICAL: u64 = 1024;
/// One conventional zone, and then these. The last is short.
const LENGTHS: [u64; 4] = [ZONE, ZONE, ZONE, ZONE / 4];
const MAX_OPEN: usize = 2;

struct Client(Option<Outcome>);

impl Responder for Client {
    type Ticket = [u8];
    type Error = Infallible;

    fn execute(
        &mut self,
        data: &[u8],
        request: &Request,
        medium: &mut impl Medium,
    ) -> Result<(), Failure> {
        request.apply(medium, Data::From(data))
    }

    fn respond(&mut self, _: &[u8], _: &Request, outcome: Outcome) -> Result<(), Infallible> {
        self.0 = Some(outcome);
        Ok(())
    }
}

fn new_disk(more: &str) -> TestDisk {
    let options = format!("zoned=64K;zone-conventional=1;zone-max-open=2;physical=1K;{more}");
    TestDisk::with(
        ZONE + LENGTHS.iter().sum::<u64>(),
        Options::from_cfgstring(&options).unwrap(),
    )
}

fn restart(test: &mut TestDisk) {
    let placeholder =
        Storage::placeholder(String::new(), test.disk.config(), String::new()).unwrap();
    drop(Arc::into_inner(std::mem::replace(&mut test.disk, placeholder)).unwrap());
    test.disk = Storage::new(test.folder.path(), 1 << 30)
        .recover()
        .unwrap()
        .remove(0);
}

/// An error is the failure's name.
fn submit(disk: &Disk, request: Request, data: &[u8]) -> Result<(), String> {
    let mut client = Client(None);
    let Ok(()) = Pipeline::default().submit(&mut disk.enter(), &mut client, data, request);
    match client.0.unwrap().failure() {
        None => Ok(()),
        Some(Failure::UnalignedWrite { .. }) => Err("UnalignedWrite".to_owned()),
        Some(Failure::WriteAcrossZones { .. }) => Err("WriteAcrossZones".to_owned()),
        Some(other) => Err(format!("{other:?}")),
    }
}

fn write(disk: &Disk, offset: u64, data: &[u8], fua: bool) -> Result<(), String> {
    submit(
        disk,
        Request::new(Operation::Write, offset, data.len() as u64, fua),
        data,
    )
}

fn manage(disk: &Disk, action: ZoneAction, index: usize, all: bool) -> Result<(), String> {
    submit(
        disk,
        Request::new(Operation::Zone { action, all }, start(index), 512, false),
        &[],
    )
}

fn start(index: usize) -> u64 {
    (1 + index as u64) * ZONE
}

/// Each sequential zone's condition and data. It checks that only zeros follow.
fn zones_of(disk: &Disk) -> Vec<(ZoneCondition, Vec<u8>)> {
    let mut session = disk.enter();
    let read = |index| {
        let zone = session.zone(start(index)).unwrap();
        let mut data = vec![0; (zone.end - zone.start) as usize];
        session.read(zone.start, &mut data).unwrap();
        let rest = data.split_off((zone.pointer - zone.start) as usize);
        assert!(
            rest.iter().all(|&byte| byte == 0),
            "data above the pointer of zone {index}"
        );
        (zone.condition, data)
    };
    (0..LENGTHS.len()).map(read).collect()
}

#[derive(Debug, Clone)]
enum Step {
    /// A zone, blocks past its pointer, blocks, a byte and FUA.
    Write(usize, u64, u64, u8, bool),
    Manage(ZoneAction, usize, bool),
    Flush,
    Snapshot,
    Rollback,
    Kill,
    Cut(Keep, u64),
}

fn step() -> impl Strategy<Value = Step> {
    use ZoneAction::*;
    let zone = || 0..LENGTHS.len();
    let blocks =
        prop_oneof![6 => (1..24u64).prop_map(|count| 2 * count), 1 => Just(32), 1 => Just(3)];
    let actions = prop::sample::select(vec![Open, Close, Finish, Reset]);
    prop_oneof![
        12 => (zone(), prop_oneof![9 => Just(0), 1 => Just(2)], blocks, 1..=255u8, prop::bool::weighted(0.2))
            .prop_map(|(zone, skip, blocks, byte, fua)| Step::Write(zone, skip, blocks, byte, fua)),
        4 => (actions, zone(), prop::bool::weighted(0.2)).prop_map(|(action, zone, all)| Step::Manage(action, zone, all)),
        3 => prop::sample::select(vec![Step::Flush, Step::Snapshot, Step::Rollback, Step::Kill]),
        1 => (prop::sample::select(vec![Keep::None, Keep::Random]), any::<u64>()).prop_map(|(keep, seed)| Step::Cut(keep, seed)),
    ]
}

fn is_open(condition: ZoneCondition) -> bool {
    matches!(condition, ImplicitlyOpen | ExplicitlyOpen)
}

fn at_rest(data: &[u8], index: usize) -> ZoneCondition {
    match data.len() as u64 {
        0 => Empty,
        len if len == LENGTHS[index] => Full,
        _ => Closed,
    }
}

/// `durable` is how many bytes of each zone a power cut must keep.
fn take(
    test: &mut TestDisk,
    step: Step,
    durable: &mut [usize; 4],
    snapshot: &mut Option<Vec<(ZoneCondition, Vec<u8>)>>,
) {
    let disk = &*test.disk;
    let mut model = zones_of(disk);
    let count =
        |model: &[(ZoneCondition, _)], wanted| model.iter().filter(|zone| zone.0 == wanted).count();
    let explicit = count(&model, ExplicitlyOpen);
    let no_room = |more| (explicit + more > MAX_OPEN).then_some("TooManyOpenZones");
    let expect = |refusal: Option<&str>| refusal.map_or(Ok(()), |name| Err(name.to_string()));
    // How many zones it opens, for which implicitly open ones may be closed.
    let (was_open, mut opened) = (explicit + count(&model, ImplicitlyOpen), 0);
    match step {
        Step::Write(index, skip, blocks, byte, fua) => {
            let (condition, data) = &mut model[index];
            let (at, len) = (data.len() as u64 + 512 * skip, 512 * blocks);
            if at >= LENGTHS[index] || start(index) + at + len > disk.config().size {
                return;
            }
            let refusal = match *condition {
                Full => Some("InvalidZone"),
                _ if at + len > LENGTHS[index] => Some("WriteAcrossZones"),
                _ if skip > 0 || len % PHYSICAL > 0 => Some("UnalignedWrite"),
                Empty | Closed => no_room(1),
                _ => None,
            };
            let outcome = write(disk, start(index) + at, &vec![byte; len as usize], fua);
            assert_eq!(outcome, expect(refusal));
            if refusal.is_none() {
                data.resize((at + len) as usize, byte);
                opened = usize::from(!is_open(*condition));
                *condition = match *condition {
                    _ if at + len == LENGTHS[index] => Full,
                    ExplicitlyOpen => ExplicitlyOpen,
                    _ => ImplicitlyOpen,
                };
                durable[index] = if fua { data.len() } else { durable[index] };
            }
        }
        Step::Manage(action, index, all) => {
            let opens = match (action, all) {
                (ZoneAction::Open, true) => count(&model, Closed),
                (ZoneAction::Open | ZoneAction::Finish, false) => {
                    usize::from(matches!(model[index].0, Empty | Closed))
                }
                _ => 0,
            };
            assert_eq!(manage(disk, action, index, all), expect(no_room(opens)));
            for (at, (condition, data)) in model.iter_mut().enumerate() {
                if no_room(opens).is_some() || !all && at != index {
                    continue;
                }
                opened = opens;
                match (action, *condition) {
                    (ZoneAction::Reset, _) => {
                        (*condition, *data, durable[at]) = (Empty, Vec::new(), 0)
                    }
                    (_, Full) => {
                        durable[at] = if action == ZoneAction::Finish && !all {
                            data.len()
                        } else {
                            durable[at]
                        }
                    }
                    (_, Empty) if all => {}
                    (ZoneAction::Open, now) if !all || now == Closed => *condition = ExplicitlyOpen,
                    (ZoneAction::Close, _) => *condition = at_rest(data, at),
                    (ZoneAction::Finish, _) => (*condition, durable[at]) = (Full, data.len()),
                    _ => {}
                }
            }
        }
        Step::Flush => {
            submit(disk, Request::new(Operation::Flush, 0, 0, false), &[]).unwrap();
            *durable = std::array::from_fn(|index| model[index].1.len());
        }
        Step::Snapshot => {
            let _ = disk.delete_snapshot("s");
            disk.snapshot("s").unwrap();
            *snapshot = Some(model.clone());
        }
        Step::Rollback => {
            let Some(snapshot) = snapshot else { return };
            disk.rollback(disk.check_rollback("s").unwrap()).unwrap();
            model.clone_from(snapshot);
            *durable = std::array::from_fn(|index| model[index].1.len());
            return assert_eq!(zones_of(disk), model);
        }
        Step::Kill => restart(test),
        Step::Cut(keep, seed) => {
            disk.power_cut(Cut {
                keep,
                seed,
                after: None,
            })
            .unwrap();
            disk.power_on().unwrap();
            for (index, (condition, data)) in zones_of(disk).into_iter().enumerate() {
                let most = if keep == Keep::None {
                    durable[index]
                } else {
                    model[index].1.len()
                };
                assert!(
                    (durable[index]..=most).contains(&data.len())
                        && model[index].1.starts_with(&data)
                );
                assert!((data.len() as u64).is_multiple_of(PHYSICAL));
                assert!(
                    condition == at_rest(&data, index)
                        || condition == Full && model[index].0 == Full
                );
                durable[index] = data.len();
            }
            return;
        }
    }
    // Which implicitly open zone makes room is the disk's choice, and how many is not.
    let (found, mut closed) = (zones_of(&test.disk), 0);
    for (zone, now) in model.iter_mut().zip(&found) {
        if (zone.0, now.0) == (ImplicitlyOpen, Closed) {
            (zone.0, closed) = (Closed, closed + 1);
        }
    }
    assert_eq!(closed, (was_open + opened).saturating_sub(MAX_OPEN));
    assert_eq!(found, model);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, rng_seed: RngSeed::Fixed(0x2bc), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn zones_follow_the_standard(steps in prop::collection::vec(step(), 1..50)) {
        let (mut test, mut durable, mut snapshot) = (new_disk("cache=volatile"), [0; 4], None);
        for step in steps {
            take(&mut test, step, &mut durable, &mut snapshot);
        }
    }
}

#[test]
fn after_a_kill_only_a_true_repeat_is_accepted_and_half_a_write_is_gone() {
    let mut test = new_disk("");
    let unaligned = Err("UnalignedWrite".to_string());
    write(&test.disk, start(0), &[1; 2048], false).unwrap();
    assert_eq!(write(&test.disk, start(0), &[1; 2048], false), unaligned);
    // The kill comes between this data and its pointer.
    test.disk
        .enter()
        .write(start(0) + 2048, &[2; 8192])
        .unwrap();
    restart(&mut test);
    assert_eq!(write(&test.disk, start(0), &[3; 2048], false), unaligned);
    assert_eq!(write(&test.disk, start(0), &[1; 2048], false), Ok(()));
    assert_eq!(zones_of(&test.disk)[0], (ImplicitlyOpen, vec![1; 2048]));
    write(&test.disk, start(0) + 2048, &[1; 1024], false).unwrap();
    assert_eq!(write(&test.disk, start(0), &[1; 2048], false), unaligned);
}

#[test]
fn a_failed_write_moves_the_pointer_only_over_what_it_wrote() {
    let test = new_disk("limit=64K");
    test.add_rule(&format!(
        "bad-sector --on write --lba {}",
        start(0) / 512 + 5
    ));
    assert!(write(&test.disk, start(0), &[1; 4096], false).is_err());
    assert_eq!(zones_of(&test.disk)[0], (ImplicitlyOpen, vec![1; 2048]));
    assert_eq!(
        write(&test.disk, start(1), &[1; ZONE as usize], false),
        Err("NoSpace".to_owned())
    );
    assert_eq!(zones_of(&test.disk)[1], (Empty, Vec::new()));
    manage(&test.disk, ZoneAction::Reset, 0, true).unwrap();
    assert_eq!(test.disk.state().used_bytes(), 0);
}

#[test]
fn a_random_cut_can_keep_part_of_a_write() {
    let kept = |seed| {
        let test = new_disk("cache=volatile");
        write(&test.disk, start(0), &[1; 3072], false).unwrap();
        test.disk
            .power_cut(Cut {
                keep: Keep::Random,
                seed,
                after: None,
            })
            .unwrap();
        zones_of(&test.disk)[0].1.len()
    };
    let all: std::collections::BTreeSet<_> = (0..24).map(kept).collect();
    assert_eq!(all, [0, 1024, 2048, 3072].into());
}
