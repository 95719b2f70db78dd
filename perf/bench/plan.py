"""What one machine is asked to measure, and what it hands back. Both travel as JSON."""

import shlex
from dataclasses import dataclass, field
from typing import TypedDict

from . import catalog, disks
from .rig import Daemon


class Variant(TypedDict, total=False):
    name: str
    serve: str
    create: str
    binary: str
    scheduler: str
    after: str


@dataclass
class Plan:
    measure: str
    parts: list[str]
    rounds: int | None
    seconds: float
    # For the parts "chosen" and "profile".
    subjects: list[str]
    jobs: list[str]
    variants: list[Variant]

    def subject(self, name: str) -> catalog.Subject:
        known = [*catalog.SUBJECTS, *map(variant_subject, self.variants)]
        return next(subject for subject in known if subject.name == name)


def variant_subject(variant: Variant) -> catalog.Subject:
    about = ", ".join(f"{key}={value}" for key, value in variant.items() if key != "name")
    flags, after = tuple(shlex.split(variant.get("serve", ""))), variant.get("after", "")
    daemon = Daemon(variant.get("binary", catalog.OURS), flags, owner=variant["name"] if after else "")
    make = disks.ours(*shlex.split(variant.get("create", "")), after=after)
    return catalog.Subject(variant["name"], about, make, daemon, variant.get("scheduler", "none"))


class Series(TypedDict):
    """One subject at one job: each figure's value in each round."""

    measure: str
    part: str
    job: str
    subject: str
    figures: dict[str, list[float]]


class Cost(TypedDict):
    measure: str
    name: str
    unit: str
    values: list[float]
    most: float | None
    least: float | None


class Profile(TypedDict):
    measure: str
    subject: str
    job: str
    samples: int
    # Under each heading, names and their percentages.
    shares: dict[str, dict[str, float]]


@dataclass
class Results:
    machines: dict[str, str] = field(default_factory=dict)
    series: list[Series] = field(default_factory=list)
    costs: list[Cost] = field(default_factory=list)
    profiles: list[Profile] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def add(self, other: "Results") -> None:
        self.machines |= other.machines
        self.series += other.series
        self.costs += other.costs
        self.profiles += other.profiles
        self.failures += other.failures
