"""Slabs: GPU memory that coexist owns and that two processes map. They are to the GPU what arenas are to the host.

A framework's own pool is never exported: that would expose its neighbours, and end with its process.
"""

import contextlib
import functools
import os
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from coexist.base import cuda, lifecycle
from coexist.ipc.arenas import Region
from coexist.ipc.pool import Pool

SMALLEST_SLAB = 8 << 20

_made_here: weakref.WeakSet["Slab"] = weakref.WeakSet()
_received: weakref.WeakSet["Slab"] = weakref.WeakSet()
_dead: deque[tuple[int, int, int, list[int]]] = deque()


class SlabBudget(NamedTuple):
    """What a writing process may take for slabs."""

    #: For all of its slabs on one GPU.
    size: int = 0
    #: Given a GPU's UUID and a slab's size, gives a descriptor that keeps that much reserved while it is open.
    reserve: Callable[[str, int], int | None] | None = None


class Full(Exception):
    """Another slab would take this process past its allowance."""


@functools.cache
def gpus() -> list[str]:
    """The UUID of each of this process's devices."""
    return [device.uuid for device in cuda.start_and_list()]


class Slab(Region):
    """It is mapped when its address is first needed, so that a process with no use for it starts no CUDA."""

    def __init__(self, token: bytes, fd: int, size: int, uuid: str, reservation: int | None) -> None:
        """Takes over both descriptors. The second travels with the first, and so lasts as long as the memory."""
        super().__init__(token, fd, size)
        self._fds = [fd] if reservation is None else [fd, reservation]
        self.uuid = uuid
        self._mapping: tuple[int, int, int] | None = None
        self._close, self._dead = os.close, _dead  # Module globals may be gone when `__del__` runs.
        lifecycle.close_in_children(self)  # Or a `DataLoader`'s workers would keep the memory.

    @classmethod
    def receive(cls, token: bytes, fds: list[int], size: int, detail: Any) -> Self:
        uuid, is_reserved = detail
        _received.add(slab := cls(token, fds.pop(0), size, uuid, fds.pop(0) if is_reserved else None))
        return slab

    @property
    def fds(self) -> list[int]:
        return self._fds

    @property
    def detail(self) -> tuple[str, bool]:
        return self.uuid, len(self._fds) > 1

    @property
    def device(self) -> int:
        return gpus().index(self.uuid)

    def locate(self) -> int:
        if self._mapping is None:
            self._mapping = self.device, cuda.map_memory(self.device, self.fd, self.size), self.size
        return self._mapping[1]

    def finish_work(self) -> None:
        # A framework lets go of a tensor as soon as the kernels that read it are queued.
        if self._mapping is not None and not cuda.is_process_shared:
            cuda.finish_all_work(self.device)

    def close(self) -> None:
        self.fd = -1
        while self._fds:
            self._close(self._fds.pop())

    def __del__(self) -> None:
        if self._mapping is not None:
            # The memory lives, and is reserved, until it is unmapped.
            self._dead.append((*self._mapping, self._fds[1:]))
            del self._fds[1:]
        self.close()


class SlabPool(Pool):
    """One channel's slabs on one GPU."""

    def __init__(self, device: int, allowance: SlabBudget) -> None:
        super().__init__()
        self._device = device
        self.allowance, self._reserve = allowance

    def _new_region(self, size: int, held: int) -> Region:
        uuid, granule = gpus()[self._device], cuda.granule(self._device)
        if size > self._left(uuid, granule):  # Those that are empty are all too small.
            self._drop_empty_regions()
            unmap_dead()
        if size > (left := self._left(uuid, granule)):
            raise Full
        size = min(left, -(-max(size, held, SMALLEST_SLAB) // granule) * granule)
        fd = cuda.create(self._device, size)
        slab = Slab(os.urandom(8), fd, size, uuid, self._reserve(uuid, size) if self._reserve else None)
        _made_here.add(slab)
        return slab

    def _left(self, uuid: str, granule: int) -> int:
        return (self.allowance - sum(slab.size for slab in _made_here if slab.uuid == uuid)) // granule * granule

    def _take_sole(self, size: int) -> None:
        """A slab's pages are never given back one by one."""

    def _check_room(self, size: int) -> None:
        """Slabs take nothing of the host's."""


def bytes_here() -> int:
    """The size of all slabs that this process has."""
    return sum(slab.size for slab in (*_made_here, *_received))


def outlived_channels(uuid: str) -> int:
    """The bytes of slabs that only this process's tensors keep alive."""
    return sum(slab.size for slab in list(_received) if slab.is_orphan and slab.uuid == uuid)


def unmap_dead() -> None:
    """Unmap the slabs that have died. It waits for the GPU, which only the user's own thread may safely do."""
    while _dead:
        with contextlib.suppress(IndexError, cuda.Refused):  # A leak is better than freeing what may be read.
            device, address, size, reservations = _dead.popleft()
            if not cuda.is_process_shared:
                cuda.finish_all_work(device)
            with cuda.relaxed_capture_mode():
                cuda.unmap_memory(device, address, size)
            for fd in reservations:
                os.close(fd)
