"""Arenas, which are anonymous files mapped into memory, and the blocks that arrays occupy in them.

Mappings go through libc because Python's `mmap` keeps a descriptor open for each.
"""

import ctypes
import functools
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from coexist.adapter import Array
from coexist.base import lifecycle, linux, locks
from coexist.base.lifecycle import Phase
from coexist.errors import TransferError

_MAP_NORESERVE = 0x4000
_MREMAP_OVER = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_MAP_FAILED = ctypes.c_void_p(-1).value

#: Guards this process's bookkeeping of arenas and blocks. Finalisers never take it.
lock = locks.rlock()
lifecycle.hold_across_forks(lifecycle.ForkLock.SHARED_MEMORY, lock)

_blocks_in_use: weakref.WeakSet["Block"] = weakref.WeakSet()


@functools.cache
def can_punch_holes() -> bool:
    """Whether pages in the middle of an arena can be freed. gVisor refuses that, and can only truncate one."""
    with mmap.mmap(-1, mmap.PAGESIZE) as page:
        try:
            page.madvise(mmap.MADV_REMOVE)
        except OSError:
            return False
    return True


class Region:
    """Memory that a descriptor brings to another process: an arena on the host, or a slab on a GPU.

    A `shared` one holds the arrays of `coexist.empty`; any other holds copies. A `frozen` one may be read by a
    process that will never say when it has finished, such as a forked child: none of its blocks is ever reused.
    """

    def __init__(self, token: bytes, fd: int, size: int, shared: bool = False) -> None:
        self.token, self.fd, self.size, self.shared = token, fd, size, shared
        self.frozen = False
        #: Whether it was borrowed, and has outlived the link that brought it.
        self.is_orphan = False

    @classmethod
    def receive(cls, token: bytes, fds: list[int], size: int, detail: Any) -> Self:
        """Takes its own descriptors from the front of `fds`."""
        raise NotImplementedError

    @property
    def fds(self) -> list[int]:
        """The descriptors that go to the peer."""
        return [self.fd]

    @property
    def detail(self) -> Any:
        """What else `receive` needs."""
        return self.shared

    def locate(self) -> int:
        """Its address here."""
        raise NotImplementedError

    def give_back(self, start: int, stop: int) -> bool:
        """Return these pages to the system, for every process that maps them. False if that may work only later."""
        return True

    def extend_to(self, stop: int) -> bool:
        """Called before a block that ends there is handed out. False if it cannot be, just now."""
        return True

    def orphan(self) -> None:
        """Called when a borrowed one outlives the link that brought it."""
        self.is_orphan = True

    def freeze(self) -> None:
        """Called just before a fork."""

    def finish_work(self) -> None:
        """Called before blocks go back to their lender."""


