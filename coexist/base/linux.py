"""The kernel's means to reach a process's descendants, so that none outlives it."""

import contextlib
import ctypes
import os
import signal

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def adopt_orphans() -> None:
    """Descendants whose parents die become children of this process, even those in a session of their own."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def tie(read_end: int, group: int | None) -> None:
    """Have the kernel kill the group when this pipe's other end closes, or with None no longer. It needs no GIL."""
    import fcntl

    if group is not None:
        fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_end, fcntl.F_SETFL, 0 if group is None else os.O_ASYNC)


def children() -> set[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()
    found = set()
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.add(int(name))
    return found


def dead_child() -> int | None:
    """It is left unreaped, so that its pid cannot come to mean some other group of processes."""
    with contextlib.suppress(ChildProcessError):
        if found := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return found.si_pid
    return None


def signal_main_thread(child: int, number: int) -> None:
    """Sent to the process, it may go to another thread, and leave the main one asleep in its system call."""
    if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):
        tgkill(child, child, number)
    else:  # Before glibc 2.30.
        os.kill(child, number)


def kill_with_group(child: int) -> None:
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(child, signal.SIGKILL)
