"""Describes the caller's logging handlers, and gives each a stand-in on the same logger in a worker.

So `basicConfig`, `hasHandlers` and `removeHandler` act there as in a direct call. A handler that the function adds is
the worker's own, and runs there. What a module sets up as it is imported is ignored if the caller has imported it too,
since the caller has the originals.
"""

import contextlib
import functools
import inspect
import logging
import os
import re
import sys
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from coexist.base import caller, lossy, relay


class HandlerInfo(NamedTuple):
    """What a worker is told about one of the caller's handlers."""

    #: Its `id` in the caller.
    token: int
    name: str | None
    level: int
    #: The module and name of its class, and of each base of that.
    classes: tuple[tuple[str, str], ...]
    #: "stdout", "stderr", an absolute path, or "" for anything else.
    target: str


class LoggerInfo(NamedTuple):
    """What a worker is told about one of the caller's loggers."""

    handlers: tuple[HandlerInfo, ...] = ()
    propagate: bool = True
    disabled: bool = False
    #: Whether the caller has imported the package that the logger is named for.
    is_imported: bool = False


# In the caller


def all_loggers() -> list[logging.Logger]:
    """Return the root logger, and then every other."""
    others = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(each for each in others if isinstance(each, logging.Logger))]


def name_of(logger: logging.Logger) -> str:
    """Return the logger's name, or "" for the root."""
    return "" if logger is logging.root else logger.name


def describe(logger: logging.Logger) -> tuple[Any, ...]:
    """Return the fields of the logger's `LoggerInfo`, as plain data."""
    handlers = tuple(tuple(_describe_handler(handler)) for handler in logger.handlers)
    return handlers, bool(logger.propagate), bool(logger.disabled), logger.name.partition(".")[0] in sys.modules


def find(logger_name: str, token: int) -> logging.Handler | None:
    """Return the handler with this token, if the logger still has it."""
    return next((each for each in logging.getLogger(logger_name).handlers if id(each) == token), None)


def _describe_handler(handler: logging.Handler) -> HandlerInfo:
    if type(handler) is StandIn:  # This worker has workers of its own.
        return handler.info._replace(token=id(handler), level=handler.level)
    stream = getattr(handler, "stream", None)
    target = ""
    if isinstance(handler, logging.FileHandler):
        target = handler.baseFilename
    elif stream is not None:
        for name in ("stdout", "stderr"):
            if stream is getattr(sys, name) or getattr(stream, "name", None) == f"<{name}>":
                target = name
    classes = tuple((cls.__module__, cls.__qualname__) for cls in type(handler).__mro__)
    return HandlerInfo(id(handler), getattr(handler, "name", None), handler.level, classes, target)


def _find_method(logger_name: str, method: str) -> Any:
    logger = logging.root.manager.loggerDict.get(logger_name)
    found = inspect.getattr_static(type(logger) if isinstance(logger, logging.Logger) else logging.Logger, method, None)
    return found if isinstance(found, FunctionType | functools.partialmethod) else None


def _call_method(logger_name: str, token: int, method: str, value: Any) -> None:
    if handler := find(logger_name, token):
        getattr(handler, method)(value)


# In a worker

#: By the logger's name: what was last heard of it, and its stand-ins, whether or not it still has them.
_known: dict[str, tuple[LoggerInfo, list["StandIn"]]] = {}
#: The stand-in for each handler of which the caller has its own copy.
_copies: weakref.WeakKeyDictionary[logging.Handler, "StandIn"] = weakref.WeakKeyDictionary()
#: The handlers that the fork server's imports added, before anything was known of the caller, with their loggers.
_preloaded: dict[logging.Handler, logging.Logger] = {}
#: The loggers that were made only to hold the caller's settings. Their owners may yet want another class.
_made_early: set[str] = set()

_get_logger = logging.Manager.getLogger
_add_handler = logging.Logger.addHandler
_remove_handler = logging.Logger.removeHandler
_init_file_handler = logging.FileHandler.__init__


class StandIn(logging.Handler):
    """Takes the place of one of the caller's handlers. `log_records` sends it its records."""

    def __init__(self, logger_name: str, info: HandlerInfo) -> None:
        super().__init__(info.level)
        self.logger_name = logger_name
        self.info = info
        self._name = info.name
        self.stream = getattr(sys, info.target, None)
        if os.path.isabs(info.target):
            self.baseFilename = info.target

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """The handler's class or its nearest loaded base, for code that looks for a handler with `isinstance`."""
        return next(filter(None, (lossy.find_loaded(*name) for name in self.info.classes)))

    def __repr__(self) -> str:
        return f"<the caller's {self.info.classes[0][1]} {self.info.target}>"

    @relay.unless_repeated_import
    def setLevel(self, level: int | str) -> None:
        """Set the level of the caller's handler."""
        logging.Handler.setLevel(self, level)
        with contextlib.suppress(relay.CallerGone):
            relay.ask(_call_method, self.logger_name, self.info.token, "setLevel", self.level)

    @relay.unless_repeated_import
    def setFormatter(self, fmt: logging.Formatter | None) -> None:
        """Give the caller's handler a copy of the formatter."""
        self.formatter = fmt
        if caller.is_reachable():
            caller.ask(_call_method, self.logger_name, self.info.token, "setFormatter", fmt)

    addFilter = relay.unless_repeated_import(logging.Handler.addFilter)


