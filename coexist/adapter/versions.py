"""Compares a framework's version with the oldest that its adapter supports, and gives each warning about it once."""

import re
import sys
from collections.abc import Callable
from typing import Protocol

from coexist.base import log

#: The warnings that this process, or the caller of this worker, has given.
warnings_given: set[str] = set()

_report: Callable[[str], object] = log.warn


_RELEASE = re.compile(r"[0-9]+(\.[0-9]+)*")


class Versioned(Protocol):
    """The part of an adapter that gives its framework's name and version."""

    name: str
    oldest_version: str

    @property
    def modules(self) -> tuple[str, ...]: ...

    def version(self) -> str: ...


def numbers(version: str) -> tuple[int, ...]:
    """Return the version's first three numbers, padded with zeros, or () if it has none.

    A pre-release or local build, as in "2.6.0a0+git", counts as its release.
    """
    match = _RELEASE.match(version)
    if match is None:
        return ()
    return (*map(int, match[0].split(".")), 0, 0)[:3]


def is_too_old(adapter: Versioned) -> bool:
    """Return whether the framework is below `oldest_version`. One that is not imported, or has no version, is not."""
    found = numbers(adapter.version())
    return bool(found) and found < numbers(adapter.oldest_version)


def describe_too_old(adapter: Versioned) -> str:
    """Return a sentence that gives the version found and the version needed."""
    found = f"{sys.executable} has {adapter.name} {adapter.version()}"
    return f"{found}, and coexist needs {adapter.oldest_version} or later."


def too_old_warning(adapter: Versioned) -> str:
    """Return the warning for a framework that is too old, and that is used without a budget."""
    return (
        f"{describe_too_old(adapter)} It runs, but cannot have a budget, and its settings, seeds and models may not "
        f"reach a worker. Upgrade {adapter.name} there."
    )


def warn_once(message: str) -> None:
    """Give the warning, unless this process or its caller already has."""
    if message not in warnings_given:
        warnings_given.add(message)
        _report(message)


def report_to(report: Callable[[str], object]) -> None:
    """Give warnings to this function from now on, as a worker does in order to pass them to its caller."""
    global _report
    _report = report
