"""Works out whose a GPU's memory is, by matching NVML's processes with the ledger's entries.

|<------------------------ used ------------------------>|<-------------- free -------------->|
| `unreserved_used`        | reserved, and in use        | `reserved_unused`  | neither       |
"""

import collections
import dataclasses
from collections.abc import Container, Sequence
from typing import NamedTuple

from coexist.broker import nvml
from coexist.broker.devices import Gpu
from coexist.broker.nvml import GpuProcess


class GpuClaim(NamedTuple):
    """A ledger entry's part of one GPU: a reservation, or what a request that is ahead in the queue needs."""

    name: str
    uuid: str
    #: Zero for best effort.
    reserved: int
    #: Zero until its process has started, or if that is in another container.
    pid: int = 0
    #: Whether it has no budget, and yet is expected to allocate memory.
    grows: bool = False
    is_waiting: bool = False
    #: False if it is from another container.
    in_own_namespace: bool = True
    #: What the function of this name gave when it was reserved.
    unreserved_used: int = 0
    is_process: bool = True
    #: Whether all of it is in use, though NVML may charge that to no process.
    is_fully_used: bool = False
    #: Whether it is for one of this program's tasks or pool workers.
    spreads: bool = False

    def as_unused(self) -> "GpuClaim":
        """Return the claim as it would be if none of it were in use yet."""
        return self._replace(pid=0, in_own_namespace=True, is_fully_used=False)


def owner_of(process: GpuProcess, pids: Container[int]) -> int:
    """Return the one of `pids` that the process is, or most nearly descends from. Failing that, return its own."""
    return next((pid for pid in (process.pid, *process.ancestors) if pid in pids), process.pid)


def usage(gpu: Gpu, claims: Sequence[GpuClaim]) -> dict[int, int]:
    """Return the bytes in use by pid. What the descendants of a claim's process use is charged to that process."""
    pids = {claim.pid for claim in claims}
    used = collections.Counter[int]()
    for process in gpu.processes:
        used[owner_of(process, pids)] += process.used or 0
    return used


def reserved_unused(gpu: Gpu, claims: Sequence[GpuClaim]) -> int:
    """Return the bytes that are reserved and not yet seen in use. The rest is already missing from the free memory."""
    used = usage(gpu, claims) if gpu.is_attributed else {}
    on_gpu = [claim for claim in claims if claim.uuid == gpu.uuid and not claim.is_fully_used]
    return sum(max(0, claim.reserved - used.get(claim.pid, 0)) for claim in on_gpu)


def unreserved_used(gpu: Gpu, claims: Sequence[GpuClaim]) -> int:
    """Return the bytes that are in use and are part of no reservation."""
    on_gpu = [claim for claim in claims if claim.uuid == gpu.uuid and claim.reserved]
    reserved = sum(claim.reserved for claim in on_gpu)
    if gpu.is_attributed and all(claim.in_own_namespace or claim.is_waiting for claim in on_gpu):
        return gpu.used - (reserved - reserved_unused(gpu, claims))
    # Nothing shows whose it is. What was there before the reservations is taken to be there still.
    before = max((claim.unreserved_used for claim in on_gpu), default=0)
    return max(gpu.used - reserved, min(gpu.used, before))


def uncharged(gpu: Gpu) -> int:
    """Return the bytes that are in use by no compute process: graphics, managed memory and other containers."""
    return gpu.used - nvml.total_used(gpu.processes)


def with_estimated_graphics(gpu: Gpu, claims: Sequence[GpuClaim]) -> Gpu:
    """Add what a display uses beyond the listed graphics: a browser that also computes, or all of it under WSL."""
    if not gpu.has_display:
        return gpu
    if gpu.is_attributed:
        pids = {claim.pid for claim in claims}
        unclaimed = [each for each in gpu.processes if each.is_graphics and owner_of(each, pids) not in pids]
        estimate = uncharged(gpu) + nvml.total_used(unclaimed)
    else:  # What has been allocated since a worker with no budget started may be that worker's.
        before = [claim.unreserved_used for claim in claims if claim.uuid == gpu.uuid and claim.grows]
        estimate = min([gpu.used, *before])
    estimate = min(estimate, unreserved_used(gpu, claims), gpu.total // 4)  # More is likelier a job, which will end.
    return dataclasses.replace(gpu, estimated_graphics=max(gpu.graphics, estimate))
