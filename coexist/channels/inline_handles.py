"""The handles of functions that run inline, in the process that created their channels.

They are in `function_handles` only, and not in any `HandleSet`, so every other thread still acts as the caller.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

from coexist.channels.channel import known
from coexist.channels.closing import CloseReason, close_reason
from coexist.channels.handle import ChannelHandle
from coexist.channels.handle_set import function_handles
from coexist.channels.transfers import HandleTransfer
from coexist.ipc.sockets import MessageSocket


class InlineHandles:
    """The handles of one inline worker, whose calls run one at a time."""

    def __init__(self) -> None:
        #: By their channels' tokens: those of the running call, and those that have outlasted their calls.
        self._handles: dict[bytes, ChannelHandle] = {}

    def run(
        self, transfers: Sequence[HandleTransfer], persistent: bool, function: Callable[..., Any], *args: Any
    ) -> Any:
        """Call the function with these handles. With `persistent`, they outlast a call that succeeds."""
        tokens = [transfer.info.token for transfer in transfers if self._add(transfer)]
        claimed_before = {token: set(_callers_ends(token)) for token in tokens}
        previous = function_handles.set({**function_handles.get({}), **self._handles})
        try:
            result = function(*args)
        except BaseException as error:
            self._release(claimed_before, error)
            raise
        finally:
            function_handles.reset(previous)
        if not persistent:
            self._release(claimed_before, None)
        return result

    def break_off(self) -> None:
        """Wake the running function if it waits on a channel, and tell the other ends that it was stopped."""
        for handle in list(self._handles.values()):
            handle.leave(CloseReason("died", f"{handle.config.name} was stopped"))

    def close(self) -> None:
        """Give up the handles that have outlasted their calls."""
        for handle in list(self._handles.values()):
            handle.leave(CloseReason("left", f"the worker of {handle.config.name} has shut down"))

    def _add(self, transfer: HandleTransfer) -> bool:
        """Keep the handle, unless an earlier one already acts for this worker. Return whether it is kept."""
        assert transfer.socket is not None
        handle = ChannelHandle(MessageSocket(os.dup(transfer.socket.fileno())), transfer.info.config)
        if self._handles.setdefault(transfer.info.token, handle) is not handle:
            handle.leave(None)
            return False
        return True

    def _release(self, claimed_before: dict[bytes, set[int]], error: BaseException | None) -> None:
        for token, roles in claimed_before.items():
            handle = self._handles.pop(token)
            reason = close_reason(handle.config.name, error)
            for role, end in _callers_ends(token).items():
                # A thread that the function started acts as the caller. An end of its would never close.
                if not handle.ends and role not in roles and not end.thread.is_alive():
                    handle.close(role, reason)
            handle.leave(reason)


def _callers_ends(token: bytes) -> dict[int, Any]:
    channel = known.get(token)
    return {role: end for handle in (channel._handles if channel else ()) for role, end in list(handle.ends.items())}
