"""A station on a node of a Ray cluster, as the caller sees it."""

import contextlib
import dataclasses
import math
import threading
import time
import weakref
from collections.abc import Iterable
from typing import Any

from coexist.base import lifecycle, waits
from coexist.base.lifecycle import Phase
from coexist.broker import requests
from coexist.channels.channel import Channel
from coexist.channels.handle import HandleConfig
from coexist.channels.transfers import HandleInfo, HandleTransfer
from coexist.config import Config
from coexist.config.options import RAY, Options
from coexist.engine.base import Failure, PackSetup, RecyclePolicy, Supervisor
from coexist.engine.calls import PackedCall
from coexist.engine.ray import connection, node_settings, nodes, ray_payloads
from coexist.engine.ray.messages import INTERRUPT, KILL, Opening, Order, Report, Shipment
from coexist.engine.ray.nodes import RayNode
from coexist.engine.ray.ray_payloads import RayPayload
from coexist.engine.ray.remote_calls import RemoteCall
from coexist.errors import TransferError, WorkerDied
from coexist.ipc.connection import Payload
from coexist.protocol.meters import Meter
from coexist.state import settings, sources
from coexist.state.settings import Settings

# For this long after a node's last word, Ray is not asked whether it is still there.
_TRUSTED_SECONDS = 1.0

_stations: weakref.WeakSet["RaySupervisor"] = weakref.WeakSet()