class Arena(Region):
    """A mapping that lasts as long as this object. Pages take memory only once they are written.

    Where holes cannot be punched, the file ends with the highest block that has been lent, and either side frees
    what it holds by truncating it.
    """

    def __init__(self, token: bytes, fd: int, size: int, shared: bool) -> None:
        """Takes over `fd`."""
        self._libc = linux.libc()
        self._close = os.close  # Module globals may be gone when `__del__` runs.
        super().__init__(token, fd, size, shared)
        self.address = self._private_twin = 0
        self.address = self._map(mmap.MAP_SHARED)

    @classmethod
    def create(cls, size: int, shared: bool) -> Self:
        try:
            fd = linux.anonymous_file("coexist")
        except OSError as error:
            raise TransferError(f"Cannot create shared memory: {error.strerror}. Check `ulimit -n`.") from None
        arena = cls(os.urandom(8), fd, size, shared)
        try:
            os.ftruncate(fd, size)
            if not can_punch_holes():
                os.ftruncate(fd, 0)
        except OSError as error:
            raise TransferError(f"Cannot size shared memory: {error.strerror}. Check `ulimit -f`.") from None
        return arena

    @classmethod
    def receive(cls, token: bytes, fds: list[int], size: int, detail: Any) -> Self:
        arena = cls(token, fds.pop(0), size, shared=detail)
        if not arena.shared:
            arena._private_twin = arena._map(mmap.MAP_PRIVATE | _MAP_NORESERVE)
            if can_punch_holes():  # Copies are never passed on in place, so only truncating needs the descriptor.
                arena._close_descriptor()
        return arena

    def locate(self) -> int:
        return self.address

    def give_back(self, start: int, stop: int) -> bool:
        if start >= stop or self.frozen:
            return True
        if can_punch_holes():
            self._libc.madvise(self.address + start, stop - start, mmap.MADV_REMOVE)
        elif self.fd >= 0:
            return self._resize(lambda length: min(length, start) if length <= stop else None)
        return True

    def extend_to(self, stop: int) -> bool:
        return can_punch_holes() or self._resize(lambda length: max(length, stop))

    def _resize(self, new_length: Callable[[int], int | None]) -> bool:
        """Give the file the length that follows from its present one, unless the peer is resizing it."""
        import fcntl

        try:
            fcntl.lockf(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Never waited for: the peer may have been stopped.
        except (BlockingIOError, PermissionError):
            return False
        try:
            length = os.fstat(self.fd).st_size
            if (wanted := new_length(length)) not in (None, length):
                os.ftruncate(self.fd, wanted or 0)
            return wanted is not None
        finally:
            fcntl.lockf(self.fd, fcntl.LOCK_UN)

    def orphan(self) -> None:
        super().orphan()
        self._close_descriptor()  # The lender may be filling a block, and would die of a truncation.

    def freeze(self) -> None:
        self.frozen = True
        # One atomic step makes received copies copy-on-write, as ordinary memory is across a fork.
        if self._private_twin:
            moved = self._libc.mremap(self._private_twin, self.size, self.size, _MREMAP_OVER, self.address)
            if moved != _MAP_FAILED:
                self._private_twin = 0

    def _map(self, flags: int) -> int:
        address: int = self._libc.mmap(None, self.size, mmap.PROT_READ | mmap.PROT_WRITE, flags, self.fd, 0)
        if address == _MAP_FAILED:
            raise TransferError(
                f"Cannot map {self.size:,} bytes of shared memory: {os.strerror(ctypes.get_errno())}. "
                "Check `ulimit -v` and vm.max_map_count."
            )
        return address

    def _close_descriptor(self) -> None:
        if self.fd >= 0:
            self._close(self.fd)
            self.fd = -1

    def __del__(self) -> None:
        for address in (self.address, self._private_twin):
            if address:
                self._libc.munmap(address, self.size)
        self._close_descriptor()


class Block:
    """Whole pages of an arena. It is the base of every array over them, so it dies with the last view.

    `on_death` then runs on whichever thread dropped that view, at any point in its work: it must not lock.
    """

    __slots__ = ("__weakref__", "arena", "filled", "loan", "offset", "on_death", "size")

    def __init__(self, arena: Region, offset: int, size: int, on_death: Callable[["Block"], None]) -> None:
        self.arena, self.offset, self.size, self.on_death = arena, offset, size, on_death
        #: The bytes that were asked for.
        self.filled = size
        #: For a borrowed block: who keeps account of it here, and the lender's ticket.
        self.loan: tuple[object, int] | None = None

    @property
    def address(self) -> int:
        return self.arena.locate() + self.offset

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "typestr": "|u1", "shape": (self.size,), "data": (self.address, False)}

    def view(self, shape: tuple[int, ...], dtype: Any, offset: int = 0, strides: Any = None) -> Array:
        return np.ndarray(shape, dtype, np.asarray(self), offset, strides)

    def protect_from_forks(self) -> None:
        """Call this, under the lock, for a block whose arrays users will hold."""
        _blocks_in_use.add(self)

    def __del__(self) -> None:
        self.on_death(self)


@lifecycle.hook(Phase.FREEZE_MEMORY)
def _freeze_arenas_in_use() -> None:
    for block in list(_blocks_in_use):
        block.arena.freeze()
