"""A channel's two ends. The reader answers each item with a message, which makes room and returns blocks."""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from coexist.base import locks, signals
from coexist.channels import handoff
from coexist.channels.closing import READER, WRITER, CloseReason, close_reason
from coexist.channels.handoff import GpuSender, Probe, Verdict
from coexist.errors import WorkerDied
from coexist.ipc import slabs
from coexist.ipc.arenas import Block
from coexist.ipc.connection import Connection, Payload
from coexist.ipc.mailbox import Mailbox
from coexist.ipc.pool import Pool
from coexist.pickling import fastpath, items

T = TypeVar("T")


class End:
    """Any thread may use it, and any may close it under another."""

    role: int

    def __init__(self, mailbox: Mailbox) -> None:
        self.thread = threading.current_thread()
        #: Seconds spent waiting for the other end.
        self.waited = 0.0
        self._mailbox, self._link = mailbox, Connection(mailbox)
        self._lock = locks.rlock()
        self._closed: CloseReason | None = None

    def close(self, ending: CloseReason) -> None:
        self._closed = self._closed or ending
        self._mailbox.wake()
        with self._lock:
            self._release()
            self._link.close(peer_may_hold_blocks=True)
        if threading.get_ident() == self.thread.ident:  # From another, it could invalidate this one's graph capture.
            slabs.unmap_dead()

    def _release(self) -> None:
        pass

    def _in_turn(self, timeout: float | None, action: Callable[..., T], *args: Any) -> T:
        """`action` gets the deadline first."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        if not self._lock.acquire(timeout=-1 if timeout is None else min(timeout, threading.TIMEOUT_MAX)):
            raise TimeoutError
        try:
            if self._closed:
                raise self._closed.error_for(self.role)
            with signals.defer_sigint():
                slabs.unmap_dead()
                return action(deadline, *args)
        finally:
            self._lock.release()

    def _ending(self) -> CloseReason | None:
        notice: CloseReason | None = self._closed or self._mailbox.notice
        return notice or (CloseReason("died", "the process that made it has gone") if self._mailbox.hung_up else None)

    def _wait_until(self, ready: Callable[[], bool], deadline: float) -> bool:
        """False if the time ran out. What arrived before the other end left still counts."""
        while not ready():
            if ending := self._ending():
                raise ending.error_for(self.role)
            now = time.monotonic()
            signals.allow_sigint(self._mailbox.wait, max(0, deadline - now))
            self._mailbox.listen()
            self.waited += time.monotonic() - now
            if now >= deadline and not self._ending():
                return ready()
        return True


class Writer(End):
    role = WRITER

    def __init__(self, mailbox: Mailbox, capacity: int, slab_budget: slabs.SlabBudget) -> None:
        super().__init__(mailbox)
        self.gpu_sender = GpuSender(slab_budget)
        #: How long the first GPU tensor waits for the reader's verdict. The reader may be waiting for this side.
        self.patience = 2.0
        self.host_bytes = self.gpu_bytes = 0
        self._room = capacity
        self._pool, self._definitions = Pool(), items.Definitions()

    def put(self, item: Any, timeout: float | None) -> None:
        """A parcel is taken for an item that another process has packed."""
        self._in_turn(timeout, self._put, item)

    def _put(self, deadline: float, item: Any) -> None:
        self._mailbox.listen()
        if (ending := self._ending()) and not ending.if_full:
            raise ending.error_for(WRITER)
        if not self._wait_until(self._has_room, deadline):
            raise TimeoutError
        payload = (
            item if type(item) is Payload else fastpath.pack(item, self._pool, True) or self._pickle(item, deadline)
        )
        if payload.attachments:
            self._count(payload)
        self.host_bytes += self._link.send(None, [payload])
        self._room -= 1

    def _pickle(self, item: Any, deadline: float) -> Payload:
        hand_off = functools.partial(self.gpu_sender.ship, functools.partial(self._ask, deadline))
        try:
            return items.pack(item, self._pool, hand_off, self._definitions)
        finally:
            self.gpu_sender.finish()

    def _has_room(self) -> bool:
        return self._hear() and self._room > 0

    def _hear(self) -> bool:
        while self._mailbox.has_message():
            verdict: Verdict | None = self._link.receive()[0]
            if verdict is None:
                self._room += 1
            else:
                self.gpu_sender.hear(verdict)
        return True

    def _ask(self, deadline: float, probe: Probe, block: Block) -> None:
        self._link.send(probe, [Payload(b"", [block])])
        with contextlib.suppress(BrokenPipeError, WorkerDied):  # The next `put` will say so.
            self._wait_until(
                lambda: self._hear() and self.gpu_sender.has_heard(probe.device),
                min(deadline, time.monotonic() + self.patience),
            )

    def _count(self, payload: Payload) -> None:
        for block in payload.attachments:
            if isinstance(block, Block) and isinstance(block.arena, slabs.Slab):
                self.gpu_bytes += block.filled
            elif isinstance(block, Block) and not block.arena.shared:
                self.host_bytes += block.filled

    def _release(self) -> None:
        self._pool.abandon()
        self.gpu_sender.close()


class Reader(End):
    role = READER

    def __init__(self, mailbox: Mailbox, frameworks: tuple[str, ...], in_caller: bool) -> None:
        super().__init__(mailbox)
        self._frameworks, self._in_caller = frameworks, in_caller
        #: Set once it can read no more. An error from `get` is otherwise about one item, or the time.
        self.ending: CloseReason | None = None

    def get(self, timeout: float | None) -> Any:
        return self._in_turn(timeout, self._get)

    def get_packed(self) -> Payload:
        return self._in_turn(None, self._get_packed)

    def _get(self, deadline: float) -> Any:
        return items.unpack(self._get_packed(deadline), self._frameworks, self._in_caller)

    def _get_packed(self, deadline: float) -> Payload:
        try:
            payload = self._next_payload(deadline)
        except Exception as error:
            ending = None if self._mailbox.has_message() else self._ending()
            self.ending = self._closed = ending or close_reason("its reader", error)
            raise
        if payload is None:
            raise TimeoutError
        return payload

    def _next_payload(self, deadline: float) -> Payload | None:
        while self._wait_until(self._mailbox.has_message, deadline):
            probe, [payload], _ = self._link.receive()
            self._link.send(probe and handoff.answer(probe, payload.attachments[0], self._frameworks))
            if probe is None:
                return payload
        return None
