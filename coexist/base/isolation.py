"""Gives each `IsolationWarning` in the caller, at the user's line, once for each function and cause.

    `warn` while a call is packed  -->  `collecting`  ------------------------->  `give`, before the call is sent
    `warn` in a worker             -->  `unsent`  -->  with the call's reply  -->  `give`, before it returns

The caller keeps the record of what has been given, so that it holds across processes.
"""

import contextvars
import re
import sys
import warnings
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from coexist.base import lifecycle, log
from coexist.base.lifecycle import Phase
from coexist.errors import IsolationWarning


class Notice(NamedTuple):
    """An `IsolationWarning` that has not been given yet."""

    #: Identifies the function, in any process.
    function: Hashable
    cause: str
    message: str


class CallSite(NamedTuple):
    """The line of the user's code that made a call."""

    file: str
    line: int
    module: str


class WithNotices(NamedTuple):
    """Takes the place of the data of a reply's first payload, so that every engine carries the notices with it."""

    data: Any
    notices: list[Notice]


#: Stands for the function of a call that has arrived in a worker, and has not been unpickled yet.
LOADING = ""

#: In a worker, the notices for the next reply, by function and cause.
unsent: dict[Hashable, Notice] = {}
#: In a worker, identifies the function that it runs or ran last. None in any other process.
running: Hashable = None
#: Overrides `running` on the thread of each function in partition mode.
running_on_thread: contextvars.ContextVar[Hashable] = contextvars.ContextVar("running_on_thread")

#: Is set while a helper thread packs a call that was made on another.
site_elsewhere: contextvars.ContextVar[CallSite | None] = contextvars.ContextVar("site_elsewhere", default=None)

_collector: contextvars.ContextVar["collecting | None"] = contextvars.ContextVar("collector", default=None)
_given: set[Hashable] = set()


def warn(cause: str, message: str) -> None:
    """Tell the user that the call which is being packed or run differs from a direct one.

    Args:
        cause: Any text that tells this difference from others. A function gets one warning for each cause.
        message: Says what differs, and names the way round.
    """
    if collector := _collector.get():
        collector.notices.append(Notice(collector.function, cause, message))
    elif running is not None:
        function = running_on_thread.get(running)
        unsent.setdefault((function, cause), Notice(function, cause, message))
    else:  # No call is under way, so the user's line stands for the function.
        site = call_site()
        give([Notice(site, cause, message)], site)


class collecting:
    """A context manager that keeps what `warn` is given on this thread, as notices about `function`."""

    def __init__(self, function: Hashable) -> None:
        self.function = function
        self.notices: list[Notice] = []

    def __enter__(self) -> list[Notice]:
        self._token = _collector.set(self)
        return self.notices

    def __exit__(self, *_: object) -> None:
        _collector.reset(self._token)


def set_running(function: Hashable) -> None:
    """Say, in a worker, which function the next notices are about, and those that were given while it was `LOADING`."""
    global running
    running = function
    for notice in take_unsent():
        if notice.function == LOADING:
            notice = notice._replace(function=function)
        unsent.setdefault(notice[:2], notice)


def take_unsent() -> list[Notice]:
    """Return the notices for the next reply, and forget them. Another thread may add one meanwhile."""
    return [unsent.pop(key) for key in list(unsent)]


def call_site() -> CallSite:
    """Return the nearest line of the user's code on this thread."""
    if site := site_elsewhere.get():
        return site
    frame = sys._getframe(1)
    while frame.f_back and log.is_own_frame(frame):
        frame = frame.f_back
    return CallSite(frame.f_code.co_filename, frame.f_lineno, str(frame.f_globals.get("__name__")))


def give(notices: Iterable[Notice], site: CallSite) -> None:
    """Give the warnings that are new. One that a filter makes an error is raised every time."""
    for function, cause, message in notices:
        if _is_error(message, site):
            raise IsolationWarning(message)
        if (function, cause) not in _given:
            _given.add((function, cause))
            warnings.warn_explicit(message, IsolationWarning, site.file, site.line, site.module)


def _is_error(message: str, site: CallSite) -> bool:
    """Return whether the first filter that matches this warning makes it an error."""

    def matches(pattern: Any, text: str) -> bool:
        return pattern is None or bool(pattern.match(text) if isinstance(pattern, re.Pattern) else pattern == text)

    for action, text, category, module, line in warnings.filters:
        is_at_site = matches(module, site.module) and line in (0, site.line)
        if issubclass(IsolationWarning, category) and matches(text, message) and is_at_site:
            return action == "error"
    return False


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parents_call() -> None:
    set_running(None)  # A worker's child sends no reply, so it gives its own warnings.
    unsent.clear()
