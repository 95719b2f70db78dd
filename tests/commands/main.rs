//! Random pairs of commands at once, with I/O and with kills, held against a model.
//!
//! | Variable | Sets |
//! |---|---|
//! | `COMMANDS_SEED` | the seed. It decides the steps, but not how they interleave. |
//! | `COMMANDS_SECONDS` | how long to go on with fresh seeds |
//! | `COMMANDS_PROGRAM` | another `tcmu-mem`, such as a released one |

mod choose;
mod daemon;
mod model;
mod nbd;
mod perform;

use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use fastrand::Rng;

use daemon::{Daemon, Resources, eventually};
use model::{Outcome, Source, Step, Visible, World};

const ROUNDS: u32 = 600;
const NOBODY: u32 = 65534;
/// The calls by which the daemon changes its files, or answers.
const CALLS: [&str; 9] = [
    "?rename,?renameat",
    "?rename,?renameat",
    "?unlink,unlinkat",
    "?mkdir,mkdirat,bind",
    "openat",
    "write",
    "pwrite64",
    "fallocate",
    "sendto",
];

struct Rig {
    /// Before the daemon, which each is dropped through.
    held: perform::Held,
    daemon: Daemon,
    idle: Resources,
    random: Rng,
    /// All that explain what has been seen. They differ in what a power cut would keep.
    worlds: Vec<World>,
    kills: u32,
}

impl Rig {
    fn tampering(&mut self, action: &str) -> String {
        let calls = CALLS[self.random.usize(..CALLS.len())];
        format!(
            "{calls}:{action}:when={}",
            [1, 1, 1, 2, 2, 3, 4, 5][self.random.usize(..8)]
        )
    }

    fn restart(&mut self) {
        let tampering = (self.random.u8(..4) == 0).then(|| self.tampering("signal=KILL"));
        self.daemon.restart(tampering.as_deref());
        let disks = self
            .worlds
            .iter_mut()
            .flat_map(|world| world.0.values_mut());
        disks.for_each(|disk| disk.orphans = 0);
    }

    fn choose(&mut self, round: u32) -> [Step; 2] {
        let (focus, mut dropped) = (choose::disk(&mut self.random), None);
        let is_released = self.daemon.client.connect().unwrap().protocol() < 4;
        [0, 1].map(|index| {
            loop {
                match choose::step(&mut self.random, &self.worlds[0], focus, 2 * round + index) {
                    Step::Drop(id)
                        if !self.held.lock().unwrap().contains_key(&id)
                            || dropped.replace(id) == Some(id) => {}
                    Step::Create {
                        source: Source::Clone(.., true),
                        ..
                    } if is_released => {}
                    step => break step,
                }
            }
        })
    }

    fn take_pair(&mut self, round: u32) {
        let steps = self.choose(round);
        let tampering = match self.random.u8(..3) {
            0 => None,
            1 => Some(self.tampering("delay_enter=10ms")),
            _ => Some(self.tampering("signal=KILL")),
        };
        let (strace, lag) = (
            tampering
                .as_deref()
                .map(|tampering| self.daemon.tamper(tampering)),
            self.random.u64(..3000),
        );
        let take = |step: &Step| {
            (
                step.clone(),
                perform::take(&self.daemon.client, &self.held, step),
            )
        };
        let pair = std::thread::scope(|scope| {
            let first = scope.spawn(|| take(&steps[0]));
            std::thread::sleep(Duration::from_micros(lag.saturating_sub(1000)));
            let second = take(&steps[1]);
            [first.join().unwrap(), second]
        });
        drop(strace);
        println!("{round}: {tampering:?} {pair:?}");
        self.worlds = self
            .worlds
            .iter()
            .flat_map(|world| world.after_pair(&pair))
            .collect();
        assert!(
            !self.worlds.is_empty(),
            "no order of the two has these outcomes"
        );
        // A kill may still be on its way.
        if tampering.is_some_and(|tampering| tampering.contains("KILL")) {
            self.kills += u32::from(pair.iter().any(|(_, outcome)| *outcome == Outcome::Unknown));
            self.restart();
        }
    }

    fn check_disks(&mut self) {
        let seen = perform::look(&self.daemon.client);
        // `list` has one state for each disk.
        let shown = |seen: &Visible| Visible {
            ejected: seen.ejected && !seen.off,
            ..seen.clone()
        };
        let explains = |world: &World| {
            let disks = world
                .0
                .iter()
                .map(|(name, disk)| (*name, shown(&disk.seen)));
            disks.eq(seen
                .iter()
                .map(|(name, disk)| (name.as_str(), disk.clone())))
        };
        let mut left = Vec::new();
        for world in self.worlds.iter().filter(|world| explains(world)) {
            if !left.contains(world) {
                left.push(world.clone());
            }
        }
        assert!(
            !left.is_empty(),
            "the daemon has\n{seen:?}\nand the model one of\n{:?}",
            self.worlds
        );
        self.worlds = left;
    }

