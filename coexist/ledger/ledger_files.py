"""The ledger's folder, with a locked file for each entry. The lock ends with the last process that has the file open.

    program -- creates, locks and writes --> <random>.entry <-- reads, or removes if unlocked -- any other program
    fork server -- shares the lock until it has reaped the worker

Any user can write here. So no link is followed, nothing is waited for without a limit, and what is read is only bytes.
"""

import contextlib
import errno
import io
import os
import stat
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple, Self

from coexist.base import lifecycle, log

DEFAULT_FOLDER = "/tmp/coexist"  # Not TMPDIR, which differs between users.
#: Every file is padded to this, so that an update replaces all of it in one write.
FILE_BYTES = 4096

_ENTRY_SUFFIX = ".entry"
_DRAFT_SUFFIX = ".draft"
# An unlocked draft that is younger than this is about to be locked.
_DRAFT_SECONDS = 60
# Cleaners of /tmp delete what has not changed for days.
_TOUCH_SECONDS = 600
_LOCK_POLL_SECONDS = 0.002
# C's `struct flock`: type, whence, start, length and pid.
_FLOCK = struct.Struct("hhqqi4x")


class Unusable(Exception):
    """The ledger's folder cannot be used. The arguments are the problem and the fix."""

    def __str__(self) -> str:
        return " ".join(self.args)


class ScannedFile(NamedTuple):
    """A live file of any program, as it was read."""

    name: str
    data: bytes
    uid: int
    inode: int
    #: Seconds since it was last written.
    age: float


def folder() -> str:
    """Return the path of the ledger's folder."""
    return os.path.abspath(os.path.expanduser(os.environ.get("COEXIST_STATE_DIR") or DEFAULT_FOLDER))


class LedgerFile:
    """A file of this program's, which is locked for as long as any process has it open."""

    def __init__(self, path: str, fd: int) -> None:
        """Take ownership of a descriptor of the locked file."""
        self.path = path
        self.name = os.path.basename(path)
        #: It is what other processes are given, and is kept up to date even once it has been deleted.
        self.file = io.FileIO(fd, "r+")
        self._replacement: LedgerFile | None = None
        lifecycle.close_in_children(self.file)

    @classmethod
    def create(cls, data: bytes, path: str = "") -> Self:
        """Create a file with these contents, by default under a new name, or raise `Unusable`."""
        import fcntl

        path = path or os.path.join(folder(), os.urandom(12).hex() + _ENTRY_SUFFIX)
        # Under its real name it is always locked and whole. `tempfile` would go by path, and so follow a link.
        draft = os.urandom(12).hex() + _DRAFT_SUFFIX
        parent, name = os.path.split(path)
        with _opened_folder(parent, create=True) as folder_fd, _failing_as_unusable(), contextlib.ExitStack() as undo:
            fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC, 0o644, dir_fd=folder_fd)
            created = cls(path, fd)
            undo.callback(created.file.close)
            undo.callback(os.unlink, draft, dir_fd=folder_fd)
            os.fchmod(fd, 0o644)  # Whatever the umask. A write lock needs write access, so only its owner can hold one.
            fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _whole_file(fcntl.F_WRLCK))
            created.write(data)
            os.replace(draft, name, src_dir_fd=folder_fd, dst_dir_fd=folder_fd)
            undo.pop_all()
        return created

    def __repr__(self) -> str:
        return f"<LedgerFile {self.path}{', closed' if self.file.closed else ''}>"

    def write(self, data: bytes) -> None:
        """Replace the file's contents."""
        os.pwrite(self.file.fileno(), data.ljust(FILE_BYTES), 0)
        if replacement := self._replacement:
            replacement.write(data)

    def restore(self) -> None:
        """Put a copy in the file's place if it has been deleted, and otherwise keep it too young for a cleaner.

        One thread may call this while others write to the file or end it. After a failure, call it again later.
        """
        with contextlib.suppress(OSError, ValueError, Unusable):
            current = (self._replacement or self).file.fileno()
            status = os.fstat(current)
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(status, os.lstat(self.path)):
                    if time.time() - status.st_mtime > _TOUCH_SECONDS:
                        os.utime(current)
                    return
            self._close_replacement()
            self._replacement = replacement = self.create(self._read(), self.path)
            replacement.write(self._read())  # In case it was updated meanwhile.
        if self.file.closed:  # It has ended meanwhile.
            self._close_replacement()

    def remove(self) -> None:
        """End the entry now. A finaliser may call this."""
        if not self.file.closed:  # It is closed in a forked child, whose parent still holds it.
            self.file.close()
            with contextlib.suppress(OSError):
                os.unlink(self.path)
            self._close_replacement()

    def close(self) -> None:
        """Give up this process's lock. The entry ends unless another process still has the file open."""
        if not self.file.closed:
            self.file.close()
            self._close_replacement()
            remove_if_ended(self.path)

    def _read(self) -> bytes:
        return os.pread(self.file.fileno(), FILE_BYTES, 0)

    def _close_replacement(self) -> None:
        if replacement := self._replacement:
            self._replacement = None
            replacement.close()


