"""Sends plans to where they run: this machine, or guests."""

import json
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

from .plan import Plan, Results
from .system import PROJECT, Failure, say

# The programs that a real machine needs for a subject, job or part, beside fio.
TOOLS = {
    "runner": ["tcmu-runner"],
    "runner-tuned": ["tcmu-runner"],
    "nbdkit": ["nbdkit", "nbd-client"],
    "xfs": ["mkfs.xfs"],
    "iscsi": ["iscsiadm"],
    "creation": ["targetcli"],
    "profile": ["perf"],
    "ext4-fsync": ["mkfs.ext4"],
    "life": ["mkfs.ext4"],
    "power-cycle": ["mkfs.ext4", "dmsetup"],
    "server": ["nbdkit", "nbdcopy", "qemu-nbd"],
    "trims": ["nbdkit", "nbdcopy"],
    "server-throttle": ["nbdkit", "nbdcopy"],
    "images": ["zstd"],
}


def host_shell(*command: str | Path) -> bool:
    """Calls a function of the test harness, which knows how to install things and to become root."""
    script = ("bash", "-c", 'source "$1" && shift && "$@"', "perf", PROJECT / "tests/harness/host.sh")
    return subprocess.run([*script, *command]).returncode == 0


def build(profile: str, folder: Path) -> None:
    if subprocess.run([PROJECT / "tests/harness/build", profile, folder]).returncode:
        raise Failure("the build failed; see above")


def build_libublk(folder: Path) -> None:
    if subprocess.run([PROJECT / "perf/build-libublk", folder]).returncode:
        say("perf: going on without libublk")


def carry_out(plan: Plan, programs: Path, kernel: str | None) -> Results:
    """Runs the plan in a guest with that kernel, or here without one."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "plan").write_text(json.dumps(asdict(plan)))
        if kernel and plan.measure != "native":
            options = ["--kernel", kernel, "--dir", name, "--memory", "4G", "--timeout", "7200"]
            options += [word for program in programs.iterdir() for word in ("--bin", str(program))]
            options += ["--icount"] if plan.measure == "icount" else []
            command = ["env", "PYTHONPATH=/project/perf", "python3", "-B", "-m", "bench.measure", "plan", "results"]
            subprocess.run([PROJECT / "tests/vm", *options, "--", *command])
        else:
            settings = [f"PYTHONPATH={PROJECT / 'perf'}", f"PATH={programs}:{os.environ['PATH']}:/usr/sbin:/sbin"]
            files = [folder / "plan", folder / "results"]
            as_root = [] if plan.measure == "native" else ["as_root"]
            host_shell(*as_root, "env", *settings, "python3", "-B", "-m", "bench.measure", *files)
        if not (folder / "results").exists():
            return Results(failures=[f"{plan.measure}, {', '.join(plan.parts)}: did not finish; see above"])
        return Results(**json.loads((folder / "results").read_text()))


def install_for(names: set[str]) -> None:
    """A tool that cannot be installed costs only the figures that need it."""
    for tool in sorted({"fio"} | {tool for name in names for tool in TOOLS.get(name, [])}):
        if not host_shell("need_tools", tool):
            say(f"perf: going on without {tool}")


def carry_out_all(plans: list[Plan], programs: Path, kernel: str | None) -> Results:
    results = Results()
    for plan in plans:
        # An instruction count does not depend on what else the host does, so each part gets a guest and a core.
        pieces = [replace(plan, parts=[part]) for part in plan.parts] if plan.measure == "icount" else [plan]
        guests = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 4))
        try:
            for piece in guests.map(lambda piece: carry_out(piece, programs, kernel), pieces):
                results.add(piece)
        finally:
            guests.shutdown(cancel_futures=True)
    return results
