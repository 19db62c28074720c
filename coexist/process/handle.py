"""The caller's handle on one worker process."""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence

from coexist.errors import ConfigError, WorkerDied
from coexist.process import output, templates
from coexist.transport.link import Link, Message, Parcel
from coexist.transport.wire import Wire

#: How long a worker may take over its threads and exit handlers before it is killed.
EXIT_SECONDS = 10.0

_processes: weakref.WeakSet["Process"] = weakref.WeakSet()


class Process:
    """Asks for the process and returns at once. One thread at a time uses it; any thread may `kill` it."""

    def __init__(self, frameworks: tuple[str, ...], environment: Mapping[str, str], python: str | None) -> None:
        self.pid: int | None = None
        self.exit_code: int | None = None
        self.ended = False
        self._killed = self._is_busy = self._has_had_channels = False
        self._ending = threading.Lock()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            wires, fds = [], []
            for _ in ("status", "link"):
                near, far = Wire.pair()
                wires.append(ours.enter_context(contextlib.closing(near)))
                fds.append(theirs.enter_context(contextlib.closing(far)).fileno())
            fds += output.descriptors(theirs)
            self.template = templates.request_worker(frameworks, environment, python, fds)
            ours.pop_all()
        self._status, self._link = wires[0], Link(wires[1])
        _processes.add(self)

    def wait_until_started(self) -> int:
        if self.pid is None:
            try:
                news = self._status.receive()[0]
            except EOFError:
                raise WorkerDied(self._why_no_start()) from None
            if isinstance(news, str):
                names = " and ".join(self.template.frameworks) or "NumPy"
                raise ConfigError(f"A worker for {names} cannot start in {self.template.python}:\n{news}")
            self.pid = news
        if self._killed:
            raise WorkerDied("The worker was stopped as it started.")
        return self.pid

    def has_died(self) -> bool:
        return self.ended or (self.pid is not None and self._status.wait(0))

    def exchange(
        self,
        note: object,
        parcels: Sequence[Parcel],
        wires: Sequence[Wire],
        what: str,
        watch: Callable[[], float] | None,
    ) -> Message:
        """Send a request and receive its answer. If this raises, the process has been reaped.

        The wires go along, and are closed here. `watch` raises, or says how long to wait before asking it again.
        """
        self._is_busy = True
        self._has_had_channels |= bool(wires)
        try:
            self.wait_until_started()
            output.flush()  # What the caller printed first must appear first.
            self._link.send(note, parcels, [wire.fileno() for wire in wires])
            for wire in wires:
                wire.close()
            while watch and not self._link.wire.wait(watch()):
                pass
            return self._link.receive()
        except EOFError:
            self.end(1.0)  # Its socket closes a moment before it has an exit code.
            raise WorkerDied(
                f"The worker (pid {self.pid}) {_describe_exit(self.exit_code)} while running {what}."
            ) from None
        except BaseException:
            self.end(0)
            raise
        finally:
            self._is_busy = False

    def kill(self) -> None:
        """Does not wait."""
        self._killed = True  # First, so that a pid that is arriving now leads to no call.
        self._status.shutdown(socket.SHUT_RDWR if self.pid is None else socket.SHUT_WR)

    def end(self, grace: float = EXIT_SECONDS) -> None:
        """Let it exit, kill it after `grace` seconds, and return once it has been reaped."""
        with self._ending:
            if self.ended:
                return
            try:
                self._link.wire.shutdown(socket.SHUT_WR)
                if self.pid is None and self._status.wait(0):
                    with contextlib.suppress(WorkerDied, ConfigError):
                        self.wait_until_started()
                if self.pid is not None:
                    self._status.wait(grace)
            finally:
                self.kill()
                if self.pid is not None:
                    with contextlib.suppress(EOFError):
                        self.exit_code = self._status.receive()[0]
                self.ended = True
                self._status.close()
                self._link.close(peer_may_hold_blocks=self._has_had_channels)  # It may have passed them on.

    def _why_no_start(self) -> str:
        if not self._killed:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.template.process.wait(1)
        names = " and ".join(self.template.frameworks) or "NumPy"
        return f"The process that imports {names} {_describe_exit(self.template.process.returncode)}."


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "was stopped"
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}" + (", as when the machine runs out of memory," if name == "SIGKILL" else "")


@atexit.register
def _end_all() -> None:
    for process in list(_processes):
        process.end(0 if process._is_busy else EXIT_SECONDS)
    templates.stop_all()


def _disown_all() -> None:
    for process in list(_processes):
        process.ended = True
        process._ending = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
