"""The supervisor of a worker on a Ray node, as the caller sees it. It forwards to a `LocalSupervisor` there."""

import time
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from coexist.adapter import Array
from coexist.base import log
from coexist.channels.channel import Channel
from coexist.channels.handle import HandleConfig
from coexist.channels.transfers import HandleInfo, HandleTransfer
from coexist.engine.base import Stop, Supervisor, Warn
from coexist.engine.calls import Failure, PackedCall, Startup
from coexist.engine.ray import connection, ray_payloads
from coexist.engine.ray.actors import ActorHandle
from coexist.engine.ray.messages import PollResult, RunRequest
from coexist.engine.ray.remote_calls import RemoteCall
from coexist.engine.ray.requests import RayRequestServer
from coexist.engine.spec import WorkerSpec, for_ray_node
from coexist.errors import WorkerDied
from coexist.ipc.connection import Payload
from coexist.protocol.meters import Meter
from coexist.state import settings, sources
from coexist.state.settings import Settings

# For this long after a node's last answer, Ray is not asked whether it is still there.
_TRUSTED_SECONDS = 1.0


class RayReservation(NamedTuple):
    """A reservation that a node's actor holds, in one of its slots."""

    actor: ActorHandle
    slot: int
    #: The tokens of the channels that may join that node to other machines.
    bridged: Container[bytes]


class RaySupervisor(Supervisor):
    """Runs calls in one slot of a node's actor."""

    def __init__(self, spec: WorkerSpec, reservation: RayReservation, warn: Warn) -> None:
        super().__init__(spec, warn)
        self._actor, self._slot, self._bridged = reservation
        #: Whether a thread is in `run`.
        self.is_busy = False
        self._is_closed = False
        self._stop = Stop.NO
        self._sent_settings: Settings = {}
        self._sources = sources.SourceCache()
        self._meter_table: Array | None = None
        self._requests = RayRequestServer(self._actor, self._slot)
        # As of the last poll.
        self._pid: int | None = None
        self._is_warm = False
        self._last_answer = 0.0
        self._actor.call("open_slot", self._slot, for_ray_node(spec))

    @property
    def pid(self) -> int | None:
        return None if self._actor.is_closed else self._pid

    @property
    def is_warm(self) -> bool:
        return self._is_warm and not self.is_lost()

    def is_lost(self) -> bool:
        if self._actor.is_closed:
            return True
        has_just_answered = time.monotonic() - self._last_answer < _TRUSTED_SECONDS
        # After `ray.shutdown` the next call must fail and say so, and not connect again.
        return not (has_just_answered or connection.identity() is None or self._actor.is_node_alive())

    def transfer_channels(
        self, channels: Iterable[Channel], name: str, frameworks: tuple[str, ...], queue_id: bytes | None
    ) -> list[HandleTransfer]:
        transfers = []
        for channel in channels:
            if channel._token not in self._bridged:
                channel._move_to(self._actor)
            info = HandleInfo(channel._token, HandleConfig(name, channel.capacity, frameworks))
            self._actor.call("add_channel_holder", info)
            transfers.append(HandleTransfer(info, None))
        return transfers

    def start(self, settings: Settings) -> None:
        self._call("start", settings)

    def wait_for_pid(self, settings: Settings) -> int:
        return int(self._call("wait_for_pid", settings))

    def run(self, call: PackedCall, startup: Startup | None) -> Payload | Failure | None:
        self.frameworks = call.frameworks or self.frameworks
        try:
            self.is_busy = True
            self._meter_table = call.meters[0].table if call.meters else None
            self._requests.begin_call(call.context, startup.serve if startup else None)
            # In the call's context, by which a notebook tells whose output it is.
            outcome = call.context.copy().run(self._send, call, startup)
        except WorkerDied as error:
            if self._actor.is_closed:
                error.args = (f"{call.label} did not finish. {error}",)
            raise
        finally:
            self.is_busy = False
            self._meter_table = None
        if outcome is None:
            return None
        if isinstance(outcome, ray_payloads.RayPayload):
            return ray_payloads.import_payload(outcome)
        failure: Failure = outcome._replace(payloads=list(map(ray_payloads.import_payload, outcome.payloads)))
        return failure

    def sleep(self) -> None:
        self._call("sleep")

    def is_asleep(self) -> bool:
        return not (self._is_closed or self.is_lost()) and bool(self._actor.call("is_asleep", self._slot))

    def interrupt(self) -> None:
        self._stop = max(self._stop, Stop.INTERRUPT)

    def kill(self) -> None:
        self._stop = Stop.KILL

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            with log.ignoring("ending a worker on a Ray node", WorkerDied):
                self._call("close")
            self._requests.close()

    def close_without_locks(self) -> bool:
        return self._is_closed

    def _send(self, call: PackedCall, startup: Startup | None) -> Any:
        wanted = call.settings | {settings.SOURCES: dict(self._sources.read())}
        changed = {group: values for group, values in wanted.items() if self._sent_settings.get(group) != values}
        exported = ray_payloads.export_call(call._replace(frameworks=self.frameworks), changed)
        if startup is not None:
            startup = ray_payloads.export_startup(startup)
        released_keys = list(self._released_keys)
        # After an exception nothing shows what has arrived, so then the next request says everything again.
        sent = self._sent_settings
        self._sent_settings = {}
        timeouts = [self._spec.request.timeout, *(meter.timeout for meter in call.meters or ())]
        timeout = min(filter(None, timeouts), default=None)
        outcome = self._call("run", RunRequest(exported, startup, released_keys), timeout=timeout)
        self._sent_settings = sent | changed
        for _ in released_keys:
            self._released_keys.popleft()
        return outcome

    def _call(self, method: str, *arguments: Any, timeout: float | None = None) -> Any:
        """Call a method of the `WorkerSlot` on the node."""
        self._stop = Stop.NO  # A request to stop that came too late for the last call is not for this one.
        remote_call = RemoteCall(self._actor, self._slot, self._on_poll)
        return remote_call.run(
            method, *arguments, grace=self._spec.config.grace, stop=lambda: self._stop, timeout=timeout
        )

    def _on_poll(self, result: PollResult) -> None:
        self._pid = result.pid
        self._is_warm = result.is_warm
        self.usage = result.usage
        self._last_answer = time.monotonic()
        self.frameworks = self.frameworks or result.frameworks
        if (table := self._meter_table) is not None:
            for row, data in result.meters:
                meter = Meter.from_buffer_copy(data)
                if meter.call_began:
                    meter.call_began += time.monotonic() - result.now  # From the node's clock to this machine's.
                table[row].data[:] = bytes(meter)
        for warning in result.warnings:
            self._warn(warning)
        if result.request:
            self._requests.serve_for_call(result.request, lambda: self._stop)
