"""Connects a local worker's processes, calls and interrupts to its `Sleeper`."""

import math
import socket
import time

from coexist.base import waits
from coexist.broker.reservations import Reservation
from coexist.broker.sleepers import Sleeper, Target
from coexist.engine.spec import WorkerSpec
from coexist.process.worker_process import WorkerProcess
from coexist.protocol.requests import Answer, Request, Serve
from coexist.shim.sleep_control import SleepControl


def may_give_way(reservation: Reservation) -> bool:
    """Return whether the reservation is for a `Worker` that sleeps or, having no budget, gives up its cache."""
    request = reservation.placement.request
    return bool(reservation.placement.gpus and request.is_warm and (request.sleep or not request.has_budget))


class WorkerSleep:
    """Keeps a worker's `Sleeper` in step with its process. Any thread may call `stop_waking`, and read `sleeper`."""

    def __init__(self, spec: WorkerSpec, reservation: Reservation) -> None:
        self.sleeper = Sleeper(reservation, spec.config)
        self._spec = spec
        self._process: WorkerProcess | None = None
        self._control: SleepControl | None = None
        self._is_waking = False
        self._is_stopped = False
        self._first_check: float | None = None

    def open_control(self) -> socket.socket:
        """Make the socket for a new process's sleep layer, and return that process's end."""
        self._control = SleepControl()
        return self._control.other_end

    def attach(self, process: WorkerProcess) -> None:
        """Take on a process that has been set up."""
        self._process = process
        self.sleeper.attach(Target(process.empty_cache, self._control))

    def detach(self) -> None:
        """Forget a process that has ended."""
        self._process = None
        self.sleeper.attach(None)
        if self._control:
            self._control.close()

    def close(self) -> None:
        """Stop giving way, once the last process has ended. A finaliser may call this."""
        self.sleeper.close()
        if self._control:
            self._control.close(wait=False)

    def marking_callbacks(self, serve: Serve) -> Serve:
        """Wrap `serve`, so that a callback never waits for the memory of the worker that is waiting for it."""

        def serve_marked(request: Request) -> Answer:
            with self.sleeper.in_callback():
                return serve(request)

        return serve_marked

    def begin_call(self) -> None:
        """Wake the worker if need be. Unless this raises, `end_call` must follow."""
        self._is_stopped = False
        self._first_check = None
        try:
            self._is_waking = True
            self.sleeper.begin_call(self._check)
        finally:
            self._is_waking = False

    def end_call(self, is_followed: bool, has_framework: bool) -> None:
        """Let the worker give way again."""
        self.sleeper.end_call(is_followed=is_followed, has_cache=has_framework and self._process is not None)

    def sleep(self) -> str:
        """Put the worker to sleep, and return "" or a clause that says why it stays awake."""
        self._is_stopped = False
        self._first_check = None
        return self.sleeper.sleep(self._check)

    def stop_waking(self) -> bool:
        """End a call's wait for the wake, if it is in one. The call has not begun, so the worker need not be hit."""
        self._is_stopped = self._is_waking
        return self._is_stopped

    def _check(self) -> None:
        """End a wait for the worker to sleep or wake, if it has been stopped or the process cannot answer."""
        if self._is_stopped:
            raise KeyboardInterrupt
        self._first_check = self._first_check or time.monotonic()
        process, timeout = self._process, self._spec.request.timeout or math.inf
        if process is None or self._control is None:
            return
        if process.has_died():
            self._control.close()  # A child of native code may keep its other end open.
        elif process.is_stopped() and time.monotonic() - self._first_check > timeout:
            process.end(0)
            raise waits.timed_out(f"Waking {self._spec.name}", timeout)
