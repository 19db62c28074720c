"""`Channel`: a bounded queue from one writer to one reader."""

import contextvars
import numbers
import os
import weakref
from collections.abc import Iterator
from typing import Any, Self, cast

from coexist.base import signals
from coexist.base.linux import require_linux
from coexist.base.tracebacks import hide_own_frames
from coexist.channels.closing import READER, WRITER
from coexist.channels.ends import Reader, Writer
from coexist.channels.handle import ChannelHandle
from coexist.channels.handle_set import RAY_LIMITATION, HandleSet
from coexist.errors import ConfigError, TransferError

#: This process's channels, by token.
known: weakref.WeakValueDictionary[bytes, "Channel"] = weakref.WeakValueDictionary()
#: While a call is being pickled, the channels that have been found in it, by token.
found_in_call: contextvars.ContextVar[dict[bytes, "Channel"]] = contextvars.ContextVar("found_in_call")


class Channel:
    """A bounded, ordered queue from one writer to one reader, each of which is a function in a worker or the caller.

    Create it in the caller, and pass it to functions as any other value. The first to `put` becomes the writer, and
    the first to `get` becomes the reader. Items go directly from one to the other, and a GPU tensor stays on its GPU
    where it can.

    A channel closes when its writer returns, when every other function that refers to it has returned, on `close`, or
    at the end of a `with` block. Iterating over it yields its items until then.

    Args:
        capacity: How many items can wait to be read before `put` blocks.

    Raises:
        ConfigError: `capacity` is not a whole number above 0, or the system is not Linux.

    Example:
        >>> squares = coexist.Channel()
        >>> def write():
        ...     for n in range(4):
        ...         squares.put(n * n)
        >>> coexist.launch(write, lambda: list(squares))
        (None, [0, 1, 4, 9])
    """

    __module__ = "coexist"
    _ON_RAY = RAY_LIMITATION

    def __init__(self, capacity: int = 2) -> None:
        require_linux()
        self._set_up(os.urandom(12), check_capacity("capacity", capacity), is_creator=True)

    @hide_own_frames
    @signals.deferred
    def put(self, item: Any, timeout: float | None = None) -> None:
        """Wait until there is room, and send a copy of the item.

        Args:
            item: Any value that can be sent to a worker, except a `Channel`.
            timeout: The most seconds to wait for room. None waits without limit.

        Raises:
            TimeoutError: The channel stayed full. Nothing was sent.
            BrokenPipeError: The channel is closed, or its reader has returned or raised.
            WorkerDied: The reader has died or was cancelled.
            TransferError: The item cannot be sent.
            RuntimeError: The channel already has another writer.
            ConfigError: `timeout` is negative or not a number.

        Example:
            >>> channel = coexist.Channel(capacity=1)
            >>> channel.put("first")
            >>> channel.put("second", timeout=0)
            Traceback (most recent call last):
            TimeoutError: The channel stayed full for timeout=0 seconds.
        """
        timeout = _check_timeout(timeout)
        try:
            self._writer().put(item, timeout)
        except TimeoutError:
            raise TimeoutError(f"The channel stayed full for timeout={timeout:g} seconds.") from None

    @hide_own_frames
    @signals.deferred
    def get(self, timeout: float | None = None) -> Any:
        """Wait for the next item, and return it.

        Every item that was put is returned before any error about the writer is raised.

        Args:
            timeout: The most seconds to wait. None waits without limit.

        Returns:
            The item. Its tensors arrive as those of the reader's framework or, with none, as NumPy arrays.

        Raises:
            TimeoutError: The channel stayed empty. Nothing was lost.
            EOFError: The writer has returned, or the channel is closed.
            RemoteError: The writer has raised an exception.
            WorkerDied: The writer has died or was cancelled.
            TransferError: The item cannot be rebuilt in this process.
            RuntimeError: The channel already has another reader, or its writer is queued behind this call.
            ConfigError: `timeout` is negative or not a number.

        Example:
            >>> channel = coexist.Channel()
            >>> coexist.launch(lambda: channel.put(np.arange(3)))
            (None,)
            >>> channel.get()
            array([0, 1, 2])
        """
        timeout = _check_timeout(timeout)
        reader = self._reader()
        try:
            return reader.get(timeout)
        except TimeoutError:
            raise TimeoutError(f"The channel stayed empty for timeout={timeout:g} seconds.") from None
        finally:
            if reader.stop_reason:
                self._handle(READER).close(READER, reader.stop_reason)

    def close(self) -> None:
        """Accept no more items, and wake both ends.

        The items that were already put can still be read, unless it is the reader that closes. Closing again does
        nothing.

        Example:
            >>> channel = coexist.Channel()
            >>> channel.put("last")
            >>> channel.close()
            >>> list(channel)
            ['last']
        """
        self._handles.close(None)

    def __iter__(self) -> Iterator[Any]:
        while True:
            try:
                yield self.get()
            except EOFError:
                return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._handles.close(error)

    def __reduce__(self) -> Any:
        found = found_in_call.get(None)
        if found is None:
            raise TransferError("A Channel goes only to a function that is launched or called. Make it in the caller.")
        found[self._token] = self
        return _look_up, (self._token,)

    def __repr__(self) -> str:
        roles = {role for handle in self._handles for role in handle.ends}
        written = ", written here" if WRITER in roles else ""
        read = ", read here" if READER in roles else ""
        return f"<coexist.Channel capacity={self.capacity}{written}{read}>"

    # The rest is for coexist's other modules. It has underscores so that users do not see it.

    @classmethod
    def _replica(cls, token: bytes, capacity: int, is_creator: bool) -> Self:
        """Create this process's object for another's channel. With `is_creator`, it has a coordinator of its own."""
        replica = cls.__new__(cls)
        replica._set_up(token, capacity, is_creator=is_creator)
        return replica

    def _set_up(self, token: bytes, capacity: int, *, is_creator: bool) -> None:
        self.capacity = capacity
        #: Identifies the channel in every process.
        self._token = token
        self._handles = HandleSet(token, capacity, is_creator=is_creator)
        known[token] = self

    def _handle(self, role: int = WRITER) -> ChannelHandle:
        return self._handles.select(role)

    def _writer(self) -> Writer:
        return cast(Writer, self._handles.end(WRITER))

    def _reader(self) -> Reader:
        return cast(Reader, self._handles.end(READER))

    def _move_to(self, node: object) -> None:
        self._handles.move_to(node)


def check_capacity(name: str, value: Any) -> int:
    """Return the value as a capacity, or raise `ConfigError` about the argument with this name."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ConfigError(f"`{name}` must be a whole number of items above 0; got {value!r}.")
    return int(value)


def _check_timeout(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:  # NaN fails too.
        raise ConfigError(f"`timeout` must be None or a number of seconds from 0; got {value!r}.")
    return float(value)


def _look_up(token: bytes) -> Channel:
    """Unpickle a channel, whose replica was created when the call's handles arrived."""
    if token not in known:
        raise TransferError("The call that brought this channel has returned.")
    return known[token]
