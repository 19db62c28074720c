"""Decides when the user's signal handlers run while the main thread is in coexist, and carries their exceptions out.

Python runs a handler between any two steps of the main thread. Its exception could then leave half a message in a
socket, skip a clean-up, or be taken for one of coexist's own. So each public function is `deferred`:

    the user's code                    a handler runs at once, as ever
      a `deferred` function            it runs later: in the next `allow`, or as the function ends
        `allow`: a wait, or packing    it runs at once, and its exception leaves as an `Interrupted`
          `allow_in_callback`          it runs at once, and the callback may catch its exception
          an `atomic` function         it runs as that ends
          `_UNSAFE_MODULES`            it runs later
        `as_outside`: an inline call   as in the user's code

A second Ctrl-C is never deferred. On other threads, all of these only call their function.
"""

import _thread
import contextlib
import ctypes
import functools
import inspect
import math
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from threading import get_ident
from types import FrameType
from typing import Any, NoReturn, TypeVar, cast

from coexist.base import lifecycle, linux
from coexist.base.lifecycle import Phase

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])
_Handler = Callable[[int, FrameType | None], object]

#: A signal that lands just before a wait, or on another thread, does not end that wait. So none is longer than this.
SLICE_SECONDS = 0.2
_SLICE_SECONDS_ON_OTHER_THREADS = 60.0

#: The C module behind `signal`, whose own wrappers spend microseconds on enums at every call.
native_signal: Any = signal._signal  # type: ignore[attr-defined]

#: coexist's own signal for ending a blocked callback. SIGINT would also reach an event loop, and SIGALRM is the user's.
STOP_CALLBACK = getattr(signal, "SIGRTMIN", 0) + 8
_RAISE_LATER = STOP_CALLBACK + 1
_RAISE_LATER_SECONDS = 0.01
_NUMBERS = sorted(native_signal.valid_signals() - {STOP_CALLBACK}) if sys.platform == "linux" else []
# No handler runs in these modules' frames: its exception would skip a clean-up, or be lost in a weakref's callback.
_UNSAFE_MODULES = frozenset({"importlib._bootstrap", "contextlib", "weakref", "_weakrefset"})
_SIGACTION_BYTES = 256  # More than a `struct sigaction` takes.

# The modes, as the module's docstring lists them. Plain numbers are quicker than an enum.
_OUTSIDE, _DEFERRED, _ALLOWED, _IN_USERS_CODE = range(4)

_mode = _OUTSIDE
_main_thread = threading.main_thread().ident
# The calls of handlers that are still to be made. As in the kernel, a signal that comes twice counts once.
_pending: dict[int, tuple[_Handler, int, FrameType | None]] = {}
# What a handler has raised inside the present `deferred` function, which raises it whatever else happens.
_raised: BaseException | None = None
# Each signal's handler when they were last read, and a wrapper for each of those that is written in Python.
_handlers: tuple[object, ...] = ()
_wrappers: list[tuple[int, "_Wrapper"]] = []


class Interrupted(BaseException):
    """Stands for a handler's exception inside coexist, where no `except Exception` can catch it."""


def deferred(function: F) -> F:
    """Decorate a function, so that handlers run only where it allows them, and their exceptions reach the user."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        global _mode, _raised
        try:
            if _mode == _DEFERRED or get_ident() != _main_thread:
                return function(*args, **kwargs)
            outer = _mode, _raised
            try:
                _mode, _raised = _DEFERRED, None
                if outer[0] == _OUTSIDE:
                    _wrap_handlers()
                return function(*args, **kwargs)
            except Interrupted:  # `_finish` raises what it stands for.
                return None
            finally:
                try:
                    if outer[0] == _OUTSIDE:
                        _unwrap_handlers()
                finally:
                    error = _raised
                    _mode, _raised = outer
                    if error is not None or _pending:
                        _finish(error)
        finally:
            args = kwargs = error = None  # type: ignore[assignment]  # An exception refers to this frame.

    return cast(F, call)


def atomic(function: F) -> F:
    """Decorate a short function that takes a resource, so that no handler runs in it even inside `allow`."""
    deferring = deferred(function)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return deferring(*args) if _mode == _ALLOWED else function(*args)

    return cast(F, call)


def allow(function: Callable[..., T], *args: Any) -> T:
    """Call a function that waits, or that may take long, with handlers running at once. Pending ones run first."""
    global _mode
    if _mode != _DEFERRED or get_ident() != _main_thread:
        return function(*args)
    raised_before = _raised
    try:
        _mode = _ALLOWED
        if _pending:
            run_pending()
        result = function(*args)
    finally:
        _mode = _DEFERRED
    if _raised is not raised_before and _raised is not None:  # A finaliser, or a bare `except`, has dropped it.
        _interrupt(_raised)
    return result


def allow_in_callback(function: Callable[[], T]) -> T:
    """Inside `allow`, call the user's own function, which sees a handler's exception as it is."""
    global _mode
    if _mode != _ALLOWED or get_ident() != _main_thread:
        return function()
    try:
        _mode = _IN_USERS_CODE
        run_pending()
        return function()
    except BaseException as error:
        if _traceback_includes(error, {_run.__code__}):
            _interrupt(error)
        raise
    finally:
        _mode = _ALLOWED


def is_from_handler(error: BaseException) -> bool:
    """Return whether one of the user's handlers has raised this."""
    handlers = (each.handler if type(each) is _Wrapper else each for each in map(native_signal.getsignal, _NUMBERS))
    return _traceback_includes(error, {_run.__code__, *(getattr(each, "__code__", None) for each in handlers)})


