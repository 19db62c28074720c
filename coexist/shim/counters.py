"""The counters of one budget: shared memory that the shim in each process of a tree maps.

    owner: `Counters` -- caps --> a memfd <-- each process's use, the peak, refusals -- shim/cap/counters.c

The shim opens it by a path in /proc, so there is no file to clean up, and no other user can reach it.
"""

import contextlib
import ctypes
import io
import mmap
import os
import struct
from collections.abc import Iterable, Mapping
from ctypes import c_char, c_ubyte, c_uint64
from typing import NamedTuple

from coexist.base import lifecycle, linux, locks
from coexist.base.finalisers import NativelyFinalised
from coexist.base.text import printable

#: Stands for no limit.
UNLIMITED = 1 << 62

_MAX_ROWS = 32  # One for each GPU of the budget, and one for all others. A ledger entry has room for fewer.
_FORMAT = b"coexist cap 1"
_MAX_SLOTS = 1024
_MAP_FAILED = ctypes.c_void_p(-1).value
# C's `struct flock`: type, whence, start, length and pid.
_FLOCK = struct.Struct("hhqqi4x")


class _Row(ctypes.Structure):
    """One GPU's limits and peak, in bytes."""

    _fields_ = [
        ("uuid", c_ubyte * 16),
        ("total", c_uint64),
        ("cap", c_uint64),
        ("margin", c_uint64),
        ("peak", c_uint64),
    ]


class _Layout(ctypes.Structure):
    """`struct counters`. After any change to it, change `_FORMAT`."""

    _fields_ = [
        ("format", c_char * 16),
        ("margin_pattern", c_char * 128),
        ("refused_library", c_char * 64),
        ("refusals", c_uint64),
        ("refused_row", c_uint64),
        ("refused_bytes", c_uint64),
        ("used_at_refusal", c_uint64),
        ("slot_count", c_uint64),  # No later slot has ever had an owner.
        ("gpu_count", c_uint64),
        ("rows", _Row * _MAX_ROWS),
        ("slots", c_uint64 * _MAX_ROWS * _MAX_SLOTS),  # What each process uses, by row.
        ("pids", c_uint64 * _MAX_SLOTS),
    ]


class Limit(NamedTuple):
    """What the shim allows on one GPU, in bytes."""

    cap: int
    #: The size that it reports for the GPU. Frameworks keep that figure, so it does not follow the cap.
    total: int = UNLIMITED
    #: How far past the cap the libraries that match `margin_pattern` may go.
    margin: int = 0


class Refusal(NamedTuple):
    """A request that the shim has refused."""

    #: The file name of the library or program that made it.
    library: str
    #: Empty for a GPU that has no limit of its own.
    uuid: str
    size: int
    #: The bytes that the tree had in use there.
    used: int


class Counters(NativelyFinalised):
    """Creates the counters, and reads them. Once they are closed, their last figures can still be read.

    Args:
        limits: By each GPU's UUID.
        cap_elsewhere: The cap on any other GPU.
        margin_pattern: A shell pattern for the file names of the libraries that may use the margin.
    """

    def __init__(self, limits: Mapping[str, Limit], *, cap_elsewhere: int = 0, margin_pattern: str = "") -> None:
        self._uuids = list(limits)
        self._lock = locks.lock()
        size = ctypes.sizeof(_Layout)
        self._file = io.FileIO(linux.anonymous_file("coexist-counters"), "r+")
        lifecycle.close_in_children(self._file)
        self._file.truncate(size)
        # Python's `mmap` would keep a descriptor of its own.
        address = linux.libc().mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, self.fd, 0)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self.set_finaliser((linux.libc().munmap, address, size))
        self._shared = shared = _Layout.from_address(address)

        shared.margin_pattern = margin_pattern.encode()
        shared.gpu_count = len(limits)
        for row, (uuid, limit) in enumerate(limits.items()):
            shared.rows[row] = _Row((c_ubyte * 16)(*_uuid_bytes(uuid)), limit.total, limit.cap, limit.margin)
        shared.rows[len(limits)] = _Row(total=UNLIMITED, cap=cap_elsewhere)
        shared.format = _FORMAT

    @property
    def fd(self) -> int:
        """The memfd, for `path_of` here or in a process that it is sent to."""
        return self._file.fileno()

    @property
    def refusals(self) -> int:
        """How many requests have been refused."""
        return int(self._shared.refusals)

    def last_refusal(self) -> Refusal:
        """Return the latest refusal. There must have been one."""
        shared = self._shared
        uuid = self._uuids[shared.refused_row] if shared.refused_row < len(self._uuids) else ""
        library = printable(shared.refused_library.decode(errors="replace"))
        return Refusal(library, uuid, shared.refused_bytes, shared.used_at_refusal)

    def cap(self, uuid: str) -> int:
        """Return the present cap on the GPU."""
        return int(self._shared.rows[self._uuids.index(uuid)].cap)

    def set_cap(self, uuid: str, cap: int) -> None:
        """Change the cap, with effect from the next request. A lower one frees nothing."""
        self._shared.rows[self._uuids.index(uuid)].cap = cap

    def peaks(self) -> dict[str, int]:
        """Return the most bytes that the tree has had in use on each GPU, by UUID."""
        return {uuid: self._shared.rows[row].peak for row, uuid in enumerate(self._uuids)}

    def used(self) -> dict[str, int]:
        """Return the bytes that the tree's live processes have in use on each GPU, by UUID."""
        slots = self._shared.slots[: self._shared.slot_count]
        self.pids()  # It clears the slots of dead processes.
        return {uuid: sum(slot[row] for slot in slots) for row, uuid in enumerate(self._uuids)}

    def pids(self) -> set[int]:
        """Return the tree's live processes that have used the driver. This clears the slots of the dead."""
        shared = self._shared
        with self._lock, contextlib.suppress(ValueError, OSError):  # They have been closed.
            return {shared.pids[slot] for slot in range(shared.slot_count) if not self._clear_if_dead(slot)} - {0}
        return set()

    def close(self) -> None:
        """Close the memfd. A finaliser may call this."""
        self._file.close()

    def _clear_if_dead(self, slot: int) -> bool:
        import fcntl

        with contextlib.suppress(BlockingIOError):  # Its owner has the lock.
            fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, slot, 1, 0))
            try:
                self._shared.slots[slot][:] = [0] * _MAX_ROWS
                self._shared.pids[slot] = 0
            finally:
                fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_UNLCK, 0, slot, 1, 0))
            return True
        return False


def path_of(fd: int) -> str:
    """Return the path by which this user's other processes can open a descriptor of this one."""
    return f"/proc/{os.readlink('/proc/self')}/fd/{fd}"


def is_owned_by(path: str, pid: int) -> bool:
    """Return whether `path_of` made the path in that process."""
    return path.startswith(f"/proc/{pid}/")


def reported_total(uuid: str, paths: Iterable[str]) -> int:
    """Return the size that a shim with these counters reports for the GPU, if the GPU is no smaller."""
    totals = [UNLIMITED]
    for path in paths:
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:  # The shim passes over those too.
            stored = _Layout.from_buffer_copy(file.read(ctypes.sizeof(_Layout)))
            if stored.format == _FORMAT:
                totals += [row.total for row in stored.rows if bytes(row.uuid) == _uuid_bytes(uuid)]
    return min(totals)


def _uuid_bytes(uuid: str) -> bytes:
    """Convert a text such as "GPU-12ab..." or "MIG-12ab..." to what the driver gives."""
    return bytes.fromhex(uuid.partition("-")[2].replace("-", ""))
