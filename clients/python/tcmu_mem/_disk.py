"""A disk that lasts as long as a `tcmu-mem run`, which in turn ends with this process."""

import os
import subprocess
import tempfile
import weakref
from pathlib import Path
from typing import IO, Any, Literal

from ._command import Error, Option, Value, ask, check, flags, program

Keep = Literal["none", "random"]
# It ends at a line, or when this process has gone.
HOLD = r'printf "%s\0" "$DISK_NAME" "$DISKS" "${MNT-}"; exec >&-; read -r line || true'


def release(run: "subprocess.Popen[bytes]", log: IO[bytes], owner: int) -> None:
    # A forked child does not own the disk.
    if os.getpid() != owner:
        return
    run.communicate(b"\n")
    with log:
        log.seek(0)
        check(run.returncode, log.read().decode(errors="replace"))


class Disk:
    """A new disk. It is removed by `close`, at the end of a `with`, or however this process ends.

    The keywords are the flags of `tcmu-mem create`. With `fs` it has a filesystem at `mount`.
    """

    def __init__(self, size: str | int | None = None, **options: Option) -> None:
        off = [
            f"--no-{key.replace('_', '-')}" for key, value in options.items() if value is False and "clone" in options
        ]
        words = [program(), "run", "--json", *flags({"size": size, **options}), *off, "--", "/bin/sh", "-c", HOLD]
        environment = {key: value for key, value in os.environ.items() if key != "MNT"}
        log = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts as long as the disk
        run = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment)
        self._release = weakref.finalize(self, release, run, log, os.getpid())
        assert run.stdout
        shown = b""
        while shown.count(b"\0") < 3 and (more := os.read(run.stdout.fileno(), 4096)):
            shown += more
        if shown.count(b"\0") < 3:
            self.close()
            raise Error("system", "tcmu-mem ended without a disk")
        name, paths, mount, _ = os.fsdecode(shown).split("\0")
        self.name: str = name
        """What the `tcmu-mem` command knows it by."""
        self.paths: list[str] = paths.split()
        """The device or URL of each path."""
        self._mount = Path(mount) if mount else None
        self._inherited: dict[str, Option] = {
            key: options[key] for key in ("fs", "mount_options", "via") if key in options
        }

    def __enter__(self) -> "Disk":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tcmu_mem.Disk {self.name} at {self._mount or self.paths}>"

    def close(self) -> None:
        """Unmounts and removes it, with whatever is built on it."""
        self._release()

    @property
    def path(self) -> str:
        """Its first device, or its URL."""
        if not self.paths:
            raise Error("invalid", "the disk was made with no path")
        return self.paths[0]

    @property
    def mount(self) -> Path:
        """The folder that its filesystem is mounted at."""
        if not self._mount:
            raise Error("invalid", 'the disk has no filesystem; make it with fs="ext4"')
        return self._mount

    def info(self) -> dict[str, Any]:
        """The disk, as `tcmu-mem list --json` gives it."""
        for disk in ask("list"):
            if disk["name"] == self.name:
                return dict(disk)
        raise Error("not-found", f"{self.name!r} has been deleted")

    def stats(self) -> dict[str, Any]:
        """Its counts, bytes, errors and latencies, as `tcmu-mem stats --json` gives them."""
        return dict(ask("stats", self.name)[0])

    def add_fault(self, kind: str, **options: Option) -> int:
        """Adds a fault rule, as in `add_fault("error", on="write", count=1)`, and returns its id."""
        return int(ask("fault add", self.name, kind, **options))

    def faults(self) -> list[dict[str, Any]]:
        """Its rules, each with its `id` and its `hits`."""
        return list(ask("fault list", self.name))

    def clear_faults(self, rule: int | None = None) -> None:
        """Removes the rule with this id, or all rules."""
        ask("fault clear", self.name, *([] if rule is None else [rule]))

    def throttle(self, **options: Option) -> None:
        """Changes its speed, as in `throttle(like="hdd")`, `throttle(iops=100, on="write")` or `throttle(off=True)`."""
        ask("throttle", self.name, **options)

    def snapshot(self, tag: str) -> None:
        """Freezes what has reached the disk. What the page cache still holds is not in it."""
        ask("snapshot", self.name, tag)

    def rollback(self, tag: str) -> None:
        """Returns to a snapshot. Its folder, which must be idle, is mounted again."""
        ask("rollback", self.name, tag)

    def clone(self, tag: str | None = None, **options: Option) -> "Disk":
        """A new disk that shares the memory of this one or of a snapshot. False turns an inherited option off."""
        source = self.name if tag is None else f"{self.name}@{tag}"
        merged: dict[str, Any] = {**self._inherited, "clone": source, **options}
        return Disk(**merged)

    def resize(self, size: str | int) -> None:
        """Grows the disk, but not its filesystem."""
        ask("resize", self.name, size)

    def save(self, file: Value, format: str | None = None) -> None:
        """Writes an image, in the format that the file's name says."""
        ask("save", self.name, file, format=format)

    def power_cut(self, *, keep: Keep = "none", seed: int | None = None, after: int | None = None) -> None:
        """Loses what was not flushed, now or at the Nth write or flush from now, and leaves the disk off."""
        ask("power-cut", self.name, keep=keep, seed=seed, after=after)

    def power_on(self) -> None:
        """Brings back a disk that is not mounted. For one with a folder, use `power_cycle`."""
        ask("power-on", self.name)

    def power_cycle(self, *, keep: Keep = "none", seed: int | None = None, kill: bool = False) -> None:
        """Cuts the power unless it is off, unmounts, powers on and mounts at the same place.

        It refuses a folder that is in use. With `kill` it ends the other processes that use it, after the cut.
        """
        power_cycle(self, keep=keep, seed=seed, kill=kill)


def power_cycle(*disks: Disk, keep: Keep = "none", seed: int | None = None, kill: bool = False) -> None:
    """As `Disk.power_cycle`, for disks that lose their power at one instant."""
    ask("power-cycle", *(disk.name for disk in disks), keep=keep, seed=seed, kill=kill)
