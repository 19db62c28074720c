"""The state of Python itself that a script sets: folder, paths, environment, warnings and logging."""

import contextlib
import importlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from coexist.analysis import origins
from coexist.pickling import nesting

T = TypeVar("T")

# Any change of a logging level empties every logger's cache, so a key in it shows that there was none.
_UNUSED_LEVEL = -7919
_level_changes = 0


class _Memo(Generic[T]):
    """A costly reading, taken again only when something cheap has changed."""

    def __init__(self, read: Callable[[], T]) -> None:
        self._read = read
        self._last: tuple[Any, T] | None = None

    def get(self, key: Any) -> T:
        last = self._last
        if last is None or last[0] != key:
            last = self._last = key.copy(), self._read()
        return last[1]


def glance() -> tuple[Any, ...]:
    """Quick to take. While it equals a copy of an earlier one, `read` has nothing new."""
    variables = getattr(os.environ, "_data", os.environ)
    return _folder(), sys.getrecursionlimit(), variables, sys.path, sys.argv, warnings.filters, _logging_signs()


def read(path: list[str]) -> dict[str, dict[str, Any]]:
    """Groups of settings. A group that has not changed is usually the same object as last time."""
    return {
        "environment": _environment.get(getattr(os.environ, "_data", os.environ)),
        "python": {
            "folder": _folder(),
            "path": path,
            "argv": list(sys.argv),
            "recursion limit": nesting.recursion_limit(),
            "warnings": _filters.get(warnings.filters),
        },
        "logging": _logging.get(_logging_signs()),
    }


def _folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return "/"


def _logging_signs() -> list[Any]:
    global _level_changes
    if _UNUSED_LEVEL not in getattr(logging.root, "_cache", ()):
        _level_changes += 1
        logging.root.isEnabledFor(_UNUSED_LEVEL)
    signs: list[Any] = [_level_changes]
    for logger in _own_loggers():
        signs.append((logger.propagate, *logger.handlers))
    return signs


def apply_environment(changed: Mapping[str, str | None]) -> None:
    for name, value in changed.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def apply_python(changed: Mapping[str, Any]) -> None:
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


# Warnings

#: Filters that a template's imports added. The caller may not have made those imports.
import_filters: list[tuple[Any, ...]] = []


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


class _CategoryByName(type):
    """A warning class that matches by name, since importing the real one might load a framework."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return _full_name(cls) in map(_full_name, subclass.__mro__)


def describe_filters() -> list[tuple[Any, ...]]:
    return [
        (action, message, (category.__module__, category.__qualname__), module, line)
        for action, message, categories, module, line in warnings.filters
        for category in (categories if isinstance(categories, tuple) else [categories])
        if all(isinstance(pattern, re.Pattern | str | None) for pattern in (message, module))
    ]


def _apply_filters(filters: list[tuple[Any, ...]]) -> None:
    warnings.resetwarnings()
    for action, message, (home, name), module, line in [f for f in import_filters if f not in filters] + filters:
        category = getattr(sys.modules[home], name) if home == "builtins" else None
        category = category or _CategoryByName(name, (Warning,), {"__module__": home})
        warnings.filters.append((action, message, category, module, line))  # type: ignore[attr-defined]


# Logging


def _loggers() -> list[logging.Logger]:
    return [item for item in list(logging.root.manager.loggerDict.values()) if isinstance(item, logging.Logger)]


def _own_loggers() -> list[logging.Logger]:
    """Those whose handlers travel. A library adds its own again when the worker imports it."""
    return _not_libraries.get(logging.root.manager.loggerDict)


def _read_logging() -> dict[str, Any]:
    loggers = _loggers()
    found: dict[str, Any] = {f"level {logger.name}": logger.level for logger in loggers if logger.level}
    found |= {"level ": logging.root.level, "disable ": logging.root.manager.disable}
    for logger in _own_loggers():
        if logger.handlers:
            handlers = list(filter(None, map(_describe_handler, logger.handlers)))
            found[f"handlers {'' if logger is logging.root else logger.name}"] = (logger.propagate, handlers)
    return found


def _describe_handler(handler: logging.Handler) -> tuple[Any, ...] | None:
    if isinstance(handler, logging.FileHandler):
        target = handler.baseFilename
    elif isinstance(handler, logging.StreamHandler) and handler.stream in (sys.stdout, sys.stderr):
        target = "stdout" if handler.stream is sys.stdout else "stderr"
    else:
        return None
    # Filters stay behind, and the format may need fields that they add.
    formatter = (None if handler.filters else handler.formatter) or logging.Formatter()
    styles = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}
    style = styles.get(type(getattr(formatter, "_style", None)), "%")  # type: ignore[arg-type]
    return (
        target,
        handler.level,
        (getattr(formatter, "_fmt", None), getattr(formatter, "datefmt", None), style),
    )


def apply_logging(changed: Mapping[str, Any]) -> None:
    for key, value in changed.items():
        kind, _, name = key.partition(" ")
        logger = logging.getLogger(name)
        if kind == "level":
            logger.setLevel(value or logging.NOTSET)
        elif kind == "disable":
            logging.disable(value)
        else:
            logger.propagate, handlers = value or (True, [])
            logger.handlers[:] = [_new_handler(*handler) for handler in handlers]


def _new_handler(target: str, level: int, layout: tuple[Any, ...]) -> logging.Handler:
    handler: logging.Handler
    if os.path.isabs(target):
        handler = logging.FileHandler(target, encoding="utf-8", delay=True)
    else:
        handler = logging.StreamHandler(getattr(sys, target))
    handler.setLevel(level)
    with contextlib.suppress(ValueError):  # A custom formatter may have a syntax of its own.
        handler.setFormatter(logging.Formatter(*layout))
    return handler


_environment = _Memo(lambda: dict(os.environ))
_filters = _Memo(describe_filters)
_not_libraries = _Memo(lambda: [logging.root, *(each for each in _loggers() if not origins.is_library(each.name))])
_logging = _Memo(_read_logging)
