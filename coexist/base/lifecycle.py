"""The only fork and exit hooks of coexist. Other modules register their work here, under a named phase.

    os.fork()    parent: take each `ForkLock` -> FREEZE_MEMORY -> (fork) -> release those locks
                 child:  RESET_LOCKS -> CLOSE_DESCRIPTORS -> FORGET_PARENT -> release those locks

    exit         FINISH_QUEUES -> INTERRUPT_CALLS -> (Python joins its threads)
                 -> CLOSE_PIPELINES -> CLOSE_RAY -> FINISH_QUEUES -> END_WORKERS -> RELEASE_RESERVATIONS

Hooks of one phase must not depend on each other, since they run in the order of their imports. An exit hook may run
twice.
"""

import atexit
import concurrent.futures.thread  # noqa: F401  # Its exit hook joins threads, and must run after ours.
import contextlib
import enum
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

Hook = Callable[[], None]

_HAS_FORK = hasattr(os, "register_at_fork")  # `import coexist` must work on Windows.


class ForkLock(enum.IntEnum):
    """The locks that are held across a fork. They are taken in this order, here and everywhere else."""

    #: A child forked in the middle of `Popen` would keep its pipe open, and `Popen` would wait for that child.
    FORK_SERVERS = enum.auto()
    #: The child must see the records of arenas and blocks whole.
    SHARED_MEMORY = enum.auto()


class Phase(enum.Enum):
    """A step of a fork or of the exit. The module's diagram gives their order."""

    #: Make received arrays copy-on-write, as ordinary memory is.
    FREEZE_MEMORY = enum.auto()
    #: Free the locks of threads that do not exist in the child.
    RESET_LOCKS = enum.auto()
    #: Close what would hide the parent's death from its peers.
    CLOSE_DESCRIPTORS = enum.auto()
    #: Drop the records of the parent's threads, workers and reservations.
    FORGET_PARENT = enum.auto()

    #: Run the calls that are still queued or, after Ctrl-C, cancel them.
    FINISH_QUEUES = enum.auto()
    #: After Ctrl-C, stop the calls for which other threads are waiting.
    INTERRUPT_CALLS = enum.auto()
    CLOSE_PIPELINES = enum.auto()
    CLOSE_RAY = enum.auto()
    #: End and reap the workers and the fork servers.
    END_WORKERS = enum.auto()
    #: Last, since a reservation must outlast its process.
    RELEASE_RESERVATIONS = enum.auto()


class _Closable(Protocol):
    def close(self) -> None: ...


_hooks: dict[Phase, list[Hook]] = {phase: [] for phase in Phase}
_fork_locks: dict[ForkLock, Any] = {}
_closed_in_children: weakref.WeakSet[_Closable] = weakref.WeakSet()


def hook(phase: Phase) -> Callable[[Hook], Hook]:
    """Return a decorator that registers a function to run in this phase."""

    def register(function: Hook) -> Hook:
        _hooks[phase].append(function)
        return function

    return register


def hold_across_forks(place: ForkLock, lock: "threading.RLock") -> None:
    """Have every fork wait for this lock, so that the child never sees what it guards half changed."""
    _fork_locks[place] = lock
    if _HAS_FORK:  # The lock's own method, since Ctrl-C could cut short a hook that is written in Python.
        os.register_at_fork(after_in_parent=lock.release, after_in_child=lock.release)


def close_in_children(resource: _Closable) -> None:
    """Have a forked child close this. A copy that stayed open would hide the parent's death from its peer."""
    _closed_in_children.add(resource)


def exit_before_ray() -> None:
    """Have the phases that need Ray run before Ray's own exit hook. Call this after importing Ray."""
    atexit.register(_run, Phase.CLOSE_PIPELINES, Phase.CLOSE_RAY)


def fatal_error() -> BaseException | None:
    """Return the exception that has ended the script, if one has. This is for exit hooks.

    A prompt, a notebook and pytest also leave their last exception in `sys`, although the program has gone on.
    """
    entry = getattr(sys, "last_traceback", None)
    has_left_the_stack = entry is not None and entry.tb_frame.f_back is None
    return getattr(sys, "last_value", None) if has_left_the_stack and not hasattr(sys, "ps1") else None


def _run(*phases: Phase) -> None:
    """Run the hooks of these phases in order. One that raises does not stop the rest."""
    hooks = [function for phase in phases for function in _hooks[phase]]
    with contextlib.ExitStack() as stack:
        for function in reversed(hooks):
            stack.callback(function)


def _before_fork() -> None:
    for place in sorted(_fork_locks):
        _fork_locks[place].acquire()
    _run(Phase.FREEZE_MEMORY)


def _after_fork_in_child() -> None:
    _run(Phase.RESET_LOCKS, Phase.CLOSE_DESCRIPTORS, Phase.FORGET_PARENT)


@hook(Phase.CLOSE_DESCRIPTORS)
def _close_descriptors() -> None:
    for resource in list(_closed_in_children):
        resource.close()


def _before_threads_are_joined() -> None:
    _run(Phase.FINISH_QUEUES, Phase.INTERRUPT_CALLS)


def _after_threads_are_joined() -> None:
    # The queues come again, for what those threads have submitted.
    _run(Phase.CLOSE_PIPELINES, Phase.CLOSE_RAY, Phase.FINISH_QUEUES, Phase.END_WORKERS, Phase.RELEASE_RESERVATIONS)


if _HAS_FORK:
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
atexit.register(_after_threads_are_joined)
with contextlib.suppress(RuntimeError):  # A thread has imported this while the interpreter exits.
    threading._register_atexit(_before_threads_are_joined)  # type: ignore[attr-defined]
