"""A test's whole life: make a disk, format it, unpack a source tree, sync, and delete the disk."""

import sysconfig
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from . import disks
from .costs import cost, ratios, time_unit, timed
from .plan import Cost, Plan
from .rig import Daemon, Rig
from .stage import settle
from .system import MIB, run, succeeds, wait_for

SIZE = 256 * MIB
# Each with the daemon that is running beforehand. Without one, `create` starts it and `delete` ends it.
SUBJECTS: dict[str, tuple[disks.Maker, Daemon | None]] = {
    "tcmu-mem": (disks.ours(), Daemon()),
    "tcmu-mem, no daemon yet": (disks.ours(), None),
    "ublk": (disks.ours("--via", "ublk"), Daemon()),
    "ramdisk": (disks.lio_ramdisk, None),
    "scsi_debug": (disks.scsi_debug, None),
    "brd": (disks.brd, None),
    "loop": (disks.loop, None),
}
STEPS = ("create", "mkfs and mount", "unpack", "sync and unmount", "delete")


def live_once(rig: Rig, make: disks.Maker, archive: Path, times: dict[str, list[float]]) -> None:
    create, mkfs, unpack, sync, delete = (times.setdefault(step, []) for step in STEPS)
    folder = rig.scratch / rig.new_name()
    folder.mkdir()
    with ExitStack() as disk, ExitStack() as mounted:
        with timed(create):
            device = make(rig, disk, SIZE).device
        with timed(mkfs):
            run("mkfs.ext4", "-q", device)
            run("mount", "-t", "ext4", device, folder)
            mounted.callback(run, "umount", folder)
        with timed(unpack):
            run("tar", "--extract", "--file", archive, "--directory", folder)
        with timed(sync):
            run("sync", "--file-system", folder)
            mounted.close()
        with timed(delete):
            disk.close()


def life(rig: Rig, plan: Plan) -> Iterator[Cost]:
    times: dict[str, dict[str, list[float]]] = {name: {} for name in SUBJECTS}
    with ExitStack() as undo:
        archive = rig.new_file(undo, 0)
        # Python's own library is the source tree that every machine with this benchmark has.
        skipped = [f"--exclude={name}" for name in ("__pycache__", "site-packages", "config-*", "test")]
        run("tar", "--create", "--file", archive, *skipped, "--directory", sysconfig.get_path("stdlib"), ".")
        unpacked = archive.stat().st_size // MIB
        # The first round only loads modules and programs.
        for number in range(-1, plan.rounds or 3):
            for name, (make, daemon) in list(SUBJECTS.items())[:: -1 if number % 2 else 1]:
                if daemon:
                    rig.use_daemon(daemon)
                else:
                    rig.stop_daemon()
                settle()
                live_once(rig, make, archive, times[name] if number >= 0 else {})
                if not daemon:
                    wait_for("the daemon to leave with its last disk", lambda: not succeeds("pidof", "tcmu-mem"))
    totals = {name: [sum(steps) for steps in zip(*by_step.values(), strict=True)] for name, by_step in times.items()}
    for name, by_step in times.items():
        for step, values in by_step.items():
            yield cost(plan, f"{name}: {step}", time_unit(plan), values)
        yield cost(plan, f"{name}: a whole life with {unpacked} MiB of files", time_unit(plan), totals[name])
    for name in list(SUBJECTS)[1:]:
        yield cost(plan, f"a whole life: {name} over tcmu-mem", "x", ratios(totals[name], totals["tcmu-mem"]))
    for name, most in ("tcmu-mem", 1.3), ("ublk", 1.0):
        yield cost(plan, f"a whole life: {name} over brd", "x", ratios(totals[name], totals["brd"]), most)
