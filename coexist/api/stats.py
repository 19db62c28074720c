"""Where a pipeline's time goes."""

import time
from typing import NamedTuple

from coexist.base.text import format_table
from coexist.config.units import MiB, format_size
from coexist.protocol.meters import Meter


class _Figures(NamedTuple):
    """The items of the `StageStats` tuple. Programs unpack it, so none may be added."""

    name: str
    #: Those that it has finished with, whatever number of results they gave.
    items: int
    busy: float
    #: Spent waiting for the stage before.
    starved: float
    #: Spent waiting for the stage after, or for the caller.
    blocked: float
    host_bytes: int
    gpu_bytes: int
    #: Why a GPU tensor last went through the host. Empty if none did.
    detour: str


class StageStats(_Figures):
    """One stage's figures. Times are in seconds, from when the stage was ready. Bytes are those that it sent on.

    With replicas, `busy` is their mean. `replicas` and `skipped` are attributes, and not among the tuple's items.
    """

    replicas = 1
    skipped = 0

    @property
    def waiting(self) -> float:
        """The time spent waiting on either side."""
        return self.starved + self.blocked

    @classmethod
    def read(cls, name: str, meter: Meter) -> "StageStats":
        """Read a meter, and count the item that the stage is working on."""
        busy = meter.busy
        if began := meter.call_began:
            busy += time.monotonic() - began
        return cls(
            name=name,
            items=meter.items,
            busy=busy,
            starved=meter.starved,
            blocked=meter.blocked,
            host_bytes=meter.host_bytes,
            gpu_bytes=meter.gpu_bytes,
            detour=meter.fallback_reason.decode(errors="replace"),
        )


class Stats(tuple[StageStats, ...]):
    """The figures of the source and of each stage, in order. It prints as a table."""

    @property
    def bottleneck(self) -> StageStats:
        """The busiest stage."""
        return max(self, key=lambda stage: stage.busy)

    def __repr__(self) -> str:
        rows: list[tuple[str, ...]] = [("stage", "items", "busy", "starved", "blocked", "sent by host", "sent on GPU")]
        for stage in self:
            times = (f"{seconds:.2f} s" for seconds in (stage.busy, stage.starved, stage.blocked))
            sizes = map(_format_bytes, (stage.host_bytes, stage.gpu_bytes))
            name = f"{stage.name} x{stage.replicas}" if stage.replicas > 1 else stage.name
            rows.append((name, f"{stage.items:,}", *times, *sizes))
        notes = [f"- The busiest is {self.bottleneck.name}."] if self.bottleneck.busy else []
        notes += [f"- {each.name} has skipped {each.skipped:,} of its items." for each in self if each.skipped]
        notes += [f"- GPU tensors of {each.name} went through the host: {each.detour}." for each in self if each.detour]
        return "\n".join([format_table(rows), *notes])


def _format_bytes(size: int) -> str:
    if size >= MiB:
        return format_size(size)
    return f"{size:,} B" if size else "-"
