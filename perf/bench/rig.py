"""The machine under test: a scratch folder in memory and the servers that the subjects share."""

import json
import os
import stat
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from . import lio
from .system import Failure, run, stop, succeeds, wait_for


@dataclass(frozen=True)
class Daemon:
    """One way to run tcmu-mem. Only one daemon runs on a machine, so subjects with different ones take turns."""

    program: str = "tcmu-mem"
    flags: tuple[str, ...] = ()
    idle_disks: int = 0
    # Keeps a daemon that a variant's hook may change away from other subjects.
    owner: str = ""


@dataclass
class Disk:
    device: Path
    backstore: Path | None = None
    # Set on tcmu-mem's own disks.
    name: str | None = None


class Rig:
    def __init__(self, undo: ExitStack) -> None:
        lio.load()
        self.undo = undo
        self.scratch = Path(tempfile.mkdtemp(prefix="tcmu-mem-perf-"))
        undo.callback(self.scratch.rmdir)
        run("mount", "-t", "tmpfs", "-o", "mode=700", "tmpfs", self.scratch)
        undo.callback(run, "umount", self.scratch)
        self.numbers = count()
        self.handlers: dict[str, subprocess.Popen[bytes]] = {}
        self.daemon: Daemon | None = None
        self.process: subprocess.Popen[bytes] | None = None
        self.idle_disks = ExitStack()
        undo.callback(self.stop_daemon)

    def new_name(self) -> str:
        return f"perf{os.getpid()}-{next(self.numbers)}"

    def new_file(self, undo: ExitStack, size: int) -> Path:
        path = self.scratch / self.new_name()
        with path.open("wb") as file:
            file.truncate(size)
        undo.callback(path.unlink)
        return path

    def spawn(self, *command: str | Path) -> subprocess.Popen[bytes]:
        """Starts a server in a process group of its own, so that it outlives a Ctrl-C until its disks are gone."""
        with (self.scratch / f"{Path(command[0]).name}.log").open("wb") as log:
            return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, preexec_fn=os.setpgrp)

    def check_alive(self, process: subprocess.Popen[bytes], program: str) -> None:
        if process.poll() is not None:
            lines = (self.scratch / f"{Path(program).name}.log").read_text().strip().splitlines() or ["no message"]
            raise Failure(f"{program} ended: {lines[0] if process.returncode == 2 else lines[-1]}")

    def await_handler(self, program: str, backstore: Path) -> None:
        """Starts a TCMU handler if need be, and returns when it has opened the backstore."""
        if program not in self.handlers:
            self.handlers[program] = self.spawn(program)
            self.undo.callback(stop, self.handlers[program])
        process = self.handlers[program]
        names = Path("/sys/class/uio").glob("*/name")
        uio = next(name.parent.name for name in names if f"/{backstore.name}/" in name.read_text())

        def has_opened() -> bool:
            self.check_alive(process, program)
            return f"/dev/{uio}\n" in Path(f"/proc/{process.pid}/maps").read_text()

        wait_for(f"{program} to open its disk", has_opened)

    def use_daemon(self, daemon: Daemon) -> None:
        if daemon == self.daemon:
            return
        self.stop_daemon()
        self.daemon = daemon
        try:
            self.start_process()
            for _ in range(daemon.idle_disks):
                self.create(self.idle_disks, 1 << 30)
        except Failure:
            self.stop_daemon()
            raise

    def start_process(self) -> None:
        assert self.daemon
        program = self.daemon.program
        process = self.process = self.spawn(program, "serve", *self.daemon.flags)

        def is_ready() -> bool:
            self.check_alive(process, program)
            return succeeds(program, "list")

        wait_for("tcmu-mem to be ready", is_ready)

    def stop_daemon(self) -> None:
        self.idle_disks.close()
        if self.process:
            stop(self.process)
        self.daemon = self.process = None

    def tcmu_mem(self, *arguments: str) -> str:
        return run((self.daemon or Daemon()).program, *arguments)

    def create(self, undo: ExitStack, size: int, *flags: str) -> Disk:
        name = self.new_name()
        return self.adopt(undo, name, self.tcmu_mem("create", name, "--size", str(size), *flags))

    def clone(self, undo: ExitStack, parent: Disk) -> Disk:
        name = self.new_name()
        return self.adopt(undo, name, self.tcmu_mem("clone", str(parent.name), name))

    def adopt(self, undo: ExitStack, name: str, printed: str) -> Disk:
        undo.callback(self.tcmu_mem, "delete", "--force", name)
        return Disk(Path(printed.split()[0]), lio.find_backstore(name), name)

    def doorbell_counts(self, disk: Disk) -> tuple[int, int]:
        if not disk.name:
            return 0, 0
        stats = json.loads(self.tcmu_mem("stats", disk.name, "--json"))[0]
        return stats["commands"], stats["doorbells"]

    def private_node(self, device: Path) -> Path:
        """Another name for the device. udev watches the one in /dev, and would probe it during the next run."""
        node = self.scratch / self.new_name()
        os.mknod(node, stat.S_IFBLK | 0o600, device.stat().st_rdev)
        return node
