"""`Channel`: a bounded queue from one writer to one reader."""

import contextvars
import functools
import numbers
import os
import threading
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, Self, cast

from coexist.base import locks, waits
from coexist.base.linux import require_linux
from coexist.channels import coordinator
from coexist.channels.closing import READER, WRITER, CloseReason, close_reason
from coexist.channels.ends import End, Reader, Writer
from coexist.channels.handle import ChannelHandle, HandleConfig
from coexist.errors import ConfigError, TransferError

#: This process's channels, by token.
known: weakref.WeakValueDictionary[bytes, "Channel"] = weakref.WeakValueDictionary()
#: While a call is being packed, collects the channels in it.
departing: contextvars.ContextVar[dict[bytes, "Channel"]] = contextvars.ContextVar("departing")
#: The holds of the function that this thread runs. Functions that share a process share their channels.
handles_here: contextvars.ContextVar[Mapping[bytes, ChannelHandle]] = contextvars.ContextVar("holds_here")

_lock = locks.lock()


class Channel:
    """A bounded, ordered queue from one writer to one reader, each a function in a worker or the caller.

    Pass it to them as any other value. The first to `put` is the writer, and the first to `get` the reader.
    It closes when its writer, or every other function that holds it, has returned.
    """

    __module__ = "coexist"
    _ON_RAY = (
        "On Ray, a Channel joins only functions of one `launch` that are on one node, and not the caller. "
        "`pipeline` has no such limit."
    )
    _node: object = None

    def __init__(self, capacity: int = 2) -> None:
        require_linux()
        self._set_up(os.urandom(12), check_capacity("capacity", capacity), made_here=True)

    def put(self, item: Any, timeout: float | None = None) -> None:
        """Send a copy of `item`, once there is room.

        Raises `BrokenPipeError` if the channel is closed or the reader has left, and `WorkerDied` if it died.
        """
        timeout = _check_timeout(timeout)
        try:
            self._writer().put(item, timeout)
        except TimeoutError:
            raise TimeoutError(f"The channel stayed full for timeout={timeout:g} seconds.") from None

    def get(self, timeout: float | None = None) -> Any:
        """The next item.

        After the last, raises `EOFError`; or `RemoteError` if the writer raised, and `WorkerDied` if it died.
        """
        timeout = _check_timeout(timeout)
        reader = self._reader()
        try:
            return reader.get(timeout)
        except TimeoutError:
            raise TimeoutError(f"The channel stayed empty for timeout={timeout:g} seconds.") from None
        finally:
            if reader.ending:
                self._handle(READER).close(READER, reader.ending)

    def close(self) -> None:
        """Take no more items. Those already put can still be read, unless it is the reader that closes."""
        self._close(None)

    def __iter__(self) -> Iterator[Any]:
        while True:
            try:
                yield self.get()
            except EOFError:
                return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._close(error)

    def __reduce__(self) -> Any:
        met = departing.get(None)
        if met is None:
            raise TransferError("A Channel goes only to a function that is launched or called. Make it in the caller.")
        met[self._token] = self
        return _arrived, (self._token,)

    def __repr__(self) -> str:
        roles = {role for hold in self._handles for role in hold.ends}
        uses = [use for role, use in ((WRITER, ", written here"), (READER, ", read here")) if role in roles]
        return f"<coexist.Channel capacity={self.capacity}{''.join(uses)}>"

    # The rest is for coexist's own use.

    @classmethod
    def _replica(cls, token: bytes, capacity: int, made_here: bool) -> Self:
        """Stands in this process for a channel of another's. With `made_here` it has a keeper of its own."""
        twin = cls.__new__(cls)
        twin._set_up(token, capacity, made_here)
        return twin

    def _move_to(self, node: object) -> None:
        """From now on only its twin on that node is in use."""
        if self._handles or self._node not in (None, node):
            raise TransferError(f"This Channel is already in use on another machine. {self._ON_RAY}")
        self._node = node

    def _set_up(self, token: bytes, capacity: int, made_here: bool) -> None:
        self.capacity, self._token, self._made_here = capacity, token, made_here
        self._handles: list[ChannelHandle] = []
        self._thread = threading.current_thread()
        #: Set once an end has gone to a thread that may belong to any of several functions in this process.
        self._is_entangled = False
        self._returned: list[ChannelHandle] = []
        known[token] = self
        weakref.finalize(self, _leave_in_background, self._handles).atexit = False

    def _writer(self) -> Writer:
        return cast(Writer, self._end(WRITER))

    def _reader(self) -> Reader:
        return cast(Reader, self._end(READER))

    def _end(self, role: int) -> End:
        hold = self._handle(role)
        if role not in hold.ends and self._token not in handles_here.get({}):
            with _lock:
                self._is_entangled |= len(self._handles) > 1
            hold = self._handle(role)
        return hold.end(role)

    def _give_up(self, hold: ChannelHandle, ending: CloseReason) -> None:
        """The function with this hold has ended."""
        with _lock:
            self._returned.append(hold)
            running = [each for each in self._handles if each not in self._returned]
            leaving = [] if self._is_entangled and running else self._returned
            if leaving:
                self._handles[:], self._returned = running, []
        for each in leaving:
            each.leave(ending)
        if not leaving and len(running) == 1:  # Whichever end the last one has, the other has gone.
            hold.close(WRITER, ending)

    def _handle(self, role: int = WRITER) -> ChannelHandle:
        own = handles_here.get({}).get(self._token)
        if own and not self._is_entangled:
            return own
        if self._made_here and not self._handles:
            if self._node is not None:
                raise TransferError(f"This Channel has gone to another machine. {self._ON_RAY}")
            with _lock:
                if not self._handles:
                    self._handles.append(
                        ChannelHandle(coordinator.start(), HandleConfig("the caller", self.capacity, in_caller=True))
                    )
        if not self._handles:
            raise RuntimeError(
                "The call that brought this channel has returned. Give it to `Worker.create` to keep it."
            )
        return max(self._handles, key=lambda hold: (role in hold.ends, hold is own, not hold.ends))

    def _close(self, error: BaseException | None) -> None:
        if self._node is not None:  # It closes there, when its functions return.
            return
        hold = self._handle()
        name = hold.config.name
        ending = CloseReason("left", f"{name} has closed it") if error is None else close_reason(name, error)
        hold.close(READER if hold.ends.keys() == {READER} else WRITER, ending)


def check_capacity(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ConfigError(f"`{name}` must be a whole number of items above 0; got {value!r}.")
    return int(value)


def _check_timeout(value: Any) -> float | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0):
        raise ConfigError(f"`timeout` must be None or a number of seconds from 0; got {value!r}.")
    return None if value is None else float(value)


def _arrived(token: bytes) -> Channel:
    if token not in known:
        raise TransferError("The call that brought this channel has returned.")
    return known[token]


def _leave_in_background(holds: list[ChannelHandle]) -> None:
    for hold in holds:
        waits.run_from_finaliser(
            functools.partial(hold.leave, CloseReason("left", f"{hold.config.name} has dropped it"))
        )
