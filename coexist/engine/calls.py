"""What a client gives its supervisor, and what it gets back."""

import contextvars
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from coexist.base.isolation import CallSite
from coexist.channels.transfers import HandleTransfer
from coexist.ipc.connection import Payload
from coexist.pickling.exports import Scope
from coexist.pickling.originals import Originals
from coexist.process.preloads import Function
from coexist.protocol.messages import ThreadSpec
from coexist.protocol.meters import MeterRow
from coexist.protocol.requests import Serve
from coexist.state.settings import Seeds, Settings

#: The label and the payload of each call that goes with another in a batch.
Followers = Sequence[tuple[str, Payload]]


class PackedCall(NamedTuple):
    """A call, packed with the values and settings of the moment when it was made."""

    #: The function's name, for messages.
    label: str
    #: One, or in partition mode one for each of `thread_specs`.
    payloads: list[Payload]
    settings: Settings
    #: The worker's, as far as the client knew them.
    frameworks: tuple[str, ...]
    #: A notebook tells by this which cell the output belongs to.
    context: contextvars.Context
    #: Whether the payload holds only the arguments, for a function in the `CallCache`.
    is_cached: bool = False
    #: Kept alive, or their objects could be dropped while the call is still queued.
    proxies: list[Any] | None = None
    #: Whether it is cached, and its arguments may hold tensors or records.
    has_objects: bool = False
    #: Whether what the function is given is meant to live on in the worker.
    persistent: bool = False
    #: Whether it is for a `Worker`, and not one function of a group.
    is_warm: bool = True
    #: The handles of the channels that are in the call.
    transfers: tuple[HandleTransfer, ...] = ()
    thread_specs: tuple[ThreadSpec, ...] = ()
    #: For functions that are timed item by item, in place of the spec's timeout.
    meters: list[MeterRow] | None = None
    #: The user's line, for warnings. A call that runs on the thread that made it needs none.
    site: CallSite | None = None
    #: Holds the objects that it has references to, if there are any.
    scope: Scope | None = None
    #: The top-level functions and classes that it has copies of.
    originals: Originals | None = None
    #: Whether another call is queued behind it.
    is_followed: bool = False
    #: Whether it counts towards `max_calls`.
    is_counted: bool = True
    #: The key of the object that it builds, if it is a call of `Worker.create`.
    object_key: int = 0
    #: For the fork server, if the call may have to start a process.
    function: Function | None = None
    #: The later calls that may go with it.
    followers: Followers = ()

    def discard(self) -> None:
        """Let go of its memory and channels, once it has run or never will. A traceback would keep them."""
        self.payloads.clear()
        if self.proxies:
            self.proxies.clear()
        if self.originals:
            self.originals.clear()
        if self.meters:
            self.meters.clear()
        for transfer in self.transfers:
            if transfer.socket:
                transfer.socket.close()


class Startup(NamedTuple):
    """What a new process needs before its first call."""

    #: Those of every framework, as of the client's first call.
    settings: Settings
    #: Returns the process's seeds. It is called only for a process that has started, so that none are skipped.
    take_seeds: Callable[[], Seeds]
    #: Returns how many processes share the cores, this one included. It is called late, when a pool is complete.
    count_cpu_sharers: Callable[[], int]
    #: The call of the user's `setup`, if there is one.
    setup: PackedCall | None
    #: Runs what the worker asks of its caller.
    serve: Serve


class Failure(NamedTuple):
    """A call's exception, still packed."""

    records: list[Any]
    payloads: list[Payload]
    #: To be added to the exception.
    note: str = ""
    #: The text of the `OutOfMemory` that it amounts to, if it does.
    oom_message: str = ""


class Usage(NamedTuple):
    """What a call has had of the GPUs, and has needed. Sizes are in bytes."""

    #: Its budget, or 0 if none was in force.
    cap: int = 0
    #: By `Gpu.card`, where that is known. It never is in a warm worker.
    peaks: Mapping[str, int] = {}
    has_returned: bool = False
    #: Whether its own process has run out of memory. An `OutOfMemory` may also come from a call that it made.
    ran_out: bool = False
    #: Whether a learned budget has made an allocation fail, even if the function has caught that.
    was_refused: bool = False

    @property
    def needed_more(self) -> bool:
        """Whether an allocation has failed, whether or not the function has caught the error."""
        return self.ran_out or self.was_refused


def name_of(function: Any) -> str:
    """Return the name by which messages refer to a callable."""
    if not callable(function):
        raise TypeError(f"Expected a function, got {type(function).__name__}. Pass it without calling it.")
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__qualname__", None) or type(function).__qualname__)
