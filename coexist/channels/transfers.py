"""Sends handles on channels with a call. They are issued as it is packed, and released when it returns.

caller                                              worker
`collecting` finds the call's channels
`issue` gets a socket for each   -- sockets -->     `CallHandles` wraps each in a handle
                                                    the function runs
the coordinator tells the other end   <-- Leave --  `CallHandles.release`
"""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from coexist.channels.channel import Channel, found_in_call, known
from coexist.channels.closing import READER, WRITER, CloseReason, close_reason
from coexist.channels.handle import ChannelHandle, HandleConfig
from coexist.channels.handle_set import function_handles
from coexist.ipc.slabs import SlabBudget
from coexist.ipc.sockets import MessageSocket


class HandleInfo(NamedTuple):
    """What a worker is told about a handle, beside its socket."""

    #: The channel's token.
    token: bytes
    config: HandleConfig
    #: Which of the request's functions it is for.
    function_index: int = 0

    def with_slabs(self, budget: SlabBudget) -> "HandleInfo":
        """Return a copy with which the function may hand off GPU tensors, within this budget."""
        return self._replace(config=self.config._replace(slab_budget=budget))


class HandleTransfer(NamedTuple):
    """A handle on its way to a worker."""

    info: HandleInfo
    #: Its socket to the coordinator, or None if the channel is on another machine.
    #: Closing it unused counts as the function's death.
    socket: MessageSocket | None


# In the caller


@contextlib.contextmanager
def collecting() -> Iterator[dict[bytes, Channel]]:
    """Allow channels to be pickled inside the block, and yield a dict that collects them by token."""
    found: dict[bytes, Channel] = {}
    previous = found_in_call.set(found)
    try:
        yield found
    finally:
        found_in_call.reset(previous)


def issue(
    channels: Iterable[Channel], name: str, frameworks: tuple[str, ...], queue_id: bytes | None
) -> list[HandleTransfer]:
    """Create a handle on each channel for the function with this name. Calls with one `queue_id` run one at a time."""
    issued = []
    for channel in channels:
        info = HandleInfo(channel._token, HandleConfig(name, channel.capacity, frameworks))
        issued.append(HandleTransfer(info, channel._handle().admit(name, queue_id)))
    return issued


@contextlib.contextmanager
def marked_inactive(tokens: Iterable[bytes], error: BaseException | None) -> Iterator[None]:
    """Keep functions from waiting for this thread on these channels, while it waits for them inside the block.

    A channel that this thread writes to is closed, and so is an unused one if the thread has an `error`.
    """
    this_thread = threading.current_thread()
    with contextlib.ExitStack() as afterwards:
        for token in tokens:
            channel = known.get(token)
            if channel is None:
                continue
            handle = channel._handle()
            own_roles = {role for role, end in handle.ends.items() if end.thread is this_thread}
            is_unused = not handle.ends
            if WRITER in own_roles or (is_unused and error is not None):
                channel._handles.close(error)
            elif READER in own_roles or (is_unused and channel._handles.thread is this_thread and _is_only_thread()):
                handle.set_inactive(CloseReason("left", f"{handle.config.name} is waiting for its worker to shut down"))
                afterwards.callback(handle.set_inactive, None)
        yield


def _is_only_thread() -> bool:
    """Return whether the user has no other thread that may yet claim an end."""
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return all(thread.daemon or thread.name.startswith("coexist-") or not thread.is_alive() for thread in others)


# In the worker


class CallHandles:
    """The handles of one function, for the length of its call."""

    def __init__(
        self, handles: Sequence[HandleInfo], fds: Sequence[int], function_index: int, persistent: bool
    ) -> None:
        """Take this function's handles from the request's. With `persistent`, they outlast a call that succeeds."""
        self._persistent = persistent
        self._channels: list[Channel] = []
        #: By their channels' tokens.
        self._handles: dict[bytes, ChannelHandle] = {}
        for info, fd in zip(handles, fds, strict=True):
            if info.function_index == function_index:
                self._add(info, ChannelHandle(MessageSocket(fd), info.config))

    def run(self, function: Callable[[], Any]) -> Any:
        """Call a function that shares its process, so that this thread uses the function's own handles."""
        function_handles.set(self._handles)
        return function()

    def release(self, error: BaseException | None) -> None:
        """Give up the handles, now that the function has raised this error or, with None, has returned."""
        while self._channels:
            channel = self._channels.pop()
            handle = self._handles[channel._token]
            if self._persistent and error is None:
                handle.make_persistent()
            else:
                channel._handles.release(handle, close_reason(handle.config.name, error))

    def _add(self, info: HandleInfo, handle: ChannelHandle) -> None:
        channel = known.get(info.token)
        if channel is None:
            channel = Channel._replica(info.token, info.config.capacity, is_creator=False)
        if any(other.is_persistent for other in channel._handles):  # That one acts for the whole worker.
            handle.leave(None)
        else:
            channel._handles.add(handle)
            self._channels.append(channel)
            self._handles[info.token] = handle


def persistent_handles() -> list[ChannelHandle]:
    """Return this worker's handles that have outlasted their calls."""
    return [handle for channel in list(known.values()) for handle in channel._handles if handle.is_persistent]


def release_persistent() -> None:
    """Give up the persistent handles, as the worker shuts down."""
    for handle in persistent_handles():
        handle.leave(CloseReason("left", f"the worker of {handle.config.name} has shut down"))
