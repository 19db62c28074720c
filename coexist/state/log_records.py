"""Takes a worker's log records to the caller's own record factory, filters and handlers.

worker: finds the handlers that a record reaches --- the record, and a token for each stand-in ---> caller
        gives it to its own handlers            <-- what the caller's filters have changed in it --
"""

import contextvars
import functools
import itertools
import logging
import os
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from coexist.analysis import origins
from coexist.base import locks, log, relay
from coexist.base.frames import Location
from coexist.state import log_handlers
from coexist.state.log_handlers import StandIn

# In the order in which a record factory takes them.
_FACTORY_ARGUMENTS = ("name", "levelno", "pathname", "lineno", "msg", "args", "exc_info", "funcName", "stack_info")
_DERIVED_FIELDS = ("levelname", "filename", "module", "relativeCreated")
_OWN_STACK_ENTRY = f'  File "{os.path.dirname(os.path.dirname(__file__))}/worker/'

_lineage_lock = locks.rlock()


class _Delivery(NamedTuple):
    """What the caller is to do with a record."""

    #: The logger and token of each handler that gets it.
    handlers: list[tuple[str, int]]
    #: Whether it has yet to pass the record factory and its logger's filters.
    is_new: bool
    #: Whether more handlers come after these, and so need the changes in it.
    is_returned: bool


# In a worker


def install() -> None:
    """Patch `logging` in this worker."""
    log_handlers.install()
    logging.Logger.callHandlers = _call_handlers  # type: ignore[method-assign, assignment]
    StandIn.handle = _handle_directly  # type: ignore[method-assign, assignment]


def _call_handlers(logger: logging.Logger, record: logging.LogRecord) -> None:
    """Give the record to each handler that it reaches, whether that is the caller's or the worker's own."""
    if record.name == log.logger.name and relay.is_sending():  # Sending this one would log another.
        return
    if relay.is_repeated_import():
        return
    try:
        is_filtered = _catch_up(log_handlers.name_of(logger))
        _handle(record, _handlers_for(logger, record), needs_filters=is_filtered)
    except relay.CallerGone:
        # Its text must stay unseen, since the caller's filters might have removed a secret from it.
        print(f"coexist: a log record of {record.pathname}:{record.lineno} came too late.", file=sys.stderr)
    except RecursionError:  # An argument is nested too deeply to be pickled.
        logging.Handler().handleError(record)


def _handle_directly(handler: StandIn, record: logging.LogRecord) -> None:
    """Take a record that comes from no logger, but from a `QueueListener` or the like."""
    _handle(record, [handler], needs_filters=False)


def _catch_up(name: str) -> bool:
    """Give this logger and its ancestors the caller's handlers. Return whether the caller filters its records."""
    lineage, is_filtered = relay.ask_once(_describe_lineage, name)
    with _lineage_lock:
        while lineage:  # Later records of this call find it empty.
            log_handlers.apply(*lineage.pop())
    return is_filtered


def _handlers_for(logger: logging.Logger | None, record: logging.LogRecord) -> list[logging.Handler]:
    handlers: list[logging.Handler] = []
    while logger is not None:
        handlers += logger.handlers
        logger = logger.parent if logger.propagate else None
    if not handlers and logging.lastResort:
        handlers = [logging.lastResort]
    return [each for each in handlers if record.levelno >= each.level and not _is_null(each)]


def _is_null(handler: logging.Handler) -> bool:
    if type(handler) is StandIn:
        return handler.info.classes[0] == ("logging", "NullHandler")
    return type(handler) is logging.NullHandler


def _handle(record: logging.LogRecord, handlers: list[logging.Handler], *, needs_filters: bool) -> bool:
    """Run the handlers in order, with one request for each run of stand-ins. Return False if the record is dropped."""
    runs: list[tuple[bool, list[Any]]] = [
        (is_callers, list(run)) for is_callers, run in itertools.groupby(handlers, lambda each: type(each) is StandIn)
    ]
    if needs_filters and not (runs and runs[0][0]):
        runs.insert(0, (True, []))
    for index, (is_callers, run) in enumerate(runs):
        if not is_callers:
            for handler in run:
                handler.handle(record)
            continue
        tokens = [(each.logger_name, each.info.token) for each in run if each.filter(record)]
        delivery = (tokens, needs_filters and index == 0, index + 1 < len(runs))
        edits = relay.ask(_deliver, _fields_of(record), _module_of(record), _context_variables(), delivery)
        if edits is None:
            return False
        vars(record).update(edits)
    return True