def scan() -> list[ScannedFile]:
    """Return the live files. Those whose processes have died are removed, if this user may."""
    by_inode: dict[int, ScannedFile] = {}  # So that a hard link does not count twice.
    with contextlib.suppress(Unusable), _opened_folder(folder(), create=False) as folder_fd:
        for name in os.listdir(folder_fd):
            if name.endswith((_ENTRY_SUFFIX, _DRAFT_SUFFIX)):
                try:
                    if file := _read_or_remove(name, folder_fd):
                        by_inode[file.inode] = file
                except OSError as error:  # It has gone, is a link, or is another user's to remove.
                    _raise_if_out_of_descriptors(error)
    return list(by_inode.values())


def remove_if_ended(path: str) -> None:
    """Remove the file if no process has it locked."""
    with contextlib.suppress(OSError):
        _read_or_remove(path, folder_fd=None)


def check() -> None:
    """Raise `Unusable` unless this process can add a file."""
    LedgerFile.create(b"").remove()


@contextlib.contextmanager
def folder_lock(timeout: float = 1.0) -> Iterator[None]:
    """Lock the folder if that is possible within `timeout`, and go on either way.

    This only makes collisions rare. Nothing may depend on it, since the program that has it may have been suspended.
    """
    import fcntl

    with contextlib.ExitStack() as cleanup:
        with log.ignoring("locking the ledger's folder", Unusable, OSError):
            folder_fd = cleanup.enter_context(_opened_folder(folder(), create=True))
            cleanup.callback(fcntl.flock, folder_fd, fcntl.LOCK_UN)  # A forked child would keep it past the close.
            deadline = time.monotonic() + timeout
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(folder_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(_LOCK_POLL_SECONDS)
        yield


def _read_or_remove(name: str, folder_fd: int | None) -> ScannedFile | None:
    """Return the file if it is a live entry, and remove it if it has ended."""
    fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY | os.O_CLOEXEC, dir_fd=folder_fd)
    try:
        status = os.fstat(fd)
        if not stat.S_ISREG(status.st_mode):
            return None
        age = time.time() - status.st_mtime
        is_draft = name.endswith(_DRAFT_SUFFIX)
        if not _is_locked(fd):
            if not is_draft or age > _DRAFT_SECONDS:
                os.unlink(name, dir_fd=folder_fd)
            return None
        if is_draft:
            return None
        data = os.pread(fd, FILE_BYTES, 0)
        if data != os.pread(fd, FILE_BYTES, 0):  # It was being updated.
            data = os.pread(fd, FILE_BYTES, 0)
        return ScannedFile(name, data, uid=status.st_uid, inode=status.st_ino, age=age)
    finally:
        os.close(fd)


def _is_locked(fd: int) -> bool:
    import fcntl

    conflicting_type: int = _FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _whole_file(fcntl.F_RDLCK)))[0]
    return conflicting_type != fcntl.F_UNLCK


def _whole_file(lock_type: int) -> bytes:
    """Return the `struct flock` for a lock of this type on a whole file."""
    return _FLOCK.pack(lock_type, 0, 0, 0, 0)


@contextlib.contextmanager
def _opened_folder(path: str, *, create: bool) -> Iterator[int]:
    """Give a descriptor of the ledger's folder, or raise `Unusable`."""
    with _failing_as_unusable():
        is_new = create and _make_folder(path)
        folder_fd = _open_folder(path)
    try:
        # Sticky, as /tmp is: everyone may add a file, and nobody may remove another's.
        if is_new or (path == DEFAULT_FOLDER and os.fstat(folder_fd).st_uid == os.geteuid()):
            with log.ignoring("opening the ledger's folder to all users", OSError):
                os.fchmod(folder_fd, 0o1777)
        yield folder_fd
    finally:
        os.close(folder_fd)


def _make_folder(path: str) -> bool:
    """Create the folder, and return whether it is new."""
    with contextlib.suppress(FileExistsError):
        os.makedirs(path, 0o700)
        return True
    return False


def _open_folder(path: str) -> int:
    if not os.access(path, os.R_OK) and time.time() - os.lstat(path).st_ctime < 1:
        time.sleep(0.2)  # Another user has just made it, and is about to change its mode.
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC)


def _raise_if_out_of_descriptors(error: OSError) -> None:
    """Raise the error if it says nothing about the ledger. A plan without the entries would promise too much."""
    if error.errno in (errno.EMFILE, errno.ENFILE):
        raise error


@contextlib.contextmanager
def _failing_as_unusable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        _raise_if_out_of_descriptors(error)
        why = "it is a link, or no folder" if error.errno in (errno.ELOOP, errno.ENOTDIR) else error.strerror
        raise Unusable(
            f"The host's ledger in {folder()} cannot be used ({why}), so other programs do not see this one's "
            "reservations.",
            "Make that a folder with mode 1777, or set COEXIST_STATE_DIR for every user.",
        ) from None
