"""`tcmu-mem crash`."""

import json
from typing import Any

from ._command import Option, check, execute

Failure = dict[str, Any]
"""An entry of `failures` in `tcmu-mem crash --json`."""


def crash(**options: Option) -> list[Failure]:
    """Records `run`, checks the states that a power cut could have left, and returns those that failed.

    The keywords are the flags of `tcmu-mem crash`. If nothing could be tested it raises `Error`.
    """
    done = execute("crash", [], options)
    failures: list[Failure] = json.loads(done.stdout)["failures"] if done.returncode == 1 and done.stdout else []
    check(0 if failures else done.returncode, done.stderr)
    return failures
