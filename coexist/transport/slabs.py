"""Slabs: GPU memory that coexist owns and that two processes map. They are to the GPU what arenas are to the host.

A framework's own pool is never exported: that would expose its neighbours, and end with its process.
"""

import contextlib
import functools
import os
import weakref
from collections import deque
from typing import Any, Self

from coexist import driver
from coexist.transport import cuda, wire
from coexist.transport.arenas import Region
from coexist.transport.pool import Pool

SMALLEST_SLAB = 8 << 20

_made_here: weakref.WeakSet["Slab"] = weakref.WeakSet()
_received: weakref.WeakSet["Slab"] = weakref.WeakSet()
_dead: deque[tuple[int, int, int]] = deque()


class Full(Exception):
    """Another slab would take this process past its allowance."""


@functools.cache
def gpus() -> list[str]:
    """The UUID of each of this process's devices."""
    return [device.uuid for device in driver.start_and_list()]


class Slab(Region):
    """It is mapped when its address is first needed, so that a process with no use for it starts no CUDA."""

    def __init__(self, token: bytes, fd: int, size: int, uuid: str) -> None:
        """Takes over `fd`."""
        super().__init__(token, fd, size)
        self.uuid = uuid
        self._mapping: tuple[int, int, int] | None = None
        self._close, self._dead = os.close, _dead  # Module globals may be gone when `__del__` runs.
        wire.close_in_children(self)  # Or a `DataLoader`'s workers would keep the memory.

    @classmethod
    def receive(cls, token: bytes, fd: int, size: int, detail: Any) -> Self:
        _received.add(slab := cls(token, fd, size, detail))
        return slab

    @property
    def detail(self) -> str:
        return self.uuid

    @property
    def device(self) -> int:
        return gpus().index(self.uuid)

    def locate(self) -> int:
        if self._mapping is None:
            self._mapping = self.device, cuda.map_memory(self.device, self.fd, self.size), self.size
        return self._mapping[1]

    def finish_work(self) -> None:
        # A framework lets go of a tensor as soon as the kernels that read it are queued.
        if self._mapping is not None:
            cuda.finish_all_work(self.device)

    def close(self) -> None:
        if self.fd >= 0:
            self._close(self.fd)
            self.fd = -1

    def __del__(self) -> None:
        if self._mapping is not None:
            self._dead.append(self._mapping)
        self.close()


class SlabPool(Pool):
    """`allowance` is for all of this process's slabs on the GPU."""

    def __init__(self, device: int, allowance: int) -> None:
        super().__init__()
        self._device, self.allowance = device, allowance

    def _new_region(self, size: int, held: int) -> Region:
        uuid, granule = gpus()[self._device], cuda.granule(self._device)
        if size > self._left(uuid, granule):  # Those that are empty are all too small.
            self._drop_empty_regions()
            unmap_dead()
        if size > (left := self._left(uuid, granule)):
            raise Full
        size = min(left, -(-max(size, held, SMALLEST_SLAB) // granule) * granule)
        slab = Slab(os.urandom(8), cuda.create(self._device, size), size, uuid)
        _made_here.add(slab)
        return slab

    def _left(self, uuid: str, granule: int) -> int:
        return (self.allowance - sum(slab.size for slab in _made_here if slab.uuid == uuid)) // granule * granule

    def _check_room(self, size: int) -> None:
        """Slabs take nothing of the host's."""


def outlived_channels(uuid: str) -> int:
    """The bytes of slabs that only this process's tensors keep alive."""
    return sum(slab.size for slab in list(_received) if slab.is_orphan and slab.uuid == uuid)


def unmap_dead() -> None:
    """Call this on the user's thread. A finaliser cannot, for it has to wait for the GPU."""
    while _dead:
        with contextlib.suppress(IndexError, cuda.Refused):  # A leak is better than freeing what may be read.
            device, address, size = _dead.popleft()
            cuda.finish_all_work(device)
            cuda.unmap_memory(device, address, size)
