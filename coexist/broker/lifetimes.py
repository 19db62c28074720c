"""Whether a reservation will end without its program's help, and so whether that program may wait for it."""

import threading
from typing import Protocol


class Callbacks(Protocol):
    """The requests that one worker makes of its caller."""

    @property
    def is_busy(self) -> bool:
        """Whether any is running."""

    @property
    def is_in_callback(self) -> bool:
        """Whether the code that asks is part of one."""


class Lifetime:
    """What the reservations of one task call, launch or `Worker` are waiting for. Any thread may read it."""

    def __init__(self) -> None:
        self.ends_by_itself = False
        self._thread: threading.Thread | None = None
        self._callbacks: list[Callbacks] = []

    def end_with_this_thread(self) -> None:
        """Record that this thread releases the memory, once the functions that it waits for have returned."""
        self._thread = threading.current_thread()
        self.ends_by_itself = True

    def end_soon(self) -> None:
        """Record that the memory is released once the present calls have returned. A finaliser may call this."""
        self.ends_by_itself = True

    def watch(self, callbacks: Callbacks) -> None:
        """Take account of a worker's callbacks, since it cannot end while one of them runs."""
        self._callbacks.append(callbacks)

    def waits_for_this_thread(self) -> bool:
        """Return whether it would end by itself, but not before the code that asks has returned."""
        is_inside = self._thread is threading.current_thread() or any(each.is_in_callback for each in self._callbacks)
        return self.ends_by_itself and is_inside

    def will_end(self) -> bool:
        """Return whether it ends even if this thread waits for that."""
        return self.ends_by_itself and not self.waits_for_this_thread()

    def has_callback_running(self) -> bool:
        """Return whether it is waiting for the user's code in this process, which may be waiting for anything."""
        return any(each.is_busy for each in self._callbacks)
