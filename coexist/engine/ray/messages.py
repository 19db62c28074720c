"""What a caller and its agent on a node say to each other."""

from typing import Any, NamedTuple

from coexist.channels.transfers import HandleInfo
from coexist.engine.ray.ray_payloads import RayPayload
from coexist.protocol.messages import ThreadSpec
from coexist.protocol.meters import Timer
from coexist.state.settings import Seeds, Settings

#: The desk that books. The others are numbered as the plan's placements are.
FRONT = -1
#: Ways to stop an errand, the gentler first.
INTERRUPT, KILL = "interrupt", "kill"


class Shipment(NamedTuple):
    """A job."""

    label: str
    freight: list[RayPayload]
    handles: list[HandleInfo]
    is_cached: bool
    persistent: bool
    thread_specs: tuple[ThreadSpec, ...]
    timers: tuple[Timer, ...]


class Opening(NamedTuple):
    """What each new process starts from."""

    settings: Settings
    seeds: Seeds | None
    setup: Shipment


class Order(NamedTuple):
    job: Shipment
    #: Only the groups that have changed since the last order.
    settings: Settings
    frameworks: tuple[str, ...]
    released: list[int]
    sharers: int
    #: Only in the first.
    opening: Opening | None


class Report(NamedTuple):
    """What has happened at a desk since its last report."""

    #: Each with the name of its stream.
    output: list[tuple[str, str]]
    warnings: list[str]
    is_done: bool
    value: Any
    error: BaseException | None
    pid: int | None = None
    frameworks: tuple[str, ...] = ()
    seeds: Seeds | None = None
    #: Each with its row, and as of `now` on the node's `time.monotonic`.
    meters: tuple[tuple[int, bytes], ...] = ()
    now: float = 0
