"""How a caller starts a fork server, asks it for workers, and learns what became of them.

    caller                                                      fork server
      --- command line, with `ForkServerFds` ------------------->
      --- control socket: `ForkServerConfig` -------------------> imports the frameworks
      --- control socket: a `ForkRequest` for each worker ------> forks it, with its `WorkerFds`
      --- control socket: a `PreloadRequest` -------------------> starts a preloader, and does not answer
      <-- that worker's status socket: `Started` or `StartFailed`
      --- status socket: `Interrupt` or `DumpStacks` -----------> signals it
      --- status socket: end of file ---------------------------> kills it
      <-- status socket: `Exited` ------------------------------- has reaped it

Calls and their results do not pass through the fork server. See `messages` for those.
"""

import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from coexist import registry
from coexist.ipc.sockets import MessageSocket
from coexist.state.interpreters import Interpreter

# Named and not imported, since the caller runs none of it.
_PROGRAM = "coexist.worker.fork_server"


class ForkServerFds(NamedTuple):
    """The descriptors that a fork server inherits."""

    control: int
    #: The read end. If the caller dies during the imports, the kernel kills the fork server. After them, that only
    #: continues one that is stopped, and the caller pings it by writing a byte here, which it must read.
    death_pipe: int
    #: The two files of its crash log.
    stderr_tail: int
    stacks: int


class WorkerFds(NamedTuple):
    """The descriptors that a worker is started with."""

    #: The socket for calls and replies.
    connection: int
    #: The socket on which its threads send the caller the connections for their requests.
    requests: int
    #: The socket on which a worker with no budget gets new caps.
    caps: int
    #: Its `Permits`.
    permits: int
    #: Its imports file.
    imports: int
    #: The caller's own stdout and stderr, to write to directly.
    stdout: int
    stderr: int
    #: The pipes whose contents the caller forwards to its `sys.stdout` and `sys.stderr`.
    stdout_pipe: int
    stderr_pipe: int
    #: The two files of its crash log.
    stderr_tail: int
    stacks: int


class ForkServerConfig(NamedTuple):
    """The first message on the control socket."""

    frameworks: tuple[str, ...]
    #: The fork server exits once it has had no worker for this long.
    idle_seconds: float
    caller_pid: int


class ForkRequest(NamedTuple):
    """Asks for one worker. The answer comes on the status socket."""

    status_fd: int
    worker_fds: WorkerFds
    #: The ledger file of its reservation, if it has one. The fork server keeps that open until the worker is reaped.
    ledger_path: str = ""
    ledger_fd: int | None = None

    def send(self, control: MessageSocket) -> None:
        """Send the request with its descriptors, which stay open here."""
        fds = [self.status_fd, *self.worker_fds]
        if self.ledger_fd is not None:
            fds.append(self.ledger_fd)
        control.send(self.ledger_path, fds)


class PreloadRequest(NamedTuple):
    """Asks for the modules that an imports file names to be imported ahead of any worker."""

    imports_fd: int

    def send(self, control: MessageSocket) -> None:
        """Send the request with its descriptor, which stays open here."""
        control.send(None, [self.imports_fd])


def receive_request(control: MessageSocket) -> ForkRequest | PreloadRequest:
    """Receive a request, whose descriptors the receiver must close."""
    ledger_path, (first_fd, *fds) = control.receive()
    if ledger_path is None:
        return PreloadRequest(first_fd)
    ledger_fd = fds.pop() if ledger_path else None
    return ForkRequest(first_fd, WorkerFds(*fds), ledger_path, ledger_fd)


class Started(NamedTuple):
    """Says that the worker has been forked."""

    pid: int
    #: The modules that it starts with, besides its frameworks.
    preloaded: tuple[str, ...] = ()
    #: The modules that have been left out since the last worker, each with why, and whether that is notable.
    left_out: Sequence[tuple[str, str, bool]] = ()


class StartFailed(NamedTuple):
    """Says that there will be no worker, because an import or the fork failed."""

    #: The import's traceback, or the fork's error.
    reason: str


class Exited(NamedTuple):
    """Says that the worker has been reaped."""

    pid: int
    #: Negative for a signal, as in `subprocess`.
    exit_code: int


class Interrupt(NamedTuple):
    """Asks the fork server to send the worker SIGINT. The crash log says which call that is for."""


class DumpStacks(NamedTuple):
    """Asks the fork server to send the worker `DUMP_STACKS`."""


def fork_server_command(python: Interpreter, fds: ForkServerFds) -> list[str]:
    """Return the command line that starts a fork server."""
    return _command(python, "run_fork_server", fds)


def worker_command(python: Interpreter, fds: WorkerFds) -> list[str]:
    """Return the command line that starts a worker by `exec`, for when a fork alone will not do."""
    return _command(python, "run_worker", fds)


def _command(python: Interpreter, function: str, fds: Sequence[int]) -> list[str]:
    """Return the command that calls the function in a new interpreter, which need not have coexist installed."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    statements = [
        "import sys",
        "sys.path[:] = sys.argv[1:]",
        registry.bootstrap_statement(*python.fallback_packages()),
        f"from {_PROGRAM} import {function}",
        f"{function}(*{list(fds)})",
    ]
    return [python.executable, *flags, "-c", "; ".join(statements), *python.module_path()]
