"""Shows a worker's warnings in its caller.

The worker has the caller's filters, so it decides which warnings are errors and which are ignored. The caller shows the
rest, by whatever it has put in `warnings.showwarning`, and keeps the record of those that are shown only once.
"""

import re
import sys
import warnings
from types import FrameType
from typing import Any

from coexist.base import caller, isolation, relay

_private: Any = warnings
_show_here = _private._showwarnmsg_impl

# In a worker: the warnings of the current call.
_shown: set[tuple[Any, ...]] = set()
# In the caller: the registries of the modules that only workers have imported.
_registries: dict[str, dict[Any, Any]] = {}


def install() -> None:
    """Replace the last step of showing a warning. The function's own `showwarning` or `catch_warnings` comes first."""
    _private._showwarnmsg_impl = _send


def _send(warning: warnings.WarningMessage) -> None:
    is_recorded = hasattr(warnings, "_get_context") and _private._get_context().log is not None  # Python 3.14.
    if warning.file is not None or is_recorded or not caller.is_reachable():
        _show_here(warning)
        return
    if relay.is_repeated_import():
        return
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename != warning.filename:
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__")) if frame else warning.filename.removesuffix(".py")
    site = isolation.CallSite(warning.filename, warning.lineno, module)
    key = (str(warning.message), warning.category, site)
    action = "" if key in _shown else _action_for(warning.message, warning.category, site)
    _shown.add(key)
    relay.after_call(_forget_shown)
    try:
        relay.ask(_show, warning.message, warning.category, tuple(site), action)
    except relay.CallerGone:
        _show_here(warning)


def _forget_shown() -> None:
    """Let the next call give the same warnings, since the caller may have reset its record of them by then."""
    _shown.clear()
    _private._filters_mutated()


def _show(message: Any, category: type[Warning], place: tuple[str, int, str], action: str) -> None:
    """In the caller, show a warning for which the worker's filters gave this action. With none, it is a repeat."""
    site = isolation.CallSite(*place)
    if site.module.startswith("coexist.worker."):  # Its `stacklevel` means the line that called the function.
        site = isolation.call_site()
        if _action_for(message, category, site) == "ignore" and _action_for(message, category, _IN_SCRIPT) == action:
            return
    if action != _action_for(message, category, site):  # The function has set a filter of its own.
        _private._showwarnmsg(warnings.WarningMessage(message, category, site.file, site.line))
        return
    if module := sys.modules.get(site.module):
        registry = vars(module).setdefault("__warningregistry__", {})
    else:
        registry = _registries.setdefault(site.module, {})
    warnings.warn_explicit(message, category, site.file, site.line, site.module, registry)


def _action_for(message: object, category: type[Warning], site: isolation.CallSite) -> str:
    """Return the action of the first of this process's filters that matches."""
    for action, text, filtered, module, line in warnings.filters:
        is_at_site = _matches(module, site.module) and line in (0, site.line)
        if is_at_site and issubclass(category, filtered) and _matches(text, str(message)):
            return action
    return str(_private.defaultaction)


def _matches(pattern: re.Pattern[str] | str | None, text: str) -> bool:
    return pattern is None or bool(pattern == text if isinstance(pattern, str) else pattern.match(text))


_IN_SCRIPT = isolation.CallSite("", 0, "__main__")
