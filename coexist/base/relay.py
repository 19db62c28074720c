"""Sends what a worker logs, warns of or shows to its caller. Adapters have this as `coexist.adapter.relay`.

It differs from `caller` in two ways. Any value can be sent, since `lossy` replaces those that cannot be pickled. And
it also works in a child that the worker has forked.

Every request waits for its answer. So output keeps its order, and none is lost if the worker then crashes.
"""

import contextlib
import functools
import pickle
import sys
import threading
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, TypeVar

from coexist.base import caller, lossy
from coexist.base.frames import Location, call_from, location_of
from coexist.base.lossy import Exact

__all__ = [
    "CallerGone",
    "Exact",
    "Location",
    "after_call",
    "ask",
    "ask_once",
    "call_from",
    "edits",
    "is_repeated_import",
    "location_outside",
    "unless_repeated_import",
]

T = TypeVar("T")

#: What `ask_once` has been told during the current call, by the function and its arguments.
answers: dict[tuple[Any, ...], Any] = {}
#: What `after_call` has been given. The keys keep their order, and the values are unused.
pending: dict[Callable[[], object], None] = {}

_requester: caller.Requester | None = None
_this_thread = threading.local()
_imported_by_caller: set[str] = set()


class CallerGone(RuntimeError):
    """The caller has ended, or has finished with this worker."""


def ask(function: Callable[..., T], *args: Any) -> T:
    """Run an importable function in the caller, and return its result or raise its exception or `CallerGone`."""
    if _requester is None:
        raise CallerGone("This process has no caller.")
    message = pickle.dumps((function, lossy.dumps(args)))
    was_sending, _this_thread.is_sending = is_sending(), True
    try:
        answer = _requester.request(_serve, (message,), {}, wants_result=True)
    except RuntimeError as error:
        raise CallerGone(str(error)) from None
    except KeyboardInterrupt:
        if threading.current_thread() is threading.main_thread():
            raise
        raise CallerGone("The caller has finished with this worker.") from None
    finally:
        _this_thread.is_sending = was_sending
    result: T
    result, exception = pickle.loads(answer)
    if exception is not None:
        raise exception
    return result


def ask_once(function: Callable[..., T], *args: Any) -> T:
    """Like `ask`, but return the same object for the same arguments until the next call begins."""
    key = (function, *args)
    try:
        answer: T = answers[key]
    except KeyError:
        answer = answers[key] = ask(function, *args)
    return answer


def after_call(function: Callable[[], object]) -> None:
    """Call the function once, after the current call's result has been packed and before it is sent."""
    pending[function] = None


def edits(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of `after` that may differ from those of its earlier copy. The rest need not be sent back."""
    return {
        key: value
        for key, value in after.items()
        if key not in before or value is not before[key] or isinstance(value, dict | list)
    }


def is_repeated_import() -> bool:
    """Return whether this thread is importing a module that the caller has imported too.

    A direct call would not run that module again, so what it logs or sets up has already happened in the caller.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "<module>" and frame.f_code.co_filename == frame.f_globals.get("__file__"):
            name = str(frame.f_globals.get("__name__"))
            with contextlib.suppress(CallerGone):
                if name not in _imported_by_caller and name != "__main__" and ask_once(_is_imported, name):
                    _imported_by_caller.add(name)
            return name in _imported_by_caller
        frame = frame.f_back
    return False


def unless_repeated_import(function: Callable[..., Any]) -> Any:
    """Wrap a function, so that it does nothing during a repeated import."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return None if is_repeated_import() else function(*args, **kwargs)

    return call


def location_outside(*packages: str) -> Location:
    """Return the nearest line on this thread that is in none of these packages, nor in coexist."""
    skipped = (*packages, "coexist", "coexist_adapters")
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in skipped:
        frame = frame.f_back
    return location_of(frame)


def connect(requester: caller.Requester) -> None:
    """Have the requests of this worker, and of the children that it forks, go through `requester`."""
    global _requester
    _requester = requester


def is_connected() -> bool:
    """Return whether this process is a worker, or a child that one has forked."""
    return _requester is not None


def is_sending() -> bool:
    """Return whether this thread is in the middle of a request."""
    return getattr(_this_thread, "is_sending", False)


def _serve(message: bytes) -> bytes:
    """In the caller, run the function in a message, and return its result and its exception."""
    try:
        function, args = pickle.loads(message)
        return lossy.dumps((function(*pickle.loads(args)), None))
    except Exception as error:
        return lossy.dumps((None, error))


def _is_imported(module: str) -> bool:
    return module in sys.modules
