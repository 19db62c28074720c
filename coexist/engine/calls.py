"""Calls that are ready to be sent, and the packing of their functions and arguments."""

import contextvars
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, cast

from coexist.channels import transfers
from coexist.channels.channel import Channel
from coexist.ipc.connection import Constant, Payload
from coexist.ipc.pool import Pool
from coexist.pickling import payloads
from coexist.pickling.call_cache import CallCache
from coexist.pickling.code import Reducers
from coexist.pickling.values import Destination
from coexist.protocol.messages import ThreadSpec
from coexist.protocol.meters import Timer
from coexist.state import settings


class PackedCall(NamedTuple):
    """A call, packed with the values and settings of the moment when it was made."""

    label: str
    payloads: list[Payload]
    settings: settings.Settings
    tickets: list[transfers.HandleTransfer]
    #: A notebook tells by this which cell the output belongs to.
    context: contextvars.Context
    is_cached: bool = False
    persistent: bool = False
    thread_specs: tuple[ThreadSpec, ...] = ()
    #: In place of the timeout.
    timers: tuple[Timer, ...] = ()
    #: Kept alive, or their objects could be dropped while the call is still queued.
    proxies: list[Any] | None = None

    def discard(self) -> None:
        """Once it has been sent, or never will be. A future or a traceback would otherwise keep all this."""
        self.payloads.clear()
        if self.proxies:
            self.proxies.clear()
        for ticket in self.tickets:
            if ticket.socket:
                ticket.socket.close()


class CallArgs(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    #: The index of the first argument that the user wrote.
    shown: int


class Packer:
    """For one worker. Any thread may use it."""

    def __init__(self, reducers: Reducers) -> None:
        self.pool, self.repeats, self._reducers = Pool(), CallCache(), reducers

    def pack(
        self, call: CallArgs, label: str, subject: Any, destination: Destination
    ) -> tuple[Payload, dict[bytes, Channel], list[Any]]:
        """With the channels and the proxies that are in it. `subject` is what the user knows as `label`."""
        self.repeats.clear()
        labels = {label: subject} | {f"{label}'s args[{n}]": value for n, value in enumerate(call.args[call.shown :])}
        labels |= {f"{label}'s argument {name}": value for name, value in call.kwargs.items()}
        proxies: list[Any] = []
        reducers = {cls: functools.partial(_noting, proxies, each) for cls, each in self._reducers.items()}
        with transfers.collecting() as channels:
            return payloads.pack(call[:3], self.pool, destination, labels, reducers), channels, proxies

    def learn(self, key: Hashable, code: Any, call: CallArgs, label: str, frameworks: tuple[str, ...]) -> bool:
        """Whether the call can be repeated. `code` is the function or class of the user's that it runs."""
        function, args, kwargs, shown = call

        def pack() -> Constant:
            whole = functools.partial(function, *args[:shown]) if shown else function
            data, parts = payloads.pack((whole, tuple(kwargs)), self.pool, Destination(frameworks), {}, self._reducers)
            return Constant(data, cast(list[Constant], parts))

        return self.repeats.add((key, *kwargs) if kwargs else key, code, label, frameworks, pack)


def name_of(function: Any) -> str:
    if not callable(function):
        raise TypeError(f"Expected a function, got {type(function).__name__}. Pass it without calling it.")
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__qualname__", None) or type(function).__qualname__)


def _noting(met: list[Any], reducer: Callable[[Any], Any], value: Any) -> Any:
    met.append(value)
    return reducer(value)


def run_setup(*setups: Callable[[], object] | None) -> None:
    for setup in filter(None, setups):
        setup()
