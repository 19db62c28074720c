"""What a caller and its worker say to each other, beside their parcels."""

from typing import Any, NamedTuple

from coexist.adapter import Grant
from coexist.channels.transfers import HandleInfo
from coexist.state.settings import Seeds, Settings


class GpuAssignment(NamedTuple):
    """A worker's part of the GPUs."""

    #: What hides the other GPUs.
    variables: dict[str, str]
    uuids: tuple[str, ...]
    #: A framework that is not here is a guest.
    grants: dict[str, Grant]
    #: The frameworks for which missing the GPU is an error.
    required: frozenset[str]
    #: Those whose cap follows the room that reservations leave.
    adjustable: frozenset[str]
    #: The address of its watchdog, if it has one.
    watchdog: str = ""


class ThreadSpec(NamedTuple):
    """One of several functions that run at once."""

    label: str
    timeout: float | None
    #: Whether its failure waits for the functions after it, as a pipeline's stage does.
    defers_failure: bool


class Request(NamedTuple):
    """Each of its parcels holds a function, its positional arguments and its keyword arguments.

    A repeat that brings no news is sent as its `label` alone. If the reply has none either, that is None.
    """

    label: str
    #: Empty while no call has shown which framework the worker is for.
    frameworks: tuple[str, ...]
    settings: Settings
    #: Only in the first request, as is the allowance.
    seeds: Seeds | None
    assignment: GpuAssignment | None
    #: Held objects whose proxies have died.
    released: list[int]
    #: Whether what the function is given is meant to live on in the worker.
    persistent: bool
    #: In partition mode, one for each parcel. Otherwise there is a single parcel.
    thread_specs: tuple[ThreadSpec, ...]
    #: One for each of the message's descriptors.
    handles: list[HandleInfo]
    #: Whether stdout and stderr go by way of the caller.
    relayed: tuple[bool, bool]
    #: Whether the parcel holds only the arguments, flat. The function and their names are its last attachment.
    is_cached: bool


class Reply(NamedTuple):
    """Its parcels hold the result or, with `failure`, the exceptions."""

    failure: list[Any] | None
    #: The framework that failed for want of GPU memory, if any.
    out_of_memory: str
    frameworks: tuple[str, ...]
    warnings: list[str]
    #: The error that every CUDA call in the process now gives, if any.
    sticky_cuda_error: str
    #: Whether it holds objects or channels that would be lost with it.
    has_state: bool
    #: Now and then, for measuring its context: the most that it has allocated on each GPU, where that is known.
    pools: tuple[int | None, ...]
