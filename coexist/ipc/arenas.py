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
import weakref
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from coexist.adapter import Array
from coexist.base import lifecycle, linux, locks
from coexist.base.finalisers import NativeCall, NativelyFinalised
from coexist.base.lifecycle import Phase
from coexist.errors import TransferError

_MAP_NORESERVE = 0x4000
_MREMAP_REPLACE = 3  # MREMAP_MAYMOVE | MREMAP_FIXED
_MAP_FAILED = ctypes.c_void_p(-1).value

#: Guards this process's bookkeeping of arenas and blocks. Finalisers never take it.
lock = locks.rlock()
lifecycle.hold_across_forks(lifecycle.ForkLock.SHARED_MEMORY, lock)

_blocks_in_use: set[weakref.ref["Block"]] = set()  # The callback of a `WeakSet` is written in Python.


@functools.cache
def can_punch_holes() -> bool:
    """Return whether pages in the middle of an arena can be freed. gVisor can only truncate one."""
    with mmap.mmap(-1, mmap.PAGESIZE) as page:
        try:
            page.madvise(mmap.MADV_REMOVE)
        except OSError:
            return False
    return True


class Region(NativelyFinalised):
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

    def calls_to_free_pages(self, start: int, stop: int) -> list[NativeCall]:
        """Return what a finaliser calls in place of `free_pages`, once this region is orphaned."""
        return []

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
        super().__init__(token, fd, size, shared=shared)
        self._libc = linux.libc()
        #: What the finalisers of blocks pass to `madvise`. It frees nothing once the arena is frozen or unmapped.
        self._advice = ctypes.c_int(mmap.MADV_REMOVE)
        self._address = 0
        #: In a receiver of copies, an untouched private mapping of the same file, for `prepare_for_fork`.
        self._private_address = 0
        try:
            self._address = self._map(mmap.MAP_SHARED)
        finally:
            self._update_finaliser()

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
            arena._set_private_address(arena._map(mmap.MAP_PRIVATE | _MAP_NORESERVE))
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

    def calls_to_free_pages(self, start: int, stop: int) -> list[NativeCall]:
        return [(self._libc.madvise, self._address + start, stop - start, self._advice)] if can_punch_holes() else []

    def freeze(self) -> None:
        self._advice.value = mmap.MADV_NORMAL
        super().freeze()

    def mark_orphaned(self) -> None:
        super().mark_orphaned()
        self._close_descriptor()  # The sender may be filling a block, and truncating the file would kill it.

    def prepare_for_fork(self) -> None:
        self.freeze()
        # One atomic step makes received copies copy-on-write, as ordinary memory is across a fork.
        if address := self._private_address:
            self._set_private_address(0)  # First, since the address is then free for any other mapping.
            if self._libc.mremap(address, self.size, self.size, _MREMAP_REPLACE, self._address) == _MAP_FAILED:
                self._set_private_address(address)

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

    def _set_private_address(self, address: int) -> None:
        self._private_address = address
        self._update_finaliser()

    def _close_descriptor(self) -> None:
        if (fd := self.fd) >= 0:
            self.fd = -1
            self._update_finaliser()
            os.close(fd)

    def _update_finaliser(self) -> None:
        # In a reference cycle, its blocks' finalisers may run later and pass it to the trimmer. So first freeze it.
        calls: list[NativeCall] = [
            (setattr, self._advice, "value", mmap.MADV_NORMAL),
            (vars(self).update, {"fd": -1, "is_frozen": True}),
        ]
        calls += [(self._libc.munmap, each, self.size) for each in (self._address, self._private_address) if each]
        if self.fd >= 0:
            calls.append((os.close, self.fd))
        self.set_finaliser(*calls)


class Block(NativelyFinalised):
    """Whole pages of a region. A block is the base of every array over them, so it is released with the last view."""

    __slots__ = ("__weakref__", "arena", "filled", "lease", "offset", "size")

    def __init__(
        self, arena: Region, offset: int, size: int, filled: int, lease: tuple[object, int] | None = None
    ) -> None:
        """Make a block with no finaliser. The one that its owner sets may run on any thread, and must not lock."""
        self.arena = arena
        self.offset = offset
        self.size = size
        #: The bytes that were asked for, before rounding up.
        self.filled = filled
        #: For a received block: the `LeaseTable` that tracks it here, and its lease id.
        self.lease = lease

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

    def protect_from_forks(self) -> weakref.ref["Block"]:
        """Have forks prepare this block's region, and return a weak reference to the block.

        Call this, under `lock`, if users will hold its arrays.
        """
        reference: weakref.ref[Block] = weakref.ref(self, _blocks_in_use.discard)
        _blocks_in_use.add(reference)
        return reference


@lifecycle.hook(Phase.FREEZE_MEMORY)
def _prepare_regions_for_fork() -> None:
    for reference in _blocks_in_use.copy():
        if block := reference():
            block.arena.prepare_for_fork()