def as_outside(function: Callable[..., T], *args: Any) -> T:
    """Call the user's own function with the user's own handlers in place, since it may look at them or replace them."""
    global _mode
    if _mode != _DEFERRED or get_ident() != _main_thread:
        return function(*args)
    try:
        _mode = _OUTSIDE
        _unwrap_handlers()
        run_pending()
        return function(*args)
    finally:
        _mode = _DEFERRED
        _wrap_handlers()


def run_pending() -> None:
    """Run the handlers that have been deferred. This is for a moment at which an exception does no harm."""
    while _pending and get_ident() == _main_thread:
        _run(*_pending.pop(min(_pending)))


def raise_after_finaliser(error: BaseException) -> None:
    """Raise a handler's exception again in a moment. Python would discard it, since it has come inside a finaliser."""

    def raise_it(*_: object) -> None:
        signal.signal(_RAISE_LATER, signal.SIG_IGN)
        raise error

    def send() -> None:
        time.sleep(_RAISE_LATER_SECONDS)
        signal.pthread_kill(_main_thread or 0, _RAISE_LATER)

    if _raised is None:  # Otherwise a `deferred` function will raise it.
        signal.signal(_RAISE_LATER, raise_it)
        with contextlib.suppress(RuntimeError):  # The interpreter is exiting.
            _thread.start_new_thread(send, ())


def wait_slices(timeout: float | None = None) -> Iterator[float]:
    """Yield the lengths of one or more waits that add up to `timeout`. They are short on the main thread."""
    left = math.inf if timeout is None else max(timeout, 0)
    deadline = time.monotonic() + left
    longest = SLICE_SECONDS if get_ident() == _main_thread else _SLICE_SECONDS_ON_OTHER_THREADS
    yield min(left, longest)
    while (left := deadline - time.monotonic()) > 0:
        yield min(left, longest)


class _Wrapper:
    """Takes the place of one of the user's handlers. Outside coexist it only calls that, so it may be left in place."""

    def __init__(self, handler: _Handler) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _mode != _DEFERRED and not (_mode == _ALLOWED and _would_skip_clean_up(frame)):
            _run(self.handler, number, frame)
        elif number == signal.SIGINT and number in _pending:
            _run(*_pending.pop(number))
        else:
            _pending[number] = (self.handler, number, frame)


def _traceback_includes(error: BaseException, codes: set[object]) -> bool:
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _would_skip_clean_up(frame: FrameType | None) -> bool:
    """Return whether an exception in this frame could keep an import lock held, or a `contextmanager` entered."""
    if frame and frame.f_code.co_name == "_call_with_frames_removed":  # An import's long steps, which are safe.
        return False
    if frame and frame.f_code.co_flags & inspect.CO_GENERATOR and _module_of(frame).startswith("coexist."):
        frame = frame.f_back  # If `contextlib` has resumed it, it is the body of a `contextmanager`.
    return _module_of(frame) in _UNSAFE_MODULES


def _module_of(frame: FrameType | None) -> str:
    return str(frame and frame.f_globals.get("__name__"))


def _run(handler: _Handler, number: int, frame: FrameType | None) -> None:
    global _mode
    mode = _mode
    if mode in (_OUTSIDE, _IN_USERS_CODE):
        handler(number, frame)
        return
    try:
        _mode = _IN_USERS_CODE
        handler(number, frame)
    except BaseException as error:
        _interrupt(error)
    finally:
        _mode = mode
        _wrap_handlers()  # It may have put in another.


def _interrupt(error: BaseException) -> NoReturn:
    """Leave the present `deferred` function, for it to raise a handler's exception. Ctrl-C needs no stand-in."""
    global _raised
    _raised = error
    is_ctrl_c = isinstance(error, KeyboardInterrupt)
    try:
        raise error if is_ctrl_c else Interrupted
    finally:
        del error  # It refers to this frame.


def _finish(error: BaseException | None) -> None:
    """At the end of a `deferred` function, raise what a handler has raised in it, and run every pending handler."""
    try:
        if error is None:
            _run(*_pending.pop(min(_pending)))
        elif _mode == _ALLOWED:
            _interrupt(error)
        else:
            raise error
    finally:
        del error  # It refers to this frame.
        if _pending:
            _finish(None)


def _wrap_handlers() -> None:
    global _handlers, _wrappers
    handlers = tuple(map(native_signal.getsignal, _NUMBERS))
    if handlers != _handlers:
        in_python = [(number, each) for number, each in zip(_NUMBERS, handlers, strict=True) if callable(each)]
        _wrappers = [(number, each if type(each) is _Wrapper else _Wrapper(each)) for number, each in in_python]
        _handlers = handlers
    for number, wrapper in _wrappers:
        _set_handler(number, wrapper)


def _unwrap_handlers() -> None:
    global _handlers, _wrappers
    for number, wrapper in _wrappers:
        if native_signal.getsignal(number) is wrapper:
            _set_handler(number, wrapper.handler)
        if wrapper.handler is not signal.default_int_handler:  # It may be a method of a large object.
            _handlers, _wrappers = (), []


def _set_handler(number: int, handler: _Handler) -> None:
    """Change only Python's record of the handler. The kernel's may hold flags, or the handler of `faulthandler`."""
    if number == native_signal.SIGINT:  # Nearly every call has this one, and so it takes the quick way.
        native_signal.signal(number, handler)
        return
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    linux.libc().sigaction(number, None, action)
    try:
        native_signal.signal(number, handler)
    finally:
        linux.libc().sigaction(number, action, None)


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parents_call() -> None:
    """Reset the state in a forked child, since the parent's main thread may have been inside coexist."""
    global _main_thread, _mode, _raised
    _main_thread = get_ident()
    _mode, _raised = _OUTSIDE, None
    _pending.clear()
    _unwrap_handlers()
