"""Builds the header of each call to one local process. It says only what that process has not been told yet."""

import functools
import os
from collections import deque

from coexist.base import signals
from coexist.broker import reservations
from coexist.broker.reservations import Reservation
from coexist.channels.transfers import HandleInfo, HandleTransfer
from coexist.engine.calls import PackedCall, Startup
from coexist.engine.spec import WorkerSpec
from coexist.ipc.slabs import SlabBudget
from coexist.process.worker_process import WorkerProcess
from coexist.protocol.messages import CallHeader, GpuAssignment
from coexist.state import settings
from coexist.state.settings import Settings


class HeaderBuilder:
    """Remembers what one process has been told."""

    def __init__(self, spec: WorkerSpec, reservation: Reservation, released_keys: deque[int]) -> None:
        """`released_keys` is emptied into the headers, while finalisers add to it."""
        self._reservation = reservation
        self._spec = spec
        self._released_keys = released_keys
        #: Whether a header has carried the `Startup`.
        self.has_started = False
        self._applied: Settings = {}
        self._last_sent: Settings | None = None
        self._forwarded = (False, False)

    def build(
        self,
        process: WorkerProcess,
        call: PackedCall,
        frameworks: tuple[str, ...],
        startup: Startup | None,
        assignment: GpuAssignment | None,
    ) -> object:
        """Return a `CallHeader` as a plain tuple or, for a cached call when nothing has changed, only the label."""
        # It flushes, which may block. A pending handler runs here too: before the header counts as sent.
        forwarded = signals.allow(process.streams.before_call)
        is_unchanged = call.settings is self._last_sent and forwarded == self._forwarded and not self._released_keys
        if call.is_cached and is_unchanged:
            return call.label
        self._forwarded = forwarded
        wanted = call.settings
        if startup is not None:
            self.has_started = True
            self._applied = {"environment": process.fork_server.environment}
            wanted = startup.settings | wanted | _share_of_cores(startup.count_cpu_sharers())
        header = CallHeader(
            label=call.label,
            frameworks=frameworks,
            settings=self._changes(wanted),
            is_first=startup is not None,
            seeds=startup.take_seeds() if startup else None,
            assignment=assignment if startup else None,
            released_keys=[self._released_keys.popleft() for _ in range(len(self._released_keys))],
            persistent=call.persistent,
            is_warm=call.is_warm,
            thread_specs=call.thread_specs,
            handles=list(map(self._with_slabs, call.transfers)),
            forwarded=forwarded,
            is_cached=call.is_cached,
            may_stream=self._spec.may_stream,
        )
        return tuple(header)  # A plain tuple is quicker to pickle.

    def _changes(self, wanted: Settings) -> Settings:
        if wanted is self._last_sent:
            return {}
        changed = settings.changes(self._applied, wanted)
        self._last_sent = wanted
        self._applied |= wanted
        return changed

    def _with_slabs(self, transfer: HandleTransfer) -> HandleInfo:
        size = reservations.slabs_of(self._reservation, self._spec.config)
        reserve = functools.partial(reservations.reserve_slab, self._reservation.entry)
        return transfer.info.with_slabs(SlabBudget(size, reserve))


def _share_of_cores(cpu_share_count: int) -> Settings:
    if cpu_share_count <= 1:
        return {}
    return {settings.CPU_SHARE: {"cores": max(1, len(os.sched_getaffinity(0)) // cpu_share_count)}}