class RaySupervisor(Supervisor):
    """It is given a desk on a node, or else finds a node for itself: at first, and when that one has been lost."""

    engine = RAY

    def __init__(
        self, name: str, frameworks: tuple[str, ...], options: Options, config: Config, lifespan: RecyclePolicy
    ) -> None:
        # Until a node has made the real one, from its own config file.
        request = requests.make(name, frameworks, dataclasses.replace(options, python=None), Config())
        super().__init__(request, frameworks, options, config, lifespan)
        self._node: RayNode | None = None
        self._desk = 0
        self._is_alone, self._is_closed = True, False
        self._pid: int | None = None
        self._stop = ""
        self._sent: Settings = {}
        self._sources, self._last_heard = sources.Reader(), 0.0
        self._kill_at = math.inf
        _stations.add(self)

    @property
    def is_booked(self) -> bool:
        return self._node is not None

    @property
    def pid(self) -> int | None:
        return None if self._node is None or self._node.agent.is_closed else self._pid

    def read_settings(self, frameworks: tuple[str, ...] | None) -> Settings:
        return node_settings.portable(self.options.env or {}, frameworks)

    def issue(
        self, channels: Iterable[Channel], name: str, frameworks: tuple[str, ...], queue: bytes | None
    ) -> list[HandleTransfer]:
        issued = []
        for channel in channels:
            if self._node is None or self._is_alone:
                raise TransferError(f"Cannot send a Channel to {name}. {Channel._ON_RAY}")
            if channel._token not in self._node.links:
                channel._move_to(self._node)
            issued.append(
                HandleTransfer(HandleInfo(channel._token, HandleConfig(name, channel.capacity, frameworks)), None)
            )
            self._node.agent.call("admit", issued[-1].info)
        return issued

    def take_desk(self, node: RayNode, desk: int, is_alone: bool = False) -> None:
        node.agent.call(
            "open_desk", desk, self.request, self.frameworks, bool(self.options.setup), self.lifespan, self.rows
        )
        self._node, self._desk, self._is_alone, self._sent = node, desk, is_alone, {}

    def start(self, settings: Settings) -> None:
        self._find_node()
        self._errand("start", settings)

    def wait_for_pid(self, settings: Settings) -> int:
        self._find_node()
        return int(self._errand("wait_for_pid", settings))

    def run(self, job: PackedCall, pack_setup: PackSetup) -> Payload | Failure:
        self.running, self.thread, self._stop = job, threading.get_ident(), ""
        try:
            # In the job's context, by which a notebook tells whose output it is.
            outcome = job.context.copy().run(self._send, job, pack_setup)
        except WorkerDied as error:
            if self._node is not None and self._node.agent.is_closed:
                error.args = (f"{job.label} did not finish. {error}",)
            raise
        finally:
            with self._switching:
                self.running = self.thread = None
                self._stop, self._kill_at = "", math.inf
            job.discard()
        if isinstance(outcome, RayPayload):
            return ray_payloads.unload(outcome)
        failure: Failure = outcome._replace(payloads=list(map(ray_payloads.unload, outcome.payloads)))
        return failure

    def interrupt(self, job: PackedCall) -> None:
        with self._switching:
            if self.running is job:
                self._stop = self._stop or INTERRUPT

    def kill(self, job: PackedCall) -> None:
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
            waits.run_from_finaliser(self.close)

    def _find_node(self) -> None:
        if not self._is_alone:
            return
        if node := self._node:
            is_fresh = time.monotonic() - self._last_heard < _TRUSTED_SECONDS
            if not node.agent.is_closed and (is_fresh or connection.identity() is None or node.is_alive()):
                return
            node.close()
            self.seeds = self.seeds and settings.next_seeds(self.seeds)  # Its last process may have had these.
        self._node = self._pid = None
        with contextlib.ExitStack() as on_failure:
            [(node, _)] = nodes.occupy([self], self.config, "isolate", on_failure, is_wanted=lambda: not self._stop)
            for warning in node.book([self.request], "isolate", self._how_to_stop).warnings:
                self.warn(warning)
            self.take_desk(node, 0, is_alone=True)
            on_failure.pop_all()

    def _send(self, job: PackedCall, pack_setup: PackSetup) -> Any:
        shipment = self._shipment(job)
        self._find_node()
        # After an exception nothing shows what has arrived, so then the next order says everything again.
        sent, self._sent, opening = self._sent, {}, None
        if not sent:
            setup = pack_setup()
            opening = Opening(self.first_settings, self.seeds, self._shipment(setup))
        wanted = job.settings | {settings.SOURCES: dict(self._sources.read())}
        changed = {group: values for group, values in wanted.items() if sent.get(group) != values}
        released, sharers = list(self.released), 1 if self._is_alone else self.sharers()
        outcome = self._errand("run", Order(shipment, changed, self.frameworks, released, sharers, opening))
        self._sent = sent | changed
        for _ in released:
            self.released.popleft()
        return outcome

    def _shipment(self, job: PackedCall) -> Shipment:
        loaded = [ray_payloads.load(payload, f"{job.label} or its arguments", self.meters) for payload in job.payloads]
        handles = [ticket.info for ticket in job.tickets]
        return Shipment(job.label, loaded, handles, job.is_cached, job.persistent, job.thread_specs, job.timers)

    def _errand(self, *errand: Any) -> Any:
        assert self._node is not None
        return RemoteCall(self._node.agent, self._desk, self._hear).run(errand, self.patience.grace, self._how_to_stop)

    def _how_to_stop(self) -> str:
        return KILL if time.monotonic() > self._kill_at else self._stop

    def _hear(self, report: Report) -> None:
        self._pid, self.seeds, self._last_heard = report.pid, report.seeds or self.seeds, time.monotonic()
        self.frameworks = self.frameworks or report.frameworks
        meters = self.meters
        for row, data in report.meters:
            meter = Meter.from_buffer_copy(data)
            meter.call_began = meter.call_began and meter.call_began - report.now + time.monotonic()
            meters[row].data[:] = bytes(meter)  # type: ignore[index]
        for warning in report.warnings:
            self.warn(warning)


@lifecycle.hook(Phase.INTERRUPT_CALLS)
def _interrupt_all_after_ctrl_c() -> None:
    for station in list(_stations) if isinstance(lifecycle.fatal_error(), KeyboardInterrupt) else ():
        if job := station.running:
            station.interrupt(job)
            station._kill_at = time.monotonic() + station.patience.grace


@lifecycle.hook(Phase.CLOSE_RAY)
def _close_all() -> None:
    for station in list(_stations):
        if not station.running:
            station.close()
        elif station._node is not None:  # On a daemon thread, which must make no further call of Ray's.
            station._node.close()


lifecycle.hook(Phase.FORGET_PARENT)(_stations.clear)
