"""What `crash` costs: one more state, and a log that is ten times as long."""

import json
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack

from . import disks
from .costs import cost, daemon_memory, ratios, time_unit, timed
from .plan import Cost, Plan
from .rig import Daemon, Rig
from .system import MIB, Failure, run

FEW, MANY = 10, 40
REPLACES = "cd $MNT; for round in $(seq 12); do seq $round 3000 >draft; sync draft; mv draft file; sync .; done"


def crash(states: int, *options: str) -> None:
    command = ["tcmu-mem", "crash", "--json", "--jobs", "1", "--states", str(states), "--check", "true", *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    if done.returncode or json.loads(done.stdout)["states"] != states:
        raise Failure(f"crash did not pass {states} states: {done.stderr.strip()}")


def one_more_state(rig: Rig, plan: Plan) -> Iterator[Cost]:
    few: list[float] = []
    many: list[float] = []
    peer: list[float] = []
    folder = rig.scratch / rig.new_name()
    folder.mkdir()
    # The first round only loads modules and programs.
    crash(1, "--run", "touch $MNT/file")
    for _ in range(plan.rounds or 3):
        for states, times in (FEW, few), (MANY, many):
            with timed(times):
                crash(states, "--run", REPLACES)
        with ExitStack() as undo:
            device = disks.brd(rig, undo, 16 * MIB).device
            with timed(peer):
                run("mkfs.ext4", "-q", device)
                run("mount", "-t", "ext4", device, folder)
                run("umount", folder)
    each = [(long - short) / (MANY - FEW) for short, long in zip(few, many, strict=True)]
    yield cost(plan, "one more ext4 state", time_unit(plan), each, 40 if plan.measure == "icount" else None)
    yield cost(plan, "mkfs, mount and umount on brd", time_unit(plan), peer)
    yield cost(plan, "a state over that", "x", ratios(each, peer))


def longer_log(rig: Rig, plan: Plan) -> Iterator[Cost]:
    times: dict[int, list[float]] = {1000: [], 10000: []}
    memory: dict[int, list[float]] = {writes: [] for writes in times}
    for _ in range(plan.rounds or 3):
        for writes in times:
            write = f"dd if=/dev/urandom of=$DISK bs=4k count={writes} oflag=direct status=none"
            with timed(times[writes]):
                crash(FEW, "--fs", "none", "--run", write)
            with ExitStack() as undo:
                device = rig.private_node(rig.create(undo, 4 * MIB, "--record").device)
                before = daemon_memory(rig)
                for _ in range(writes // 1000):
                    run("dd", "if=/dev/urandom", f"of={device}", "bs=4k", "count=1000", "oflag=direct")
                memory[writes].append(daemon_memory(rig) - before)
    for name, unit, figures in ("time", time_unit(plan), times), ("memory", "KiB", memory):
        for writes, values in figures.items():
            yield cost(plan, f"{name} with a log of {writes} writes", unit, values)
        yield cost(plan, f"{name}: ten times the log", "x", ratios(figures[10000], figures[1000]), 10)


def crash_costs(rig: Rig, plan: Plan) -> Iterator[Cost]:
    rig.use_daemon(Daemon())
    yield from one_more_state(rig, plan)
    yield from longer_log(rig, plan)
