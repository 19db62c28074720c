"""How holds on channels travel with a call: given out as it is packed, and given up when it returns."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from coexist.channels import channel
from coexist.channels.channel import Channel
from coexist.channels.closing import READER, WRITER, Ending, ending_of
from coexist.channels.handle import Hold, Terms
from coexist.ipc.slabs import SlabAllowance
from coexist.ipc.sockets import Wire


class Stub(NamedTuple):
    """What the worker is told about a ticket."""

    token: bytes
    terms: Terms
    #: Which of the request's functions it is for.
    lane: int = 0

    def with_slabs(self, allowance: SlabAllowance) -> "Stub":
        return self._replace(terms=self.terms._replace(slab_allowance=allowance))


class Ticket(NamedTuple):
    stub: Stub
    #: Closing it unused counts as the function's death. None if the channel is on another machine.
    wire: Wire | None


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


def issue(channels: Iterable[Channel], name: str, frameworks: tuple[str, ...], queue: bytes | None) -> list[Ticket]:
    return [
        Ticket(Stub(each._token, Terms(name, each.capacity, frameworks)), each._hold().admit(name, queue))
        for each in channels
    ]


@contextlib.contextmanager
def standing_aside(tokens: Iterable[bytes], error: BaseException | None) -> Iterator[None]:
    """While this thread waits for functions that hold these channels, they must not wait for it."""
    with contextlib.ExitStack() as afterwards:
        for each in filter(None, map(channel.known.get, tokens)):
            hold = each._hold()
            mine = {role for role, end in hold.ends.items() if end.thread is threading.current_thread()}
            if WRITER in mine or (error is not None and not hold.ends):
                each._close(error)
            elif READER in mine or (not hold.ends and each._thread is threading.current_thread() and _is_alone()):
                hold.step_away(Ending("left", f"{hold.terms.name} is waiting for its worker to shut down"))
                afterwards.callback(hold.step_away, None)
        yield


def _is_alone() -> bool:
    """Whether the user has no other thread that may yet take an end."""
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return all(thread.daemon or thread.name.startswith("coexist-") or not thread.is_alive() for thread in others)


# In the worker


class Holdings:
    """The holds of one function."""

    def __init__(self, stubs: Sequence[Stub], fds: Sequence[int], lane: int, keeps: bool) -> None:
        self._keeps = keeps
        self._channels: list[Channel] = []
        self._holds: dict[bytes, Hold] = {}
        for stub, fd in zip(stubs, fds, strict=True):
            if stub.lane == lane:
                self._take(stub, Hold(Wire(fd), stub.terms))

    def run(self, function: Callable[[], Any]) -> Any:
        """For a function that shares its process."""
        channel.holds_here.set(self._holds)
        return function()

    def give_up(self, error: BaseException | None) -> None:
        while self._channels:
            each = self._channels.pop()
            hold = self._holds[each._token]
            hold.is_kept = self._keeps and error is None
            if not hold.is_kept:
                each._give_up(hold, ending_of(hold.terms.name, error))

    def _take(self, stub: Stub, hold: Hold) -> None:
        arrived = channel.known.get(stub.token)
        if arrived is None:
            arrived = Channel._twin(stub.token, stub.terms.capacity, made_here=False)
        if any(other.is_kept for other in arrived._holds):  # That one acts for the whole worker.
            hold.leave(None)
        else:
            arrived._holds.append(hold)
            self._channels.append(arrived)
            self._holds[stub.token] = hold


def kept() -> list[Hold]:
    return [hold for each in list(channel.known.values()) for hold in each._holds if hold.is_kept]


def give_up_kept() -> None:
    for hold in kept():
        hold.leave(Ending("left", f"the worker of {hold.terms.name} has shut down"))
