"""Sends a worker's structlog events through the caller's processors, and on to the caller's logger.

In the worker, one processor stands for the caller's whole chain. A logger of the standard library is the worker's own,
since its records go to the caller anyway.
"""

import contextlib
import functools
import logging
import sys
from collections.abc import Mapping
from typing import Any

from coexist.adapter import LibraryAdapter, caller, relay


class Structlog(LibraryAdapter):
    """The adapter of structlog."""

    oldest_version = "22.1"

    def read_settings(self) -> dict[str, Any]:
        """Return the variables that are bound to this context."""
        return {"contextvars": _structlog().contextvars.get_contextvars()}

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        """Bind the caller's variables."""
        _bind_only(changed["contextvars"])

    def prepare_worker(self) -> None:
        """Have the configuration follow the caller's."""
        config = _structlog()._config._CONFIG
        config.__class__ = type("_Configuration", (_FollowsCaller, type(config)), {})

    def reduce(self, value: Any) -> Any:
        """Send a logger without the configuration that it has cached."""
        structlog = _structlog()
        if type(value) is structlog._config.BoundLoggerLazyProxy:
            return _rebuild, (type(value), {key: each for key, each in vars(value).items() if key != "bind"})
        is_bound = issubclass(type(value), structlog.BoundLoggerBase)
        if is_bound and value._processors is structlog.get_config()["processors"]:
            logger = value._logger if isinstance(value._logger, logging.Logger) else None
            return _rebind, (type(value), logger, value._context)
        return NotImplemented


def _structlog() -> Any:
    import structlog

    return structlog


def _bind_only(variables: Mapping[str, Any]) -> None:
    _structlog().contextvars.clear_contextvars()
    _structlog().contextvars.bind_contextvars(**variables)


def _rebuild(cls: Any, attributes: dict[str, Any]) -> Any:
    proxy = object.__new__(cls)
    vars(proxy).update(attributes)
    return proxy


def _rebind(cls: Any, logger: logging.Logger | None, context: Any) -> Any:
    config = _structlog().get_config()
    return cls(logger or config["logger_factory"](), config["processors"], context)


# In a worker


class _FollowsCaller:
    """Makes the configuration the caller's whenever that has changed. Until then, what the function has set stays."""

    def __getattribute__(self, name: str) -> Any:
        _update(object.__getattribute__(self, "__dict__"))
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not relay.is_repeated_import():
            vars(self)[name] = value


def _update(config: dict[str, Any]) -> None:
    with contextlib.suppress(relay.CallerGone):
        version = relay.ask_once(_version)
        if version != config.get("version") and caller.is_reachable():
            config["version"] = version
            config.update(caller.ask(_configuration_for_worker))


def _process_in_caller(logger: Any, method: str, event: Any) -> Any:
    """The processor that stands for all of the caller's."""
    variables = _structlog().contextvars.get_contextvars()
    source = logger if isinstance(logger, logging.Logger) else vars(logger).get("_factory_args", ())
    location = relay.location_outside("structlog")
    with contextlib.suppress(relay.CallerGone):
        for result in relay.ask(_process, source, method, dict(event), variables, sys.exception(), location):
            return result
    raise _structlog().DropEvent


class _CallersLogger:
    """Takes the place of a logger that the caller's factory makes from these arguments."""

    def __init__(self, *args: Any) -> None:
        self._factory_args = args

    def __getattr__(self, method: str) -> Any:
        if method.startswith("_"):
            raise AttributeError(method)
        return lambda *args, **kwargs: relay.ask(_write, self._factory_args, method, args, kwargs)


# In the caller


def _version() -> list[int] | None:
    """Return a value that changes when the configuration does, or None if there is none."""
    if "structlog" not in sys.modules or not _structlog().is_configured():
        return None
    return [id(value) for value in _structlog().get_config().values()]


def _configuration_for_worker() -> dict[str, Any]:
    config = _structlog().get_config()
    is_standard = type(config["logger_factory"]) is _structlog().stdlib.LoggerFactory
    return {
        "is_configured": _structlog().is_configured(),
        "default_processors": [_process_in_caller],
        "default_context_class": config["context_class"],
        "default_wrapper_class": config["wrapper_class"],
        "logger_factory": config["logger_factory"] if is_standard else _CallersLogger,
        "cache_logger_on_first_use": config["cache_logger_on_first_use"],
    }


def _process(
    source: Any, method: str, event: Any, variables: dict[str, Any], error: Any, location: relay.Location
) -> list[Any]:
    """Run the processors as if at the worker's line, and return their result in a list, which is empty for a drop."""
    config = _structlog().get_config()
    logger = config["logger_factory"](*source) if isinstance(source, tuple) else source
    _bind_only(variables)  # Each request has a context of its own.

    def run() -> list[Any]:
        with contextlib.suppress(_structlog().DropEvent):
            step = functools.partial(relay.call_from, location)
            return [functools.reduce(lambda last, each: step(each, logger, method, last), config["processors"], event)]
        return []

    if error is None:
        return run()
    links = error.__traceback__, error.__context__
    try:
        raise error  # A processor finds it by `sys.exc_info`.
    except BaseException:
        error.__traceback__, error.__context__ = links
        return run()


def _write(factory_args: tuple[Any, ...], method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return getattr(_structlog().get_config()["logger_factory"](*factory_args), method)(*args, **kwargs)
