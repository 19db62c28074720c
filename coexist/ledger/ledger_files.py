"""The host's ledger: a folder with a locked file for each reservation. The lock dies with its holders.

Any user can write here. So no link is followed, nothing is waited for without a limit, and what is read is only bytes.
"""

import contextlib
import errno
import os
import stat
import struct
import time
from collections.abc import Iterator
from typing import NamedTuple

from coexist.base import lifecycle

DEFAULT_FOLDER = "/tmp/coexist"  # Not TMPDIR, which differs between users.
#: Every file is padded to this, so that an update replaces all of it in one write.
RECORD_BYTES = 4096

_SUFFIX, _DRAFT = ".entry", ".draft"
_FLOCK = struct.Struct("hhqqi4x")


class Unusable(Exception):
    """Its arguments are what is wrong, and the fix."""

    def __str__(self) -> str:
        return " ".join(self.args)


class Found(NamedTuple):
    name: str
    data: bytes
    uid: int
    #: Seconds since it was last touched.
    age: float


def folder() -> str:
    return os.path.abspath(os.path.expanduser(os.environ.get("COEXIST_STATE_DIR") or DEFAULT_FOLDER))


class LedgerFile:
    """One of this program's files."""

    def __init__(self, data: bytes) -> None:
        import fcntl

        self.name = os.urandom(12).hex() + _SUFFIX
        self.path = os.path.join(folder(), self.name)
        draft = self.name + _DRAFT  # Under its real name it is always locked and whole.
        with _opened(create=True) as place, _failing_as_unusable(), contextlib.ExitStack() as on_failure:
            fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC, 0o644, dir_fd=place)
            self.file = on_failure.enter_context(open(fd, "r+b", 0))
            on_failure.callback(os.unlink, draft, dir_fd=place)
            os.fchmod(fd, 0o644)  # Whatever the umask. A write lock needs write access, so only its owner can hold one.
            fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
            self.write(data)
            os.rename(draft, self.name, src_dir_fd=place, dst_dir_fd=place)
            on_failure.pop_all()
        lifecycle.close_in_children(self.file)

    def write(self, data: bytes) -> None:
        os.pwrite(self.file.fileno(), data.ljust(RECORD_BYTES), 0)

    def remove(self) -> None:
        if not self.file.closed:  # As it is in a forked child, whose parent still holds it.
            with contextlib.suppress(OSError):
                os.unlink(self.path)
            self.file.close()


def scan() -> list[Found]:
    """The live files. Those whose holders have died are removed, if this user may."""
    found: dict[int, Found] = {}
    with contextlib.suppress(Unusable), _opened(create=False) as place:
        for name in os.listdir(place):
            if name.endswith((_SUFFIX, _DRAFT)):
                with contextlib.suppress(OSError):
                    found.update(_read(name, place))
    return list(found.values())


def remove_if_ended(path: str) -> None:
    with contextlib.suppress(OSError):
        _read(path, None)


def check() -> None:
    LedgerFile(b"").remove()


@contextlib.contextmanager
def turn(seconds: float = 1.0) -> Iterator[None]:
    """Spares programs from colliding. It is no more than that, since its holder may have been stopped."""
    import fcntl

    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(Unusable, OSError):
            place, deadline = cleanup.enter_context(_opened(create=True)), time.monotonic() + seconds
            cleanup.callback(fcntl.flock, place, fcntl.LOCK_UN)  # A forked child would keep it past the close.
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(place, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.002)
        yield


def _read(name: str, place: int | None) -> dict[int, Found]:
    """By inode, so that a hard link does not count twice."""
    import fcntl

    with contextlib.ExitStack() as cleanup:
        fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY | os.O_CLOEXEC, dir_fd=place)
        cleanup.callback(os.close, fd)
        facts = os.fstat(fd)
        if not stat.S_ISREG(facts.st_mode):
            return {}
        age, is_draft = time.time() - facts.st_mtime, name.endswith(_DRAFT)
        answer = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, 0, 0, 0))
        if _FLOCK.unpack(answer)[0] == fcntl.F_UNLCK:
            if not is_draft or age > 60:  # A new draft is about to be locked.
                os.unlink(name, dir_fd=place)
            return {}
        reads = [os.pread(fd, RECORD_BYTES, 0) for _ in range(2)]
        data = reads[0] if reads[0] == reads[1] else os.pread(fd, RECORD_BYTES, 0)  # It was being updated.
        return {} if is_draft else {facts.st_ino: Found(name, data, facts.st_uid, age)}


@contextlib.contextmanager
def _opened(create: bool) -> Iterator[int]:
    path = folder()
    with _failing_as_unusable():
        is_new = create and _make(path)
        place = _open_folder(path)
    try:
        # Sticky, as /tmp is: everyone may add a file, and nobody may remove another's.
        if is_new or (path == DEFAULT_FOLDER and os.fstat(place).st_uid == os.geteuid()):
            with contextlib.suppress(OSError):
                os.fchmod(place, 0o1777)
        yield place
    finally:
        os.close(place)


def _make(path: str) -> bool:
    with contextlib.suppress(FileExistsError):
        os.makedirs(path, 0o700)
        return True
    return False


def _open_folder(path: str) -> int:
    if not os.access(path, os.R_OK) and time.time() - os.lstat(path).st_ctime < 1:
        time.sleep(0.2)  # Another user has just made it, and is about to open it up.
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW | os.O_CLOEXEC)


@contextlib.contextmanager
def _failing_as_unusable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        why = "it is a link, or no folder" if error.errno in (errno.ELOOP, errno.ENOTDIR) else error.strerror
        raise Unusable(
            f"The host's ledger in {folder()} cannot be used ({why}), so other programs do not see this one's "
            "reservations.",
            "Make that a folder with mode 1777, or set COEXIST_STATE_DIR for every user.",
        ) from None
