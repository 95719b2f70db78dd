"""The fixture `disk_factory`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import pytest

from . import Disk, Error

# This machine cannot give such a disk, and the test is not at fault.
UNAVAILABLE = ("permission-denied", "unsupported")


def pytest_addoption(parser: pytest.Parser) -> None:
    about = "skip, and do not fail, a test whose disk needs root or a module that is missing"
    parser.addoption("--tcmu-mem-skip-unavailable", action="store_true", help=about)


@pytest.fixture
def disk_factory(request: pytest.FixtureRequest) -> Iterator[Callable[..., Disk]]:
    """Makes disks as `tcmu_mem.Disk` does, and removes them when the test ends."""
    with ExitStack() as disks:

        def make(size: str | int | None = None, **options: Any) -> Disk:
            __tracebackhide__ = True
            try:
                return disks.enter_context(Disk(size, **options))
            except Error as error:
                if error.kind in UNAVAILABLE and request.config.getoption("--tcmu-mem-skip-unavailable"):
                    pytest.skip(error.message)
                raise error.with_traceback(None) from None

        yield make
