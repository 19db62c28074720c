"""The headers of the messages between a caller and its worker. Functions and values go with them as payloads.

    caller --- `CallHeader`, the call, a socket for each channel ---> worker
           <-- `ReplyHeader`, the result or the exceptions -------------

Headers are sent as plain tuples, which are quicker to pickle. A cached call with no updates sends only its label as
the header, and the header of its reply is None if there is nothing to report. A batch of such calls has the list of
their labels as its header, and a payload for each. `permits` describes its replies.
"""

from typing import Any, NamedTuple

from coexist.adapter import Grant
from coexist.channels.transfers import HandleInfo
from coexist.state.settings import Seeds, Settings

#: Asks an idle worker to give up its frameworks' cached blocks. It answers once it has.
EMPTY_CACHE = "empty cache"


class GpuAssignment(NamedTuple):
    """The GPUs that a worker may use, and each framework's caps on them."""

    #: The environment variables that hide the other GPUs.
    variables: dict[str, str]
    uuids: tuple[str, ...]
    #: By framework. One that is not here is a guest.
    grants: dict[str, Grant]
    #: The frameworks for which failing to reach the GPU is an error.
    required: frozenset[str]
    #: The frameworks whose caps change with the memory that nobody has reserved.
    adjustable: frozenset[str]
    #: The address of the worker's watchdog, if it has one.
    watchdog: str = ""
    #: The shim's folder, if it runs behind one. The first message on its caps socket then has the counters and, if it
    #: can sleep, the socket for that.
    shim_folder: str = ""
    #: Whether the caller may send `EMPTY_CACHE` on that socket.
    empties_cache: bool = False
    #: The paths of the counters of the commands that it is part of.
    enclosing_counters: tuple[str, ...] = ()
    #: Whether its replies give `peaks`.
    reports_peaks: bool = False


class ThreadSpec(NamedTuple):
    """Describes one of several functions that run at once in a worker, on a thread each."""

    label: str
    timeout: float | None
    #: Whether its failure is raised only once the functions after it have ended, as for a pipeline's stage.
    defers_failure: bool


class CallHeader(NamedTuple):
    """Asks a worker to run a call, and carries the updates that must be applied first.

    Each of the message's payloads holds a function, its positional arguments and its keyword arguments.
    """

    #: The function's name, for error messages.
    label: str
    #: Empty while no call has shown which framework the worker is for.
    frameworks: tuple[str, ...]
    #: Those that have changed since the last call.
    settings: Settings
    is_first: bool
    #: Only in the first header, as is the assignment. That is None too on a machine with no GPU.
    seeds: Seeds | None
    assignment: GpuAssignment | None
    #: The keys of the objects whose proxies have died.
    released_keys: list[int]
    #: Whether what the function is given is meant to live on in the worker.
    persistent: bool
    #: Whether the process is a `Worker`'s, in which a function may keep state for later calls.
    is_warm: bool
    #: In partition mode, one for each payload. Otherwise there is a single payload.
    thread_specs: tuple[ThreadSpec, ...]
    #: The channel handles: one for each of the message's descriptors.
    handles: list[HandleInfo]
    #: Whether the caller forwards stdout, and stderr. If not, the worker writes to them directly.
    forwarded: tuple[bool, bool]
    #: Whether the payload holds only the arguments, packed by `fastpath`. Its last attachment is then the function,
    #: with the names of the keyword arguments.
    is_cached: bool
    #: Whether a generator that a call returns is kept, for the caller to take its items.
    may_stream: bool


class ReplyHeader(NamedTuple):
    """Tells the caller how a call ended, and what state the worker is in.

    The message's payloads hold the result or, with `failure`, the exceptions.
    """

    #: The records of the exceptions, if the call raised.
    failure: list[Any] | None
    #: The framework that ran out of GPU memory, if one did.
    oom_framework: str
    #: Those that the worker was given or, if it was given none, the first that it has used.
    frameworks: tuple[str, ...]
    warnings: list[str]
    #: The error that every CUDA call in the process now gives, if any.
    sticky_cuda_error: str
    #: Whether the worker holds objects or channels that would be lost with it.
    has_state: bool
    #: For measuring its context: the most that it has allocated on each GPU, where that is known. Usually empty.
    pool_sizes: tuple[int | None, ...]
    #: The most that its frameworks' tensors have needed on each GPU, where that is known. Empty for a `Worker`.
    peaks: tuple[int | None, ...] = ()
    #: Whether a learned budget has made an allocation fail, even if the function has caught that.
    was_refused: bool = False
    #: Whether it keeps a generator that has not ended.
    has_streams: bool = False
