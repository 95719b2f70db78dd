"""What a disk costs apart from its I/O: memory, idle CPU, and the time to make, restart, snapshot and clone it."""

import mmap
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from . import fio, lio
from .disks import OUR_SETTINGS
from .plan import Cost, Plan
from .rig import Daemon, Disk, Rig
from .stage import settle
from .system import MIB, Failure, kib_fields, succeeds, wait_for

IDLE_DISKS = 20
KERNEL_MEMORY = ("Slab", "VmallocUsed", "PageTables", "Percpu")


def cost(
    plan: Plan, name: str, unit: str, values: list[float], most: float | None = None, least: float | None = None
) -> Cost:
    return Cost(measure=plan.measure, name=name, unit=unit, values=values, most=most, least=least)


def time_unit(plan: Plan) -> str:
    return "million instructions" if plan.measure == "icount" else "ms"


def ratios(above: list[float], below: list[float]) -> list[float]:
    return [one / other for one, other in zip(above, below, strict=True)]


@contextmanager
def timed(milliseconds: list[float]) -> Iterator[None]:
    began = time.monotonic()
    yield
    milliseconds.append((time.monotonic() - began) * 1000)


@contextmanager
def block_reader(device: Path) -> Iterator[Callable[[], int]]:
    descriptor = os.open(device, os.O_RDONLY | os.O_DIRECT)
    aligned = mmap.mmap(-1, 4096)
    try:
        yield lambda: os.preadv(descriptor, [aligned], 0)
    finally:
        os.close(descriptor)


def daemon_memory(rig: Rig) -> int:
    """In KiB, with the store."""
    assert rig.process
    return kib_fields(f"/proc/{rig.process.pid}/status")["RssAnon"] + kib_fields("/proc/meminfo")["Shmem"]


def cpu_nanoseconds(pid: int) -> int:
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}").glob("task/*/schedstat"))


def idle(rig: Rig, plan: Plan) -> Iterator[Cost]:
    rig.stop_daemon()
    rig.use_daemon(Daemon())
    assert rig.process

    def memory() -> tuple[int, int]:
        settle()
        machine = kib_fields("/proc/meminfo")
        return daemon_memory(rig), sum(machine[name] for name in KERNEL_MEMORY)

    with ExitStack() as undo:
        # The first disk also pays for loading modules and code.
        rig.create(undo, 1 << 40)
        before = memory()
        for _ in range(IDLE_DISKS):
            rig.create(undo, 1 << 40)
        daemon, kernel = ((now - then) / IDLE_DISKS for now, then in zip(memory(), before, strict=True))
        yield cost(plan, "an idle 1 TiB disk: daemon's memory and store", "KiB", [daemon], 1024)
        yield cost(plan, "an idle 1 TiB disk: kernel's memory", "KiB", [kernel])
        time.sleep(1)
        used = cpu_nanoseconds(rig.process.pid)
        time.sleep(3)
        used = cpu_nanoseconds(rig.process.pid) - used
        yield cost(plan, f"daemon's CPU with {IDLE_DISKS + 1} idle disks", "µs a second", [used / 3000], 0)


def longest_read(device: Path, enough: threading.Event) -> float:
    milliseconds: list[float] = []
    with block_reader(device) as read:
        while not enough.is_set():
            with timed(milliseconds):
                read()
    return max(milliseconds)


def restart(rig: Rig, plan: Plan) -> Iterator[Cost]:
    for via in "loop", "nbd", "ublk":
        yield from restart_via(rig, plan, via)


def restart_via(rig: Rig, plan: Plan, via: str) -> Iterator[Cost]:
    rig.use_daemon(Daemon())
    pauses = []
    with ExitStack() as undo, ThreadPoolExecutor() as threads:
        device = rig.private_node(rig.create(undo, 128 * MIB, "--via", via).device)
        fio.fill([device])
        for _ in range(plan.rounds or 5):
            enough = threading.Event()
            pause = threads.submit(longest_read, device, enough)
            try:
                time.sleep(0.2)
                assert rig.process
                rig.process.kill()
                rig.process.wait()
                rig.start_process()
            finally:
                enough.set()
            pauses.append(pause.result())
    yield cost(plan, f"longest read across kill -9 and restart, --via {via}", time_unit(plan), pauses)


def targetcli(rig: Rig, *commands: str) -> None:
    """One targetcli for all the commands, which is the fastest via to use it."""
    script = "\n".join(("set global auto_save_on_exit=false color_mode=false", *commands, ""))
    private = os.environ | {"HOME": str(rig.scratch), "TARGETCLI_HOME": str(rig.scratch / "targetcli")}
    done = subprocess.run("targetcli", input=script, text=True, capture_output=True, env=private, timeout=300)
    if done.returncode or "Error: " in done.stderr:
        raise Failure(f"targetcli: {(done.stderr or done.stdout).strip().splitlines()[0]}")


def create_with_targetcli(rig: Rig, undo: ExitStack, size: int) -> Disk:
    rig.use_daemon(Daemon())
    name, wwn = rig.new_name(), lio.new_wwn()
    undo.callback(succeeds, "tcmu-mem", "delete", "--force", name)
    targetcli(
        rig,
        f"/backstores/user:mem create name={name} size={size} cfgstring=default control={OUR_SETTINGS}",
        f"/loopback create {wwn}",
        f"/loopback/{wwn}/luns/ create /backstores/user:mem/{name}",
    )
    device = lio.loop_device(lio.ROOT / "loopback" / wwn / "tpgt_1")
    settle()
    undo.callback(lio.remove_loop, wwn)
    return Disk(device)


def creation(rig: Rig, plan: Plan) -> Iterator[Cost]:
    own: list[float] = []
    with_targetcli: list[float] = []
    for _ in range(plan.rounds or 5):
        for create, times in (Rig.create, own), (create_with_targetcli, with_targetcli):
            rig.stop_daemon()
            with ExitStack() as undo, timed(times), block_reader(create(rig, undo, 1 << 30).device) as read:
                read()
            if not rig.process:
                wait_for("the daemon to leave with its last disk", lambda: not succeeds("pidof", "tcmu-mem"))
    yield cost(plan, "from no daemon to a first read: tcmu-mem create", time_unit(plan), own)
    yield cost(plan, "from no daemon to a first read: serve and one targetcli", time_unit(plan), with_targetcli)
    yield cost(plan, "create over targetcli", "x", ratios(own, with_targetcli), 0.25)


def snapshots(rig: Rig, plan: Plan) -> Iterator[Cost]:
    rig.use_daemon(Daemon())
    sizes = {"100 MiB": 100 * MIB, "1 GiB": 1024 * MIB}
    times: dict[str, dict[str, list[float]]] = {verb: {size: [] for size in sizes} for verb in ("snapshot", "clone")}
    with ExitStack() as undo:
        disks = {label: rig.create(undo, size) for label, size in sizes.items()}
        fio.fill([rig.private_node(disk.device) for disk in disks.values()])
        for number in range(plan.rounds or 3):
            for label, disk in disks.items():
                with timed(times["snapshot"][label]):
                    rig.tcmu_mem("snapshot", str(disk.name), f"round{number}")
                with timed(times["clone"][label]):
                    rig.clone(undo, disk)
    for verb, by_size in times.items():
        for label, values in by_size.items():
            yield cost(plan, f"{verb} of {label} of data", time_unit(plan), values)
        yield cost(plan, f"{verb}: 1 GiB over 100 MiB", "x", ratios(by_size["1 GiB"], by_size["100 MiB"]), 1.25)
