"""Shows in the caller's notebook what a worker displays. The worker formats it, and the caller publishes it."""

import functools
import os
import sys
import types
from collections.abc import Callable
from typing import Any

from coexist.adapter import LibraryAdapter, relay, warn_of_isolation

_MODULE = "IPython.core.display_functions"
_WIDGET = "application/vnd.jupyter.widget-view+json"


class IPython(LibraryAdapter):
    """The adapter of IPython's `display`."""

    oldest_version = "8.0"

    def prepare_worker(self) -> None:
        """Replace the functions on which all of `IPython.display` is built."""
        module = sys.modules[_MODULE]
        replacements: dict[str, Callable[..., Any]] = {
            "display": _display,
            "clear_output": functools.partial(_forward, "clear_output"),
            "publish_display_data": functools.partial(_forward, "publish_display_data"),
        }
        for name, replacement in replacements.items():
            setattr(module, name, _if_caller_has_shell(replacement, getattr(module, name)))


# In a worker


def _if_caller_has_shell(replacement: Callable[..., Any], original: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (replacement if relay.ask_once(_has_shell) else original)(*args, **kwargs)

    return call


def _forward(name: str, *args: Any, **kwargs: Any) -> None:
    relay.ask(_call, name, relay.Exact((args, kwargs)))


def _display(
    *objs: Any, include: Any = None, exclude: Any = None, raw: bool = False, clear: bool = False, **options: Any
) -> Any:
    module = sys.modules[_MODULE]
    if options.get("display_id") is True:
        options["display_id"] = os.urandom(16).hex()
    if clear:
        _forward("clear_output", wait=True)
    if not objs:
        _forward("display", **options)
    for obj in objs:
        data, metadata = (obj, {}) if raw else _formatter().format(obj, include=include, exclude=exclude)
        if _WIDGET in data:
            data = {key: value for key, value in data.items() if key != _WIDGET}
            message = "A widget that is displayed in a worker appears only as text. Display it in the notebook itself"
            warn_of_isolation("widget", f"{message}, and pass it as `coexist.by_reference(widget)`.")
        if data:
            _forward("display", data, raw=True, **options | {"metadata": metadata | (options.get("metadata") or {})})
    return module.DisplayHandle(options["display_id"]) if options.get("display_id") else None


def _formatter() -> Any:
    """Return a formatter that draws figures as the notebook's does."""
    from IPython.core import formatters, pylabtools

    formatter = formatters.DisplayFormatter()
    if "matplotlib.figure" in sys.modules:
        formats, options = relay.ask_once(_figure_formats)
        select_formats: Any = pylabtools.select_figure_formats
        select_formats(types.SimpleNamespace(display_formatter=formatter), formats, **options)
    return formatter


# In the caller


def _has_shell() -> bool:
    return "IPython" in sys.modules and sys.modules["IPython"].get_ipython() is not None


def _call(name: str, arguments: tuple[Any, Any]) -> None:
    getattr(sys.modules[_MODULE], name)(*arguments[0], **arguments[1])


def _figure_formats() -> tuple[set[str], dict[str, Any]]:
    if module := sys.modules.get("matplotlib_inline.config"):
        config = module.InlineBackend.instance()
        return config.figure_formats, config.print_figure_kwargs
    return {"png"}, {}
