"""Draws a comparison as SVG: a row of panels for each measure, a panel for each job, a bar for each subject."""

from collections.abc import Iterator
from html import escape
from statistics import median

from .catalog import SUBJECTS
from .plan import Results, Series
from .report import MEASURES, grouped, number

LABELS, PANEL, BAR, ROW, MARGIN = 110, 260, 190, 20, 16
OUR_COLOUR, PEER_COLOUR = "#1f6feb", "#aeb6bf"
PEERS = {subject.name for subject in SUBJECTS if not subject.daemon}


def text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(content)}</text>'


def panel(left: float, top: float, subjects: list[str], turns: list[Series]) -> Iterator[str]:
    scale = BAR / max(max(series["figures"]["iops"]) for series in turns)
    for series in turns:
        values, y = series["figures"]["iops"], top + ROW * subjects.index(series["subject"])
        least, middle, most = (left + value * scale for value in (min(values), median(values), max(values)))
        colour = PEER_COLOUR if series["subject"] in PEERS else OUR_COLOUR
        yield f'<rect x="{left}" y="{y + 3}" width="{middle - left:.1f}" height="{ROW - 6}" fill="{colour}"/>'
        yield f'<path d="M{least:.1f} {y + ROW / 2}H{most:.1f}" stroke="#24292f"/>'
        yield text(most + 5, y + 14, number(median(values)))


def svg(results: Results) -> str | None:
    """Draws the first comparison in the results, if there is one."""
    groups = grouped(results)
    if not groups:
        return None
    shown = next(iter(groups))[1]
    shapes, top, width = [], MARGIN, 760
    for (measure, part), jobs in groups.items():
        if part != shown:
            continue
        subjects = list(dict.fromkeys(series["subject"] for turns in jobs.values() for series in turns))
        title = "I/Os per billion instructions" if measure == "icount" else f"IOPS by {MEASURES[measure]}"
        shapes.append(text(MARGIN, top + 12, title, 'font-size="15" font-weight="bold"'))
        note = f"{results.machines[measure]}. Longer is better; a line spans the rounds."
        shapes.append(text(MARGIN, top + 30, note, 'fill="#57606a"'))
        top += 60
        for row, subject in enumerate(subjects):
            shapes.append(text(LABELS - 8, top + ROW * row + 14, subject, 'text-anchor="end"'))
        for column, (job, turns) in enumerate(jobs.items()):
            shapes.append(text(LABELS + PANEL * column, top - 5, job, 'font-weight="bold"'))
            shapes += panel(LABELS + PANEL * column, top, subjects, turns)
        top += ROW * len(subjects) + MARGIN
        width = max(width, LABELS + PANEL * len(jobs))
    size = f'width="{width}" height="{top}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {width} {top}" font-family="sans-serif" '
    return "\n".join([head + 'font-size="12" fill="#24292f">', f'<rect {size} fill="#fff"/>', *shapes, "</svg>\n"])