def _fields_of(record: logging.LogRecord) -> dict[str, Any]:
    fields = dict(vars(record))
    if isinstance(record.args, Mapping) and "%(" in str(record.msg):
        fields["args"] = dict(record.args)
    if isinstance(record.stack_info, str):
        title, *entries = re.split(r'(?m)^(?=  File ")', record.stack_info)
        own = [index for index, entry in enumerate(entries) if entry.startswith(_OWN_STACK_ENTRY)]
        fields["stack_info"] = "".join([title, *entries[own[-1] + 1 if own else 0 :]])
    return fields


def _module_of(record: logging.LogRecord) -> str:
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename != record.pathname:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__") if frame else record.name)


def _context_variables() -> dict[tuple[str, str], Any]:
    """Return the values of the user's context variables, which a filter may read, by their modules and names."""
    return {name: value for each, value in contextvars.copy_context().items() if (name := _global_name(each))}


@functools.lru_cache(maxsize=1024)
def _global_name(variable: contextvars.ContextVar[Any]) -> tuple[str, str] | None:
    for module_name in list(sys.modules):
        module = origins.loaded(module_name)
        if module is not None and not origins.is_library(module_name):
            for name, value in list(origins.namespace(module).items()):
                if value is variable:
                    return module_name, name
    return None


# In the caller


def _describe_lineage(name: str) -> tuple[list[tuple[str, tuple[Any, ...] | None]], bool]:
    """Describe this logger and its ancestors, and say whether its records are edited before they reach a handler."""
    is_filtered = relay.is_connected() and _catch_up(name)
    logger = _existing_logger(name)
    is_filtered |= bool(logger and (logger.filters or logger.disabled))
    is_filtered |= logging.getLogRecordFactory() is not logging.LogRecord
    names = ["", *itertools.accumulate(name.split("."), "{}.{}".format)]
    loggers = {each: _existing_logger(each) for each in names}
    return [(each, log_handlers.describe(found) if found else None) for each, found in loggers.items()], is_filtered


def _deliver(
    fields: dict[str, Any], module: str, variables: dict[tuple[str, str], Any], plain_delivery: tuple[Any, ...]
) -> dict[str, Any] | None:
    """Handle a record. Return the fields that have been changed, or None if a logger's filter has dropped it."""
    delivery = _Delivery(*plain_delivery)
    for (owner, name), value in variables.items():
        variable = getattr(sys.modules.get(owner), name, None)
        if isinstance(variable, contextvars.ContextVar):
            variable.set(value)  # Each request has a context of its own.
    # Some handlers look at the stack, such as the one by which loguru takes in standard records.
    location = Location(module, str(fields["pathname"]), str(fields["funcName"]), fields["lineno"] or 0)
    record = _build_record(fields, location, logging.getLogRecordFactory() if delivery.is_new else logging.LogRecord)
    if delivery.is_new and (logger := _existing_logger(fields["name"])):
        verdict = relay.call_from(location, logger.filter, record)
        if not verdict:
            return None
        if isinstance(verdict, logging.LogRecord):  # Python 3.12 lets a filter replace it.
            record = verdict
    handlers = [handler for each in delivery.handlers if (handler := log_handlers.find(*each))]
    if not relay.is_connected():
        for handler in handlers:
            relay.call_from(location, handler.handle, record)
    elif not _handle(record, handlers, needs_filters=delivery.is_new):  # This caller is a worker too.
        return None
    return relay.edits(fields, vars(record)) if delivery.is_returned else {}


def _build_record(fields: dict[str, Any], location: Location, factory: Any) -> logging.LogRecord:
    arguments = {name: fields[name] for name in _FACTORY_ARGUMENTS}
    if not isinstance(arguments["args"], tuple | None):  # The worker's record has unwrapped a single mapping.
        arguments["args"] = (arguments["args"],)
    record: logging.LogRecord = relay.call_from(location, factory, *arguments.values())
    record.relativeCreated -= (record.created - fields["created"]) * 1000
    vars(record).update((key, value) for key, value in fields.items() if key not in (*arguments, *_DERIVED_FIELDS))
    if fields["levelname"] != f"Level {record.levelno}" and record.levelname == logging.getLevelName(record.levelno):
        record.levelname = fields["levelname"]
    return record


def _existing_logger(name: str | None) -> logging.Logger | None:
    """Return the logger, without making it: its library may want to make it of another class."""
    if name in ("", None, logging.root.name):
        return logging.root
    logger = logging.root.manager.loggerDict.get(str(name))
    return logger if isinstance(logger, logging.Logger) else None
