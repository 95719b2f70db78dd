"""What `crash` costs: one more state, one more stopped call, and a log that is ten times as long."""

import json
import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack

from . import disks
from .costs import cost, daemon_memory, ratios, time_unit, timed
from .plan import Cost, Plan
from .rig import Daemon, Rig
from .system import MIB, Failure, run

FEW, MANY, DEFAULT = 10, 40, 200
CALLS = 5000
# In ms: a raw disk holds its first 100 writes for 20 ms each, and the next 1000 for 1 ms. That is no work.
HELD = 3000
REPLACES = "cd $MNT; for round in $(seq 12); do seq $round 3000 >draft; sync draft; mv draft file; sync .; done"


def crash(states: int, *options: str) -> None:
    command = ["tcmu-mem", "crash", "--json", "--jobs", "1", "--states", str(states), "--check", "true", *options]
    # Each shell looks at its folder. A shared one would have the guest wait for the host, and that counts as work.
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, cwd="/")
    if done.returncode or json.loads(done.stdout)["states"] != states:
        raise Failure(f"crash did not pass {states} states: {done.stderr.strip()}")


def one_more_state(rig: Rig, plan: Plan) -> Iterator[Cost]:
    few: list[float] = []
    many: list[float] = []
    default: list[float] = []
    peer: list[float] = []
    folder = rig.scratch / rig.new_name()
    folder.mkdir()
    # The first round only loads modules and programs.
    crash(1, "--run", "touch $MNT/file")
    for _ in range(plan.rounds or 3):
        for states, times in (FEW, few), (MANY, many), (DEFAULT, default):
            with timed(times):
                crash(states, "--run", REPLACES)
        with ExitStack() as undo:
            device = disks.brd(rig, undo, 16 * MIB).device
            with timed(peer):
                run("mkfs.ext4", "-q", device)
                run("mount", "-t", "ext4", device, folder)
                run("umount", folder)
    each = [(long - short) / (MANY - FEW) for short, long in zip(few, many, strict=True)]
    # Both include the states that are mounted and put off, since their files are not new.
    most = 14 if plan.measure == "icount" else None
    yield cost(plan, f"one more ext4 state, from {FEW} to {MANY}", time_unit(plan), each, most)
    each = [(long - short) / (DEFAULT - FEW) for short, long in zip(few, default, strict=True)]
    yield cost(plan, f"one more ext4 state, from {FEW} to {DEFAULT}", time_unit(plan), each, most)
    yield cost(plan, "mkfs, mount and umount on brd", time_unit(plan), peer)
    yield cost(plan, "a state over that", "x", ratios(each, peer))


def stopped_call(rig: Rig, plan: Plan) -> Iterator[Cost]:
    """dd times its own writes, so both figures include the call itself. strace has a filter too, and takes no stack."""
    rig.use_daemon(Daemon())
    folder, said = rig.scratch / rig.new_name(), rig.scratch / "dd.txt"
    folder.mkdir()
    # udev looks at a disk after mkfs. That is no part of a call, and would add 5,000 instructions to each.
    dd = f"udevadm settle; LC_ALL=C dd if=/dev/zero of=$MNT/file bs=64 count={CALLS} 2>{said}"
    strace = ["strace", "--follow-forks", "--seccomp-bpf", "--trace=write", f"--output={folder}.log"]

    def per_call() -> float:
        return float(said.read_text().split("copied, ")[1].split()[0]) * 1e6 / CALLS

    ours: list[float] = []
    theirs: list[float] = []
    for _ in range(plan.rounds or 3):
        crash(1, "--schedules", "lazy", "--run", dd)
        ours.append(per_call())
        with ExitStack() as undo:
            device = disks.brd(rig, undo, 16 * MIB).device
            run("mkfs.ext4", "-q", "-b", "4096", device)
            run("mount", "-t", "ext4", device, folder)
            undo.callback(run, "umount", folder)
            run(*strace, "env", f"MNT={folder}", "sh", "-c", dd)
        theirs.append(per_call())
    unit = "thousand instructions" if plan.measure == "icount" else "us"
    yield cost(plan, "a stopped write", unit, ours)
    yield cost(plan, "a write under strace", unit, theirs)
    yield cost(plan, "a stopped write over that", "x", ratios(ours, theirs), 1)


def raw_test(rig: Rig, source: str, writes: int) -> tuple[float, int, int]:
    """Its time, the KiB of the daemon and of the largest process of `crash`, and the bytes of its page."""
    page, used, times = rig.scratch / "page.html", rig.scratch / "used", list[float]()
    assert rig.process
    write = f"dd if={source} of=$DISK bs=4k count={writes} oflag=direct status=none"
    write += f"; grep -h -e RssAnon -e Shmem: /proc/{rig.process.pid}/status /proc/meminfo >{used}"
    # It fails where the last block is there and the first is not.
    is_blank = "cmp -s -n 4096 /dev/zero $DISK 0"
    check = f"! {is_blank} 0 || {is_blank} {(writes - 1) * 4096}"
    command = ["tcmu-mem", "crash", "--fs", "none", "--jobs", "1", "--states", "30", "--html", str(page)]
    before = daemon_memory(rig)
    with timed(times):
        process = subprocess.Popen([*command, "--run", write, "--check", check], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != int(source != "/dev/zero"):
        raise Failure(f"crash exited with {process.returncode} after {writes} writes from {source}")
    daemon = sum(int(line.split()[1]) for line in used.read_text().splitlines() if not line.startswith("RssShmem"))
    return times[0] - HELD, daemon - before + usage.ru_maxrss, page.stat().st_size


def longer_log(rig: Rig, plan: Plan) -> Iterator[Cost]:
    rig.use_daemon(Daemon())
    for kind, source in ("random", "/dev/urandom"), ("zero", "/dev/zero"):
        short, long = ([raw_test(rig, source, writes) for _ in range(plan.rounds or 3)] for writes in (10**4, 10**5))
        for index, (name, unit) in enumerate((("time", time_unit(plan)), ("memory", "KiB"))):
            few, many = [float(one[index]) for one in short], [float(one[index]) for one in long]
            yield cost(plan, f"{name} with 10,000 {kind} writes", unit, few)
            yield cost(plan, f"{name} with ten times the {kind} writes", "x", ratios(many, few), 10)
        yield cost(plan, f"the page of 100,000 {kind} writes", "KB", [one[2] / 1000 for one in long], 5000)


def crash_costs(rig: Rig, plan: Plan) -> Iterator[Cost]:
    rig.use_daemon(Daemon())
    yield from one_more_state(rig, plan)
