"""How holds on channels travel with a call: given out as it is packed, and given up when it returns."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from coexist.channels import channel
from coexist.channels.channel import Channel
from coexist.channels.closing import READER, WRITER, CloseReason, close_reason
from coexist.channels.handle import ChannelHandle, HandleConfig
from coexist.ipc.slabs import SlabBudget
from coexist.ipc.sockets import MessageSocket


class HandleInfo(NamedTuple):
    """What the worker is told about a ticket."""

    token: bytes
    config: HandleConfig
    #: Which of the request's functions it is for.
    function_index: int = 0

    def with_slabs(self, allowance: SlabBudget) -> "HandleInfo":
        return self._replace(config=self.config._replace(slab_budget=allowance))


class HandleTransfer(NamedTuple):
    info: HandleInfo
    #: Closing it unused counts as the function's death. None if the channel is on another machine.
    socket: MessageSocket | None


# In the caller


@contextlib.contextmanager
def collecting() -> Iterator[dict[bytes, Channel]]:
    """The channels in what is packed meanwhile."""
    met: dict[bytes, Channel] = {}
    token = channel.departing.set(met)
    try:
        yield met
    finally:
        channel.departing.reset(token)


def issue(
    channels: Iterable[Channel], name: str, frameworks: tuple[str, ...], queue: bytes | None
) -> list[HandleTransfer]:
    return [
        HandleTransfer(
            HandleInfo(each._token, HandleConfig(name, each.capacity, frameworks)), each._handle().admit(name, queue)
        )
        for each in channels
    ]


@contextlib.contextmanager
def marked_inactive(tokens: Iterable[bytes], error: BaseException | None) -> Iterator[None]:
    """While this thread waits for functions that hold these channels, they must not wait for it."""
    with contextlib.ExitStack() as afterwards:
        for each in filter(None, map(channel.known.get, tokens)):
            hold = each._handle()
            mine = {role for role, end in hold.ends.items() if end.thread is threading.current_thread()}
            if WRITER in mine or (error is not None and not hold.ends):
                each._close(error)
            elif READER in mine or (not hold.ends and each._thread is threading.current_thread() and _is_alone()):
                hold.set_inactive(CloseReason("left", f"{hold.config.name} is waiting for its worker to shut down"))
                afterwards.callback(hold.set_inactive, None)
        yield


def _is_alone() -> bool:
    """Whether the user has no other thread that may yet take an end."""
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return all(thread.daemon or thread.name.startswith("coexist-") or not thread.is_alive() for thread in others)


# In the worker


class CallHandles:
    """The holds of one function."""

    def __init__(
        self, handles: Sequence[HandleInfo], fds: Sequence[int], function_index: int, persistent: bool
    ) -> None:
        self._persistent = persistent
        self._channels: list[Channel] = []
        self._handles: dict[bytes, ChannelHandle] = {}
        for info, fd in zip(handles, fds, strict=True):
            if info.function_index == function_index:
                self._take(info, ChannelHandle(MessageSocket(fd), info.config))

    def run(self, function: Callable[[], Any]) -> Any:
        """For a function that shares its process."""
        channel.handles_here.set(self._handles)
        return function()

    def release(self, error: BaseException | None) -> None:
        while self._channels:
            each = self._channels.pop()
            hold = self._handles[each._token]
            hold.is_persistent = self._persistent and error is None
            if not hold.is_persistent:
                each._give_up(hold, close_reason(hold.config.name, error))

    def _take(self, info: HandleInfo, hold: ChannelHandle) -> None:
        arrived = channel.known.get(info.token)
        if arrived is None:
            arrived = Channel._replica(info.token, info.config.capacity, made_here=False)
        if any(other.is_persistent for other in arrived._handles):  # That one acts for the whole worker.
            hold.leave(None)
        else:
            arrived._handles.append(hold)
            self._channels.append(arrived)
            self._handles[info.token] = hold


def persistent_handles() -> list[ChannelHandle]:
    return [hold for each in list(channel.known.values()) for hold in each._handles if hold.is_persistent]


def release_persistent() -> None:
    for hold in persistent_handles():
        hold.leave(CloseReason("left", f"the worker of {hold.config.name} has shut down"))
