"""The worker's side of requests to its caller. protocol/requests.py describes the messages."""

import contextlib
import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

from coexist.analysis.graph import ATOMS
from coexist.base import locks, signals
from coexist.ipc.connection import LARGE_PICKLE_BYTES, Connection, Payload
from coexist.ipc.pool import Pool
from coexist.ipc.sockets import MessageSocket, SpinPoller
from coexist.pickling import exceptions, payloads
from coexist.pickling.values import CALLER
from coexist.protocol.requests import Answer, RequestHeader, flush_real_streams
from coexist.worker.interrupts import Interrupts

_SLICE_MILLISECONDS = signals.SLICE_SECONDS * 1000
_MAX_PLAIN_DEPTH = 5
# The caller can import their functions.
_PLAIN_PACKAGES = ("coexist", "coexist_adapters", "builtins", "_operator")


class Requester:
    """Sends the requests of all of a worker's threads. Build it on the thread that runs the calls."""

    def __init__(
        self,
        connection: Connection[MessageSocket],
        requests_socket: MessageSocket,
        interrupts: Interrupts,
        frameworks: Callable[[], tuple[str, ...]],
    ) -> None:
        #: Whether `settle` has anything to do.
        self.is_unsettled = False
        self._interrupts = interrupts
        self._frameworks = frameworks
        self._call_thread = threading.get_ident()
        self._for_call = _Sender(connection)
        self._for_call_lock = locks.rlock()
        self._has_unconfirmed_requests = False
        self._requests_socket = requests_socket
        self._requests_socket_lock = locks.rlock()
        self._local = threading.local()

    def request(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], *, wants_result: bool
    ) -> Any:
        """Have the caller run the function. `caller.ask` and `caller.tell` say how."""
        flush_real_streams()
        is_call_thread = threading.get_ident() == self._call_thread
        try:
            if is_call_thread and self._interrupts.is_in_call and not self._for_call.is_busy_here():
                answer = self._send_for_call((function, args, kwargs), wants_result)
            else:
                self._confirm_earlier_requests()
                answer = self._own_sender().send((function, args, kwargs), self._header(True, wants_result))
        except EOFError:
            raise RuntimeError("The worker's caller has gone, or has finished with this worker.") from None
        if answer is None:
            return None
        if answer.header.is_abandoned:
            if is_call_thread:
                self._interrupts.interrupt()  # The signal that is on its way must not raise a second time.
            raise KeyboardInterrupt
        if answer.header.failure is not None:
            raise exceptions.unpack(answer.header.failure, answer.payloads)
        return payloads.unpack(answer.payloads[0], "the caller's answer", self._frameworks()) if wants_result else None

    def settle(self) -> None:
        """Leave the call's connection ready for the reply, with no request under way."""
        with self._for_call_lock:
            self.is_unsettled = self._has_unconfirmed_requests = False
            self._for_call.skip_withdrawn_answer()

    def forget_parents_threads(self) -> None:
        """In a forked child, have every thread make a connection of its own."""
        self._call_thread = 0
        self._has_unconfirmed_requests = False
        self._local = threading.local()

    def _header(self, waits: bool, wants_result: bool) -> RequestHeader:
        return RequestHeader(waits, wants_result, self._frameworks())

    def _send_for_call(self, request: Any, wants_result: bool) -> Answer | None:
        with self._for_call_lock:
            self.is_unsettled = True
            self._has_unconfirmed_requests = not wants_result
            return self._for_call.send(request, self._header(wants_result, wants_result))

    def _confirm_earlier_requests(self) -> None:
        """Wait until the caller has run what the call's thread has sent, so that the next request cannot overtake."""
        while self._has_unconfirmed_requests and not self._for_call.is_busy_here():
            if self._for_call_lock.acquire(timeout=0.01):  # Its holder may go on to a request that never returns.
                try:
                    if self._has_unconfirmed_requests:
                        self._for_call.send((tuple, (), {}), self._header(True, False))
                        self._has_unconfirmed_requests = False
                finally:
                    self._for_call_lock.release()

    def _own_sender(self) -> "_Sender":
        """Return a sender that only this thread uses. A finaliser or a signal handler may need a second one."""
        senders: list[_Sender] = vars(self._local).setdefault("senders", [])
        for sender in senders:
            if not sender.is_busy_here():
                return sender
        senders.append(self._connect())
        return senders[-1]

    @signals.deferred
    def _connect(self) -> "_Sender":
        own_end, callers_end = MessageSocket.pair()
        sender = _ThreadSender(Connection(own_end))
        with contextlib.closing(callers_end), self._requests_socket_lock:
            self._requests_socket.send(None, [callers_end.fileno()])
        return sender


