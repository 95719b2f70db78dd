"""Samples the whole machine with perf during a job, and says where the daemon's time goes."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from . import catalog, fio
from .plan import Plan, Profile
from .rig import Rig
from .stage import Stage
from .system import Failure, run

SAMPLES_A_CPU = 3000
COPY = re.compile(r"memcpy|memmove|memset|copy")
IDLE = re.compile(r"safe_halt|idle")
# A kernel sample belongs to the first of these that is on its stack.
KERNEL_WORK = {
    "uio_write": "uio_write (the doorbell)",
    "madvise_collapse": "allocating the store",
    "handle_mm_fault": "page faults",
    "shmem_fallocate": "allocating the store",
    "do_epoll_wait": "waiting and waking",
    "schedule": "waiting and waking",
}


@dataclass
class Sample:
    pid: int
    command: str
    in_kernel: bool
    # Innermost first.
    stack: list[str]


def parse(script: str) -> Iterator[Sample]:
    for record in script.split("\n\n"):
        head, *lines = record.strip().splitlines() or [""]
        frames = [line.split(None, 1) for line in lines]
        if frames:
            command, pid = head.rsplit(None, 1)
            yield Sample(int(pid), command, len(frames[0][0]) == 16, [frame[-1] for frame in frames])


def daemon_work(sample: Sample) -> str:
    if not sample.in_kernel:
        return "the copy" if COPY.search(sample.stack[0]) else "our own code, polling included"
    return next((work for symbol, work in KERNEL_WORK.items() if symbol in sample.stack), "the rest of the kernel")


def owner(sample: Sample, daemon: int) -> str:
    if sample.pid == daemon:
        return "the daemon"
    if sample.pid == 0:
        return "idle" if IDLE.search(sample.stack[0]) else "interrupts while idle"
    if sample.command.startswith(("kworker", "ksoftirqd")):
        return "the kernel's workers"
    return "fio and its system calls" if sample.command == "fio" else "others"


def shares(names: list[str], most: int | None = None) -> dict[str, float]:
    return {name: 100 * count / len(names) for name, count in Counter(names).most_common(most)}


def record(rig: Rig, command: list[str], seconds: float) -> list[Sample]:
    data = rig.scratch / "perf.data"
    options = ("--all-cpus", "-g", "--event=cpu-clock", "--no-buildid", "--no-bpf-event", "--output", str(data))
    run("perf", "record", *options, f"--freq={round(SAMPLES_A_CPU / seconds)}", "--", *command)
    samples = list(parse(run("perf", "script", "--input", data, "--fields", "comm,pid,ip,sym", "--no-inline")))
    data.unlink()
    return samples


def profile(rig: Rig, plan: Plan) -> Iterator[Profile]:
    seconds = plan.seconds * 4
    with closing(Stage(rig)) as stage:
        for subject in map(plan.subject, plan.subjects):
            if not subject.daemon:
                raise Failure(f"the profile is of tcmu-mem's daemon, which does not serve {subject.name}")
            for job in (job for job in catalog.JOBS if job.name in plan.jobs):
                _, targets = stage.prepare(subject, job)
                samples = record(rig, fio.command(job, targets, seconds), seconds)
                assert rig.process
                pid = rig.process.pid
                places = [place for place, sample in enumerate(samples) if sample.pid == pid]
                if not places:
                    raise Failure("perf took no sample of the daemon")
                # The daemon is asleep while fio starts and reports.
                during = samples[places[0] : places[-1] + 1]
                own = [samples[place] for place in places]
                found = {
                    "The machine": shares([owner(sample, pid) for sample in during]),
                    "The daemon": shares([daemon_work(sample) for sample in own]),
                    "The daemon's busiest functions": shares([sample.stack[0] for sample in own], 12),
                }
                yield Profile(
                    measure=plan.measure, subject=subject.name, job=job.name, samples=len(during), shares=found
                )
