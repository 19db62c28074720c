"""Sends a worker's loguru records to the caller's patcher, filters and sinks.

Each of the caller's handlers has a stand-in in the worker, under the same id. A sink that the function adds is the
worker's own, and runs there.
"""

import contextlib
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

from coexist.adapter import LibraryAdapter, relay

# The fields of a record that hold loguru's own objects.
_OWN_FIELDS = ("file", "level", "process", "thread", "time")
# The methods that set the logger up, each with what it does in an import that the caller has made too.
_SETTERS: dict[str, Callable[..., Any]] = {
    "add": lambda *_, **__: -1,
    "configure": lambda *_, **__: [],
    "level": lambda logger, name, *_, **__: logger._core.levels.get(name),
    **dict.fromkeys(("remove", "enable", "disable"), lambda *_, **__: None),
}


class Loguru(LibraryAdapter):
    """The adapter of loguru."""

    oldest_version = "0.7"

    def prepare_worker(self) -> None:
        """Have the logger follow the caller's."""
        cls = type(_logger())
        mirror = _Mirror(_logger()._core)
        log = cls._log

        def log_after_update(logger: Any, level: Any, from_decorator: bool, options: Any, *args: Any) -> None:
            if not relay.is_repeated_import():
                mirror.update()
                exception, depth, *others = options
                log(logger, level, from_decorator, (exception, depth + 1, *others), *args)

        cls._log = log_after_update
        for name, when_repeated in _SETTERS.items():
            setattr(cls, name, _after_update(mirror, getattr(cls, name), when_repeated))

    def reduce(self, value: Any) -> Any:
        """Send the logger, or one that was bound from it, without its sinks."""
        if type(value) is type(_logger()) and value._core is _logger()._core:
            return _with_options, (value._options,)
        return NotImplemented


def _logger() -> Any:
    return sys.modules["loguru"].logger


def _with_options(options: tuple[Any, ...]) -> Any:
    import loguru

    logger: Any = loguru.logger
    return logger if options == logger._options else type(logger)(logger._core, *options)


# In a worker


def _after_update(mirror: "_Mirror", method: Callable[..., Any], when_repeated: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        mirror.update()
        return (when_repeated if relay.is_repeated_import() else method)(*args, **kwargs)

    return call


class _Mirror:
    """Repeats in the worker's core what changes in the caller's. What the function has set stays until then."""

    def __init__(self, core: Any) -> None:
        self._core = core
        self._state: dict[str, Any] = {}
        #: The handlers that stand for the caller's, by their ids there. At first that is the default one.
        self._handlers: dict[int, Any] = dict(core.handlers)

    def update(self) -> None:
        """Bring the core up to date, once in each call."""
        with contextlib.suppress(relay.CallerGone):
            state = relay.ask_once(_describe)
            if state and state is not self._state:
                with self._core.lock:
                    self._apply(state, {key for key in state if repr(state[key]) != repr(self._state.get(key))})
                    self._state = state

    def _apply(self, state: dict[str, Any], changed: set[str]) -> None:
        core = self._core
        for name in changed & {"extra", "activation_list", "activation_none"}:
            setattr(core, name, state[name])
            core.enabled = {}
        if "patcher" in changed:
            core.patcher = functools.partial(_send, None) if state["patcher"] else None
        if "levels" in changed:
            for name, added in state["levels"].items():
                getattr(core, name).update(added)
            for handler in core.handlers.values():
                for level in core.levels:
                    handler.update_format(level)
        if "handlers" in changed:
            self._apply_handlers(state["handlers"])

    def _apply_handlers(self, levels: dict[int, int]) -> None:
        core = self._core
        present = list(core.handlers.values())
        own = {key: each for key, each in core.handlers.items() if each not in self._handlers.values()}
        removed = {key for key, each in self._handlers.items() if each not in present}
        self._handlers = {key: _StandIn(key, level) for key, level in levels.items()}
        # A handler that the function has added keeps its id.
        stand_ins = {
            -2 - key if key in own else key: each for key, each in self._handlers.items() if key not in removed
        }
        core.handlers = stand_ins | own
        core.handlers_count = max(core.handlers_count, max(levels, default=0) + 1)
        core.min_level = min((each.levelno for each in core.handlers.values()), default=math.inf)


class _StandIn:
    """Takes the place of one of the caller's handlers."""

    def __init__(self, handler_id: int, levelno: int) -> None:
        self._id = handler_id
        self.levelno = levelno

    def __repr__(self) -> str:
        return f"(id={self._id}, level={self.levelno}, sink=the caller's)"

    def emit(self, record: dict[str, Any], *options: Any) -> None:
        if record["level"].no >= self.levelno:
            _send(self._id, record, *options)

    def tasks_to_complete(self) -> list[Any]:
        return []

    def _do_nothing(self, *_: Any) -> None:
        pass

    stop = complete_queue = update_format = _do_nothing


def _send(handler_id: int | None, record: dict[str, Any], *options: Any) -> None:
    """Give the record to one of the caller's handlers or, with None, to its patcher. Either may edit it."""
    fields = {key: relay.Exact(value) if key in _OWN_FIELDS else value for key, value in record.items()}
    fields["exception"] = record["exception"] and tuple(record["exception"])
    with contextlib.suppress(relay.CallerGone):
        edits, extra_keys, extra_edits = relay.ask(_receive, handler_id, fields, relay.Exact(options))
        extra = record["extra"] | extra_edits
        record.update(edits, extra={key: extra[key] for key in extra_keys})


# In the caller


def _describe() -> dict[str, Any]:
    if "loguru" not in sys.modules:
        return {}
    _logger().level("INFO")  # If this caller is a worker too, that brings its core up to date.
    core = _logger()._core
    tables = ("levels", "levels_ansi_codes", "levels_lookup")
    return {
        "handlers": {key: handler.levelno for key, handler in core.handlers.items()},
        "levels": relay.Exact({name: getattr(core, name) for name in tables}),
        "extra": core.extra | sys.modules["loguru._logger"].context.get(),
        "patcher": bool(core.patcher),
        "activation_list": core.activation_list,
        "activation_none": core.activation_none,
    }


def _receive(handler_id: int | None, record: dict[str, Any], options: tuple[Any, ...]) -> tuple[Any, ...]:
    """Run a handler or the patcher. Return the edits of the record, the keys of its `extra`, and the edits of that."""
    core, module = _logger()._core, sys.modules["loguru._logger"]
    record["exception"] = record["exception"] and module.RecordException(*record["exception"])
    record["elapsed"] = record["time"] - module.start_time
    before, extra_before = dict(record), dict(record["extra"])
    if handler_id is None and core.patcher:
        core.patcher(record)
    elif handler := core.handlers.get(handler_id):
        level_id, *others = options
        handler.emit(record, level_id if level_id in core.levels else None, *others)
    edits = relay.edits(before, record)
    extra = edits.pop("extra")
    if edits.get("exception"):
        edits["exception"] = tuple(edits["exception"])
    return edits, list(extra), relay.edits(extra_before, extra)
