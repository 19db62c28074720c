"""What coexist needs of Linux itself: anonymous files, facts from /proc, and control of descendants."""

import contextlib
import ctypes
import functools
import os
import re
import signal
import sys
import warnings
from typing import NamedTuple

from coexist.base.text import printable
from coexist.errors import ConfigError

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC = 1
_MAX_ANCESTORS = 100
# A tag is kept in this limit, which has had no effect since Linux 2.4. Unlike a variable, it survives any `exec`.
_RLIMIT_LOCKS = 10
_LOWEST_TAG = 1 << 60


def require_linux() -> None:
    """Raise `ConfigError` on any other system."""
    if sys.platform != "linux":
        raise ConfigError(f"coexist needs Linux, and this is {sys.platform}. On Windows, use WSL2.")


@functools.cache
def libc() -> ctypes.CDLL:
    """Return the C library, with the signatures of its calls for mappings declared."""
    library = ctypes.CDLL(None, use_errno=True)
    pointer = ctypes.c_void_p
    size = ctypes.c_size_t
    integer = ctypes.c_int
    library.mmap.argtypes = [pointer, size, integer, integer, integer, ctypes.c_long]
    library.mmap.restype = pointer
    library.mremap.argtypes = [pointer, size, size, integer, pointer]
    library.mremap.restype = pointer
    library.munmap.argtypes = [pointer, size]
    library.madvise.argtypes = [pointer, size, integer]
    return library


def anonymous_file(name: str) -> int:
    """Create a file in memory, and return its descriptor. Conda's builds of Python lack `os.memfd_create`."""
    fd: int = libc().memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


# Facts about processes. Any process may end at any moment, so its absence is an answer and no error.


def parent_of(pid: int) -> int:
    """Return the pid of the process's parent, or 0 if it has none or has gone."""
    return _stat(pid).parent


def is_stopped(pid: int) -> bool:
    """Return whether the process has been stopped by a signal, as by Ctrl-Z. A debugger's stop does not count."""
    return _stat(pid).state == "T"


def is_at_work(pid: int) -> bool:
    """Return whether the process's main thread runs, or waits for a core, a disk or a driver."""
    return _stat(pid).state in ("R", "D")


class _Stat(NamedTuple):
    state: str = ""
    parent: int = 0


def _stat(pid: int) -> _Stat:
    with contextlib.suppress(OSError, ValueError), open(f"/proc/{pid}/stat", "rb") as file:
        state, parent = file.read().rpartition(b")")[2].split()[:2]
        return _Stat(state.decode(), int(parent))
    return _Stat()


def group_of(pid: int) -> int:
    """Return the pid that leads the process's group, or 0 if the process has gone."""
    with contextlib.suppress(OSError):
        return os.getpgid(pid)
    return 0


def lineage(pid: int) -> tuple[int, ...]:
    """Return the process, its parent, and so on up."""
    found: list[int] = []
    while pid and len(found) < _MAX_ANCESTORS:
        found.append(pid)
        pid = parent_of(pid)
    return tuple(found)


def owner_uid(pid: int) -> int | None:
    """Return the user that the process runs as, or None if it has gone."""
    with contextlib.suppress(OSError):
        return os.stat(f"/proc/{pid}").st_uid
    return None


def program_name(pid: int) -> str:
    """Return the name of the process's program, safe to print, or "" if there is no such process."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", errors="replace") as file:
        return printable(file.read().removesuffix("\n")) or "?"
    return ""


def set_program_name(name: str) -> None:
    """Set the name under which `ps` lists this process. Only its first 15 bytes are kept."""
    libc().prctl(_PR_SET_NAME, os.fsencode(name))


def private_memory(pid: int) -> int:
    """Return the bytes that the process has resident or swapped out, less mapped files and shared memory."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as lines:
        return sum(int(line.split()[1]) << 10 for line in lines if line.startswith((b"RssAnon", b"VmSwap")))
    return 0


def fork() -> int:
    """Fork with no warning, in a process whose only other threads are idle pools."""
    with warnings.catch_warnings(action="ignore"):
        return os.fork()


def thread_count() -> int:
    """Return how many threads this process has, native ones included."""
    return len(os.listdir("/proc/self/task"))


def loaded_libraries() -> set[str]:
    """Return the paths of the shared libraries that this process has loaded."""
    with open("/proc/self/maps", errors="surrogateescape") as lines:
        return {line[line.index("/") :].rstrip("\n") for line in lines if ".so" in line and "/" in line}


def shared_mappings() -> set[str]:
    """Return the addresses of the writable memory that this process would share with a fork."""
    with open("/proc/self/maps", errors="surrogateescape") as lines:
        return {address for address, mode, *_ in map(str.split, lines) if mode[1] == "w" and mode[3] == "s"}


