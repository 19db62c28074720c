"""Compares a framework's version with the oldest that its adapter supports, and says what follows."""

import re
import sys
from collections.abc import Callable
from typing import Protocol

from coexist.base import log

#: The warnings that this process, or the caller of this worker, has given.
said: set[str] = set()


class Versioned(Protocol):
    """The part of an adapter that is needed here."""

    name: str
    oldest_version: str

    @property
    def modules(self) -> tuple[str, ...]: ...

    def version(self) -> str: ...


def numbers(version: str) -> tuple[int, ...]:
    """The first three, padded with zeros. A pre-release or local build, as in "2.6.0a0+git", counts as its release."""
    match = re.match(r"[0-9]+(\.[0-9]+)*", version)
    return (*map(int, match[0].split(".")), 0, 0)[:3] if match else ()


def is_too_old(adapter: Versioned) -> bool:
    """False if the framework is not imported, or does not give its version."""
    return () < numbers(adapter.version()) < numbers(adapter.oldest_version)


def complaint(adapter: Versioned) -> str:
    found = f"{sys.executable} has {adapter.name} {adapter.version()}"
    return f"{found}, and coexist needs {adapter.oldest_version} or later."


def warning(adapter: Versioned) -> str:
    return (
        f"{complaint(adapter)} It runs, but cannot have a budget, and its settings, seeds and models may not "
        f"reach a worker. Upgrade {adapter.name} there."
    )


def warn_once(message: str) -> None:
    if message not in said:
        said.add(message)
        _report(message)


def report_to(report: Callable[[str], object]) -> None:
    """Give warnings to this function from now on, as a worker does in order to pass them to its caller."""
    global _report
    _report = report


_report: Callable[[str], object] = log.warn
