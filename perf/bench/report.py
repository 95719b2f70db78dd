"""Turns results into Markdown tables that also read well on a terminal."""

from collections.abc import Iterator
from statistics import median
from typing import TypedDict

from .catalog import JOBS, TARGETS
from .plan import Cost, Results, Series

MEASURES = {"icount": "instructions per I/O", "wall": "wall clock", "native": "the host's clocks"}


class Verdict(TypedDict):
    measure: str
    job: str
    ratio: str
    values: list[float]
    least: float
    met: bool


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread(values: list[float], unit: str = "") -> str:
    show = "{:.2f}".format if unit == "x" else number
    middle = show(median(values)) + unit
    return middle if len(values) == 1 else f"{middle} ({show(min(values))} to {show(max(values))})"


def table(rows: list[list[str]], text_columns: int = 1) -> str:
    """The first row is the heading. A column with nothing under its heading is left out."""
    kept = [place for place in range(len(rows[0])) if any(row[place] for row in rows[1:])]
    rows = [[row[place].replace("|", "\\|") for place in kept] for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width if at < text_columns else "-" * (width - 1) + ":" for at, width in enumerate(widths)])
    cells = (
        [c.ljust(widths[at]) if at < text_columns else c.rjust(widths[at]) for at, c in enumerate(r)] for r in rows
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def grouped(results: Results) -> dict[tuple[str, str], dict[str, list[Series]]]:
    """By measure and part, then by job. Only series in one such list took turns, so only they are compared."""
    groups: dict[tuple[str, str], dict[str, list[Series]]] = {}
    for series in results.series:
        if series["figures"]:
            groups.setdefault((series["measure"], series["part"]), {}).setdefault(series["job"], []).append(series)
    return groups


def ratios(above: Series, below: Series, figure: str = "iops") -> list[float]:
    """Round by round, for as many rounds as both have."""
    pairs = zip(above["figures"].get(figure, []), below["figures"].get(figure, []), strict=False)
    return [one / other for one, other in pairs]


def verdicts(results: Results) -> Iterator[Verdict]:
    for target in TARGETS:
        for (measure, _), jobs in grouped(results).items():
            found = {series["subject"]: series for series in jobs.get(target.job, [])}
            if measure != target.measure or not {target.subject, target.peer} <= found.keys():
                continue
            if values := ratios(found[target.subject], found[target.peer], target.figure):
                figure = {"iops": "IOPS"}.get(target.figure, target.figure.removesuffix("_us").replace("_", " "))
                ratio, met = f"{figure}, {target.subject} over {target.peer}", median(values) >= target.least
                yield Verdict(measure=measure, job=target.job, ratio=ratio, values=values, least=target.least, met=met)


def comparison_table(measure: str, jobs: dict[str, list[Series]]) -> str:
    first = next(iter(jobs.values()))[0]["subject"]
    columns = {"p50_us": "p50 µs", "p99_us": "p99 µs", "p99.9_us": "p99.9 µs", "cpu_us": "CPU µs/I/O"}
    # Time on an instruction clock says nothing about latency.
    columns = (columns if measure == "wall" else {}) | {"commands_a_doorbell": "Commands a doorbell"}
    rows = [["Job", "Subject", "IOPS", f"{first} over it", "Instructions/I/O", *columns.values()]]
    for job, turns in jobs.items():
        base = next((series for series in turns if series["subject"] == first), None)
        for series in turns:
            figures = series["figures"]
            ratio = spread(ratios(base, series), "x") if base and base is not series else ""
            instructions = number(1e9 / median(figures["iops"])) if measure == "icount" else ""
            rest = [number(median(figures[name])) if name in figures else "" for name in columns]
            rows.append([job, series["subject"], spread(figures["iops"]), ratio, instructions, *rest])
    return table(rows, 2)


def cost_row(cost: Cost) -> list[str]:
    most, least, unit, middle = cost["most"], cost.get("least"), cost["unit"], median(cost["values"])
    value = spread(cost["values"], "x") if unit == "x" else f"{spread(cost['values'])} {unit}"
    met = (most is None or middle <= most) and (least is None or middle >= least)
    bounds = ["" if bound is None else number(bound) for bound in (most, least)]
    return [cost["name"], value, *bounds, ("met" if met else "MISSED") if any(bounds) else ""]


def sections(results: Results) -> Iterator[str]:
    yield "\n".join(f"- By {MEASURES[measure]}: {machine}" for measure, machine in results.machines.items())
    if used := [job for job in JOBS if any(series["job"] == job.name for series in results.series)]:
        yield "\n".join(f"- `{job.name}`: {job.about}" for job in used)
        yield "A figure is the median of the rounds, with the least and the greatest in brackets."
    for (measure, part), jobs in grouped(results).items():
        yield f"## {part.capitalize()}, by {MEASURES[measure]}"
        yield comparison_table(measure, jobs)
    for profile in results.profiles:
        title = f"{profile['subject']} at {profile['job']}, by {MEASURES[profile['measure']]}"
        yield f"## Profile of {title} ({profile['samples']:,} samples)"
        for heading, shares in profile["shares"].items():
            yield table([[heading, "Share"], *([name, f"{share:.1f}%"] for name, share in shares.items())])
    if results.costs:
        yield "## Costs"
        yield table([["Cost", "Measured", "At most", "At least", "Target"], *map(cost_row, results.costs)])
    if found := list(verdicts(results)):
        yield "## Targets"
        rows = [["Measure", "Job", "Ratio", "Measured", "At least", "Target"]]
        for verdict in found:
            figures = [
                spread(verdict["values"], "x"),
                f"{verdict['least']:.2f}x",
                "met" if verdict["met"] else "MISSED",
            ]
            rows.append([MEASURES[verdict["measure"]], verdict["job"], verdict["ratio"], *figures])
        yield table(rows, 3)
    if results.failures:
        yield "## Not measured"
        yield "\n".join(f"- {failure}" for failure in results.failures)


def markdown(results: Results) -> str:
    return "\n\n".join(sections(results)).strip() + "\n"
