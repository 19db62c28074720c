"""Tells the environment variables that the script's imports have set from those that the script has set itself.

A fork server that `preload` has started makes the same imports as the script, and sets the same variables. They must
not make it look out of date. A variable counts as an import's only for the frameworks whose own imports had begun by
then, since those have not seen it in the script either.
"""

import os
import sys
from collections.abc import Collection, Mapping
from types import FrameType
from typing import Any, NamedTuple

from coexist.analysis import origins

# threadpoolctl sets these, and every fork server imports it. Their values only make Intel's OpenMP more tolerant.
_ALWAYS_SET = {"KMP_DUPLICATE_LIB_OK": "True", "KMP_INIT_AT_FORK": "FALSE"}

_putenv = os.putenv


class _Assignment(NamedTuple):
    earlier: str | None
    value: str
    #: The modules whose imports had begun by then.
    after: frozenset[str]


_assignments: dict[str, _Assignment] = {}


def start_watching() -> None:
    """Record what libraries set as they are imported, from now on."""
    if os.putenv is _putenv:
        os.putenv = _record_and_set


def stop_watching() -> None:
    """Undo `start_watching`. What has been recorded still counts."""
    if os.putenv is _record_and_set:
        os.putenv = _putenv


def without_imports(environment: Mapping[str, str], modules: Collection[str]) -> dict[str, str]:
    """Return the environment as it was when the script began to import these main modules of frameworks."""
    found = {name: value for name, value in environment.items() if _ALWAYS_SET.get(name) != value}
    for name, (earlier, value, after) in list(_assignments.items()):
        if found.get(name) == value and after.issuperset(modules):
            del found[name]
            if earlier is not None:
                found[name] = earlier
    return found


def _record_and_set(name: Any, value: Any, /) -> None:
    """Stand in for `os.putenv`, which `os.environ` calls before it stores a value."""
    _putenv(name, value)
    text = os.fsdecode(name)
    last = _assignments.pop(text, None)
    if _is_in_import_of_library(sys._getframe(1)):
        earlier, _, after = last or (os.environ.get(text), "", frozenset(sys.modules))
        _assignments[text] = _Assignment(earlier, os.fsdecode(value), after)


def _is_in_import_of_library(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame is not None and origins.is_library(frame.f_globals.get("__name__"))
