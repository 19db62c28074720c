"""A fork server's handles on a preloader and on a spare. `program` shows their messages."""

import contextlib
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from coexist.base import linux
from coexist.ipc.sockets import MessageSocket
from coexist.preloading.effects import Effects
from coexist.preloading.program import ImportJob, Job
from coexist.protocol.imports import Surroundings
from coexist.state import python_state

# After these, it is taken to hang.
_IMPORT_SECONDS = 300.0
_SPARE_SECONDS = 5.0


class Spare(NamedTuple):
    """A child of the fork server that waits for a job, so that the job need not wait for a fork."""

    pid: int
    socket: MessageSocket

    def give_job(self, job: Job, fds: Sequence[int]) -> int:
        """Have it run the job, and return its pid. If it cannot, kill it and raise `EOFError`."""
        self.socket.watch_stalls(_give_up)
        try:
            if linux.is_stopped(self.pid):
                raise EOFError
            self.socket.send(job, fds)
        except (EOFError, OSError):
            self.close()
            raise EOFError from None
        self.socket.close()
        return self.pid

    def close(self) -> None:
        """Kill it. It must not have been reaped yet."""
        linux.kill_with_group(self.pid)
        self.socket.close()


class Preloader:
    """One preloader. If it has failed or has gone, the methods that use it raise `EOFError` or `OSError`."""

    def __init__(
        self,
        job: ImportJob,
        parent: "Preloader | None",
        pid: int,
        socket: MessageSocket,
        death_pipe: contextlib.ExitStack,
    ) -> None:
        """`parent` is the one that it was forked from. Closing `death_pipe` kills it."""
        #: Those that it imports itself, and those with its parent's before them.
        self.own_modules = job.modules
        self.modules: tuple[str, ...] = (parent.modules if parent else ()) + job.modules
        #: Those of `modules`, of which it lacks its own until it is ready.
        self.effects: list[Effects] = list(parent.effects) if parent else []
        #: The one that it is importing, or has imported last.
        self.current_module = job.modules[0]
        self.start_time = time.monotonic()
        self.is_ready = False
        self.pid = pid
        self.socket = socket
        #: None while it is importing or forking.
        self.spare: Spare | None = None
        #: The bytes that its imports have taken, once it is ready.
        self.size = 0
        self._parents_size = linux.private_memory(parent.pid if parent else os.getpid())
        self._surroundings = job.imports.surroundings
        self._spare_socket: MessageSocket | None = None
        self._death_pipe = death_pipe
        self._deadline = self.start_time + _IMPORT_SECONDS
        socket.watch_stalls(_give_up)

    @property
    def pids(self) -> list[int]:
        """Its own, and its spare's."""
        return [self.pid, self.spare.pid] if self.spare else [self.pid]

    @property
    def is_forking(self) -> bool:
        """Whether a spare is on its way, which may already be a child of the fork server."""
        return self.is_ready and self.spare is None

    def is_overdue(self) -> bool:
        """Return whether it has taken too long over its imports, or over a spare."""
        return self.spare is None and time.monotonic() > self._deadline

    def receive(self) -> Effects | None:
        """Read its next message. If that says that a module has a problem, return the module's effects."""
        message, _fds = self.socket.receive()
        if self.is_ready:
            os.waitid(os.P_PID, message, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # This raises unless it was adopted.
            assert self._spare_socket is not None
            self.spare = Spare(message, self._spare_socket)
            return None
        if isinstance(message, str):
            self.current_module = message
            return None
        found: list[Effects] = message
        if found[-1].problem:
            return found[-1]
        self.effects += found
        self.is_ready = True
        self.size = linux.private_memory(self.pid) - self._parents_size
        self._ask_for_spare()
        return None

    def take_spare(self) -> Spare:
        """Return its spare, which it must have, and ask for the next."""
        spare = self.spare
        assert spare is not None
        self.spare = self._spare_socket = None
        self._deadline = 0.0  # If the next cannot be asked for, it is overdue at once.
        with contextlib.suppress(EOFError, OSError):
            self._ask_for_spare()
        return spare

    def suits(self, surroundings: Surroundings) -> bool:
        """Return whether its imports would have done the same there, as far as is known yet."""
        ours = self._surroundings
        if ours[1:] != surroundings[1:]:
            return False
        changes = python_state.environment_changes(ours.environment, surroundings.environment)
        for each in self.effects:  # The script may have made the same imports meanwhile.
            changes = {
                name: value for name, value in changes.items() if (name, value) not in each.variables_set.items()
            }
        return not any(each.may_have_read(variable) for each in self.effects for variable in changes)

    def is_outdated(self) -> bool:
        """Return whether a file has changed under its imports."""
        return any(each.is_outdated() for each in self.effects)

    def close(self) -> None:
        """Kill it and its spare. Neither may have been reaped yet."""
        linux.kill_with_group(self.pid)
        if self.spare:
            self.spare.close()
        self._death_pipe.close()
        self.socket.close()
        if self._spare_socket:
            self._spare_socket.close()

    def _ask_for_spare(self) -> None:
        self._spare_socket, spares_end = MessageSocket.pair()
        with contextlib.closing(spares_end):
            self.socket.send(None, [spares_end.fileno()])
        self._deadline = time.monotonic() + _SPARE_SECONDS


def _give_up(seconds: float) -> None:
    """End a wait for the rest of a message, since the fork server must go on answering its caller."""
    if seconds >= 1:
        raise EOFError
