"""Lets a caller interrupt one call of its worker. A signal that comes too late must not hit the next."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from coexist.base.signals import native_signal
from coexist.protocol.crash_log import BEGUN, TO_STOP, CrashLog
from coexist.worker import exiting

_NO_HANDLER = (signal.SIG_IGN, signal.SIG_DFL, signal.default_int_handler)


class Interrupts:
    """They reach the user's code only: an import or a transfer that was cut short would spoil later calls."""

    def __init__(self, crash_log: CrashLog) -> None:
        self._numbers, self._pid = crash_log.map_numbers(), os.getpid()
        self._call = self._last_seen = 0
        self._is_allowed = False
        signal.signal(signal.SIGINT, self._on_signal)
        self._usual_hook, sys.unraisablehook = sys.unraisablehook, self._on_unraisable

    def begin_call(self) -> None:
        if native_signal.getsignal(native_signal.SIGINT) in _NO_HANDLER:
            signal.signal(signal.SIGINT, self._on_signal)  # Some trainers leave it so after an interrupt.
        self._call += 1
        self._numbers[BEGUN] = self._call

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A child that the function forked may come back through here. It then exits as it would from a script."""
        try:
            self._is_allowed = True
            if self._numbers[TO_STOP] == self._call:
                self._raise()
            result = function(*args, **kwargs)
        except BaseException as error:
            self._is_allowed = False
            if os.getpid() != self._pid:
                exiting.exit_child(error)
            raise
        self._is_allowed = False
        if os.getpid() != self._pid:
            exiting.exit_child(None)
        return result

    def _on_signal(self, *_: object) -> None:
        asked = self._numbers[TO_STOP]
        is_late, self._last_seen = asked not in (self._call, self._last_seen), asked
        if self._is_allowed and not is_late:
            self._raise()

    def _raise(self) -> None:
        self._is_allowed = False  # Now, since the end of `run` may be what is interrupted.
        raise KeyboardInterrupt

    def _on_unraisable(self, lost: Any) -> None:
        if lost.exc_type is not KeyboardInterrupt or self._numbers[TO_STOP] != self._call:
            self._usual_hook(lost)
            return
        # It hit a finaliser, so send it again.
        self._is_allowed, self._last_seen = True, 0
        threading.Timer(0.01, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
