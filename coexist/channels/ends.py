"""A channel's two ends, between which its items go.

writer -- no header, and an item's payload -->  reader
       <-- no header: an acknowledgement ----   this makes room in the channel, and returns blocks
       -- a `Probe`, and a slab's block ---->   before the first tensor on each GPU
       <-- a `ProbeResult` ------------------
"""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from coexist.base import locks, signals, waits
from coexist.channels import handoff
from coexist.channels.closing import READER, WRITER, CloseReason, close_reason
from coexist.channels.handoff import GpuSender, Probe, ProbeResult
from coexist.errors import WorkerDied
from coexist.ipc import slabs
from coexist.ipc.arenas import Block
from coexist.ipc.connection import Connection, Payload
from coexist.ipc.mailbox import Mailbox
from coexist.ipc.pool import Pool
from coexist.pickling import items, nested

# How long the first GPU tensor waits for the probe's result. The reader may itself be waiting for the writer.
_PROBE_TIMEOUT_SECONDS = 2.0

T = TypeVar("T")


class End:
    """What a writer and a reader have in common. Any thread may use an end, or close it while another waits on it."""

    role: int

    def __init__(self, mailbox: Mailbox) -> None:
        #: The thread that claimed it.
        self.thread = threading.current_thread()
        #: The time spent waiting for the other end.
        self.seconds_waited = 0.0
        self._mailbox = mailbox
        self._connection = Connection(mailbox)
        self._lock = locks.rlock()
        #: Set once this end itself is closed.
        self._close_reason: CloseReason | None = None
        self._while_waiting: contextlib.AbstractContextManager[None] = contextlib.nullcontext()

    def wait_inside(self, context: contextlib.AbstractContextManager[None]) -> None:
        """From now on, enter this context manager for each wait for the other end."""
        self._while_waiting = context

    def close(self, reason: CloseReason) -> None:
        """Close this end. A thread that is waiting on it raises the error for this reason, as do later uses."""
        self._close_reason = self._close_reason or reason
        self._mailbox.wake()
        with self._lock:
            self._abandon_pools()
            self._connection.close(peer_may_hold_blocks=True)
        if threading.get_ident() == self.thread.ident:  # From another, it could invalidate this one's graph capture.
            slabs.unmap_dropped()

    def _abandon_pools(self) -> None:
        """Never reuse the blocks that this end has sent, since the other may still be reading them."""

    @signals.deferred
    def _run_locked(self, timeout: float | None, action: Callable[..., T], *args: Any) -> T:
        """Call `action(deadline, *args)` under this end's lock."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        if not waits.acquire(self._lock, timeout):
            raise TimeoutError
        try:
            if self._close_reason:
                raise self._close_reason.error_for(self.role)
            slabs.unmap_dropped()
            return action(deadline, *args)
        finally:
            self._lock.release()

    def _why_closed(self) -> CloseReason | None:
        """Return why this end should not wait for the other, or None."""
        reason: CloseReason | None = self._close_reason or self._mailbox.control_message
        if reason is None and self._mailbox.is_disconnected:
            return CloseReason("died", "the process that made it has gone")
        return reason

    def _wait_until(self, is_ready: Callable[[], bool], deadline: float) -> bool:
        """Wait until `is_ready()`, and return False if the deadline passes first. Raise if the channel closes.

        What arrived before the other end left still counts.
        """
        while not is_ready():
            if reason := self._why_closed():
                raise reason.error_for(self.role)
            now = time.monotonic()
            with self._while_waiting:
                signals.allow(self._mailbox.wait, max(0, deadline - now))
            self._mailbox.drain_doorbell()
            self.seconds_waited += time.monotonic() - now
            if now >= deadline and not self._why_closed():
                return is_ready()
        return True


class Writer(End):
    """The end that packs items and sends them, with at most `capacity` unacknowledged."""

    role = WRITER

    def __init__(self, mailbox: Mailbox, capacity: int, slab_budget: slabs.SlabBudget) -> None:
        super().__init__(mailbox)
        self.gpu_sender = GpuSender(slab_budget)
        #: The bytes that were sent through host memory, and through slabs.
        self.host_bytes = 0
        self.gpu_bytes = 0
        self._probe_timeout = _PROBE_TIMEOUT_SECONDS
        self._free_slots = capacity
        self._pool = Pool()
        self._definitions = items.Definitions()

    def put(self, item: Any, timeout: float | None) -> None:
        """Wait for room, and send an item. A `Payload` stands for an item that another process has packed."""
        self._run_locked(timeout, self._put, item)

    def remove_probe_timeout(self) -> None:
        """Wait for a probe's result without limit. This is for a reader that is sure to read, as in a pipeline."""
        self._probe_timeout = math.inf

    def _put(self, deadline: float, item: Any) -> None:
        self._mailbox.drain_doorbell()
        reason = self._why_closed()
        if reason and not reason.only_if_full:
            raise reason.error_for(WRITER)
        if not self._wait_until(self._has_room, deadline):
            raise TimeoutError
        if type(item) is Payload:
            payload = item
        else:
            payload = nested.pack(item, self._pool, items.ANY_READER) or self._pickle(item, deadline)
        if payload.attachments:
            self._count_bytes(payload)
        self.host_bytes += self._connection.send(None, [payload])
        self._free_slots -= 1

    def _pickle(self, item: Any, deadline: float) -> Payload:
        send_probe = functools.partial(self._send_probe, deadline)
        hand_off = functools.partial(self.gpu_sender.reduce_tensor, send_probe)
        try:
            return signals.allow(items.pack, item, self._pool, hand_off, self._definitions)
        finally:
            self.gpu_sender.finish_copies()

    def _has_room(self) -> bool:
        self._receive_replies()
        return self._free_slots > 0

    def _receive_replies(self) -> None:
        """Handle the acknowledgements and the probe results that have arrived."""
        while self._mailbox.has_message():
            result: ProbeResult | None = self._connection.receive()[0]
            if result is None:
                self._free_slots += 1
            else:
                self.gpu_sender.record_probe_result(result)

    def _send_probe(self, deadline: float, probe: Probe, block: Block) -> None:
        """Send a probe, and wait a while for its result."""

        def has_result() -> bool:
            self._receive_replies()
            return self.gpu_sender.has_probe_result(probe.device)

        self._connection.send(probe, [Payload(b"", [block])])
        with contextlib.suppress(BrokenPipeError, WorkerDied):  # The next `put` will raise it.
            self._wait_until(has_result, min(deadline, time.monotonic() + self._probe_timeout))

    def _count_bytes(self, payload: Payload) -> None:
        for attachment in payload.attachments:
            if not isinstance(attachment, Block):
                continue
            if isinstance(attachment.arena, slabs.Slab):
                self.gpu_bytes += attachment.filled
            elif not attachment.arena.shared:
                self.host_bytes += attachment.filled

    def _abandon_pools(self) -> None:
        self._pool.abandon()
        self.gpu_sender.close()


