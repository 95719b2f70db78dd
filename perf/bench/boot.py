"""What an empty command costs in a virtual machine, counted in this machine's CPU time."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace

from .catalog import OURS
from .machines import host_shell
from .native import Host, compared, take_turns, timed
from .plan import Cost, Plan
from .system import PROJECT, Failure, run, say

ROUNDS = 5


def boot(host: Host, plan: Plan) -> Iterator[Cost]:
    commands: dict[str, list[str]] = {
        OURS: [str(host.program), "vm", "--cpus", "1", "--", "true"],
        "tests/vm": [str(PROJECT / "tests/vm"), "--cpus", "1", "--", "true"],
    }
    # The first turn fetches a kernel or builds an image.
    for command in commands.values():
        run(*command)
    # virtme-ng fetches no distribution's kernel, so it is given the one to compare on.
    if shutil.which("vng") and (kernel := os.environ.get("VNG_KERNEL")):
        peer = ["vng", "--run", kernel, "--cpus", "1", "--memory", "2G", "--exec", "true"]
        peer += [] if host_shell("have_kvm") else ["--disable-kvm"]
        try:
            run(*peer)
            commands["virtme-ng"] = peer
        except Failure as failure:
            say(f"perf: going on without virtme-ng: {failure}")
    times = take_turns(
        replace(plan, rounds=plan.rounds or ROUNDS),
        list(commands),
        lambda _, subject: timed(host, None, lambda: run(*commands[subject])),
    )
    cpu = {subject: [turn.commands for turn in turns] for subject, turns in times.items()}
    yield from compared(plan, "an empty command in a virtual machine, CPU time", cpu, 2)
