"""A power cycle of a mounted ext4, beside the same through dm-flakey on a loop device."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from . import disks
from .costs import cost, ratios, time_unit, timed
from .plan import Cost, Plan
from .rig import Daemon, Rig
from .stage import settle
from .system import MIB, Failure, run

SIZE = 256 * MIB
Cycle = Callable[[], object]


def ours(rig: Rig, undo: ExitStack, folder: Path, via: str) -> Cycle:
    name = rig.new_name()
    rig.tcmu_mem("create", name, "--size", str(SIZE), "--via", via, "--fs", "ext4", "--mount-at", str(folder))
    undo.callback(rig.tcmu_mem, "delete", name)
    return lambda: rig.tcmu_mem("power-cycle", name)


def flakey(rig: Rig, undo: ExitStack, folder: Path, _: str) -> Cycle:
    """It drops the writes of the unmount, and then takes writes again."""
    run("modprobe", "dm-flakey")
    name, table = rig.new_name(), f"0 {SIZE // 512} flakey {disks.loop(rig, undo, SIZE).device} 0"
    run("dmsetup", "create", name, "--table", f"{table} 180 0")
    undo.callback(run, "dmsetup", "remove", "--retry", name)
    run("mkfs.ext4", "-q", "-b", "4096", "-E", "lazy_itable_init=0", f"/dev/mapper/{name}")
    run("mount", "-t", "ext4", f"/dev/mapper/{name}", folder)
    undo.callback(run, "umount", folder)

    def switch(mode: str) -> None:
        run("dmsetup", "load", name, "--table", f"{table} {mode}")
        run("dmsetup", "resume", "--nolockfs", name)

    def cycle() -> None:
        switch("0 180 1 drop_writes")
        run("umount", folder)
        switch("180 0")
        run("mount", "-t", "ext4", f"/dev/mapper/{name}", folder)

    return cycle


SUBJECTS = {"dm-flakey": (flakey, ""), "tcmu-mem": (ours, "loop"), "ublk": (ours, "ublk")}


def power_cycle(rig: Rig, plan: Plan) -> Iterator[Cost]:
    rig.use_daemon(Daemon())
    times: dict[str, list[float]] = {name: [] for name in SUBJECTS}
    for name, (make, via) in SUBJECTS.items():
        folder = rig.scratch / rig.new_name()
        folder.mkdir()
        with ExitStack() as undo:
            cycle = make(rig, undo, folder, via)
            # The first round only loads programs.
            for number in range(-1, plan.rounds or 5):
                (folder / "synced").write_text(str(number))
                os.sync()
                (folder / "lost").write_text("lost")
                settle()
                with timed(times[name] if number >= 0 else []):
                    cycle()
                if (folder / "synced").read_text() != str(number) or any(map(Path.read_text, folder.glob("lost"))):
                    raise Failure(f"{name} has not lost just what was not synced")
            settle()
        yield cost(plan, f"a power cycle of ext4: {name}", time_unit(plan), times[name])
    for name in list(SUBJECTS)[1:]:
        yield cost(
            plan, f"a power cycle of ext4: {name} over dm-flakey", "x", ratios(times[name], times["dm-flakey"]), 1
        )
