"""Tells which globals of the user's modules a worker should compute for itself, as it imports them.

`DEVICE = "cuda" if ... else "cpu"` or `MODE = os.getenv("MODE")` may be right for each process, though they differ.
Such a value is left alone if nothing shows that the script has changed it.
"""

import dis
import os
import re
import weakref
from typing import Any

from coexist.analysis import assignments
from coexist.analysis.program import Unit

_DEVICE_NAME = re.compile(r"(?i)gpu|cuda|device|accelerator|strategy")
# Code with one of these names can assign a module's member without naming it.
_DYNAMIC = frozenset({"setattr", "vars", "__dict__", "globals", "exec"})
_IMMUTABLE = (type(None), bool, int, float, str, bytes, tuple)

_computed: weakref.WeakKeyDictionary[Unit, frozenset[str]] = weakref.WeakKeyDictionary()


class LocalValues:
    """Decides this for one worker.

    Args:
        units: The user's code.
        is_elsewhere: Whether the worker has other variables, another interpreter or another machine. If not, only
            its GPUs and its process id differ from the caller's.
    """

    def __init__(self, units: list[Unit], is_elsewhere: bool) -> None:
        self._units = units
        self._is_elsewhere = is_elsewhere

    def may_have(self, name: str, value: Any, home: dict[str, Any] | None) -> bool:
        """Return whether the module computes this global or class attribute in a way that may differ by process."""
        is_process_id = type(value) is int and value == os.getpid()
        if not (self._is_elsewhere or is_process_id or _DEVICE_NAME.search(name)):
            return False
        return any(name in _computed_in(unit) for unit in self._units if unit.globals is home)

    def is_untouched(self, name: str, value: Any, home: dict[str, Any] | None, called: set[tuple[str, int]]) -> bool:
        """Return whether no code can have changed it since. See `assignments.evidence_for`."""
        evidence = assignments.evidence_for(name, self._units, home, called)
        is_mutable = type(value) not in _IMMUTABLE and hasattr(value, "__dict__") | hasattr(type(value), "__setitem__")
        if evidence.is_changed or (evidence.is_used and is_mutable):
            return False
        module = str((home or {}).get("__name__")).rpartition(".")[2]
        for unit in self._units:
            variables = {
                module,
                *(each for each in unit.names if getattr(unit.globals.get(each), "__dict__", 0) is home),
            }
            for code in unit.codes:
                has_module = (
                    assignments.is_function(code) if unit.globals is home else not variables.isdisjoint(unit.names)
                )
                if has_module and not _DYNAMIC.isdisjoint(code.co_names):
                    return False
        return True


def _computed_in(unit: Unit) -> frozenset[str]:
    """Return the names that a module and its classes assign anything but one literal, a function or a class."""
    if unit not in _computed:
        found = set()
        for code in (each for each in unit.codes if not assignments.is_function(each)):
            assigned = set()
            is_literal = True
            for instruction in dis.get_instructions(code):
                if instruction.opname in ("STORE_NAME", "STORE_GLOBAL"):
                    if not is_literal or instruction.argval in assigned:
                        found.add(instruction.argval)
                    assigned.add(instruction.argval)
                    is_literal = True
                elif instruction.opname in ("LOAD_NAME", "LOAD_GLOBAL", "IMPORT_FROM"):
                    is_literal = False
                elif instruction.opname in ("POP_TOP", "STORE_SUBSCR"):  # The end of a call or of an annotation.
                    is_literal = True
        _computed[unit] = frozenset(found)
    return _computed[unit]
