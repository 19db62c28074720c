"""Reads and applies the state of Python itself that a script sets: folder, paths, environment and warning filters."""

import importlib
import os
import re
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from coexist.pickling import nesting
from coexist.state import logging_state
from coexist.state.memo import Memo

#: An entry of `warnings.filters`, with its category as the module and the name of that class.
WarningFilter = tuple[Any, ...]

#: The warning filters that a fork server's imports put first, and last. The caller may not have made those imports.
_first_import_filters: list[WarningFilter] = []
_last_import_filters: list[WarningFilter] = []


def fingerprint() -> tuple[Any, ...]:
    """Return a cheap value that changes whenever the result of `read` would. This runs before every call.

    Its parts are live objects, so copy each of them in order to compare it later.
    """
    return (
        current_folder(),
        sys.getrecursionlimit(),
        getattr(os.environ, "_data", os.environ),  # The plain dict inside is much faster to compare.
        sys.path,
        sys.argv,
        warnings.filters,
        logging_state.fingerprint(),
    )


def read(path: list[str]) -> dict[str, dict[str, Any]]:
    """Return Python's settings by group, for a worker with this `sys.path`.

    A group that has not changed is usually the same object as last time.
    """
    return {
        "environment": _environment_memo.get(getattr(os.environ, "_data", os.environ)),
        "python": {
            "folder": current_folder(),
            "path": path,
            "argv": [plain_text(each) if isinstance(each, str) else each for each in sys.argv],
            "recursion limit": nesting.recursion_limit(),
            "warnings": _filters_memo.get(warnings.filters),
        },
        "logging": logging_state.read(),
    }


def plain_text(text: object) -> str:
    """Return the text as a `str` itself, for a process that cannot unpickle the user's subclass."""
    return str.__str__(text if isinstance(text, str) else str(text))


def environment_changes(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str | None]:
    """Return the changes that turn one environment into the other, for `apply_environment`."""
    return {name: new.get(name) for name in old.keys() | new.keys() if old.get(name) != new.get(name)}


def apply_environment(changed: Mapping[str, str | None]) -> None:
    """Apply changes in the group "environment". None unsets a variable."""
    for name, value in changed.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def apply_python(changed: Mapping[str, Any]) -> None:
    """Apply changes in the group "python"."""
    if "folder" in changed:
        os.chdir(changed["folder"])
    if "path" in changed:
        sys.path[:] = changed["path"]
    if "folder" in changed or "path" in changed:
        importlib.invalidate_caches()
    if "argv" in changed:
        sys.argv[:] = changed["argv"]
    if "recursion limit" in changed:
        sys.setrecursionlimit(changed["recursion limit"])
    if "warnings" in changed:
        _apply_filters(changed["warnings"])


def current_folder() -> str:
    """Return the working folder, or the root if that has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "/"


# Warning filters


class _CategoryByName(type):
    """The metaclass of a warning category that matches by name, since importing the real one might load a framework."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return _full_name(cls) in map(_full_name, subclass.__mro__)


def describe_filters() -> list[WarningFilter]:
    """Return this process's warning filters as plain data, leaving out any with a custom matcher for a pattern."""
    filters = []
    for action, message, category_or_tuple, module, line in warnings.filters:
        if all(isinstance(pattern, re.Pattern | str | None) for pattern in (message, module)):
            categories = category_or_tuple if isinstance(category_or_tuple, tuple) else [category_or_tuple]
            for category in categories:
                filters.append((action, message, (category.__module__, category.__qualname__), module, line))
    return filters


def keep_import_filters(before: list[WarningFilter]) -> None:
    """In a fork server, have the filters that were added since `before` survive the arrival of a caller's."""
    filters = describe_filters()
    end = max((index for index, entry in enumerate(filters) if entry in before), default=len(filters))
    _first_import_filters[:0] = [entry for entry in filters[:end] if entry not in before]
    _last_import_filters.extend(filters[end + 1 :])


def _apply_filters(filters: list[WarningFilter]) -> None:
    """Replace this process's warning filters, but keep those that the fork server's imports added."""
    first, last = (
        [each for each in added if each not in filters] for added in (_first_import_filters, _last_import_filters)
    )
    warnings.resetwarnings()
    for action, message, category_name, module, line in first + filters + last:
        category = _category(*category_name)
        warnings.filters.append((action, message, category, module, line))  # type: ignore[attr-defined]


def _category(module: str, name: str) -> Any:
    """Return the built-in warning category of this name, or else a class that matches as the real one would."""
    if module == "builtins":
        return getattr(sys.modules[module], name)
    return _CategoryByName(name, (Warning,), {"__module__": module})


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


_environment_memo = Memo(lambda: dict(os.environ))
_filters_memo = Memo(describe_filters)
