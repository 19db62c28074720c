"""Arenas, which are anonymous files mapped into memory, and the blocks that arrays occupy in them.

    sender's mapping ----.                          .---- receiver's mapping
                         | block | free |  block  |
                         '------- one memfd ------'

Mappings go through libc because Python's `mmap` keeps a descriptor open for each.
"""

import ctypes
import functools
import mmap
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from coexist.adapter import Array
from coexist.base import lifecycle, linux, locks
from coexist.base.lifecycle import Phase
from coexist.errors import TransferError

_MAP_NORESERVE = 0x4000
_MREMAP_REPLACE = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_MAP_FAILED = ctypes.c_void_p(-1).value

#: Guards this process's bookkeeping of arenas and blocks. Finalisers never take it.
lock = locks.rlock()
lifecycle.hold_across_forks(lifecycle.ForkLock.SHARED_MEMORY, lock)

_blocks_in_use: weakref.WeakSet["Block"] = weakref.WeakSet()


@functools.cache
def can_punch_holes() -> bool:
    """Return whether pages in the middle of an arena can be freed. gVisor can only truncate one."""
    with mmap.mmap(-1, mmap.PAGESIZE) as page:
        try:
            page.madvise(mmap.MADV_REMOVE)
        except OSError:
            return False
    return True


class Region:
    """Memory that a descriptor takes to another process: an arena on the host, or a slab on a GPU."""

    def __init__(self, token: bytes, fd: int, size: int, *, shared: bool = False) -> None:
        #: Identifies the region in every process.
        self.token = token
        self.fd = fd
        self.size = size
        #: Whether it holds arrays of `coexist.empty`, whose writes both sides see. Any other region holds copies.
        self.shared = shared
        #: See `freeze`.
        self.is_frozen = False
        #: See `mark_orphaned`.
        self.is_orphaned = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.token.hex()} size={self.size} frozen={self.is_frozen}>"

    @classmethod
    def from_peer(cls, token: bytes, fds: list[int], size: int, metadata: Any) -> Self:
        """Build the receiver's side of a region, taking its descriptors from the front of `fds`."""
        raise NotImplementedError

    @property
    def fds(self) -> list[int]:
        """The descriptors that are sent to the peer."""
        return [self.fd]

    @property
    def metadata(self) -> Any:
        """What else `from_peer` needs."""
        return self.shared

    def base_address(self) -> int:
        """Return the region's address in this process."""
        raise NotImplementedError

    def extend_to(self, stop: int) -> bool:
        """Make room for a block that ends at this offset. Return False if that cannot be done just now."""
        return True

    def free_pages(self, start: int, stop: int) -> bool:
        """Free the pages between these offsets, in every process. Return False if that may work only later."""
        return True

    def freeze(self) -> None:
        """Never reuse or free a block of this region again.

        It may be read by a process that will never say when it has finished, such as a forked child.
        """
        self.is_frozen = True

    def mark_orphaned(self) -> None:
        """Record that this received region has outlived its connection."""
        self.is_orphaned = True

    def prepare_for_fork(self) -> None:
        """Keep the region's arrays from changing under either side of the fork that is about to happen."""

    def synchronize(self) -> None:
        """Wait for queued work that may still read released blocks, before they are returned to the sender."""


