"""A station on a node of a Ray cluster, as the caller sees it."""

import atexit
import contextlib
import dataclasses
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterable
from typing import Any

from coexist import finalisers
from coexist.broker import requests
from coexist.capture import settings, sources
from coexist.capture.settings import Settings
from coexist.channels.channel import Channel
from coexist.channels.holds import Terms
from coexist.channels.tickets import Stub, Ticket
from coexist.cluster import freight, nodes, surroundings
from coexist.cluster.freight import Freight
from coexist.cluster.messages import INTERRUPT, KILL, Opening, Order, Report, Shipment
from coexist.cluster.nodes import Node
from coexist.config import Config
from coexist.errors import TransferError, WorkerDied
from coexist.options import Options
from coexist.stations.jobs import Job
from coexist.stations.meters import Meter
from coexist.stations.station import Failure, Lifespan, PackSetup, Station
from coexist.transport.link import Parcel

_stations: weakref.WeakSet["RemoteStation"] = weakref.WeakSet()


class RemoteStation(Station):
    """It is given a desk on a node, or else finds a node for itself: at first, and when that one has been lost."""

    def __init__(
        self, name: str, frameworks: tuple[str, ...], options: Options, config: Config, lifespan: Lifespan
    ) -> None:
        # Until a node has made the real one, from its own config file.
        request = requests.make(name, frameworks, dataclasses.replace(options, python=None), Config())
        super().__init__(request, frameworks, options, config, lifespan)
        self._node: Node | None = None
        self._desk = 0
        self._is_alone, self._is_closed = True, False
        self._pid: int | None = None
        self._stop = ""
        self._sent: Settings = {}
        self._sources: tuple[int, Any] = (0, {})
        _stations.add(self)

    @property
    def is_booked(self) -> bool:
        return self._node is not None

    @property
    def pid(self) -> int | None:
        return self._pid if self.running else None  # Between calls, only the node knows whether it is still there.

    def read_settings(self, frameworks: tuple[str, ...] | None) -> Settings:
        return surroundings.portable(self.options.env or {}, frameworks)

    def issue(
        self, channels: Iterable[Channel], name: str, frameworks: tuple[str, ...], queue: bytes | None
    ) -> list[Ticket]:
        issued = []
        for channel in channels:
            if self._node is None or self._is_alone:
                raise TransferError(f"Cannot send a Channel to {name}. {Channel._ON_RAY}")
            if channel._token not in self._node.links:
                channel._move_to(self._node)
            issued.append(Ticket(Stub(channel._token, Terms(name, channel.capacity, frameworks)), None))
            self._node.call("admit", issued[-1].stub)
        return issued

    def take_desk(self, node: Node, desk: int, is_alone: bool = False) -> None:
        node.call("open_desk", desk, self.request, self.frameworks, bool(self.options.setup), self.lifespan, self.rows)
        self._node, self._desk, self._is_alone, self._sent = node, desk, is_alone, {}

    def start(self, settings: Settings) -> None:
        self._find_node()
        self._errand("start", settings)

    def wait_for_pid(self, settings: Settings) -> int:
        self._find_node()
        return int(self._errand("wait_for_pid", settings))

    def run(self, job: Job, pack_setup: PackSetup) -> Parcel | Failure:
        self.running, self.thread, self._stop = job, threading.get_ident(), ""
        try:
            shipment = self._shipment(job)
            self._find_node()
            # In the job's context, by which a notebook tells whose output it is.
            outcome = job.context.copy().run(self._errand, "run", self._order(shipment, job.settings, pack_setup))
        except WorkerDied as error:
            if self._node is not None and self._node.is_closed:
                error.args = (f"{job.what} did not finish. {error}",)
            raise
        finally:
            with self._switching:
                self.running = self.thread = None
                self._stop, shipment = "", None  # type: ignore[assignment]
            job.discard()
        if isinstance(outcome, Freight):
            return freight.unload(outcome)
        failure: Failure = outcome._replace(parcels=list(map(freight.unload, outcome.parcels)))
        return failure

    def interrupt(self, job: Job) -> None:
        with self._switching:
            if self.running is job:
                self._stop = self._stop or INTERRUPT

    def kill(self, job: Job) -> None:
        with self._switching:
            if self.running is job:
                self._stop = KILL

    def close(self) -> None:
        was_closed, self._is_closed = self._is_closed, True
        if self._node is None or was_closed:
            return
        try:
            with contextlib.suppress(WorkerDied):
                self._errand("close")
        finally:
            if self._is_alone:
                self._node.close()

    def abandon(self) -> None:
        if self._node is not None and not self._is_closed:
            finalisers.run_aside(self.close)

    def _find_node(self) -> None:
        if not self._is_alone or (self._node is not None and not self._node.is_closed):
            return
        if self._node is not None and self.seeds:  # Its last process may have had these.
            self.seeds = settings.next_seeds(self.seeds)
        self._node = None
        with contextlib.ExitStack() as on_failure:
            [(node, _)] = nodes.occupy([self], self.config, "isolate", on_failure, is_wanted=lambda: not self._stop)
            for warning in node.book([self.request], "isolate", lambda: self._stop).warnings:
                self.warn(warning)
            self.take_desk(node, 0, is_alone=True)
            on_failure.pop_all()

    def _order(self, shipment: Shipment, wanted: Settings, pack_setup: PackSetup) -> Order:
        opening = None
        if not self._sent:
            with contextlib.ExitStack() as packed:
                packed.callback((setup := pack_setup()).discard)
                opening = Opening(self.first_settings, self.seeds, self._shipment(setup))
        if self._sources[0] != len(sys.modules):
            self._sources = len(sys.modules), sources.read()
        wanted = wanted | {settings.SOURCES: self._sources[1]}
        changed = {group: values for group, values in wanted.items() if self._sent.get(group) != values}
        self._sent |= changed
        released = [self.released.popleft() for _ in range(len(self.released))]
        sharers = 1 if self._is_alone else self.sharers()
        return Order(shipment, changed, self.frameworks, released, sharers, opening)

    def _shipment(self, job: Job) -> Shipment:
        loaded = [freight.load(parcel, f"{job.what} or its arguments", self.meters) for parcel in job.parcels]
        stubs = [ticket.stub for ticket in job.tickets]
        return Shipment(job.what, loaded, stubs, job.is_repeat, job.keeps, job.lanes, job.timers)

    def _errand(self, *errand: Any) -> Any:
        assert self._node is not None
        return self._node.run_errand(self._desk, errand, self._hear, lambda: self._stop)

    def _hear(self, report: Report) -> None:
        self._pid, self.seeds = report.pid, report.seeds or self.seeds
        self.frameworks = self.frameworks or report.frameworks
        meters = self.meters
        for row, data in report.meters.items() if meters is not None else ():
            meter = Meter.from_buffer_copy(data)
            meter.call_began = meter.call_began and meter.call_began - report.now + time.monotonic()
            meters[row].data[:] = bytes(meter)  # type: ignore[index]
        for warning in report.warnings:
            self.warn(warning)


@atexit.register  # After Ray's own hook, and so it runs before.
def _close_all() -> None:
    for station in list(_stations):
        if not station.running:
            station.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stations.clear)
