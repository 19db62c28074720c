"""A slot of a node's actor runs one remote call at a time. The caller polls it until that call has ended."""

import contextvars
import functools
import io
import itertools
import operator
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TextIO

from coexist.base import waits
from coexist.broker.reservations import Reservation
from coexist.channels.transfers import HandleInfo, HandleTransfer
from coexist.engine.base import Stop
from coexist.engine.calls import Failure
from coexist.engine.local import LocalSupervisor
from coexist.engine.ray import node_settings, ray_payloads
from coexist.engine.ray.messages import PollResult, RunRequest
from coexist.engine.ray.node.relay import RequestRelay
from coexist.engine.ray.ray_payloads import RayPayload, ShmImporter
from coexist.engine.spec import WorkerSpec
from coexist.protocol.meters import MeterRow
from coexist.state.settings import Settings

# The longest that a poll waits for news, and so that a request to stop waits for its turn.
_POLL_SECONDS = 0.1
# Past this, a call's output waits for its caller. Between calls nobody polls, and the oldest is dropped.
_MAX_PIECES = 1000

_current_slot: contextvars.ContextVar["Slot"] = contextvars.ContextVar("current_slot")


class Slot:
    """Runs a call on a thread, and keeps its output, warnings and outcome for the next poll."""

    def __init__(self) -> None:
        self._stop = Stop.NO
        self._running: Future[Any] | None = None
        self._has_news = threading.Event()
        self._output: deque[tuple[str, str]] = deque(maxlen=2 * _MAX_PIECES)
        self._warnings: deque[str] = deque()
        self.relay = RequestRelay(self._has_news.set)

    def begin(self, function: Callable[[], Any]) -> PollResult:
        """Start the call, and poll it once."""
        self._stop = Stop.NO
        self._running = waits.run_in_thread(functools.partial(self._run_here, function), "coexist-slot")
        self._running.add_done_callback(lambda _: self._has_news.set())
        return self.poll(Stop.NO)

    def poll(self, stop: Stop) -> PollResult:
        """Wait a moment for news, and return all that there is."""
        self.pass_on(stop)
        self._has_news.wait(_POLL_SECONDS)
        self._has_news.clear()
        is_done, value, error = self._take_outcome()  # First, so that all of its output goes with it.
        request = self.relay.take_for_call()
        by_stream = itertools.groupby(_drain(self._output), operator.itemgetter(0))
        output = [(stream, "".join(text for _, text in pieces)) for stream, pieces in by_stream]
        return PollResult(output, _drain(self._warnings), is_done, value, error, request=request)

    def pass_on(self, stop: Stop) -> None:
        """Act on the caller's request to stop the present call, if it has made one."""
        self._stop = max(self._stop, stop)

    def abort(self) -> None:
        """Kill the present call, which nobody polls any more, and return once it has ended."""
        while self._running is not None:
            self.poll(Stop.KILL)

    def close(self) -> None:
        """Give up every request."""
        self.relay.close()

    def stop_requested(self) -> Stop:
        """Return how far the caller has gone in asking the present call to stop."""
        return self._stop

    def write(self, stream: str, text: str) -> None:
        """Keep a piece of output for the caller."""
        while self._running is not None and len(self._output) >= _MAX_PIECES:
            time.sleep(_POLL_SECONDS / 10)
        self._output.append((stream, text))
        self._has_news.set()

    def _run_here(self, function: Callable[[], Any]) -> Any:
        _current_slot.set(self)
        return function()

    def _take_outcome(self) -> tuple[bool, Any, BaseException | None]:
        """Return whether the call has ended, with its result and its exception."""
        future = self._running
        if future is None or not future.done():
            return False, None, None
        self._running = None
        if (error := future.exception()) is not None:
            return True, None, error.with_traceback(None)
        return True, future.result(), None


class WorkerSlot(Slot):
    """Feeds the calls that arrive over Ray to this node's local supervisor."""

    def __init__(
        self, spec: WorkerSpec, reservation: Reservation, transfer_for: Callable[[HandleInfo], HandleTransfer]
    ) -> None:
        super().__init__()
        self._spec = spec
        self._supervisor = LocalSupervisor(spec, reservation, self._warnings.append)
        self._transfer_for = transfer_for
        self._importer = ShmImporter()
        self._settings: Settings = {}
        self._meters: list[MeterRow] = []

    def pass_on(self, stop: Stop) -> None:
        super().pass_on(stop)
        if stop == Stop.KILL:
            self._supervisor.kill()
        elif stop == Stop.INTERRUPT:
            self._supervisor.interrupt()

    def poll(self, stop: Stop) -> PollResult:
        supervisor = self._supervisor
        result = super().poll(stop)  # First, so that the rest is at least as new as its outcome.
        return result._replace(
            pid=supervisor.last_known_pid,
            is_warm=supervisor.is_warm,
            frameworks=supervisor.frameworks,
            usage=supervisor.usage,
            meters=tuple((meter.row, meter.table[meter.row].tobytes()) for meter in self._meters),
            now=time.monotonic(),
        )

    # The remote calls that a `RaySupervisor` makes.

    def start(self, settings: Settings) -> None:
        self._supervisor.start(node_settings.merge_with_node(settings, self._spec))

    def wait_for_pid(self, settings: Settings) -> int:
        return self._supervisor.wait_for_pid(node_settings.merge_with_node(settings, self._spec))

    def run(self, request: RunRequest) -> RayPayload | Failure | None:
        self._settings |= request.call.settings
        for key in request.released_keys:
            self._supervisor.release_object(key)
        settings = node_settings.merge_with_node(self._settings, self._spec)
        call = self._importer.import_call(request.call, settings, self._transfer_for)
        self._meters = list(call.meters or ())
        startup = request.startup
        setup = None
        try:
            if startup is not None:
                if startup.setup is not None:
                    setup = self._importer.import_call(startup.setup, settings, self._transfer_for)
                first_settings = node_settings.merge_with_node(startup.settings, self._spec)
                startup = startup._replace(settings=first_settings, setup=setup, serve=self.relay.serve)
            outcome = self._supervisor.run(call, startup)
        finally:
            call.discard()
            if setup is not None:
                setup.discard()
        if outcome is None:
            return None
        if isinstance(outcome, Failure):
            return outcome._replace(payloads=list(map(ray_payloads.export_if_possible, outcome.payloads)))
        return ray_payloads.export_payload(outcome, f"{call.label}'s result")

    def sleep(self) -> None:
        self._supervisor.sleep()

    def is_asleep(self) -> bool:
        return self._supervisor.is_asleep()

    def close(self) -> None:
        try:
            self._supervisor.close()
        finally:
            super().close()
            self._importer.close()


class _SlotStream(io.TextIOBase):
    """Gives a slot the output of its calls and of its workers. Any other output goes where it went before."""

    def __init__(self, name: str, original: TextIO) -> None:
        self._name = name
        self._original = original

    def write(self, text: str) -> int:
        if (slot := _current_slot.get(None)) is None:
            return self._original.write(text)
        slot.write(self._name, text)
        return len(text)

    def flush(self) -> None:
        self._original.flush()


def capture_output() -> None:
    """Replace this process's stdout and stderr, so that each slot's output reaches its caller."""
    for name in ("stdout", "stderr"):
        if not isinstance(stream := getattr(sys, name), _SlotStream):
            setattr(sys, name, _SlotStream(name, stream))


def _drain(items: deque[Any]) -> list[Any]:
    """Take the items that are there now, while other threads add more."""
    return [items.popleft() for _ in range(len(items))]
