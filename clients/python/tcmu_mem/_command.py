"""Running the `tcmu-mem` program, and reading its JSON."""

import json
import os
import shutil
import subprocess
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import metadata
from typing import Any

Value = str | int | float | os.PathLike[str]
Option = Value | bool | Sequence[Value] | None


class Error(Exception):
    """A refusal. `kind` is for programs, as in "in-use", and the text names the cause and the remedy."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message

    def __str__(self) -> str:
        return self.message


@cache
def program() -> str:
    """The wheel's own, even where its environment is not activated."""
    try:
        files = metadata.files("tcmu-mem") or []
    except metadata.PackageNotFoundError:
        files = []
    candidates = [str(file.locate()) for file in files if file.name == "tcmu-mem"]
    for candidate in [*candidates, "tcmu-mem"]:
        if found := shutil.which(candidate):
            return found
    raise Error("not-found", "there is no program 'tcmu-mem'; install its wheel, or put it on PATH")


def flags(options: Mapping[str, Option]) -> list[str]:
    """True is a switch, a list repeats its flag, and False and None leave it out."""
    words = []
    for key, value in options.items():
        flag = "--" + key.rstrip("_").replace("_", "-")
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            values = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
            words += [f"{flag}={os.fspath(each) if isinstance(each, os.PathLike) else each}" for each in values]
    return words


def check(status: int, said: str) -> None:
    """Passes on the warnings in a command's standard error, and raises its error."""
    lines = said.splitlines()
    error = Error("system", said.strip() or f"tcmu-mem ended with status {status}") if status else None
    if status and lines and lines[-1].startswith("{"):
        last = json.loads(lines.pop())
        error = Error(last["kind"], last["message"])
    for line in lines:
        warnings.warn(line, RuntimeWarning, stacklevel=4)
    if error:
        raise error


def execute(
    command: str, arguments: Sequence[Value], options: Mapping[str, Option]
) -> subprocess.CompletedProcess[str]:
    words = [program(), *command.split(), "--json", *flags(options), "--", *map(str, arguments)]
    return subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")


def ask(command: str, *arguments: Value, **options: Option) -> Any:
    done = execute(command, arguments, options)
    check(done.returncode, done.stderr)
    return json.loads(done.stdout or "null")
