"""Carries out a plan on this machine, as root unless it is native: python3 -m bench.measure PLAN RESULTS"""

import json
import os
import re
import signal
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

from .catalog import COMPARISONS, Comparison
from .compare import compare
from .native import Host
from .parts import COSTS, NATIVE
from .plan import Plan, Results
from .profile import profile
from .rig import Rig
from .system import Failure, run, say, succeeds


def describe_machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cpu = model[1] if model else os.uname().machine
    if "TCG" in cpu:
        cpu = "emulated CPU (QEMU)"
    return f"{os.cpu_count()} x {cpu}, Linux {os.uname().release}, {run('fio', '--version')}"


def measure_part(rig: Rig | Host, plan: Plan, part: str, results: Results) -> None:
    if isinstance(rig, Host):
        results.costs += NATIVE[part](rig, plan)
    elif part == "profile":
        results.profiles += profile(rig, plan)
    elif part in COSTS:
        results.costs += COSTS[part][0](rig, plan)
    else:
        compare(rig, plan, part, COMPARISONS.get(part, Comparison(tuple(plan.subjects), tuple(plan.jobs))), results)


def prepare(undo: ExitStack, plan: Plan) -> Rig | Host:
    if plan.measure == "native":
        return Host(undo, plan)
    for server in "tcmu-mem", "tcmu-runner":
        if succeeds("pidof", server):
            raise Failure(f"{server} is running, and the benchmark starts its own; stop it, or use --guest")
    return Rig(undo)


def measure(plan: Plan) -> Results:
    results = Results({plan.measure: describe_machine()})
    with ExitStack() as undo:
        rig = prepare(undo, plan)
        for part in plan.parts:
            began = time.monotonic()
            try:
                measure_part(rig, plan, part, results)
            except (Failure, OSError) as failure:
                results.failures.append(f"{plan.measure}, {part}: {failure}")
            took = f" in {time.monotonic() - began:.0f} s" * (plan.measure != "icount")
            say(f"{plan.measure}: {part} done{took}")
    return results


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        measured = measure(Plan(**json.loads(Path(sys.argv[1]).read_text())))
    except Failure as failure:
        sys.exit(f"perf: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
    Path(sys.argv[2]).write_text(json.dumps(asdict(measured)))
