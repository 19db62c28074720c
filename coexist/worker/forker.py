"""Makes a fork server's children, and is the first code that runs in each: a worker, a preloader or a spare."""

import contextlib
import functools
import io
import os
import signal
import socket
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

from coexist.base import cuda, lifecycle, linux
from coexist.ipc.sockets import MessageSocket
from coexist.preloading import program
from coexist.preloading.handles import Spare
from coexist.preloading.importing import Preloaded
from coexist.preloading.program import ImportJob, Job
from coexist.protocol import forking
from coexist.protocol.crash_log import DUMP_STACKS
from coexist.protocol.forking import WorkerFds
from coexist.state.interpreters import Interpreter
from coexist.worker import main


class Forker:
    """Starts jobs in children that lead a process group each. Build it after the fork server's imports.

    Args:
        first_environment: The fork server's, from before its imports.
        own_fds: Returns the fork server's plain descriptors, which a child must close.
    """

    def __init__(self, first_environment: Mapping[str, str], own_fds: Callable[[], Iterable[int]]) -> None:
        #: Whether each worker is a new interpreter, since a driver that has started is useless after a fork.
        self.must_exec = cuda.has_started()
        #: The fork server's own, for a worker that needs no preloader.
        self.spare: Spare | None = None
        self._first_environment = first_environment
        self._own_fds = own_fds
        self._pid = os.getpid()
        self._program_name = linux.program_name(self._pid)
        self._preloaded = Preloaded(first_environment)  # Only descendants add to this.

    def start(self, job: Job, fds: Sequence[int], spare: Spare | None, until_reaped: contextlib.ExitStack) -> int:
        """Run a job in the spare or in a fork, and return its pid. Raise `EOFError` if the spare cannot take it."""
        death_pipe, write_end = os.pipe()  # If this process is killed, so is the job's whole group.
        lifecycle.close_in_children(until_reaped.enter_context(io.FileIO(write_end, "w")))
        try:
            fds = [*fds, death_pipe]
            return spare.give_job(job, fds) if spare else self._fork(functools.partial(self._run_job, job, fds))
        finally:
            os.close(death_pipe)

    def take_spare(self) -> Spare | None:
        """Return its spare, if it has one, and forget it."""
        spare, self.spare = self.spare, None
        return spare

    def fork_spare(self) -> None:
        """Fork a spare, unless there is one. If that fails, the next worker is forked on request."""
        if self.spare or self.must_exec:
            return
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            own_end, other_end = socket.socketpair()
            messages = on_failure.enter_context(contextlib.closing(MessageSocket(own_end.detach())))
            with other_end:
                pid = self._fork(functools.partial(program.run_spare, other_end.fileno(), self._run_job))
            self.spare = Spare(pid, messages)
            on_failure.pop_all()

    def drop_spare(self) -> None:
        """Kill its spare, if it has one."""
        if spare := self.take_spare():
            spare.close()

    def _fork(self, run: Callable[[], NoReturn]) -> int:
        """Fork a child that calls `run`, and return its pid."""
        signal.pthread_sigmask(signal.SIG_BLOCK, (DUMP_STACKS, signal.SIGINT))  # Until a worker has its handlers.
        if pid := linux.fork():
            with contextlib.suppress(OSError):  # Both sides set the group, so that neither has to be first.
                os.setpgid(pid, pid)
            return pid
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for fd in self._own_fds():
                os.close(fd)
            run()
        finally:
            os._exit(1)

    def _run_job(self, job: Job, fds: list[int]) -> NoReturn:
        """In a child or a spare, run a worker's program or a preloader's. The last descriptor is the death pipe."""
        try:
            death_pipe = fds.pop()
            os.setpgid(0, 0)
            os.set_inheritable(death_pipe, self.must_exec)
            linux.arm_death_pipe(death_pipe, os.getpid())
            if os.getppid() != self._pid:  # The fork server died before the pipe was armed.
                os._exit(1)
            if isinstance(job, ImportJob):
                program.run(job, fds[0], death_pipe, self._preloaded, self._run_job)
            linux.set_program_name(self._program_name)
            if self.must_exec:
                for fd in fds:
                    os.set_inheritable(fd, True)
                command = forking.worker_command(Interpreter(), WorkerFds(*fds))
                os.execve(command[0], command, self._first_environment)
            main.main(WorkerFds(*fds), self._preloaded, job.known_variables)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