class Reader(End):
    """The end that receives items, acknowledges them, and unpacks them."""

    role = READER

    def __init__(self, mailbox: Mailbox, frameworks: tuple[str, ...], *, in_caller: bool) -> None:
        super().__init__(mailbox)
        #: Set once `get` has found that it can read no more. Any other error is about one item, or is a timeout.
        self.stop_reason: CloseReason | None = None
        self._frameworks = frameworks
        self._in_caller = in_caller
        #: An item whose unpacking a signal handler's exception has cut short. The next `get` gives it.
        self._interrupted: Payload | None = None

    def get(self, timeout: float | None) -> Any:
        """Wait for the next item, and return it."""
        return self._run_locked(timeout, self._get)

    def get_packed(self) -> Payload:
        """Wait for the next item, and return it still packed."""
        return self._run_locked(None, self._get_packed)

    def _get(self, deadline: float) -> Any:
        payload = self._interrupted or self._get_packed(deadline)
        self._interrupted = None
        try:
            return signals.allow(items.unpack, payload, self._frameworks, self._in_caller)
        except (KeyboardInterrupt, signals.Interrupted):
            self._interrupted = payload
            raise

    def _get_packed(self, deadline: float) -> Payload:
        try:
            payload = self._next_payload(deadline)
        except Exception as error:
            # If items are left, the error is this side's own, whatever has become of the writer.
            reason = None if self._mailbox.has_message() else self._why_closed()
            self.stop_reason = self._close_reason = reason or close_reason("its reader", error)
            raise
        if payload is None:
            raise TimeoutError
        return payload

    def _next_payload(self, deadline: float) -> Payload | None:
        """Return the next item's payload, or None at the deadline. Answer any probe that comes before it."""
        while self._wait_until(self._mailbox.has_message, deadline):
            probe, [payload], _ = self._connection.receive()
            if probe is None:
                self._connection.send(None)
                return payload
            self._connection.send(handoff.answer_probe(probe, payload.attachments[0], self._frameworks))
        return None
