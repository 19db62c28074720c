"""Reads the script's logging levels and handlers in the caller, and applies them in a worker.

Each setting's key is its kind, a space, and the name of its logger, which is empty for the root:

    "level NAME"       the logger's level
    "handlers NAME"    whether it propagates, and each handler as `_describe_handler` gives it
    "disable "         the level given to `logging.disable`
"""

import logging
import os
import sys
from collections.abc import Mapping
from typing import Any

from coexist.analysis import origins
from coexist.base import log
from coexist.state.memo import Memo

LEVEL_PREFIX = "level "

_FORMAT_STYLES: dict[type, str] = {logging.StrFormatStyle: "{", logging.StringTemplateStyle: "$"}

# Any change of a level empties every logger's cache. So while this level is in the root's cache, none has changed.
_SENTINEL_LEVEL = -7919
_level_change_count = 0


def fingerprint() -> list[Any]:
    """Return a cheap value that changes whenever a level or a handler does. This runs before every call."""
    global _level_change_count
    if _SENTINEL_LEVEL not in getattr(logging.root, "_cache", ()):
        _level_change_count += 1
        logging.root.isEnabledFor(_SENTINEL_LEVEL)
    parts: list[Any] = [_level_change_count]
    for logger in _user_loggers():
        parts.append((logger.propagate, *logger.handlers))
    return parts


def read() -> dict[str, Any]:
    """Return the logging settings. While they are unchanged, this is the same object."""
    return _settings_memo.get(fingerprint())


def apply(changed: Mapping[str, Any]) -> None:
    """Apply these settings in this process. A value of None resets one."""
    for key, value in changed.items():
        kind, _, name = key.partition(" ")
        logger = logging.getLogger(name)
        if kind == "level":
            logger.setLevel(value or logging.NOTSET)
        elif kind == "disable":
            logging.disable(value)
        else:
            propagate, specs = value or (True, [])
            logger.propagate = propagate
            logger.handlers[:] = [_build_handler(*spec) for spec in specs]


def _all_loggers() -> list[logging.Logger]:
    """Return every logger but the root."""
    return [item for item in list(logging.root.manager.loggerDict.values()) if isinstance(item, logging.Logger)]


def _user_loggers() -> list[logging.Logger]:
    """Return the loggers whose handlers are sent. A library adds its own again when the worker imports it."""
    return _user_loggers_memo.get(logging.root.manager.loggerDict)


def _find_user_loggers() -> list[logging.Logger]:
    return [logging.root, *(logger for logger in _all_loggers() if not origins.is_library(logger.name))]


def _read_settings() -> dict[str, Any]:
    found: dict[str, Any] = {LEVEL_PREFIX + logger.name: logger.level for logger in _all_loggers() if logger.level}
    found[LEVEL_PREFIX] = logging.root.level
    found["disable "] = logging.root.manager.disable
    for logger in _user_loggers():
        if logger.handlers:
            name = "" if logger is logging.root else logger.name
            specs = [spec for spec in map(_describe_handler, logger.handlers) if spec is not None]
            found[f"handlers {name}"] = (logger.propagate, specs)
    return found


def _describe_handler(handler: logging.Handler) -> tuple[Any, ...] | None:
    """Return the arguments for `_build_handler`, or None if a worker cannot write where this handler does."""
    if isinstance(handler, logging.FileHandler):
        target = handler.baseFilename
    elif isinstance(handler, logging.StreamHandler) and handler.stream in (sys.stdout, sys.stderr):
        target = "stdout" if handler.stream is sys.stdout else "stderr"
    else:
        return None
    formatter = handler.formatter
    if handler.filters or not formatter:  # Filters are not sent, and the format may need fields that they add.
        formatter = logging.Formatter()
    style = _FORMAT_STYLES.get(type(getattr(formatter, "_style", None)), "%")
    formatter_args = (getattr(formatter, "_fmt", None), getattr(formatter, "datefmt", None), style)
    return target, handler.level, formatter_args


def _build_handler(target: str, level: int, formatter_args: tuple[Any, ...]) -> logging.Handler:
    """Make a handler that writes to `target`, which is "stdout", "stderr" or an absolute path."""
    handler: logging.Handler
    if os.path.isabs(target):
        handler = logging.FileHandler(target, encoding="utf-8", delay=True)
    else:
        handler = logging.StreamHandler(getattr(sys, target))
    handler.setLevel(level)
    # A custom formatter may have a syntax of its own.
    with log.ignoring("copying the format of a logging handler", ValueError):
        handler.setFormatter(logging.Formatter(*formatter_args))
    return handler


_user_loggers_memo = Memo(_find_user_loggers)
_settings_memo = Memo(_read_settings)
