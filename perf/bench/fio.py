"""Runs fio once and turns its report into figures."""

import json
import os
import resource
import time
from dataclasses import dataclass
from pathlib import Path

from .system import MIB, Failure, run

COMMON = ("--ioengine=libaio", "--direct=1", "--output-format=json", "--eta=never", "--group_reporting")
PERCENTILES = {"p50_us": "50.000000", "p99_us": "99.000000", "p99.9_us": "99.900000"}
FILESYSTEMS = ("xfs", "ext4")


@dataclass(frozen=True)
class Job:
    name: str
    about: str
    options: str
    disks: int = 1
    size: int = 128 * MIB
    # "raw" is the device, written beforehand; the others are "empty", "iscsi" and those of FILESYSTEMS.
    on: str = "raw"
    # A load for the last disk, which is then not measured.
    neighbour: str = ""


def fill(devices: list[Path], size: int | str = "100%") -> None:
    sections = [word for device in devices for word in ("--name=fill", f"--filename={device}")]
    run("fio", *COMMON, "--rw=write", "--bs=1M", "--iodepth=8", f"--size={size}", *sections)


def command(job: Job, targets: list[Path], seconds: float) -> list[str]:
    words = ["fio", *COMMON, "--unified_rw_reporting=1", "--lat_percentiles=1", f"--runtime={round(seconds * 1000)}ms"]
    if job.on != "empty":
        words.append("--time_based")
    for target in targets:
        words.append(f"--name={job.name}")
        words += [f"--directory={target}"] if job.on in FILESYSTEMS else [f"--filename={target}", f"--size={job.size}"]
        is_neighbour = job.neighbour and target == targets[-1]
        words += ["--new_group", *job.neighbour.split()] if is_neighbour else job.options.split()
    return words


def cpu_seconds() -> tuple[float, float]:
    """Running totals of busy time: the whole machine's, and that of this process's finished children."""
    with open("/proc/stat") as stat:
        idle, waiting = map(int, stat.readline().split()[4:6])
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    machine = time.monotonic() * (os.cpu_count() or 1) - (idle + waiting) / os.sysconf("SC_CLK_TCK")
    return machine, children.ru_utime + children.ru_stime


def measure(job: Job, targets: list[Path], seconds: float) -> dict[str, float]:
    machine_before, fio_before = cpu_seconds()
    printed = run(*command(job, targets, seconds))
    machine_after, fio_after = cpu_seconds()
    group = json.loads(printed[printed.index("{") :])["jobs"][0]
    io = group["mixed"]
    if group["error"] or not io["total_ios"]:
        raise Failure(f"fio finished {io['total_ios']} I/Os, with error {group['error']}")
    figures = {"iops": io["iops"]} | {name: io["lat_ns"]["percentile"][key] / 1000 for name, key in PERCENTILES.items()}
    if not job.neighbour:
        # All that the machine did, less fio's start-up and report.
        in_jobs = (group["usr_cpu"] + group["sys_cpu"]) / 100 * group["job_runtime"] / 1000
        elsewhere = max(0.0, (machine_after - machine_before) - (fio_after - fio_before))
        figures["cpu_us"] = (in_jobs + elsewhere) / io["total_ios"] * 1e6
    return figures