def install() -> None:
    """Patch `logging` in this worker."""
    for logger in all_loggers():
        _preloaded.update(dict.fromkeys(logger.handlers, logger))
    patches: list[tuple[Any, str, Callable[..., Any]]] = [
        (logging.Logger, "addHandler", _add_unless_copy),
        (logging.Logger, "removeHandler", _remove_or_its_stand_in),
        (logging.Logger, "addFilter", relay.unless_repeated_import(logging.Logger.addFilter)),
        (logging.Logger, "__setattr__", _set_attribute),
        (logging.Logger, "__getattr__", _fetch_method),
        (logging.Manager, "getLogger", _get_logger_of_right_class),
        (logging.FileHandler, "__init__", _init_without_truncating),
        (logging, "setLogRecordFactory", relay.unless_repeated_import(logging.setLogRecordFactory)),
        (logging, "disable", relay.unless_repeated_import(logging.disable)),
    ]
    for owner, name, replacement in patches:
        setattr(owner, name, replacement)


def logger_for(name: str) -> logging.Logger:
    """Return the logger of this name, in order to apply the caller's settings to it."""
    if not name:
        return logging.root
    if not isinstance(logging.root.manager.loggerDict.get(name), logging.Logger):
        _made_early.add(name)
    return _get_logger(logging.root.manager, name)


def apply(name: str, description: tuple[Any, ...] | None) -> None:
    """Repeat here whatever has changed in the caller's logger, given the result of `describe`."""
    handlers, *flags = description or LoggerInfo()
    info = LoggerInfo(tuple(map(HandlerInfo._make, handlers)), *flags)
    before, old = _known.get(name) or (LoggerInfo(), [])
    if info == before:
        return
    logger = logger_for(name)
    is_new_import = info.is_imported and not before.is_imported
    for flag in ("propagate", "disabled"):
        if getattr(info, flag) != getattr(before, flag) or (is_new_import and logger in _preloaded.values()):
            vars(logger)[flag] = getattr(info, flag)
    for handler, owner in list(_preloaded.items()):
        # A framework gives a propagating logger a handler only if the root has none, as in a fork server.
        if (owner is logger and is_new_import) or (logger is logging.root and info.handlers and owner.propagate):
            _preloaded.pop(handler, None)
            _remove_handler(owner, handler)

    stand_ins = [_stand_in_for(name, each, old) for each in info.handlers]
    new = [each for each in stand_ins if each not in old]
    # The caller may have repeated what was done here, as by importing a library or by calling `basicConfig`.
    own = [each for each in logger.handlers if each not in old and not _link_copy(each, new)]
    logger.handlers[:] = [each for each in stand_ins if each in new or each in logger.handlers] + own
    _known[name] = info, stand_ins


def _stand_in_for(logger_name: str, info: HandlerInfo, old: list[StandIn]) -> StandIn:
    for each in old:
        if each.info._replace(level=info.level) == info:
            each.level = info.level
            return each
    return StandIn(logger_name, info)


def _link_copy(handler: logging.Handler, stand_ins: list[StandIn], *, needs_target: bool = True) -> bool:
    """Return whether one of these stands for a handler of the same class and target, and remember which."""
    info = _describe_handler(handler)
    for each in stand_ins:
        if (each.info.classes, each.info.target) == (info.classes, info.target) and (info.target or not needs_target):
            _copies[handler] = each
            return True
    return False


def _add_unless_copy(logger: logging.Logger, hdlr: logging.Handler) -> None:
    """Add a handler, unless it is a second copy of the caller's, which a direct call would not have made."""
    _, stand_ins = _known.get(name_of(logger)) or (None, [])
    if relay.is_repeated_import():
        _link_copy(hdlr, stand_ins, needs_target=False)
        for each in stand_ins:  # The module may have emptied the list first.
            _add_handler(logger, each)
        return
    if relay.location_outside("logging").module != "__main__":  # It may set up logging once, at its first use.
        _link_copy(hdlr, [each for each in stand_ins if each in logger.handlers])
    _add_handler(logger, _copies[hdlr] if _copies.get(hdlr) in stand_ins else hdlr)


@relay.unless_repeated_import
def _remove_or_its_stand_in(logger: logging.Logger, hdlr: logging.Handler) -> None:
    _remove_handler(logger, hdlr if hdlr is None or hdlr in logger.handlers else _copies.get(hdlr, hdlr))


def _set_attribute(logger: logging.Logger, attribute: str, value: Any) -> None:
    is_setting = attribute in ("level", "propagate", "disabled", "handlers") and attribute in vars(logger)
    if not (is_setting and relay.is_repeated_import()):
        object.__setattr__(logger, attribute, value)


def _fetch_method(logger: logging.Logger, attribute: str) -> Any:
    """Fetch a method that only the caller's logger has, such as one for a custom level."""
    may_ask = caller.is_reachable() and not relay.is_sending() and "name" in vars(logger)
    if may_ask and not attribute.startswith("_") and (method := caller.ask(_find_method, name_of(logger), attribute)):
        vars(logger)[attribute] = method.__get__(logger)
    return object.__getattribute__(logger, attribute)


def _get_logger_of_right_class(manager: logging.Manager, name: str) -> logging.Logger:
    logger = _get_logger(manager, name)
    if name in _made_early:
        _made_early.discard(name)
        cls = manager.loggerClass or logging.getLoggerClass()
        if cls is not type(logger):
            vars(logger).update(vars(cls(name)) | vars(logger))
            logger.__class__ = cls
    return logger


def _init_without_truncating(
    handler: logging.FileHandler, filename: Any, mode: str = "a", *args: Any, **kwargs: Any
) -> None:
    if "a" not in mode and relay.is_repeated_import():  # The caller is writing to that file.
        mode = re.sub("[wx]", "a", mode)
    _init_file_handler(handler, filename, mode, *args, **kwargs)
