"""The caller's handle on one worker process."""

import contextlib
import contextvars
import signal
import socket
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from coexist.base import lifecycle, linux, locks, signals
from coexist.base.lifecycle import Phase
from coexist.errors import ConfigError, WorkerDied
from coexist.ipc import sockets
from coexist.ipc.connection import Connection, Message, Payload
from coexist.ipc.sockets import MessageSocket
from coexist.ledger import ledger_files
from coexist.process import fork_servers, output
from coexist.process.output import OutputForwarder
from coexist.state.interpreters import Interpreter

#: How long a worker may take over its threads and exit handlers before it is killed.
EXIT_SECONDS = 10.0
_NAP_MILLISECONDS = int(signals.SLICE_SECONDS * 1000)

_processes: weakref.WeakSet["WorkerProcess"] = weakref.WeakSet()

#: Raises `TimeoutError`, or returns the seconds until it should be asked again.
Watch = Callable[[], float]


class Timeouts(NamedTuple):
    """In seconds."""

    startup: float
    #: Between the interrupt and the kill.
    grace: float


class WorkerProcess:
    """One worker process. One thread at a time uses it, but any may `interrupt`, `update_caps` or `kill`."""

    def __init__(
        self,
        frameworks: tuple[str, ...],
        environment: Mapping[str, str],
        python: Interpreter,
        timeouts: Timeouts,
        reservation: ledger_files.LedgerFile | None,
    ) -> None:
        """The template shares the reservation, so that it lasts until the process has been reaped."""
        self.pid: int | None = None
        self.exit_code: int | None = None
        self.ended = False
        #: Whether it died before it read its last request, which another process can therefore take.
        self.died_idle = False
        #: Whether it was killed while it was exiting in good order.
        self.exit_timed_out = False
        self._timeouts = timeouts
        self._killed = self._is_busy = self._has_had_channels = False
        self._calls = self._interrupted_call = 0
        self._last_words = ""
        self._ending, self._closing = locks.lock(), locks.lock()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            wires, fds = [], []
            for _ in ("status", "link", "caps"):
                near, far = MessageSocket.pair()
                wires.append(ours.enter_context(contextlib.closing(near)))
                fds.append(theirs.enter_context(contextlib.closing(far)).fileno())
            self._forwarder = ours.enter_context(contextlib.closing(OutputForwarder(theirs)))
            fds += [*output.own_descriptors(theirs), *self._forwarder.far_fds]
            self.fork_server = fork_servers.request_worker(frameworks, environment, python, fds, reservation)
            ours.pop_all()
        self._status, self._link, self._caps = wires[0], Connection(wires[1]), wires[2]
        self._poll, self._status_fd = sockets.SpinPoller([self._link.socket, self._status]).wait, self._status.fileno()
        self.streams = output.OwnStreams()
        _processes.add(self)

    def wait_until_started(self) -> int:
        if self.pid is None:
            if not signals.allow_sigint(self._status.wait, self._timeouts.startup):
                words = self.fork_server.abandon()
                raise TimeoutError(
                    f"Importing {self.fork_server.name} {startup_timeout_text(self._timeouts.startup)}{words}"
                )
            self.fork_server.forwarder.drain()
            try:
                news = self._status.receive()[0]
            except EOFError:
                code, words = (None, "") if self._killed else self.fork_server.last_words()
                raise WorkerDied(
                    f"The process that imports {self.fork_server.name} {_describe_exit(code)}.{words}"
                ) from None
            if isinstance(news, str):
                raise ConfigError(
                    f"A worker for {self.fork_server.name} cannot start in {self.fork_server.python}:\n{news}"
                )
            self.pid, self.fork_server.has_forked = news, True
        if self._killed:
            raise WorkerDied("The worker was stopped as it started.")
        return self.pid

    def has_died(self) -> bool:
        return self.ended or (self.pid is not None and self._status.wait(0))

    def exchange(
        self,
        note: object,
        payloads: Sequence[Payload],
        wires: Sequence[MessageSocket],
        label: str,
        watch: Watch | None,
        context: contextvars.Context,
    ) -> Message:
        """Send a request and receive its answer. The wires go along, and are closed here.

        If the wait is cut short, the call is interrupted. After any exception, either the process is ready for
        another call, or it has been reaped.
        """
        self._forwarder.context = context
        is_ready = False
        try:
            if self.pid is None or self._killed:
                self.wait_until_started()
            if self._calls and self._interrupted_call == self._calls:
                self._forwarder.crash_log.take_stacks()  # They must not pass for those of a later crash.
            if wires:
                self._has_had_channels = True
            self._calls += 1
            self._is_busy = True
            # The parcels are kept, since another process may need them.
            self._link.send(note, payloads, [each.fileno() for each in wires] if wires else (), keep=True)
            for each in wires:
                each.close()
            try:
                while not (ready := signals.allow_sigint(self._poll, _nap(watch) if watch else _NAP_MILLISECONDS)):
                    pass
                if ready[0][0] == self._status_fd:  # A child that native code forked may keep the link open.
                    raise EOFError
            except EOFError:
                raise
            except BaseException as error:
                is_ready = self._stop_call()
                stacks = self._forwarder.crash_log.take_stacks()
                if isinstance(error, TimeoutError):
                    error.args = (f"{error}{stacks}",)
                raise
            answer = self._link.receive()
            is_ready = True
            return answer
        except EOFError:
            self.died_idle = not (self._killed or wires) and self._forwarder.crash_log.call_begun() < self._calls
            self.end(0.5)  # Its socket closes a moment before it has an exit code.
            raise WorkerDied(
                f"The worker (pid {self.pid}) {_describe_exit(self.exit_code)} while running {label}.{self._last_words}"
            ) from None
        finally:
            self._is_busy = False
            if is_ready:
                self._forwarder.drain()
            else:
                self.end(0)

    def interrupt(self) -> None:
        """Raise `KeyboardInterrupt` in the present call, once. Does not wait."""
        if self.pid is None:
            self.kill()
        with self._closing, contextlib.suppress(EOFError):
            if self._is_busy and not self.ended and self._interrupted_call != self._calls:
                self._interrupted_call = self._calls
                self._forwarder.crash_log.ask_to_stop(self._calls)
                self._status.send("interrupt")

    def update_caps(self, caps: tuple[int, ...]) -> bool:
        """Whether they were sent. Does not wait."""
        with self._closing, contextlib.suppress(EOFError):
            if not self.ended and self._caps.has_room():
                self._caps.send(caps)
                return True
        return False

    def kill(self) -> None:
        """Does not wait."""
        self._killed = True  # First, so that a pid that is arriving now leads to no call.
        self._status.shutdown(socket.SHUT_RDWR if self.pid is None else socket.SHUT_WR)

    def end(self, grace: float = EXIT_SECONDS) -> None:
        """Let it exit, kill it after `grace` seconds, and return once it has been reaped."""
        with self._ending:
            if self.ended:
                return
            if self._calls and self._interrupted_call == self._calls:
                grace = min(grace, self._timeouts.grace)
            try:
                self._link.socket.shutdown(socket.SHUT_WR)
                if self.pid is None and self._status.wait(0):
                    with contextlib.suppress(WorkerDied, ConfigError):
                        self.wait_until_started()
                if self.pid is not None:
                    self.exit_timed_out = not self._status.wait(grace) and grace == EXIT_SECONDS
            finally:
                self._reap()

    def host_memory(self) -> int:
        """Resident or swapped out, less mapped files and shared memory."""
        return linux.private_memory(self.pid) if self.pid else 0

    def _stop_call(self) -> bool:
        """Whether the worker answered the interrupt in time."""
        self.interrupt()
        has_answered = signals.allow_sigint(self._link.socket.wait, self._timeouts.grace)
        with contextlib.suppress(EOFError):
            if has_answered:
                self._link.receive()
                return True
        return False

    def _reap(self) -> None:
        was_stopped = self._killed and not self._status.wait(0)
        self.kill()
        if self.pid is not None:
            with contextlib.suppress(EOFError):
                code = self._status.receive()[0]
                self.exit_code = None if was_stopped else code
        if self.exit_code != 0 or self._is_busy:
            self._forwarder.drain()
            self._last_words = self._forwarder.crash_log.take_stacks() + self._forwarder.crash_log.last_lines()
        with self._closing:
            self.ended = True
            self._status.close()
            self._caps.close()
            self._forwarder.close()
            self._link.close(peer_may_hold_blocks=self._has_had_channels)  # It may have passed them on.


