"""What a caller and its actor on a node say to each other."""

from typing import Any, NamedTuple

from coexist.engine.calls import PackedCall, Startup, Usage
from coexist.engine.ray.ray_payloads import RayPayload
from coexist.protocol.requests import RequestHeader

#: The slot in which the actor reserves. The others are numbered as the plan's placements are.
RESERVING_SLOT = -1


class RunRequest(NamedTuple):
    """A call for a slot's supervisor. Its calls have been through `ray_payloads.export_call`."""

    #: Its settings hold only the groups that have changed since the last request.
    call: PackedCall
    startup: Startup | None
    #: The keys of objects whose proxies have died.
    released_keys: list[int]


class RelayedRequest(NamedTuple):
    """A worker's request, on its way from the node to the caller."""

    #: Its answer goes back with this.
    number: int
    header: RequestHeader
    payload: RayPayload
    #: The node's thread that waits for the answer. There is one for each thread of the worker.
    thread: int
    has_timeout: bool


class PollResult(NamedTuple):
    """What has happened in a slot since it was last polled."""

    #: Pieces of text, each with the name of its stream.
    output: list[tuple[str, str]]
    warnings: list[str]
    #: Whether the remote call has ended, with `value` or `error`.
    is_done: bool
    value: Any
    error: BaseException | None
    # The rest is the state of the slot's supervisor.
    pid: int | None = None
    is_warm: bool = False
    frameworks: tuple[str, ...] = ()
    usage: Usage = Usage()
    #: Each with its row, as of `now` on the node's `time.monotonic`.
    meters: tuple[tuple[int, bytes], ...] = ()
    now: float = 0
    #: From the thread that runs the call.
    request: RelayedRequest | None = None