class _Sender:
    """Sends requests on one connection, one at a time."""

    def __init__(self, connection: Connection[MessageSocket]) -> None:
        self._connection = connection
        self._pool = Pool()
        self._poll = SpinPoller([connection.socket]).wait
        self._is_answer_due = False
        self._thread: int | None = None

    def is_busy_here(self) -> bool:
        """Return whether this thread is in the middle of `send`."""
        return self._thread == threading.get_ident()

    def send(self, request: Any, header: RequestHeader) -> Answer | None:
        """Send a function with its arguments, and return the answer if the header says to wait for one."""
        outgoing = [self._pack(request)]
        try:
            self._thread = threading.get_ident()
            return self._exchange(header, outgoing)
        finally:
            self._thread = None

    def skip_withdrawn_answer(self) -> None:
        """Read the answer to a request for which the sender has stopped waiting, if there is one."""
        if self._is_answer_due:
            self._wait()
            self._receive()

    @signals.deferred
    def _exchange(self, header: RequestHeader, outgoing: list[Payload]) -> Answer | None:
        self.skip_withdrawn_answer()
        self._is_answer_due = header.waits
        self._send(header, outgoing)
        if not header.waits:
            return None
        try:
            self._wait()
        except BaseException:
            self._send(RequestHeader(), [])
            raise
        return self._receive()

    def _pack(self, request: Any) -> Payload:
        if _is_plain(request):
            return Payload(pickle.dumps(request, protocol=5), [])
        _, args, kwargs = request
        labels = {f"args[{index}] to the caller": value for index, value in enumerate(args)}
        labels |= {f"the argument {name} to the caller": value for name, value in kwargs.items()}
        return payloads.pack(request, self._pool, CALLER, labels)

    def _wait(self) -> None:
        while not signals.allow(self._poll, _SLICE_MILLISECONDS):
            pass

    def _send(self, header: RequestHeader, outgoing: list[Payload]) -> None:
        with self._whole_message():
            self._connection.send(header, outgoing)

    def _receive(self) -> Answer:
        with self._whole_message():
            header, incoming, _ = self._connection.receive()
            self._is_answer_due = False
        return Answer(header, incoming)

    @contextlib.contextmanager
    def _whole_message(self) -> Iterator[None]:
        """End the connection if an exception leaves half a message on it, since the peer would wait for the rest."""
        try:
            yield
        except BaseException:
            self._connection.socket.shutdown(socket.SHUT_RDWR)
            raise


class _ThreadSender(_Sender):
    """A sender that owns its connection, and closes it when its thread ends."""

    def __init__(self, connection: Connection[MessageSocket]) -> None:
        super().__init__(connection)
        self._pid = os.getpid()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # In a forked child, closing would free memory that the parent uses.
        if not is_finalizing() and os.getpid() == self._pid:
            self._pool.abandon()
            self._connection.close()


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Return whether `pickle` alone packs this as coexist's own pickler would, which takes far longer to set up."""
    cls = type(value)
    if cls in ATOMS:
        return sys.getsizeof(value) < LARGE_PICKLE_BYTES
    if cls is tuple or cls is list or cls is dict:
        parts = (*value, *value.values()) if cls is dict else value
        return depth < _MAX_PLAIN_DEPTH and all(_is_plain(part, depth + 1) for part in parts)
    if cls is FunctionType or cls is BuiltinFunctionType:
        return str(value.__module__).partition(".")[0] in _PLAIN_PACKAGES and value.__qualname__.isidentifier()
    return False
