"""Reads the script's logging settings in the caller, and applies them in a worker.

Each setting's key is its kind, a space, and the name of its logger, which is empty for the root:

    "level NAME"       the logger's level
    "logger NAME"      the result of `log_handlers.describe`, if it has handlers, is disabled or does not propagate
    "disable "         the level given to `logging.disable`
    "names "           the name of each level
    "class "           the name of the class given to `logging.setLoggerClass`

A worker needs the levels to know which records to make. It needs the handlers only for code that inspects them, since
`log_records` asks for them again before it sends a record.
"""

import logging
from collections.abc import Mapping
from typing import Any

from coexist.analysis import origins
from coexist.base import caller, log
from coexist.state import log_handlers
from coexist.state.memo import Memo

LEVEL_PREFIX = "level "

# Any change of a level empties every logger's cache. So while this level is in the root's cache, none has changed.
_SENTINEL_LEVEL = -7919
_level_change_count = 0


def fingerprint() -> list[Any]:
    """Return a cheap value that changes whenever a level or a handler does. This runs before every call."""
    global _level_change_count
    if _SENTINEL_LEVEL not in getattr(logging.root, "_cache", ()):
        _level_change_count += 1
        logging.root.isEnabledFor(_SENTINEL_LEVEL)
    loggers = [*logging.root.manager.loggerDict.values()]  # A list is much quicker to compare than a dict.
    parts: list[Any] = [_level_change_count, len(loggers)]
    for logger in _user_loggers_memo.get(loggers):
        parts.append((logger.propagate, logger.disabled, *logger.handlers))
    return parts


def read() -> dict[str, Any]:
    """Return the logging settings. While they are unchanged, this is the same object."""
    return _settings_memo.get(fingerprint())


def apply(changed: Mapping[str, Any]) -> None:
    """Apply these settings in a worker. A value of None resets one."""
    for key, value in sorted(changed.items()):  # The class comes first, since the others make loggers.
        kind, _, name = key.partition(" ")
        if kind == "level":
            log_handlers.logger_for(name).setLevel(value or logging.NOTSET)
        elif kind == "logger":
            log_handlers.apply(name, value)
        elif kind == "disable":
            logging.disable(value)
        elif kind == "names":
            for level, level_name in value.items():
                logging.addLevelName(level, level_name)
        else:
            with log.ignoring("fetching the caller's class of logger", Exception):
                logging.setLoggerClass(caller.ask(logging.getLoggerClass))


def _find_user_loggers() -> list[logging.Logger]:
    """Return the loggers that are checked before every call. Those of libraries are too many, and seldom change."""
    return [each for each in log_handlers.all_loggers() if each is logging.root or not origins.is_library(each.name)]


def _read_settings() -> dict[str, Any]:
    found: dict[str, Any] = {"disable ": logging.root.manager.disable, "names ": dict(logging._levelToName)}
    if logging.getLoggerClass() is not logging.Logger:
        found["class "] = logging.getLoggerClass().__qualname__
    for logger in log_handlers.all_loggers():
        name = log_handlers.name_of(logger)
        if logger.level or not name:
            found[LEVEL_PREFIX + name] = logger.level
        if logger.handlers or logger.disabled or not logger.propagate:
            found[f"logger {name}"] = log_handlers.describe(logger)
    return found


_user_loggers_memo = Memo(_find_user_loggers)
_settings_memo = Memo(_read_settings)
