"""Lets a caller interrupt one call of its worker. A signal that comes too late must not hit the next call.

caller: writes the call's number to the crash log --> fork server: sends SIGINT --> worker: compares the numbers
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from coexist.base.signals import native_signal
from coexist.protocol.crash_log import CALL_TO_INTERRUPT, LAST_CALL_BEGUN, CrashLog
from coexist.worker import event_loop, exiting

_STANDARD_HANDLERS = (signal.SIG_IGN, signal.SIG_DFL, signal.default_int_handler)
_RESEND_SECONDS = 0.01


class Interrupts:
    """Handles SIGINT in a worker, and raises `KeyboardInterrupt` only in the user's code.

    An import or a transfer that was cut short would spoil later calls.
    """

    def __init__(self, crash_log: CrashLog) -> None:
        #: Whether the caller is waiting for a reply.
        self.is_in_call = False
        self._crash_log = crash_log
        self._shared_numbers = crash_log.map_call_numbers()
        self._worker_pid = os.getpid()
        self._call_number = 0
        #: The call that the caller had asked to interrupt when the last signal came.
        self._last_target = 0
        self._is_interruptible = False
        signal.signal(signal.SIGINT, self._on_signal)
        self._previous_unraisable_hook = sys.unraisablehook
        sys.unraisablehook = self._on_unraisable

    def begin_call(self) -> None:
        """Count a call that has just been read, and let the caller see that."""
        if native_signal.getsignal(native_signal.SIGINT) in _STANDARD_HANDLERS:
            signal.signal(signal.SIGINT, self._on_signal)  # Some trainers leave one of those after an interrupt.
        self._call_number += 1
        self._shared_numbers[LAST_CALL_BEGUN] = self._call_number
        self.is_in_call = True

    def end_call(self) -> None:
        """Record that the reply is about to be sent."""
        self.is_in_call = False

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Call the user's function, and let an interrupt reach it.

        A child that the function has forked may return through here. It then exits, as it would from a script.
        """
        try:
            self._is_interruptible = True
            if self._shared_numbers[CALL_TO_INTERRUPT] == self._call_number:  # The signal came during the loading.
                self.interrupt()
            result = event_loop.complete(function(*args, **kwargs))
        except BaseException as error:
            self._is_interruptible = False
            if os.getpid() != self._worker_pid:
                exiting.exit_forked_child(error)
            raise
        self._is_interruptible = False
        if os.getpid() != self._worker_pid:
            exiting.exit_forked_child(None)
        return result

    def interrupt(self) -> NoReturn:
        """Raise the call's `KeyboardInterrupt`. No signal raises a second one."""
        self._is_interruptible = False  # Now, since the end of `run` may be what is interrupted.
        raise KeyboardInterrupt

    def _on_signal(self, *_: object) -> None:
        target = self._shared_numbers[CALL_TO_INTERRUPT]
        # If the target has not changed since the last signal, this one is not from the caller, and so is not late.
        is_late = target not in (self._call_number, self._last_target)
        is_first_for_this_call = target == self._call_number and target != self._last_target
        if is_first_for_this_call and self.is_in_call and os.getpid() == self._worker_pid:
            self._crash_log.dump_stacks()  # For a `TimeoutError` to show.
        self._last_target = target
        if self._is_interruptible and not is_late:
            if not event_loop.current().cancel_call():  # An exception would hit the loop, or some other task.
                self.interrupt()
            self._is_interruptible = False

    def _on_unraisable(self, unraisable: Any) -> None:
        """Send the caller's interrupt again if it has hit a finaliser, where Python discards exceptions."""
        if unraisable.exc_type is not KeyboardInterrupt or self._shared_numbers[CALL_TO_INTERRUPT] != self._call_number:
            self._previous_unraisable_hook(unraisable)
            return
        self._is_interruptible = True
        self._last_target = 0
        threading.Timer(_RESEND_SECONDS, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
