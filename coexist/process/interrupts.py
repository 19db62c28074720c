"""Lets a caller interrupt one call of its worker. A signal that comes too late must not hit the next."""

import contextlib
import signal
from collections.abc import Iterator

from coexist.process.notes import Notes


class Interrupts:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._call = self._last_seen = 0
        self._is_allowed = False
        signal.signal(signal.SIGINT, self._on_signal)

    def begin_call(self) -> None:
        self._call += 1
        self._notes.begin(self._call)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """Around the user's code only: an import or a transfer that was cut short would spoil later calls."""
        try:
            self._is_allowed = True
            if self._notes.call_to_stop() == self._call:
                raise KeyboardInterrupt
            yield
        finally:
            self._is_allowed = False

    def _on_signal(self, *_: object) -> None:
        asked = self._notes.call_to_stop()
        is_late, self._last_seen = asked not in (self._call, self._last_seen), asked
        if self._is_allowed and not is_late:
            raise KeyboardInterrupt
