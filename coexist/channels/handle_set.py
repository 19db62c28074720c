"""The handles that one process has on a channel, and the choice of which one a thread acts through.

There is usually just one. In partition mode, functions share a process and so one `Channel` object, but each has its
own handle, so that the coordinator still sees each of them return.
"""

import contextvars
import functools
import os
import threading
from collections.abc import Iterator, Mapping

from coexist.base import locks, signals, waits
from coexist.base.finalisers import Finaliser
from coexist.channels import coordinator
from coexist.channels.closing import READER, WRITER, CloseReason, close_reason
from coexist.channels.ends import End
from coexist.channels.handle import ChannelHandle, HandleConfig
from coexist.errors import TransferError

RAY_LIMITATION = (
    "On Ray, a Channel joins only functions of one `launch` that are on one node, and not the caller. "
    "`pipeline` has no such limit."
)

#: In partition mode, the handles of the function that this thread runs, by their channels' tokens.
#: A thread that such a function starts has none.
function_handles: contextvars.ContextVar[Mapping[bytes, ChannelHandle]] = contextvars.ContextVar("function_handles")

_lock = locks.lock()


class HandleSet:
    """This process's handles on one channel. They leave the channel when this object is dropped."""

    def __init__(self, token: bytes, capacity: int, *, is_creator: bool) -> None:
        """With `is_creator`, this process starts the channel's coordinator at the first use."""
        #: The thread on which this process got the channel.
        self.thread = threading.current_thread()
        self._token = token
        self._capacity = capacity
        self._is_creator = is_creator
        self._pid = os.getpid()
        #: Changed only in place, since the finaliser has this list.
        self._handles: list[ChannelHandle] = []
        #: Whether an end has gone to a thread that may belong to any of several functions in this process.
        #: Any handle may then be in use for another function, so all stay until the last function has ended.
        self._is_owner_ambiguous = False
        #: The handles that are staying for that reason.
        self._finished: list[ChannelHandle] = []
        #: The Ray node whose replica has replaced this channel, if any.
        self._node: object = None
        Finaliser(self, _leave_in_background, self._handles)

    def __iter__(self) -> Iterator[ChannelHandle]:
        return iter(self._handles)

    def __repr__(self) -> str:
        return f"<HandleSet {self._handles}>"

    def add(self, handle: ChannelHandle) -> None:
        """Add the handle that has come with a call."""
        self._handles.append(handle)

    def select(self, role: int = WRITER) -> ChannelHandle:
        """Return the handle through which this thread should use the end with this role."""
        own = function_handles.get({}).get(self._token)
        if own and not self._is_owner_ambiguous:
            return own
        if not self._handles:
            self._start_coordinator()
        # Best is the one that has this end, then the function's own, then one that has not claimed the other end.
        return max(self._handles, key=lambda handle: (role in handle.ends, handle is own, not handle.ends))

    def end(self, role: int) -> End:
        """Return the end with this role, which is claimed the first time."""
        if not self._handles and os.getpid() != self._pid:  # The parent's copy would be another channel altogether.
            raise RuntimeError("This channel belongs to the parent of this process. Make a new one after a fork.")
        handle = self.select(role)
        if role not in handle.ends and self._token not in function_handles.get({}):
            with _lock:
                self._is_owner_ambiguous |= len(self._handles) > 1
            handle = self.select(role)
        return handle.end(role)

    @signals.deferred
    def close(self, error: BaseException | None) -> None:
        """Close the channel for this thread's function: as its reader if it only reads, and otherwise as its writer."""
        if self._node is not None:  # It closes there, when its functions return.
            return
        handle = self.select()
        name = handle.config.name
        reason = CloseReason("left", f"{name} has closed it") if error is None else close_reason(name, error)
        role = READER if handle.ends.keys() == {READER} else WRITER
        handle.close(role, reason)

    def release(self, handle: ChannelHandle, reason: CloseReason) -> None:
        """Give up the handle of a function that has ended."""
        with _lock:
            self._finished.append(handle)
            running = [other for other in self._handles if other not in self._finished]
            if self._is_owner_ambiguous and running:
                leaving = []
            else:
                leaving = self._finished
                self._finished = []
                self._handles[:] = running
        for finished in leaving:
            finished.leave(reason)
        if not leaving and len(running) == 1:  # Whichever end the last function has, the other has gone.
            handle.close(WRITER, reason)

    def move_to(self, node: object) -> None:
        """Record that from now on only the channel's replica on this Ray node is in use."""
        if self._handles or self._node not in (None, node):
            raise TransferError(f"This Channel is already in use on another machine. {RAY_LIMITATION}")
        self._node = node

    def _start_coordinator(self) -> None:
        """Start the coordinator and add the creator's handle, or raise if this process may not."""
        if not self._is_creator:
            raise RuntimeError(
                "The call that brought this channel has returned. Give it to `Worker.create` to keep it."
            )
        if self._node is not None:
            raise TransferError(f"This Channel has gone to another machine. {RAY_LIMITATION}")
        with _lock:
            if not self._handles:
                config = HandleConfig("the caller", self._capacity, in_caller=True)
                self._handles.append(ChannelHandle(coordinator.start(), config))


def _leave_in_background(handles: list[ChannelHandle]) -> None:
    for handle in handles:
        reason = CloseReason("left", f"{handle.config.name} has dropped it")
        waits.run_from_finaliser(functools.partial(handle.leave, reason))