def startup_timeout_text(seconds: float) -> str:
    return (
        f"took more than {seconds:g} seconds, and was stopped. If it needs longer, raise `startup` in the config file."
    )


def _nap(watch: Watch) -> float:
    return min(max(0, watch()) * 1000, _NAP_MILLISECONDS)


def _describe_exit(code: int | None) -> str:
    if code is None:
        return "was stopped"
    if code >= 0:
        return f"exited with code {code}"
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return f"was killed by {name}" + (", as when the machine runs out of memory," if name == "SIGKILL" else "")


@lifecycle.hook(Phase.INTERRUPT_CALLS)
def _interrupt_all_after_ctrl_c() -> None:
    """At exit, before Python waits for the threads that are in calls. One that goes on past its grace is killed."""
    for process in list(_processes) if isinstance(lifecycle.fatal_error(), KeyboardInterrupt) else ():
        if process._is_busy:
            process.interrupt()
            timer = threading.Timer(min(process._timeouts.grace, EXIT_SECONDS), process.kill)
            timer.daemon = True
            with contextlib.suppress(RuntimeError):  # From Python 3.12, no thread may start this late.
                timer.start()


@lifecycle.hook(Phase.END_WORKERS)
def _end_all() -> None:
    for process in list(_processes):
        if process._is_busy:  # On a daemon thread, whose work nobody waits for.
            process.kill()
        else:
            process.end()
    fork_servers.stop_all()


@lifecycle.hook(Phase.FORGET_PARENT)
def _disown_all() -> None:
    for process in list(_processes):
        process.ended, process._is_busy = True, False
