"""How much of a GPU can still be handed out, and who has the rest."""

import collections
import dataclasses
import os
from collections.abc import Container, Sequence
from typing import NamedTuple

from coexist.broker.devices import Gpu
from coexist.broker.nvml import GpuProcess
from coexist.config import Config
from coexist.config.units import format_size


class GpuClaim(NamedTuple):
    """A process that has been given a GPU, or a request that is ahead in the queue for one."""

    name: str
    uuid: str
    #: Zero for best effort.
    reserved: int
    #: Zero until it has started, or if it is in another container.
    pid: int = 0
    #: Whether it has no budget, and yet is expected to take memory.
    grows: bool = False
    is_waiting: bool = False
    #: False if it is in another container.
    is_here: bool = True
    #: What `outside` gave when it was admitted.
    outside: int = 0
    is_process: bool = True
    #: Whether all of it is in use, though NVML may charge that to no process.
    is_spent: bool = False


def owner_of(holder: GpuProcess, claims: Container[int]) -> int:
    """The tenant that a process is, or most nearly descends from. Failing that, the process itself."""
    return next((pid for pid in (holder.pid, *holder.ancestors) if pid in claims), holder.pid)


def usage(gpu: Gpu, claims: Sequence[GpuClaim]) -> dict[int, int]:
    """Bytes in use, by `owner_of`."""
    pids, used = {claim.pid for claim in claims}, collections.Counter[int]()
    for holder in gpu.holders or ():
        used[owner_of(holder, pids)] += holder.used or 0
    return used


def reserved_unused(gpu: Gpu, claims: Sequence[GpuClaim]) -> int:
    """What is reserved and not yet seen in use. The rest is already missing from the free memory."""
    used = usage(gpu, claims) if gpu.is_attributed else {}
    here = [claim for claim in claims if claim.uuid == gpu.uuid and not claim.is_spent]
    return sum(max(0, claim.reserved - used.get(claim.pid, 0)) for claim in here)


def outside(gpu: Gpu, claims: Sequence[GpuClaim]) -> int:
    """What is in use and is part of no reservation."""
    here, used = [claim for claim in claims if claim.uuid == gpu.uuid and claim.reserved], gpu.used
    reserved = sum(claim.reserved for claim in here)
    if gpu.is_attributed and all(claim.is_here or claim.is_waiting for claim in here):
        return used - (reserved - reserved_unused(gpu, claims))
    # Nothing shows whose it is. What was there before the reservations is taken to be there still.
    return max(used - reserved, min(used, max((claim.outside for claim in here), default=0)))


def uncharged(gpu: Gpu) -> int:
    """What is in use and in no compute process's figure: graphics, managed memory and other containers."""
    return gpu.used - sum(holder.used or 0 for holder in gpu.holders or ())


def with_desktop(gpu: Gpu, claims: Sequence[GpuClaim]) -> Gpu:
    """Count what a display takes beyond the listed graphics: a browser that also computes, or all of it under WSL."""
    if not gpu.has_display:
        return gpu
    pids = {claim.pid for claim in claims}
    if gpu.is_attributed:
        drawing = [each for each in gpu.holders or () if each.draws and owner_of(each, pids) not in pids]
        likely = uncharged(gpu) + sum(each.used or 0 for each in drawing)
    else:  # What has come since a worker with no budget did may be that worker's.
        likely = min([gpu.used, *(each.outside for each in claims if each.uuid == gpu.uuid and each.grows)])
    likely = min(likely, outside(gpu, claims), gpu.total // 4)  # More is likelier a job, which will end.
    return dataclasses.replace(gpu, desktop=max(gpu.graphics, likely))


def usable(gpu: Gpu, config: Config) -> int:
    """All that can ever be reserved."""
    return max(0, gpu.total - config.reserve - gpu.graphics)


@dataclasses.dataclass(eq=False)
class Capacity:
    gpu: Gpu
    available: int
    #: Processes that are on it, or will be.
    processes: int = 0
    #: Of those, the ones that have no budget and may yet grow.
    growing: int = 0
    has_reservations: bool = False

    @classmethod
    def when_empty(cls, gpu: Gpu, config: Config) -> "Capacity":
        return cls(gpu, usable(gpu, config))

    @classmethod
    def now(cls, gpu: Gpu, claims: Sequence[GpuClaim], config: Config) -> "Capacity":
        ours = [each for each in claims if each.uuid == gpu.uuid and (each.reserved or each.grows or each.is_waiting)]
        reserved = sum(claim.reserved for claim in ours)
        # Half the reserve absorbs the few MiB that even an idle card has in use, so that two halves fit.
        free = min(gpu.free, gpu.total - reserved - outside(gpu, claims)) - config.reserve // 2
        available = max(0, min(gpu.total - config.reserve - reserved, free))
        processes = max(len(usage(gpu, claims)), sum(claim.is_process for claim in ours))
        return cls(gpu, available, processes, sum(claim.grows for claim in ours), reserved > 0)

    def admits(self, reserved: int) -> bool:
        return reserved <= self.available and not (self.gpu.exclusive and self.processes)

    def take(self, reserved: int) -> None:
        self.available -= reserved
        self.processes += 1
        self.growing += not reserved
        self.has_reservations |= reserved > 0


def describe_holders(gpu: Gpu, claims: Sequence[GpuClaim], besides: int | None = None) -> str:
    """A sentence on who holds the card, other than the process `besides`."""
    ours = [claim for claim in claims if claim.uuid == gpu.uuid and (not besides or claim.pid != besides)]
    names = {claim.pid: claim.name for claim in ours} | {os.getpid(): "this program"}
    users = [
        f"{names.get(holder.pid) or holder.program or 'a process'} (pid {holder.pid}) uses "
        + ("an unknown amount" if holder.used is None else format_size(holder.used))
        for holder in gpu.holders or ()
        if holder.pid != besides
    ]
    users += [
        f"{claim.name} {'is ahead in the queue for' if claim.is_waiting else 'has reserved'} "
        + format_size(claim.reserved)
        for claim in ours
        if claim.reserved
    ]
    users += [f"graphics use {format_size(gpu.desktop)}"] if gpu.desktop else []
    others = "; ".join(users) or ("NVML does not say who uses it" if gpu.holders is None else "nobody else uses it")
    return f"{gpu} has {format_size(gpu.free)} free of {format_size(gpu.total)}: {others}."
