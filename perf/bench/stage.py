"""Gets a subject's disks ready for a job, and keeps them for later rounds."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from . import fio, lio
from .catalog import Subject
from .fio import Job
from .rig import Disk, Rig
from .system import run, succeeds


@dataclass
class Holding:
    """The disks of one subject that are of one size and kind, and what fio opens for each."""

    undo: ExitStack = field(default_factory=ExitStack)
    disks: list[Disk] = field(default_factory=list)
    targets: list[Path] = field(default_factory=list)


def settle() -> None:
    succeeds("udevadm", "settle")


class Stage:
    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.holdings: dict[tuple[Subject, int, str], Holding] = {}

    def prepare(self, subject: Subject, job: Job) -> tuple[Disk, list[Path]]:
        """Returns the first disk, and the devices or folders to run the job on."""
        if subject.daemon and subject.daemon != self.rig.daemon:
            self.release([key for key in self.holdings if key[0].daemon])
            self.rig.use_daemon(subject.daemon)
        key = (subject, job.size * subject.size_factor, job.on)
        if job.on == "empty" and key in self.holdings:
            self.release([key])
        holding = self.holdings.setdefault(key, Holding())
        if len(holding.disks) < job.disks:
            try:
                self.add_disks(holding, subject, job)
            except BaseException:
                self.release([key])
                raise
        return holding.disks[0], holding.targets[: job.disks]

    def add_disks(self, holding: Holding, subject: Subject, job: Job) -> None:
        size = job.size * subject.size_factor
        disks = [subject.make(self.rig, holding.undo, size) for _ in range(job.disks - len(holding.disks))]
        devices = [lio.attach_iscsi(holding.undo, d.backstore) if job.on == "iscsi" else d.device for d in disks]
        settle()
        for device in devices:
            Path("/sys/block", device.name, "queue/scheduler").write_text(subject.scheduler)
        targets = [self.rig.private_node(device) for device in devices]
        if job.on in fio.FILESYSTEMS:
            targets = [self.mount(holding.undo, node, job) for node in targets]
        elif job.on != "empty" and not subject.filled:
            fio.fill(targets, size)
        holding.disks += disks
        holding.targets += targets

    def mount(self, undo: ExitStack, device: Path, job: Job) -> Path:
        folder = self.rig.scratch / self.rig.new_name()
        folder.mkdir()
        run(f"mkfs.{job.on}", "-q", device)
        run("mount", "-t", job.on, device, folder)
        undo.callback(run, "umount", folder)
        run(*fio.command(job, [folder], 1), "--create_only=1", "--overwrite=1")
        return folder

    def release(self, keys: list[tuple[Subject, int, str]]) -> None:
        with ExitStack() as undo:
            for key in keys:
                undo.push(self.holdings.pop(key).undo)

    def close(self) -> None:
        self.release(list(self.holdings))
        settle()