class Arena(Region):
    """A region of host memory, which stays mapped as long as this object lives. A page takes memory once written.

    Where holes cannot be punched, the file ends with the highest block that has been allocated, and either side frees
    memory by truncating it.
    """

    def __init__(self, token: bytes, fd: int, size: int, *, shared: bool) -> None:
        """Map the file, and take ownership of `fd`."""
        # Module globals may be gone when `__del__` runs.
        self._libc = linux.libc()
        self._close = os.close
        super().__init__(token, fd, size, shared=shared)
        self._address = 0  # For `__del__`, if mapping fails.
        #: In a receiver of copies, an untouched private mapping of the same file, for `prepare_for_fork`.
        self._private_address = 0
        self._address = self._map(mmap.MAP_SHARED)

    @classmethod
    def create(cls, size: int, *, shared: bool) -> Self:
        """Create a new arena for this process to allocate blocks in."""
        try:
            fd = linux.anonymous_file("coexist")
        except OSError as error:
            raise TransferError(f"Cannot create shared memory: {error.strerror}. Check `ulimit -n`.") from None
        arena = cls(os.urandom(8), fd, size, shared=shared)
        try:
            os.ftruncate(fd, size)
            if not can_punch_holes():
                os.ftruncate(fd, 0)
        except OSError as error:
            raise TransferError(f"Cannot size shared memory: {error.strerror}. Check `ulimit -f`.") from None
        return arena

    @classmethod
    def from_peer(cls, token: bytes, fds: list[int], size: int, metadata: Any) -> Self:
        arena = cls(token, fds.pop(0), size, shared=metadata)
        if not arena.shared:
            arena._map_privately()
            if can_punch_holes():  # Copies are never passed on in place, so only truncating needs the descriptor.
                arena._close_descriptor()
        return arena

    def base_address(self) -> int:
        return self._address

    def extend_to(self, stop: int) -> bool:
        return can_punch_holes() or self._resize(lambda length: max(length, stop))

    def free_pages(self, start: int, stop: int) -> bool:
        if start >= stop or self.is_frozen:
            return True
        if can_punch_holes():
            self._libc.madvise(self._address + start, stop - start, mmap.MADV_REMOVE)
        elif self.fd >= 0:  # Truncating frees these pages only if nothing lies above them.
            return self._resize(lambda length: min(length, start) if length <= stop else None)
        return True

    def mark_orphaned(self) -> None:
        super().mark_orphaned()
        self._close_descriptor()  # The sender may be filling a block, and truncating the file would kill it.

    def prepare_for_fork(self) -> None:
        self.freeze()
        # One atomic step makes received copies copy-on-write, as ordinary memory is across a fork.
        if self._private_address:
            moved = self._libc.mremap(self._private_address, self.size, self.size, _MREMAP_REPLACE, self._address)
            if moved != _MAP_FAILED:
                self._private_address = 0

    def _resize(self, choose_length: Callable[[int], int | None]) -> bool:
        """Give the file the length that `choose_length` picks from its present one.

        Return False if it picks None, or if the peer is resizing the file.
        """
        import fcntl

        try:
            fcntl.lockf(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Never waited for: the peer may have been stopped.
        except (BlockingIOError, PermissionError):
            return False
        try:
            length = os.fstat(self.fd).st_size
            new_length = choose_length(length)
            if new_length is None:
                return False
            if new_length != length:
                os.ftruncate(self.fd, new_length)
            return True
        finally:
            fcntl.lockf(self.fd, fcntl.LOCK_UN)

    def _map(self, flags: int) -> int:
        address: int = self._libc.mmap(None, self.size, mmap.PROT_READ | mmap.PROT_WRITE, flags, self.fd, 0)
        if address == _MAP_FAILED:
            raise TransferError(
                f"Cannot map {self.size:,} bytes of shared memory: {os.strerror(ctypes.get_errno())}. "
                "Send it in parts, or check `ulimit -v` and vm.max_map_count."
            )
        return address

    def _map_privately(self) -> None:
        self._private_address = self._map(mmap.MAP_PRIVATE | _MAP_NORESERVE)

    def _close_descriptor(self) -> None:
        if self.fd >= 0:
            self._close(self.fd)
            self.fd = -1

    def __del__(self) -> None:
        for address in (self._address, self._private_address):
            if address:
                self._libc.munmap(address, self.size)
        self._close_descriptor()


class Block:
    """Whole pages of a region. A block is the base of every array over them, so it is released with the last view."""

    __slots__ = ("__weakref__", "_on_release", "arena", "filled", "lease", "offset", "size")

    def __init__(
        self,
        arena: Region,
        offset: int,
        size: int,
        filled: int,
        on_release: Callable[["Block"], None],
        lease: tuple[object, int] | None = None,
    ) -> None:
        """`on_release` runs on whichever thread drops the last view, at any point in its work, so it must not lock."""
        self.arena = arena
        self.offset = offset
        self.size = size
        #: The bytes that were asked for, before rounding up.
        self.filled = filled
        #: For a received block: the `LeaseTable` that tracks it here, and its lease id.
        self.lease = lease
        self._on_release = on_release

    def __repr__(self) -> str:
        return f"<Block offset={self.offset} size={self.size} of {self.arena!r}>"

    @property
    def address(self) -> int:
        """The block's address in this process."""
        return self.arena.base_address() + self.offset

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "typestr": "|u1", "shape": (self.size,), "data": (self.address, False)}

    def view(self, shape: tuple[int, ...], dtype: Any, offset: int = 0, strides: Any = None) -> Array:
        """Return an array over the block, which keeps it alive."""
        return np.ndarray(shape, dtype, np.asarray(self), offset, strides)

    def protect_from_forks(self) -> None:
        """Have forks prepare this block's region. Call this, under `lock`, if users will hold its arrays."""
        _blocks_in_use.add(self)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # By then modules have lost their globals, and the exit frees the memory anyway.
            self._on_release(self)


@lifecycle.hook(Phase.FREEZE_MEMORY)
def _prepare_regions_for_fork() -> None:
    for block in list(_blocks_in_use):
        block.arena.prepare_for_fork()