def pid_namespace() -> int:
    """Return the number of this process's pid namespace, or 0 if that is hidden."""
    with contextlib.suppress(OSError):
        return os.stat("/proc/self/ns/pid").st_ino
    return 0


def pending_signals(pid: int) -> set[int]:
    """Return the signals that were sent to the process, and that wait because it blocks them."""
    mask = 0
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status") as lines:
        mask = sum(int(line.split()[1], 16) for line in lines if line.startswith("ShdPnd"))
    return {bit + 1 for bit in range(mask.bit_length()) if mask >> bit & 1}


class Mount(NamedTuple):
    """The folder `source` of the file system on `device`, which appears at the path `target`."""

    device: str
    source: str
    target: str


def mounts(process: str) -> list[Mount]:
    """Return the mounts that a process sees, oldest first, or none if they are hidden. Give a pid, or "self"."""
    found = []
    with contextlib.suppress(OSError), open(f"/proc/{process}/mountinfo", errors="surrogateescape") as lines:
        for line in lines:
            _, _, device, source, target = line.split(" ")[:5]
            found.append(Mount(device, _unescape_octal(source), _unescape_octal(target)))
    return found


def _unescape_octal(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


# Descendants, none of which may outlive this process.


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends."""
    libc().prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def adopt_orphans() -> None:
    """Become the parent of descendants whose own parents die, even of those in a session of their own."""
    libc().prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def arm_death_pipe(read_end: int, group: int) -> None:
    """Have the kernel kill the process group when the pipe's other end closes. That needs no GIL."""
    import fcntl

    fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
    fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)


def continue_on_pipe_event(read_end: int) -> None:
    """Have the kernel only continue this process, if it is stopped, when the pipe is written to or closed."""
    import fcntl

    fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGCONT)
    fcntl.fcntl(read_end, fcntl.F_SETOWN, os.getpid())


def unread_bytes(pipe: int) -> int:
    """Return how many bytes are in the pipe, given either end."""
    import fcntl
    import termios

    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


def write_without_sigpipe(pipe: int, data: bytes) -> None:
    """Write to a pipe, unless its reader has gone. That sends no SIGPIPE, which the script may have left fatal."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    try:
        os.write(pipe, data)
    except BrokenPipeError:
        signal.sigtimedwait([signal.SIGPIPE], 0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def tag(pid: int) -> int:
    """Give the process a new tag, which its descendants inherit and keep even once it has died. Return the tag."""
    import resource

    number = _LOWEST_TAG | int.from_bytes(os.urandom(7))
    with contextlib.suppress(OSError, ValueError):  # It has gone, or the host has set this limit.
        resource.prlimit(pid, _RLIMIT_LOCKS, (number, resource.RLIM_INFINITY))
    return number


def tag_of(pid: int) -> int | None:
    """Return the process's tag, or None if it has none, has gone, or is another user's."""
    import resource

    with contextlib.suppress(OSError):
        number, _ = resource.prlimit(pid, _RLIMIT_LOCKS)
        return number if number >= _LOWEST_TAG else None
    return None


def kill_tagged(number: int) -> None:
    """Send SIGKILL to every process that has this tag, and to any that they fork meanwhile."""
    killed: set[int] = set()
    while found := {pid for pid in _all_pids() - killed if tag_of(pid) == number}:
        for pid in found:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        killed |= found


def _all_pids() -> set[int]:
    return set(map(int, filter(str.isdigit, os.listdir("/proc"))))


def children() -> set[int]:
    """Return the pids of this process's children, dead ones too."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # There are none, which spares the walk through /proc.
        return set()
    if thread_count() == 1:  # Each thread has a list of its own, in the kernels that keep one.
        with contextlib.suppress(OSError), open(f"/proc/self/task/{os.getpid()}/children") as listed:
            return set(map(int, listed.read().split()))
    return {pid for pid in _all_pids() if parent_of(pid) == os.getpid()}


def dead_child() -> int | None:
    """Return a child that has ended. It is left unreaped, so that its pid cannot come to mean another group."""
    with contextlib.suppress(ChildProcessError):
        if found := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return found.si_pid
    return None


def signal_main_thread(child: int, number: int) -> None:
    """Signal the child's main thread. A signal for the process may go to another, and leave that one asleep."""
    if tgkill := getattr(libc(), "tgkill", None):
        tgkill(child, child, number)
    else:  # Before glibc 2.30.
        os.kill(child, number)


def kill_with_group(child: int) -> None:
    """Send SIGKILL to the child, and to the process group that it leads."""
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(child, signal.SIGKILL)
