"""The command line of perf/run."""

import argparse
import json
import re
import shutil
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

from . import chart, machines, report
from .catalog import COMPARISONS, JOBS, MAIN_JOBS, OURS, SUBJECTS
from .parts import COSTS, NATIVE
from .plan import Plan, Results, Variant, variant_subject
from .system import PROJECT, Failure, say

PARTS = [*COMPARISONS, *COSTS, *NATIVE]
SECONDS = {"icount": 0.2, "wall": 1.5}
NATIVE_SECONDS = 2.0
ABOUT = """\
Measures tcmu-mem beside its peers: on this machine if its kernel has TCMU, else in a guest, where it counts
instructions (icount) as well as the wall clock. The parts server, images and boot always run on this machine.
Prints tables, and writes results.json, results.md and chart.svg.

  perf/run                                         everything
  perf/run peers restart                           some parts
  perf/run --subjects tcmu-mem,null --jobs deep    one figure
  perf/run --variant b16 'serve=--batch 16'        another setting against the default
  perf/run profile --jobs deep,1M                  where the daemon's time goes
"""


def catalogue() -> str:
    lines = [f"parts: {', '.join(PARTS)}; and profile, only when named", "", "subjects:"]
    lines += [f"  {subject.name:14}{subject.about}" for subject in SUBJECTS]
    return "\n".join([*lines, "", "jobs:", *(f"  {job.name:14}{job.about}" for job in JOBS)])


def parser() -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    made = argparse.ArgumentParser(
        "perf/run", "%(prog)s [PART...] [OPTION...]", ABOUT, catalogue(), formatter_class=raw
    )
    add = made.add_argument
    add("parts", nargs="*", metavar="PART", help="what to measure; see below")
    add("--subjects", metavar="A,B", help="compare these; ratios are of the first")
    add("--jobs", metavar="A,B", help=f"at these jobs ({','.join(MAIN_JOBS)})")
    add(
        "--variant",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "KEY=VALUE"),
        help="add tcmu-mem with other settings as a subject: serve=FLAGS, create=FLAGS, binary=FILE (static, for a "
        "guest), scheduler=NAME, after=SHELL (run on each new disk, with $DISK and $DAEMON_PID)",
    )
    add("--measure", choices=list(SECONDS), help="only this measure; icount always takes a guest")
    add("--rounds", type=int, help="turns for each subject (5 by wall clock, 1 to 3 by icount)")
    add("--seconds", type=float, help=f"length of a turn ({NATIVE_SECONDS:g}; less in a guest; natively x 256 MiB)")
    add("--guest", action="store_true", help="use a guest even if this machine has TCMU")
    add("--kernel", choices=["6.12", "6.1", "backports"], help="use a guest with this kernel")
    add("--programs", type=Path, metavar="FOLDER", help="take tcmu-mem and null-handler from there and build nothing")
    add("--out", type=Path, default=PROJECT / "target/perf", metavar="FOLDER", help="for the files (target/perf)")
    add("--report", type=Path, nargs="+", metavar="JSON", help="measure nothing: report these earlier results")
    return made


def parse_variant(words: list[str]) -> Variant:
    name, keys = words[0], sorted(Variant.__annotations__.keys() - {"name"})
    if not re.fullmatch(r"[\w.+-]+", name) or any(subject.name == name for subject in SUBJECTS):
        raise ValueError(f"a variant starts with a new name of letters, digits and .+-, not {name!r}")
    settings = {"name": name}
    for word in words[1:]:
        key, _, value = word.partition("=")
        if key not in keys or not value:
            raise ValueError(f"{word!r} is not KEY=VALUE with one of {', '.join(keys)}")
        settings[key] = value
    if "binary" in settings and not Path(settings["binary"]).is_file():
        raise ValueError(f"there is no file {settings['binary']!r}")
    variant = cast(Variant, settings)
    variant_subject(variant)
    return variant


def chosen(kind: str, names: list[str], known: list[str]) -> list[str]:
    for name in names:
        if name not in known:
            raise ValueError(f"unknown {kind} {name!r}; choose from {', '.join(known)}")
    return list(dict.fromkeys(names))


