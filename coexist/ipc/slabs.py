"""Slabs: GPU memory that coexist owns and that two processes map. They are to the GPU what arenas are to the host.

    writer: creates a slab -- its descriptor, and its ledger entry's --> reader: maps the same memory

A framework's own pool is never exported. That would expose its other tensors, and it would be freed with its process.
"""

import contextlib
import functools
import os
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from coexist.base import cuda, lifecycle, log
from coexist.ipc.arenas import Region
from coexist.ipc.pool import Pool

_MIN_SLAB_SIZE = 8 << 20


class SlabBudget(NamedTuple):
    """What a writing process may allocate for slabs."""

    #: The bytes for all of its slabs on one GPU.
    size: int = 0
    #: Takes a GPU's UUID and a slab's size, and returns a descriptor that keeps that much reserved while it is open.
    reserve: Callable[[str, int], int | None] | None = None


class SlabsFull(Exception):
    """Another slab would take this process past its `SlabBudget`."""


class _Mapping(NamedTuple):
    """Where a slab is mapped in this process."""

    device: int
    address: int
    size: int


_created: weakref.WeakSet["Slab"] = weakref.WeakSet()
_received: weakref.WeakSet["Slab"] = weakref.WeakSet()
#: The mapping of each slab that has been dropped, with its reservation's descriptor if any, for `unmap_dropped`.
_pending_unmaps: deque[tuple[_Mapping, list[int]]] = deque()


@functools.cache
def device_uuids() -> list[str]:
    """Start the driver, and return the UUIDs of this process's GPUs in CUDA's order."""
    return [device.uuid for device in cuda.start_and_list()]


class Slab(Region):
    """A region of GPU memory. It is mapped at its first use, so that a process with no use for it starts no CUDA."""

    def __init__(self, token: bytes, fd: int, size: int, *, uuid: str, reservation_fd: int | None) -> None:
        """Take ownership of both descriptors. They are sent together, so the reservation lasts as the memory does."""
        super().__init__(token, fd, size)
        self._fds = [fd] if reservation_fd is None else [fd, reservation_fd]
        #: The UUID of its GPU.
        self.uuid = uuid
        self._mapping: _Mapping | None = None
        self._update_finaliser()
        lifecycle.close_in_children(self)  # Or a `DataLoader`'s workers would keep the memory.

    @classmethod
    def from_peer(cls, token: bytes, fds: list[int], size: int, metadata: Any) -> Self:
        uuid, is_reserved = metadata
        fd = fds.pop(0)
        reservation_fd = fds.pop(0) if is_reserved else None
        slab = cls(token, fd, size, uuid=uuid, reservation_fd=reservation_fd)
        _received.add(slab)
        return slab

    @property
    def fds(self) -> list[int]:
        return self._fds

    @property
    def metadata(self) -> tuple[str, bool]:
        is_reserved = len(self._fds) > 1
        return self.uuid, is_reserved

    @property
    def device(self) -> int:
        """The index of its GPU in this process."""
        return device_uuids().index(self.uuid)

    def base_address(self) -> int:
        if self._mapping is None:
            address = cuda.map_memory(self.device, self.fd, self.size)
            self._mapping = _Mapping(self.device, address, self.size)
            self._update_finaliser()
        return self._mapping.address

    def synchronize(self) -> None:
        # A framework drops a tensor as soon as the kernels that read it are queued. In a shared process, no kernel
        # reads a slab, since each tensor is copied out.
        if self._mapping is not None and not cuda.is_process_shared:
            cuda.finish_all_work(self.device)

    def close(self) -> None:
        """Close the descriptors. A mapping outlasts them."""
        fds = self._fds
        self.fd, self._fds = -1, []
        self._update_finaliser()
        for fd in fds:
            os.close(fd)

    def _update_finaliser(self) -> None:
        closes = [(os.close, fd) for fd in self._fds]
        if self._mapping is None:
            self.set_finaliser(*closes)
        else:  # The memory exists, and so must stay reserved, until it is unmapped.
            self.set_finaliser((_pending_unmaps.append, (self._mapping, self._fds[1:])), *closes[:1])


class SlabPool(Pool):
    """One channel's slabs on one GPU. Its `allocate` raises `SlabsFull` or `cuda.DriverError` if there is no room."""

    def __init__(self, device: int, budget: SlabBudget) -> None:
        super().__init__()
        self._device = device
        self._limit = budget.size
        self._reserve = budget.reserve

    def lower_limit(self, size: int) -> None:
        """Take this many bytes off what may be allocated."""
        self._limit -= size

    def _new_region(self, size: int, pool_size: int) -> Region:
        uuid = device_uuids()[self._device]
        granularity = cuda.allocation_granularity(self._device)
        if size > self._bytes_left(uuid, granularity):
            self._drop_unused_regions()  # They are all too small, or the block would have come from one.
            unmap_dropped()
        left = self._bytes_left(uuid, granularity)
        if size > left:
            raise SlabsFull
        wanted = max(size, pool_size, _MIN_SLAB_SIZE)
        slab_size = min(left, -(-wanted // granularity) * granularity)
        fd = cuda.create_memory(self._device, slab_size)
        reservation_fd = self._reserve(uuid, slab_size) if self._reserve else None
        slab = Slab(os.urandom(8), fd, slab_size, uuid=uuid, reservation_fd=reservation_fd)
        _created.add(slab)
        return slab

    def _bytes_left(self, uuid: str, granularity: int) -> int:
        """Return the size of the largest slab that fits the limit, which counts this process's other channels too."""
        used = sum(slab.size for slab in _created if slab.uuid == uuid)
        return (self._limit - used) // granularity * granularity

    def _take_dedicated(self, size: int, filled: int) -> None:
        """Do nothing, since a slab's pages are never freed one by one."""

    def _check_host_memory(self, size: int) -> None:
        """Do nothing, since slabs take no host memory."""


def total_bytes() -> int:
    """Return the size of all slabs that this process has created or received, and still has."""
    return sum(slab.size for slab in (*_created, *_received))


def orphaned_bytes(uuid: str) -> int:
    """Return the size of the slabs on this GPU that only this process's tensors keep alive, after their channels."""
    return sum(slab.size for slab in list(_received) if slab.is_orphaned and slab.uuid == uuid)


def unmap_dropped() -> None:
    """Unmap the slabs that have been dropped. This waits for the GPU, which only the user's own thread may do."""
    while _pending_unmaps:
        # Another thread may take the last one first. After an error, a leak is better than freeing what may be read.
        with contextlib.suppress(IndexError), log.ignoring("unmapping a slab", cuda.DriverError):
            mapping, reservation_fds = _pending_unmaps.popleft()
            if not cuda.is_process_shared:
                cuda.finish_all_work(mapping.device)
            with cuda.relaxed_capture_mode():
                cuda.unmap_memory(mapping.device, mapping.address, mapping.size)
            for fd in reservation_fds:
                os.close(fd)