    fn check_resources(&mut self) {
        let used = self.daemon.status().unwrap().used;
        let fits = |world: &World, found: Resources| {
            let disks = || world.0.values();
            let listeners: usize = disks()
                .map(|disk| disk.seen.sockets.len() + disk.orphans)
                .sum();
            let owners = usize::from(disks().any(|disk| disk.owned));
            let pools = disks().map(|disk| disk.pool).collect::<BTreeSet<_>>().len();
            // Each tree has four nodes. The size of a log is not modelled.
            let trees: usize = disks().map(|disk| 2 + disk.seen.snapshots.len()).sum();
            let most_pages = trees * (4 + 3 * model::FIRST_UNITS / 2) + disks().len();
            // A listener keeps the sockets of its last clients until the next comes. Three can overlap: one for each
            // step, since even a refused `attach` tries the socket, and the check's.
            found.threads <= self.idle.threads + listeners + owners
                && found.descriptors <= self.idle.descriptors + pools + 4 * listeners + 3 * owners
                && (found.pools, found.manifests) == (pools, disks().len())
                && (used <= 4096 * most_pages as u64 || disks().any(|disk| disk.kind.records))
                // A pool has a header, and keeps up to 64 freed pages.
                && found.bytes <= used + 4096 * 66 * pools as u64
        };
        let settles = eventually(|| {
            let found = self.daemon.resources();
            self.worlds
                .iter()
                .all(|world| world.0.len() == found.manifests)
                && self.worlds.iter().any(|world| fits(world, found))
        });
        assert!(
            settles,
            "{:?} and {used} bytes, beside {:?} when idle, for {:?}",
            self.daemon.resources(),
            self.idle,
            self.worlds
        );
    }

    /// A restart counts the pages again from the roots.
    fn check_for_leaked_pages(&mut self) {
        let before = self.daemon.status().unwrap().used;
        self.restart();
        assert_eq!(
            before,
            self.daemon.status().unwrap().used,
            "the memory before a restart and after it"
        );
    }

    fn remove_a_sockets_file(&mut self) {
        let socket = self.random.choice(choose::SOCKETS).unwrap();
        println!("rm {socket}: {:?}", fs::remove_file(socket));
        for disk in self
            .worlds
            .iter_mut()
            .flat_map(|world| world.0.values_mut())
        {
            disk.orphans += usize::from(disk.seen.sockets.remove(socket));
        }
    }
}

fn run(program: &Path, seed: u64) {
    println!("COMMANDS_SEED={seed}");
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    env::set_current_dir(folder.path()).unwrap();
    let daemon = Daemon::start(program, &folder.path().join("instance"));
    std::thread::sleep(Duration::from_millis(500));
    let mut rig = Rig {
        held: Default::default(),
        idle: daemon.resources(),
        daemon,
        random: Rng::with_seed(seed),
        worlds: vec![World::default()],
        kills: 0,
    };
    for round in 0..ROUNDS {
        rig.take_pair(round);
        rig.check_disks();
        rig.check_resources();
        match rig.random.u8(..20) {
            0 | 1 => rig.remove_a_sockets_file(),
            2 => rig.check_for_leaked_pages(),
            _ => {}
        }
    }
    assert!(
        rig.kills > ROUNDS / 30,
        "only {} kills have cut a step short",
        rig.kills
    );
    assert!(
        !fs::read_to_string("daemon.log")
            .unwrap()
            .contains("panicked")
    );
}

/// Root's daemon would load modules, so root plays the part as nobody, to whom the checkout may be closed.
fn run_as_nobody(program: &Path) {
    let folder = tempfile::tempdir_in("/tmp").unwrap();
    std::os::unix::fs::chown(folder.path(), Some(NOBODY), None).unwrap();
    let (test, copy) = (folder.path().join("test"), folder.path().join("tcmu-mem"));
    fs::copy(env::current_exe().unwrap(), &test).unwrap();
    fs::copy(program, &copy).unwrap();
    let output = Command::new(test)
        .env("COMMANDS_PROGRAM", copy)
        .current_dir("/")
        .uid(NOBODY)
        .gid(NOBODY)
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stdout).replace("test result:", "as nobody:");
    assert!(
        output.status.success(),
        "{said}{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

#[test]
fn pairs_of_commands_happen_whole_or_not_at_all() {
    let program = env::var_os("COMMANDS_PROGRAM")
        .map_or(env!("CARGO_BIN_EXE_tcmu-mem").into(), PathBuf::from);
    if nix::unistd::geteuid().is_root() {
        return run_as_nobody(&program);
    }
    let number = |name| {
        env::var(name)
            .ok()
            .map(|text| text.parse::<u64>().expect(name))
    };
    let end = Instant::now() + Duration::from_secs(number("COMMANDS_SECONDS").unwrap_or(0));
    run(&program, number("COMMANDS_SEED").unwrap_or(1));
    while Instant::now() < end {
        run(&program, fastrand::u64(..));
    }
}