def parse_request(options: argparse.Namespace) -> Plan:
    """All that is asked for, as one plan with no measure yet."""
    if (options.rounds is not None and options.rounds < 1) or (options.seconds is not None and options.seconds < 0.01):
        raise ValueError("--rounds is at least 1 and --seconds at least 0.01")
    variants = [parse_variant(words) for words in options.variant]
    added = [variant["name"] for variant in variants]
    parts = chosen("part", options.parts, [*PARTS, "profile"])
    profiling = "profile" in parts
    subjects = [OURS] if variants or profiling else [OURS, "runner", "null"]
    subjects = options.subjects.split(",") if options.subjects else subjects
    subjects = chosen("subject", subjects + added, [subject.name for subject in SUBJECTS] + added)
    jobs = options.jobs.split(",") if options.jobs else ["deep"] if profiling else list(MAIN_JOBS)
    if (options.subjects or options.jobs or variants) and not profiling:
        parts.append("chosen")
    return Plan("", parts or PARTS, options.rounds, 0, subjects, chosen("job", jobs, [j.name for j in JOBS]), variants)


def guest_measures(part: str) -> tuple[str, ...]:
    if part in COSTS:
        return (COSTS[part][1],)
    return COMPARISONS[part].measures if part in COMPARISONS else tuple(SECONDS)


def plans_for(request: Plan, options: argparse.Namespace, native: bool) -> list[Plan]:
    only = "wall" if native else options.measure
    plans = []
    on_devices = [part for part in request.parts if part not in NATIVE]
    for measure in [only] if only else SECONDS:
        # Parts that are named take the measure that is named, whatever suits them best.
        parts = [p for p in on_devices if native or (only and options.parts) or measure in guest_measures(p)]
        seconds = options.seconds or (NATIVE_SECONDS if native else SECONDS[measure])
        plans.append(replace(request, measure=measure, parts=parts, seconds=seconds))
    parts = [part for part in request.parts if part in NATIVE and (options.parts or not options.measure)]
    plans.append(replace(request, measure="native", parts=parts, seconds=options.seconds or NATIVE_SECONDS))
    return [plan for plan in plans if plan.parts]


def names_in(request: Plan) -> set[str]:
    names = set(request.parts)
    if names & {"chosen", "profile"}:
        names |= {*request.subjects, *request.jobs}
    for comparison in (COMPARISONS[part] for part in request.parts if part in COMPARISONS):
        names |= {*(entry.partition(":")[0] for entry in comparison.subjects), *comparison.jobs}
    return names


def measure(request: Plan, options: argparse.Namespace) -> Results:
    wants_guest = options.guest or options.kernel or options.measure == "icount"
    native = not wants_guest and machines.host_shell("host_has_tcmu")
    with tempfile.TemporaryDirectory() as folder:
        programs = Path(folder)
        if options.programs:
            for name in OURS, "null-handler":
                shutil.copy(options.programs / name, programs)
        else:
            machines.build("release", programs)
        for variant in request.variants:
            if "binary" in variant:
                shutil.copy(variant["binary"], programs / f"{OURS}-{variant['name']}")
                variant["binary"] = f"{OURS}-{variant['name']}"
        if "libublk" in names_in(request):
            machines.build_libublk(programs)
        if here := names_in(request) if native else names_in(request) & NATIVE.keys():
            machines.install_for(here)
        kernel = None if native else options.kernel or "6.12"
        return machines.carry_out_all(plans_for(request, options, native), programs, kernel)


def load(files: list[Path]) -> Results:
    results = Results()
    for file in files:
        try:
            saved = json.loads(file.read_text())
            results.add(Results(**{name: saved[name] for name in asdict(results)}))
        except (ValueError, KeyError, TypeError) as error:
            raise Failure(f"{file} is not a results.json of perf/run") from error
    return results


def publish(results: Results, folder: Path) -> None:
    tables, picture = report.markdown(results), chart.svg(results)
    print(tables)
    saved = asdict(results) | {"targets": list(report.verdicts(results))}
    (folder / "results.json").write_text(json.dumps(saved, indent=1) + "\n")
    (folder / "results.md").write_text(tables)
    (folder / "chart.svg").unlink(missing_ok=True)
    if picture:
        (folder / "chart.svg").write_text(picture)
    say(f"perf: the files are in {folder}")


def main() -> int:
    """Exits 1 if something could not be measured. A missed target is a result, not an error."""
    options = parser().parse_args()
    try:
        request = parse_request(options)
    except ValueError as error:
        say(f"perf: {error}")
        return 2
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        results = load(options.report) if options.report else measure(request, options)
        publish(results, options.out)
    except (Failure, OSError) as failure:
        say(f"perf: {failure}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 1 if results.failures else 0
