"""On a node: a desk runs one errand at a time for its caller, who asks for reports until it is done."""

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
from typing import Any, TextIO

from coexist.channels.transfers import HandleInfo, HandleTransfer
from coexist.engine.base import Failure
from coexist.engine.calls import PackedCall
from coexist.engine.local import LocalSupervisor
from coexist.engine.ray import node_settings, ray_payloads
from coexist.engine.ray.messages import KILL, Order, Report, Shipment
from coexist.engine.ray.ray_payloads import RayPayload, ShmImporter
from coexist.errors import TransferError
from coexist.ipc.connection import Payload
from coexist.state.settings import Settings

# The longest that a report is held back, and so that a request to stop waits for its turn.
_REPORT_SECONDS = 0.1
# Past this, an errand's output waits for its caller. Between errands nobody asks, and the oldest is dropped.
_MOST_PIECES = 1000

_at_desk: contextvars.ContextVar["Desk"] = contextvars.ContextVar("at_desk")


class Desk:
    def __init__(self) -> None:
        self.is_stopped = self._is_busy = False
        self._news = threading.Event()
        self._output: deque[tuple[str, str]] = deque(maxlen=2 * _MOST_PIECES)
        self._warnings: deque[str] = deque()
        self._outcomes: deque[tuple[Any, BaseException | None]] = deque()

    def begin(self, errand: Callable[[], Any]) -> Report:
        self.is_stopped, self._is_busy = False, True
        threading.Thread(target=self._carry_out, args=(errand,), name="coexist-errand", daemon=True).start()
        return self.report("")

    def report(self, stop: str) -> Report:
        self.is_stopped |= bool(stop)
        self._news.wait(_REPORT_SECONDS)
        self._news.clear()
        outcomes = _taken(self._outcomes)  # First, so that all of its output goes with it.
        self._is_busy &= not outcomes
        value, error = outcomes[0] if outcomes else (None, None)
        by_stream = itertools.groupby(_taken(self._output), operator.itemgetter(0))
        output = [(name, "".join(text for _, text in pieces)) for name, pieces in by_stream]
        return Report(output, _taken(self._warnings), bool(outcomes), value, error)

    def write(self, name: str, text: str) -> None:
        while self._is_busy and len(self._output) >= _MOST_PIECES:
            time.sleep(_REPORT_SECONDS / 10)
        self._output.append((name, text))
        self._news.set()

    def _carry_out(self, errand: Callable[[], Any]) -> None:
        _at_desk.set(self)
        try:
            self._outcomes.append((errand(), None))
        except BaseException as error:
            self._outcomes.append((None, error.with_traceback(None)))
        self._news.set()


class StationDesk(Desk):
    """Stands in, for a local station, for the runner that is on another machine."""

    def __init__(self, station: LocalSupervisor, ticket_for: Callable[[HandleInfo], HandleTransfer]) -> None:
        super().__init__()
        self._station, self._ticket_for = station, ticket_for
        self._dock = ShmImporter(station.meters)
        self._carried: Settings = {}
        station.warn = self._warnings.append

    def report(self, stop: str) -> Report:
        station = self._station
        if stop and (job := station.running):
            (station.kill if stop == KILL else station.interrupt)(job)
        elif stop and (process := station.process) and (stop == KILL or process.pid is None):
            process.kill()
        report = super().report(stop)
        meters = () if station.meters is None else tuple((row, station.meters[row].tobytes()) for row in station.rows)
        pid = station.process.pid if station.process and not station.process.ended else None
        return report._replace(
            pid=pid, frameworks=station.frameworks, seeds=station.seeds, meters=meters, now=time.monotonic()
        )

    def start(self, settings: Settings) -> None:
        self._station.start(node_settings.settled(settings, self._station))

    def wait_for_pid(self, settings: Settings) -> int:
        return self._station.wait_for_pid(node_settings.settled(settings, self._station))

    def run(self, order: Order) -> RayPayload | Failure:
        station = self._station
        self._carried |= order.settings
        station.frameworks, station.sharers = order.frameworks, functools.partial(int, order.sharers)
        station.released += order.released
        if opening := order.opening:
            station.first_settings, station.seeds = node_settings.settled(opening.settings, station), opening.seeds
            self._setup = opening.setup
        outcome = station.run(self._job(order.job), lambda: self._job(self._setup))
        if isinstance(outcome, Failure):
            return outcome._replace(payloads=list(map(_loaded_if_possible, outcome.payloads)))
        return ray_payloads.load(outcome, f"{order.job.label}'s result")

    def close(self) -> None:
        try:
            self._station.close()
        finally:
            self._dock.close()

    def _job(self, shipment: Shipment) -> PackedCall:
        return PackedCall(
            shipment.label,
            list(map(self._dock.unload, shipment.freight)),
            node_settings.settled(self._carried, self._station),
            list(map(self._ticket_for, shipment.handles)),
            contextvars.copy_context(),
            shipment.is_cached,
            shipment.persistent,
            shipment.thread_specs,
            shipment.timers,
        )


class _Stream(io.TextIOBase):
    """Gives a desk the output of its errands and its workers."""

    def __init__(self, name: str, otherwise: TextIO) -> None:
        self._name, self._otherwise = name, otherwise

    def write(self, text: str) -> int:
        if (desk := _at_desk.get(None)) is None:
            return self._otherwise.write(text)
        desk.write(self._name, text)
        return len(text)

    def flush(self) -> None:
        self._otherwise.flush()


def catch_output() -> None:
    for name in ("stdout", "stderr"):
        setattr(sys, name, _Stream(name, getattr(sys, name)))


def _taken(items: deque[Any]) -> list[Any]:
    return [items.popleft() for _ in range(len(items))]


def _loaded_if_possible(payload: Payload) -> Any:
    try:
        return ray_payloads.load(payload, "an exception")
    except TransferError:
        return RayPayload(b"", [])
