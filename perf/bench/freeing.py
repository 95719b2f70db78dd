"""Much data coming and going: what it costs as it grows, and what a reader notices when it goes."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from . import disks, fio
from .costs import block_reader, cost, daemon_memory, ratios, time_unit, timed
from .plan import Cost, Plan
from .rig import Daemon, Disk, Rig
from .stage import settle
from .system import MIB, Failure, run, wait_for

GIB = 1024 * MIB
READERS_PAUSE = 0.0002


def read_until_told(device: Path, parent: Connection) -> None:
    # What is measured is the wait for the disk, not the reader's own wait for a CPU.
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    milliseconds: list[float] = []
    with block_reader(device) as read:
        parent.send(read())
        while not parent.poll():
            with timed(milliseconds):
                read()
            time.sleep(READERS_PAUSE)
    parent.send(max(milliseconds))


def longest_read_during(device: Path, work: Callable[[], object]) -> float:
    """The reader is a process, since a thread would wait for the interpreter too."""
    ours, theirs = multiprocessing.Pipe()
    reader = multiprocessing.Process(target=read_until_told, args=(device, theirs))
    reader.start()
    theirs.close()
    try:
        ours.recv()
        work()
        ours.send(None)
        return float(ours.recv())
    except EOFError as error:
        raise Failure("the reader has failed") from error
    finally:
        reader.kill()
        reader.join()


def await_memory(rig: Rig, most_kib: int) -> None:
    wait_for("the memory to come back", lambda: daemon_memory(rig) <= most_kib)


def longest_read_while_freeing(rig: Rig, via: str, how: str, size: int = GIB) -> float:
    with ExitStack() as undo:
        disk = rig.create(undo, GIB, "--via", via)
        name, device, empty = str(disk.name), rig.private_node(disk.device), daemon_memory(rig)
        rig.tcmu_mem("snapshot", name, "empty")
        fio.fill([device], size)
        if how == "delete":
            # A deleted disk has no reader, so it is a snapshot that holds the data and goes.
            rig.tcmu_mem("snapshot", name, "full")
            rig.tcmu_mem("rollback", name, "empty")
        settle()
        commands: dict[str, tuple[str | Path, ...]] = {
            "discard": ("blkdiscard", "--force", device),
            "delete": ("tcmu-mem", "delete", f"{name}@full"),
            "rollback": ("tcmu-mem", "rollback", name, "empty"),
        }

        def free() -> None:
            run(*commands[how])
            await_memory(rig, empty + 16 * 1024)

        return longest_read_during(device, free)


def stalls(rig: Rig, plan: Plan) -> Iterator[Cost]:
    rig.use_daemon(Daemon())
    for via in "loop", "ublk":
        for how in "discard", "delete", "rollback":
            waits = [longest_read_while_freeing(rig, via, how) for _ in range(plan.rounds or 1)]
            yield cost(plan, f"longest read during a {how} of 1 GiB, --via {via}", time_unit(plan), waits, 10)


def small_rollback(rig: Rig, plan: Plan) -> Iterator[Cost]:
    """What a rollback costs a reader whatever it frees: Linux reads the partition table again."""
    rig.use_daemon(Daemon())
    waits = [longest_read_while_freeing(rig, "loop", "rollback", MIB) for _ in range(plan.rounds or 5)]
    yield cost(plan, "longest read during a rollback of 1 MiB, --via loop", time_unit(plan), waits)
    for name, make in ("tcmu-mem", disks.ours()), ("scsi_debug", disks.scsi_debug):
        with ExitStack() as undo:
            device = rig.private_node(make(rig, undo, 64 * MIB).device)
            settle()
            reread = partial(run, "blockdev", "--rereadpt", device)
            waits = [longest_read_during(device, reread) for _ in range(plan.rounds or 5)]
        yield cost(plan, f"longest read during `blockdev --rereadpt` alone, {name}", time_unit(plan), waits)


def fill_and_free(rig: Rig, size: int, figures: dict[str, list[float]]) -> None:
    def fill(disk: Disk) -> None:
        run(
            "dd", "if=/dev/zero", f"of={rig.private_node(disk.device)}", "bs=1M", f"count={size // MIB}", "oflag=direct"
        )

    with ExitStack() as undo:
        disk = rig.create(undo, size)
        settle()
        empty = daemon_memory(rig)
        with timed(figures.setdefault("first writes", [])):
            fill(disk)
        figures.setdefault("memory", []).append(daemon_memory(rig) - empty)
        with timed(figures.setdefault("discard", [])):
            run("blkdiscard", "--force", rig.private_node(disk.device))
            await_memory(rig, empty + 4 * 1024)
        fill(disk)
        with timed(figures.setdefault("delete", [])):
            undo.close()


def growth(rig: Rig, plan: Plan) -> Iterator[Cost]:
    rig.use_daemon(Daemon())
    small: dict[str, list[float]] = {}
    large: dict[str, list[float]] = {}
    for _ in range(plan.rounds or 1):
        fill_and_free(rig, 100 * MIB, small)
        fill_and_free(rig, 1000 * MIB, large)
    for name, values in large.items():
        yield cost(plan, f"{name}: 1000 MiB", "KiB" if name == "memory" else time_unit(plan), values)
        yield cost(plan, f"{name}: 1000 MiB over 100 MiB", "x", ratios(values, small[name]), 10)
