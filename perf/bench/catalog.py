"""What is measured, and what it is held against. A new subject, job or target is one entry here."""

from dataclasses import dataclass

from . import disks
from .fio import Job
from .rig import Daemon
from .system import MIB

OURS = "tcmu-mem"


@dataclass(frozen=True)
class Subject:
    name: str
    about: str
    make: disks.Maker
    daemon: Daemon | None = None
    scheduler: str = "none"
    size_factor: int = 1
    # Its maker writes the data itself.
    filled: bool = False


@dataclass(frozen=True)
class Comparison:
    """Subjects that take turns at the same jobs. "SUBJECT:JOB,JOB" keeps a subject to some of them."""

    subjects: tuple[str, ...]
    jobs: tuple[str, ...]
    # In a guest. A real machine has only the wall clock.
    measures: tuple[str, ...] = ("icount", "wall")


@dataclass(frozen=True)
class Target:
    """The least that `subject`'s figure may be as a multiple of `peer`'s, where more is better."""

    measure: str
    subject: str
    peer: str
    job: str
    least: float
    figure: str = "iops"


DEEP = "--rw=randrw --bs=4k --iodepth=64 --numjobs=3"
QD1 = "--rw=randread --bs=4k --iodepth=1"
FSYNC = "--rw=randwrite --bs=4k --ioengine=psync --fsync=1"
ONE_A_DISK = "--rw=randrw --bs=4k --iodepth=64"

JOBS = [
    Job("deep", "4 KiB random reads and writes, depth 64, 3 jobs", DEEP),
    Job("qd1", "4 KiB random reads, depth 1", QD1),
    Job("1M", "1 MiB sequential reads and writes, depth 8", "--rw=rw --bs=1M --iodepth=8"),
    Job("read", "4 KiB random reads, depth 64, 3 jobs", "--rw=randread --bs=4k --iodepth=64 --numjobs=3"),
    Job(
        "first-4k", "4 KiB random writes to an empty disk, depth 64", "--rw=randwrite --bs=4k --iodepth=64", on="empty"
    ),
    Job("first-1M", "1 MiB sequential writes to an empty disk, depth 8", "--rw=write --bs=1M --iodepth=8", on="empty"),
    Job("overwrite", "4 KiB random writes, depth 64, 3 jobs", "--rw=randwrite --bs=4k --iodepth=64 --numjobs=3"),
    Job("flush", "a 4 KiB random write and a flush, in turn", FSYNC),
    Job(
        "ext4-fsync", "the same to a file on ext4, through the page cache", f"{FSYNC} --direct=0 --size=40M", on="ext4"
    ),
    Job("xfs", "deep on xfs, 8 files a job", f"{DEEP} --nrfiles=8 --size=40M", size=320 * MIB, on="xfs"),
    Job("iscsi", "deep through open-iscsi on loopback", DEEP, on="iscsi"),
    Job("disks-1", "4 KiB random reads and writes, depth 64, one job", ONE_A_DISK, size=16 * MIB),
    Job("disks-2", "the same on each of 2 disks", ONE_A_DISK, disks=2, size=16 * MIB),
    Job("disks-8", "the same on each of 8 disks", ONE_A_DISK, disks=8, size=16 * MIB),
    Job("quiet", "qd1 while another disk runs deep", QD1, disks=2, size=16 * MIB, neighbour=DEEP),
]

SUBJECTS = [
    Subject(OURS, "a disk from `tcmu-mem create`", disks.ours(), Daemon()),
    Subject("runner", "tcmu-runner on a tmpfs file", disks.tcmu_runner()),
    Subject("runner-tuned", "tcmu-runner with our device settings", disks.tcmu_runner(disks.OUR_SETTINGS)),
    Subject("null", "our ring with no copy: the limit of TCMU", disks.null_handler),
    Subject("ramdisk", "LIO's ramdisk, in the kernel", disks.lio_ramdisk),
    Subject("fileio", "LIO's fileio on tmpfs, in the kernel", disks.lio_fileio),
    Subject("loop", "a loop device on tmpfs", disks.loop),
    Subject("scsi_debug", "scsi_debug with delay=0", disks.scsi_debug),
    Subject("ublk", "tcmu-mem through ublk", disks.ours("--via", "ublk"), Daemon()),
    Subject("volatile", "ublk with --cache volatile", disks.ours("--via", "ublk", "--cache", "volatile"), Daemon()),
    Subject("record", "tcmu-mem with --record", disks.ours("--record"), Daemon()),
    Subject("one-rule", "ublk with a rule that no request meets", disks.with_a_rule("--via", "ublk"), Daemon()),
    Subject("libublk", "libublk's ramdisk example", disks.libublk),
    Subject("libublk-tuned", "libublk with our device settings", disks.tuned(disks.libublk, nomerges="2", iostats="0")),
    Subject("nbd-1", "tcmu-mem through NBD, 1 socket", disks.ours("--via", "nbd", "--sockets", "1"), Daemon()),
    Subject("nbd-2", "tcmu-mem through NBD, 2 sockets", disks.ours("--via", "nbd", "--sockets", "2"), Daemon()),
    Subject("nbd-4", "tcmu-mem through NBD, 4 sockets", disks.ours("--via", "nbd", "--sockets", "4"), Daemon()),
    Subject("nbdkit", "nbdkit's memory plugin, 4 sockets", disks.nbdkit(4)),
    Subject("nbdkit-tuned", "nbdkit with our device settings", disks.tuned(disks.nbdkit(4), max_sectors_kb="1024")),
    Subject("unbatched", "tcmu-mem with a doorbell a command", disks.ours(), Daemon(flags=("--batch", "1"))),
    Subject("unpolled", "tcmu-mem without polling", disks.ours(), Daemon(flags=("--poll", "0"))),
    Subject("deadline", "tcmu-mem under mq-deadline", disks.ours(), Daemon(), scheduler="mq-deadline"),
    Subject("large", "tcmu-mem, ten times the size and data", disks.ours(), Daemon(), size_factor=10),
    Subject("idle-2", "tcmu-mem beside 2 idle disks", disks.ours(), Daemon(idle_disks=2)),
    Subject("idle-20", "tcmu-mem beside 20 idle disks", disks.ours(), Daemon(idle_disks=20)),
    Subject("clone-8", "a clone of the eighth generation", disks.eighth_clone, Daemon(), filled=True),
]

