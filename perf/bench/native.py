"""What needs no kernel device, and so is measured on this machine's own CPU: the NBD server and images."""

import mmap
import os
import pwd
import resource
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count, cycle
from pathlib import Path

from .catalog import OURS
from .costs import cost, ratios
from .plan import Cost, Plan
from .system import MIB, Failure, run, stop, succeeds, wait_for

ROUNDS = 7
# A turn here is a number of bytes, so that every subject does the same work.
BYTES_A_SECOND = 256 * MIB
# Longer than any server puts off freeing memory.
AFTERMATH_SECONDS = 0.3


class Host:
    """A folder in memory, and servers that run as a plain user."""

    def __init__(self, undo: ExitStack, plan: Plan) -> None:
        self.size = round(plan.seconds * BYTES_A_SECOND / MIB) * MIB
        self.scratch = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="tcmu-mem-perf-", dir="/dev/shm")))
        self.user = pwd.getpwnam("nobody") if os.geteuid() == 0 else pwd.getpwuid(os.geteuid())
        self.as_user = ["setpriv", f"--reuid={self.user.pw_uid}", f"--regid={self.user.pw_gid}", "--clear-groups"]
        self.as_user *= os.geteuid() == 0
        # The build folder may be closed to that user, and /dev/shm to programs.
        programs = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="tcmu-mem-perf-")))
        programs.chmod(0o755)
        self.program = shutil.copy(shutil.which(OURS) or OURS, programs)
        os.chown(self.scratch, self.user.pw_uid, -1)
        os.environ["TCMU_MEM_DIR"] = str(self.scratch / "instance")
        self.numbers = count()

    def new_path(self, undo: ExitStack) -> Path:
        path = self.scratch / str(next(self.numbers))
        undo.callback(path.unlink, missing_ok=True)
        return path

    def run(self, *command: str | Path) -> str:
        return run(*self.as_user, *command)

    def spawn(self, undo: ExitStack, *command: str | Path) -> int:
        process = subprocess.Popen([*self.as_user, *command], stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        undo.callback(stop, process)
        return process.pid

    def start_daemon(self, undo: ExitStack) -> int:
        pid = self.spawn(undo, self.program, "serve")
        wait_for("tcmu-mem to be ready", lambda: succeeds(*self.as_user, self.program, "list"))
        return pid

    def create(self, undo: ExitStack, *flags: str | Path) -> None:
        self.run(self.program, "create", "d", *flags)
        undo.callback(self.run, self.program, "delete", "--force", "d")

    def new_image(self, undo: ExitStack) -> Path:
        """This machine's programs, end to end: real bytes, with few pages of zeros."""
        files = sorted(path for path in Path("/usr/bin").iterdir() if not path.is_symlink())
        contents = (path.read_bytes() for path in cycle(files) if path.is_file() and os.access(path, os.R_OK))
        path = self.new_path(undo)
        with path.open("wb") as image:
            while image.tell() < self.size:
                image.write(next(contents))
            image.truncate(self.size)
        path.chmod(0o644)
        return path

    def touch_free_memory(self) -> None:
        """A hypervisor may take a guest's free memory away, and whoever uses it next then pays for its return."""
        with mmap.mmap(-1, self.size * 3 // 2, flags=mmap.MAP_PRIVATE) as memory:
            memory.madvise(mmap.MADV_HUGEPAGE)
            memory[:: mmap.PAGESIZE] = bytes(len(memory) // mmap.PAGESIZE)


def cpu_seconds_of(pid: int) -> float:
    # As clock_getcpuclockid(3) makes it. The clock counts threads that have ended too.
    return time.clock_gettime(~pid << 3 | 2)


@dataclass
class Times:
    """In milliseconds."""

    wall: float
    server: float
    commands: float


def timed(host: Host, server: int | None, work: Callable[[], object]) -> Times:
    def cpu_seconds() -> tuple[float, float]:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return cpu_seconds_of(server) if server else 0, children.ru_utime + children.ru_stime

    host.touch_free_memory()
    before, began = cpu_seconds(), time.monotonic()
    work()
    wall = time.monotonic() - began
    time.sleep(AFTERMATH_SECONDS)
    in_server, in_commands = (now - then for now, then in zip(cpu_seconds(), before, strict=True))
    return Times(wall * 1000, in_server * 1000, in_commands * 1000)


def take_turns(plan: Plan, subjects: list[str], turn: Callable[[ExitStack, str], Times]) -> dict[str, list[Times]]:
    times: dict[str, list[Times]] = {subject: [] for subject in subjects}
    for number in range(plan.rounds or ROUNDS):
        for subject in subjects[:: -1 if number % 2 else 1]:
            with ExitStack() as undo:
                times[subject].append(turn(undo, subject))
    return times


def compared(plan: Plan, name: str, times: dict[str, list[float]], least: float | None = None) -> Iterator[Cost]:
    """The first subject is ours, and `least` is its target against the second."""
    (ours, own), *peers = times.items()
    yield cost(plan, f"{name}: {ours}", "ms", own)
    for peer, values in peers:
        yield cost(plan, f"{name}: {peer} over {ours}", "x", ratios(values, own), least=least)
        least = None


def start_server(host: Host, undo: ExitStack, subject: str) -> tuple[int, str]:
    """Returns the process and the address of an empty disk."""
    socket, size = host.new_path(undo), str(host.size)
    if subject == OURS:
        pid = host.start_daemon(undo)
        host.create(undo, "--size", size, "--via", "nbd", "--listen", socket)
    elif subject == "nbdkit":
        pid = host.spawn(undo, "nbdkit", "--foreground", "--unix", socket, "memory", size)
    else:
        file = host.new_path(undo)
        host.run("truncate", "--size", size, file)
        options = ("--format=raw", "--persistent", "--shared=8", "--discard=unmap")
        pid = host.spawn(undo, "qemu-nbd", *options, "--socket", socket, file)
    address = f"nbd+unix:///?socket={socket}"
    wait_for(subject, lambda: succeeds("nbdinfo", "--size", address))
    return pid, address


@dataclass(frozen=True)
class ServerJob:
    name: str
    # For fio, unless it is a command with {image} and {address}.
    options: str
    filled: bool = True
    least: float | None = None


SERVER_JOBS = [
    ServerJob("first 1 MiB writes", "--rw=write --bs=1M --iodepth=8", filled=False, least=1.5),
    ServerJob("first 4 KiB writes", "--rw=randwrite --bs=4k --iodepth=64 --io_size=25%", filled=False),
    ServerJob("warm 4 KiB reads and writes", "--rw=randrw --bs=4k --iodepth=64 --io_size=25%"),
    ServerJob("warm 1 MiB reads and writes", "--rw=rw --bs=1M --iodepth=8"),
    ServerJob("4 KiB trims", "--rw=randtrim --bs=4k --iodepth=64 --io_size=25%", least=1),
    ServerJob("nbdcopy to the disk", "nbdcopy {image} {address}", filled=False),
    ServerJob("nbdcopy from the disk", "nbdcopy {address} null:"),
]


def fio_over_nbd(host: Host, address: str) -> list[str]:
    return ["fio", "--name=job", "--ioengine=nbd", f"--uri={address}", f"--size={host.size}"]


def server(host: Host, plan: Plan) -> Iterator[Cost]:
    with ExitStack() as files:
        image = host.new_image(files)
        for job in SERVER_JOBS:

            def turn(undo: ExitStack, subject: str, job: ServerJob = job) -> Times:
                pid, address = start_server(host, undo, subject)
                if job.filled:
                    run("nbdcopy", "--allocated", "--sparse=0", image, address)
                words = [word.format(image=image, address=address) for word in job.options.split()]
                if words[0] != "nbdcopy":
                    words = [*fio_over_nbd(host, address), *words]
                return timed(host, pid, lambda: run(*words))

            times = take_turns(plan, [OURS, "nbdkit", "qemu-nbd"], turn)
            in_server = {subject: [turn.server for turn in turns] for subject, turns in times.items()}
            yield from compared(plan, f"NBD server's CPU time, {job.name}", in_server, job.least)


def trims(host: Host, plan: Plan) -> Iterator[Cost]:
    """Where the time of small trims goes, and how much memory each server gives back for it."""

    def field(file: str, name: str) -> float:
        return next(float(line.split()[1]) for line in Path(file).read_text().splitlines() if line.startswith(name))

    def held(subject: str, pid: int) -> float:
        if subject != OURS:
            return field(f"/proc/{pid}/status", "RssAnon:") / 1024
        return sum(pool.stat().st_blocks for pool in host.scratch.glob("instance/store/*/pool")) * 512 / MIB

    def collector(pid: int) -> float:
        threads = (task for task in Path(f"/proc/{pid}/task").iterdir() if (task / "comm").read_text() == "collector\n")
        return sum(int((task / "schedstat").read_text().split()[0]) for task in threads) / 1e6

    job = next(job for job in SERVER_JOBS if "trim" in job.name)
    freed: dict[str, list[float]] = {OURS: [], "nbdkit": []}
    freeing: list[float] = []
    with ExitStack() as files:
        image = host.new_image(files)

        def turn(undo: ExitStack, subject: str) -> Times:
            pid, address = start_server(host, undo, subject)
            run("nbdcopy", "--allocated", "--sparse=0", image, address)
            before = held(subject, pid)
            times = timed(host, pid, lambda: run(*fio_over_nbd(host, address), *job.options.split()))
            freed[subject].append(before - held(subject, pid))
            freeing.extend([collector(pid)] * (subject == OURS))
            return times

        times = {name: [one.server for one in turns] for name, turns in take_turns(plan, [*freed], turn).items()}
    rest = [whole - part for whole, part in zip(times[OURS], freeing, strict=True)]
    yield from compared(plan, "trims, CPU time", times, job.least)
    yield cost(plan, "trims: the share of ours that gives pages back", "x", ratios(freeing, times[OURS]))
    yield cost(plan, "trims: nbdkit over the rest of ours", "x", ratios(times["nbdkit"], rest))
    for subject, values in freed.items():
        yield cost(plan, f"trims: memory given back by {subject}", "MiB", values)


def images(host: Host, plan: Plan) -> Iterator[Cost]:
    with ExitStack() as files:
        raw, packed, daemon = host.new_image(files), host.new_path(files), host.start_daemon(files)
        host.run("zstd", "--quiet", raw, "-o", packed)

        def check(copy: Path) -> None:
            if not succeeds("cmp", raw, copy):
                raise Failure("an image has changed on its way through a disk")

        for verb, source, peer in ("load", raw, "cp"), ("save", raw, "cp"), ("load", packed, "zstd -d"):

            def turn(undo: ExitStack, subject: str, verb: str = verb, source: Path = source) -> Times:
                copy = host.new_path(undo)
                undo.callback(check, copy)
                if subject != OURS:
                    to = ["--quiet", "-o", str(copy)] if source == packed else [str(copy)]
                    return timed(host, None, lambda: host.run(*subject.split(), source, *to))
                load = timed(host, daemon, lambda: host.create(undo, "--from", source, "--paths", "0"))
                save = timed(host, daemon, lambda: host.run(host.program, "save", "d", copy))
                return load if verb == "load" else save

            times = take_turns(plan, [OURS, peer], turn)
            name = f"{verb} a {'zstd' if source == packed else 'raw'} image of {host.size // MIB} MiB"
            wall = {subject: [turn.wall for turn in turns] for subject, turns in times.items()}
            cpu = {subject: [turn.server + turn.commands for turn in turns] for subject, turns in times.items()}
            yield from compared(plan, f"{name}, wall clock", wall, 1 if verb == "save" else 0.9)
            yield from compared(plan, f"{name}, CPU time", cpu, 1 if verb == "save" else 0.9)
