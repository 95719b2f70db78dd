"""Runs a comparison: every subject at every job, taking turns, for several rounds."""

from contextlib import closing
from dataclasses import replace

from . import catalog, fio
from .catalog import Comparison, Subject
from .fio import Job
from .plan import Plan, Results, Series
from .rig import Rig
from .stage import Stage
from .system import Failure, say


def turns(plan: Plan, comparison: Comparison) -> list[tuple[Subject, Job]]:
    jobs = {job.name: job for job in catalog.JOBS}
    pairs = []
    for entry in comparison.subjects:
        name, _, some = entry.partition(":")
        pairs += [(plan.subject(name), jobs[job]) for job in (some.split(",") if some else comparison.jobs)]
    # Subjects alternate within a job, unless that would restart the daemon at every turn.
    if len({subject.daemon for subject, _ in pairs if subject.daemon}) < 2:
        pairs.sort(key=lambda pair: comparison.jobs.index(pair[1].name))
    return pairs


def rounds(plan: Plan, part: str, subject: Subject, job: Job) -> int:
    if plan.rounds or plan.measure == "wall":
        return plan.rounds or 5
    # Instruction counts repeat closely, so only those that decide a headline target are taken again.
    targets = (target for target in catalog.TARGETS if target.measure == "icount" and target.job == job.name)
    decides = any(subject.name in (target.subject, target.peer) for target in targets)
    return 3 if decides and part not in ("settings", "scaling", "clones") else 1


def take_turn(stage: Stage, subject: Subject, job: Job, seconds: float) -> dict[str, float]:
    disk, targets = stage.prepare(subject, job)
    commands_before, doorbells_before = stage.rig.doorbell_counts(disk)
    figures = fio.measure(replace(job, size=job.size * subject.size_factor), targets, seconds)
    commands, doorbells = stage.rig.doorbell_counts(disk)
    if doorbells > doorbells_before:
        figures["commands_a_doorbell"] = (commands - commands_before) / (doorbells - doorbells_before)
    return figures


def compare(rig: Rig, plan: Plan, part: str, comparison: Comparison, results: Results) -> None:
    waiting = {
        (subject, job): Series(measure=plan.measure, part=part, job=job.name, subject=subject.name, figures={})
        for subject, job in turns(plan, comparison)
    }
    results.series += waiting.values()
    with closing(Stage(rig)) as stage:
        for number in range(max(rounds(plan, part, *pair) for pair in waiting)):
            say(f"{plan.measure}: {part}, round {number + 1}")
            # Every other round runs backwards, so that a drift of the machine favours nobody.
            for subject, job in list(waiting)[:: -1 if number % 2 else 1]:
                if number >= rounds(plan, part, subject, job):
                    continue
                try:
                    for name, value in take_turn(stage, subject, job, plan.seconds).items():
                        waiting[subject, job]["figures"].setdefault(name, []).append(value)
                except (Failure, OSError) as failure:
                    results.failures.append(f"{plan.measure}, {subject.name}, {job.name}: {failure}")
                    results.series.remove(waiting.pop((subject, job)))