MAIN_JOBS = ("deep", "qd1", "1M")

COMPARISONS = {
    "peers": Comparison(
        (OURS, "runner", "null", "runner-tuned", "ramdisk", "fileio", "loop", "scsi_debug")
        + ("ublk", "libublk", "libublk-tuned:deep", "nbd-1:deep", "nbd-2:deep", "nbd-4", "nbdkit", "nbdkit-tuned:1M"),
        MAIN_JOBS,
    ),
    "first-writes": Comparison((OURS, "runner", "ublk", "loop"), ("first-4k", "first-1M")),
    "flushes": Comparison(("ublk", "volatile"), ("flush", "ext4-fsync"), ("icount",)),
    "recording": Comparison((OURS, "record"), ("first-4k", "first-1M", "overwrite"), ("icount",)),
    "rules": Comparison(("ublk", "one-rule"), MAIN_JOBS, ("icount",)),
    "workloads": Comparison(
        (OURS, "runner", "ramdisk:xfs,iscsi"), ("xfs", "iscsi", "disks-1", "disks-2", "disks-8", "quiet")
    ),
    "settings": Comparison((OURS, "deadline", "unbatched:deep", "unpolled"), ("deep", "qd1")),
    "scaling": Comparison((OURS, "large:deep", "idle-2:deep", "idle-20:deep"), ("deep",), ("icount",)),
    "clones": Comparison((OURS, "clone-8"), ("read",), ("icount",)),
}


def main_job_targets(measure: str, peer: str, *least: float) -> list[Target]:
    return [Target(measure, OURS, peer, job, ratio) for job, ratio in zip(MAIN_JOBS, least, strict=True)]


TARGETS = [
    *main_job_targets("icount", "runner", 1.28, 1.45, 1.8),
    *main_job_targets("wall", "runner", 2, 3, 1.5),
    *main_job_targets("icount", "null", 0.97, 0.97, 0.85),
    Target("icount", OURS, "runner", "first-4k", 1.25),
    Target("icount", OURS, "runner", "first-1M", 1.8),
    Target("icount", "ublk", "loop", "first-4k", 0.9),
    Target("icount", "ublk", "loop", "first-1M", 1.5),
    *(Target("icount", "record", OURS, job, 1 / 1.15) for job in ("first-4k", "first-1M", "overwrite")),
    Target("icount", "volatile", "ublk", "flush", 1 / 2.5),
    *(Target("icount", "one-rule", "ublk", job, 1 / 1.03) for job in MAIN_JOBS),
    Target("wall", OURS, "ramdisk", "deep", 1),
    # Less latency is better, so the two change places.
    Target("wall", "runner", OURS, "deep", 1, "p99.9_us"),
    Target("wall", OURS, "runner", "quiet", 1),
    Target("icount", OURS, "unbatched", "deep", 10, "commands_a_doorbell"),
    Target("icount", "ublk", "ramdisk", "deep", 1.25),
    Target("icount", "ublk", "loop", "deep", 1.1),
    Target("icount", "ublk", "loop", "qd1", 1),
    Target("icount", "ublk", "libublk", "deep", 1),
    Target("icount", "nbd-4", "nbdkit", "deep", 1.25),
    Target("icount", "large", OURS, "deep", 1 / 1.05),
    Target("icount", "idle-20", "idle-2", "deep", 1 / 1.05),
    Target("icount", "clone-8", OURS, "read", 1 / 1.05),
]
