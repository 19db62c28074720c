"""The caller's handle on one worker process: it starts the worker, exchanges messages with it, and ends it.

    WorkerProcess <-- status socket --> fork server    the pid and the exit code; interrupts and the kill
                  <== connection =====> worker         calls and replies, and the requests of a call's thread
                  <-- requests socket - worker         a connection for the requests of each other thread
                  <-- caps socket ----> worker         new caps, the shim's descriptors, and "empty your cache"
                  <-- two pipes ------- worker         output

Only the fork server signals a worker. It is the one that reaps it, so no signal goes to a pid that has been reused.
"""

import contextlib
import contextvars
import functools
import os
import signal
import socket
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from coexist.base import lifecycle, linux, locks, signals, waits
from coexist.base.lifecycle import Phase
from coexist.base.log import logger
from coexist.base.waits import Countdown
from coexist.errors import ConfigError, WorkerDied
from coexist.ipc.connection import Connection, Message, Payload
from coexist.ipc.sockets import MessageSocket, SpinPoller
from coexist.ledger.ledger_files import LedgerFile
from coexist.process import fork_servers, output, preloads
from coexist.process.output import OutputForwarder
from coexist.process.requests import RequestServer
from coexist.protocol import imports
from coexist.protocol.forking import DumpStacks, ForkRequest, Interrupt, StartFailed, WorkerFds
from coexist.protocol.imports import Imports
from coexist.protocol.messages import EMPTY_CACHE
from coexist.protocol.permits import NEXT_HAS_BEGUN, Permits
from coexist.protocol.requests import RequestHeader, Serve
from coexist.state.interpreters import Interpreter

#: How long a worker may take over its threads and exit handlers before it is killed.
EXIT_SECONDS = 10.0
# A dying worker's socket closes a moment before it has an exit code.
_DYING_SECONDS = 0.5
# A worker that is about to be killed gets this long to write its stacks.
_DUMP_SECONDS = 0.2
#: How long a killed worker is waited for. One that is stuck in a driver may never go.
REAP_SECONDS = 60.0
_CACHE_SECONDS = 10.0
_CACHE_POLL_SECONDS = 0.005
_SLICE_MILLISECONDS = int(signals.SLICE_SECONDS * 1000)

_processes: weakref.WeakSet["WorkerProcess"] = weakref.WeakSet()


class Timeouts(NamedTuple):
    """How many seconds a worker is given to start, and to stop."""

    startup: float
    #: Between the interrupt and the kill.
    grace: float


class WorkerProcess:
    """One worker process, for one thread at a time. Any may `interrupt`, `update_caps`, `empty_cache` or `kill`."""

    def __init__(
        self,
        frameworks: tuple[str, ...],
        environment: Mapping[str, str],
        python: Interpreter,
        timeouts: Timeouts,
        ledger_file: LedgerFile | None,
        wanted: Imports,
    ) -> None:
        """Ask a fork server for the worker, and do not wait.

        The fork server keeps the ledger file open too, so that the reservation lasts until the worker has been reaped.
        """
        #: None until `wait_until_started` has returned.
        self.pid: int | None = None
        #: None until it has been reaped, and also if the caller killed it.
        self.exit_code: int | None = None
        #: Whether it has been reaped, and this handle closed.
        self.ended = False
        #: Whether it died before it read its last call, which another process can therefore take.
        self.died_idle = False
        #: Whether it was killed because its threads or exit handlers took more than `EXIT_SECONDS`.
        self.exit_timed_out = False
        #: Whether a fork server that had been working died before it forked this worker, which another therefore can.
        self.lost_fork_server = False
        #: For the user, once `wait_until_started` has returned.
        self.warnings: list[str] = []
        #: The payloads of the calls of a batch that have had no `exchange` yet, if it has begun the first of those.
        self.followers: Sequence[Payload] = ()
        self._timeouts = timeouts
        self._countdown: Countdown | None = None  # Of the present exchange.
        self._is_killed = False
        self._is_busy = False
        self._has_had_channels = False
        self._call_number = 0  # Of the latest call. The worker counts them too.
        self._interrupted_call = 0
        self._crash_report = ""
        self._end_lock = locks.rlock()  # Only one thread ends the process.
        self._is_ending = False  # For a signal handler that ends it while its own thread is doing so.
        self._close_lock = locks.lock()  # No socket is closed while another thread sends on it.
        self.streams = signals.allow(output.CallerStreams)  # It flushes, and a full pipe would block that.

        with contextlib.ExitStack() as child_ends, contextlib.ExitStack() as own_ends:
            self._status, status_fd = _socket_pair(own_ends, child_ends)
            connection_socket, connection_fd = _socket_pair(own_ends, child_ends)
            requests_socket, requests_fd = _socket_pair(own_ends, child_ends)
            self._caps_socket, caps_fd = _socket_pair(own_ends, child_ends)
            self._forwarder = own_ends.enter_context(contextlib.closing(OutputForwarder(child_ends)))
            self._crash_log = self._forwarder.crash_log
            self.permits = own_ends.enter_context(contextlib.closing(Permits.create()))
            child_ends.callback(os.close, imports_fd := imports.create_file(wanted))
            fds = WorkerFds(
                connection=connection_fd,
                requests=requests_fd,
                caps=caps_fd,
                permits=self.permits.fd,
                imports=imports_fd,
                stdout=output.fd_or_devnull(1, child_ends),
                stderr=output.fd_or_devnull(2, child_ends),
                stdout_pipe=self._forwarder.write_ends["stdout"],
                stderr_pipe=self._forwarder.write_ends["stderr"],
                stderr_tail=self._crash_log.stderr_tail_fd,
                stacks=self._crash_log.stacks_fd,
            )
            if ledger_file:
                request = ForkRequest(status_fd, fds, ledger_file.path, ledger_file.file.fileno())
            else:
                request = ForkRequest(status_fd, fds)
            self.fork_server = fork_servers.request_worker(frameworks, environment, python, request)
            own_ends.pop_all()
        connection_socket.watch_stalls(self._on_stall)
        self._connection = Connection(connection_socket)
        self._requests = RequestServer(self._connection, requests_socket, self._forwarder)
        self._poll = SpinPoller([connection_socket, self._status]).wait
        self._status_fd = self._status.fileno()
        _processes.add(self)

    def __repr__(self) -> str:
        if self.ended:
            state = "ended"
        elif self.pid is None:
            state = "starting"
        else:
            state = "busy" if self._is_busy else "idle"
        return f"<WorkerProcess pid {self.pid}, {state}>"

    def wait_until_started(self) -> int:
        """Wait until the worker has been forked, and return its pid."""
        if self.pid is None:
            self.pid = self._receive_pid()
            self.fork_server.mark_forked()
            logger.debug("Fork server %d forked worker %d.", self.fork_server.pid, self.pid)
        if self._is_killed:
            raise WorkerDied("The worker was stopped as it started.")
        return self.pid

    def is_stopped(self) -> bool:
        """Return whether a signal has stopped the process."""
        return self.pid is not None and linux.is_stopped(self.pid)

    def has_died(self) -> bool:
        """Return whether the process is known to be gone. Do not wait."""
        return self.ended or (self.pid is not None and self._status.wait(0))

    def serve_requests(self, serve: Serve) -> None:
        """Pass the worker's requests to `serve`. Call this once, before the first `exchange`."""
        self._requests.start(serve)

    def exchange(
        self,
        header: object,
        payloads: Sequence[Payload],
        channel_sockets: Sequence[MessageSocket],
        label: str,
        countdown: Countdown | None,
        context: contextvars.Context,
    ) -> Message:
        """Send a call and return its reply. The channels' sockets are sent too, and are then closed here.

        The call's output is forwarded, and its requests are served, in `context`. If the countdown or Ctrl-C ends the
        wait, the call is interrupted. After any exception, either the process is ready for another call, or it has
        been reaped.

        While it has `followers`, this must be for the first of those, which needs no header and is not sent again.
        """
        self._forwarder.set_context(context)
        is_reusable = False
        try:
            if self.pid is None or self._is_killed:
                self.wait_until_started()
            if self._call_number and self._interrupted_call == self._call_number:
                self._crash_log.take_stacks()  # They must not be mistaken for those of a later crash.
            fds: Sequence[int] = ()
            if channel_sockets:
                self._has_had_channels = True
                fds = [each.fileno() for each in channel_sockets]
            if countdown:
                self._countdown = countdown
                countdown()  # It starts here, so that it covers the sending.
            self._call_number += 1
            self._is_busy = True
            if self.followers:
                assert payloads[0] is self.followers[0], "Another call would get this one's reply."
                payloads = self.followers
            else:
                self._connection.send(header, payloads, fds, keep=True)  # Another process may need the payloads.
            for each in channel_sockets:
                each.close()
            message = None
            while True:
                try:
                    if message:
                        self._requests.serve_for_call(message, countdown, self._is_gone)
                    events = None
                    while not events:
                        milliseconds = _next_slice(countdown) if countdown else _SLICE_MILLISECONDS
                        events = signals.allow(self._poll, milliseconds)
                    if events[0][0] == self._status_fd:
                        raise EOFError  # The worker is dead, but a child that native code forked keeps its socket open.
                except EOFError:
                    raise
                except BaseException as error:
                    is_reusable = self._interrupt_and_wait(payloads)
                    stacks = self._crash_log.take_stacks()
                    if isinstance(error, TimeoutError):
                        error.args = (f"{error}{stacks}",)
                    raise
                message = self._connection.receive()
                if type(message[0]) is not RequestHeader:
                    is_reusable = True
                    self.followers = payloads[1:] if message[0] is NEXT_HAS_BEGUN else ()
                    return (None, *message[1:]) if self.followers else message
        except EOFError:
            can_resend = not (self._is_killed or channel_sockets)
            self.died_idle = can_resend and self._crash_log.last_call_begun() < self._call_number
            self.end(_DYING_SECONDS)
            how = _describe_exit(self.exit_code)
            raise WorkerDied(f"The worker (pid {self.pid}) {how} while running {label}.{self._crash_report}") from None
        finally:
            self._is_busy = False
            self._countdown = None
            if is_reusable:
                self._forwarder.drain()
            else:
                self.end(0)

    def interrupt(self) -> None:
        """Raise `KeyboardInterrupt` in the current call, once, or kill a worker that has not started. Do not wait."""
        if self.pid is None:
            self.kill()
        with self._close_lock, contextlib.suppress(EOFError):
            if not self._is_busy or self.ended or self._interrupted_call == self._call_number:
                return
            self._interrupted_call = self._call_number
            self.permits.revoke()  # A kill may follow, which must not hit a later call.
            self._crash_log.set_call_to_interrupt(self._call_number)
            self._status.send(Interrupt())
        logger.debug("Interrupted the call in worker %s.", self.pid or "(not yet forked)")

    def send_to_shim(self, fds: Sequence[int]) -> None:
        """Send the worker what its shim needs. This must come before any `update_caps`."""
        with contextlib.suppress(EOFError):  # Its first call will tell of its death.
            self._caps_socket.send(None, fds)

    def empty_cache(self) -> None:
        """Have an idle worker give up its cached blocks. Return once it has, has gone, or has taken too long."""
        with contextlib.suppress(EOFError):
            self._take_answers()  # Any that came too late.
            if self._send_if_room(EMPTY_CACHE):
                deadline = time.monotonic() + _CACHE_SECONDS
                while not self._take_answers() and time.monotonic() < deadline:
                    time.sleep(_CACHE_POLL_SECONDS)

    def update_caps(self, caps: tuple[int, ...]) -> bool:
        """Send the worker new caps if that needs no waiting, and return whether they were sent."""
        return self._send_if_room(caps)

    def kill(self) -> None:
        """Have the fork server kill the worker, or not fork it. Do not wait."""
        is_first_time = not self._is_killed
        self._request_kill()
        if is_first_time:
            logger.debug("Killing worker %s.", self.pid or "(not yet forked)")

    def end(self, grace: float = EXIT_SECONDS) -> None:
        """Let the worker exit, kill it after `grace` seconds, and return once it has been reaped."""
        with self._end_lock:
            if self.ended or self._is_ending:
                return
            self._is_ending = True
            if self._call_number and self._interrupted_call == self._call_number:
                grace = min(grace, self._timeouts.grace)
            try:
                self._connection.socket.shutdown(socket.SHUT_WR)
                if self.pid is None and self._status.wait(0):
                    with contextlib.suppress(WorkerDied, ConfigError):  # Then there is no worker to wait for.
                        self.wait_until_started()
                if self.pid is not None:
                    has_exited = signals.allow(self.fork_server.wait_for, self._status, grace)
                    self.exit_timed_out = not has_exited and grace == EXIT_SECONDS
                    if not has_exited:
                        logger.debug("Killing worker %d, which has not exited in %g seconds.", self.pid, grace)
            finally:
                self._reap()

    def end_at_exit(self) -> None:
        """End the worker as the caller exits. A call that is still running is on a daemon thread, so it is killed."""
        if self._is_busy:
            self.kill()
        else:
            self.end()

    def disown(self) -> None:
        """In a forked child, treat the worker as ended, since it is the parent's."""
        self.ended = True
        self._is_busy = False

    def host_memory(self) -> int:
        """Return the bytes that the worker has resident or swapped out, less mapped files and shared memory."""
        return linux.private_memory(self.pid) if self.pid else 0

    def _receive_pid(self) -> int:
        """Wait for the fork server's answer, and return the pid in it or raise the reason why there is none."""
        server = self.fork_server
        if not signals.allow(server.wait_for, self._status, self._timeouts.startup):
            report = server.kill_hung_import()
            raise TimeoutError(f"Importing {server.name} {startup_timeout_text(self._timeouts.startup)}{report}")
        server.drain_output()
        try:
            status, _fds = self._status.receive()
        except EOFError:
            report = ""
            exit_code = None
            if not self._is_killed:
                self.lost_fork_server = server.has_forked
                report = server.wait_for_crash_report()
                exit_code = server.exit_code
            raise WorkerDied(f"The process that imports {server.name} {_describe_exit(exit_code)}.{report}") from None
        if isinstance(status, StartFailed):
            raise ConfigError(f"A worker for {server.name} cannot start in {server.executable}:\n{status.reason}")
        self.warnings = preloads.warnings_for(status.left_out)
        if status.preloaded:
            logger.debug("Worker %d starts with %s preloaded.", status.pid, ", ".join(status.preloaded))
        return int(status.pid)

    def _interrupt_and_wait(self, payloads: Sequence[Payload]) -> bool:
        """Interrupt the call, discard its reply, and return whether that came within the grace period."""
        self.interrupt()
        countdown = self._countdown = waits.countdown(self._timeouts.grace, TimeoutError)
        with contextlib.suppress(EOFError, TimeoutError):
            self._requests.abandon_unanswered()
            while self._wait_before_kill(countdown()):
                message = self._connection.receive()
                if type(message[0]) is not RequestHeader:
                    self.followers = payloads[1:] if message[0] is NEXT_HAS_BEGUN else ()
                    return True
                self._requests.serve_for_call(message, countdown, self._is_gone)  # From a `finally` block, perhaps.
        return False

    def _wait_before_kill(self, seconds: float) -> bool:
        """Wait for a message, and return whether one has come in time.

        Just before the time runs out, ask the worker to dump its stacks, unless its SIGINT handler has done so.
        """
        wait = functools.partial(signals.allow, self.fork_server.wait_for, self._connection.socket)
        if wait(max(0, seconds - _DUMP_SECONDS)):
            return True
        if not self._crash_log.has_stacks():
            self._status.send(DumpStacks())
        return wait(min(seconds, _DUMP_SECONDS))

    def _on_stall(self, seconds: float) -> None:
        """Raise to give up a message in transit. That costs the process, so a timeout or a signal waits for `grace`."""
        if self._is_gone():
            raise EOFError
        is_overdue = seconds >= self._timeouts.grace
        if is_overdue:
            signals.run_pending()
        if self._countdown:  # Read it within `grace` too, or its clock would take the wait for a suspension.
            with contextlib.nullcontext() if is_overdue else contextlib.suppress(TimeoutError):
                self._countdown()

    def _is_gone(self) -> bool:
        return self._is_killed or self.has_died()

    def _request_kill(self) -> None:
        self._is_killed = True  # First, so that a pid that is arriving now leads to no call.
        self.permits.revoke()
        # With no pid there is no exit code to read, and a thread that waits for the pid must be woken.
        self._status.shutdown(socket.SHUT_RDWR if self.pid is None else socket.SHUT_WR)

    def _reap(self) -> None:
        """Kill the worker if it still runs, wait until the fork server has reaped it, and close everything."""
        was_stopped = self._is_killed and not self._status.wait(0)
        self._request_kill()
        try:
            if self.pid is not None:
                exit_code = self._receive_exit_code()
                self.exit_code = None if was_stopped else exit_code
            if self.exit_code != 0 or self._is_busy:
                self._forwarder.drain()
                self._crash_report += self._crash_log.take_report()
        finally:  # Also at a second Ctrl-C.
            self._close()

    def _send_if_room(self, message: object) -> bool:
        with self._close_lock, contextlib.suppress(EOFError):
            if not self.ended and self._caps_socket.has_room():
                self._caps_socket.send(message)
                return True
        return False

    def _take_answers(self) -> int:
        """Read what has come on the caps socket, and return the count. Raise `EOFError` if the worker has gone."""
        count = 0
        with self._close_lock:
            if self.ended:
                raise EOFError
            while self._caps_socket.wait(0):
                self._caps_socket.receive()
                count += 1
        return count

    def _receive_exit_code(self) -> int | None:
        wait = functools.partial(self.fork_server.wait_for, self._status)
        if not (wait(_DYING_SECONDS) or signals.allow(wait, REAP_SECONDS)):  # Usually no signal cuts the reaping short.
            logger.warning("Worker %d was killed but has not ended, as when it is stuck in a driver.", self.pid)
            return None
        try:
            exited, _fds = self._status.receive()
        except EOFError:
            self._crash_report = " Its fork server has died, which ends all of its workers."
            return None
        return int(exited.exit_code)

    def _close(self) -> None:
        with self._close_lock:
            self.ended = True
            self.followers = ()
            self.permits.close()
            self._status.close()
            self._caps_socket.close()
            self._requests.close()
            self._forwarder.close()
            # Through a channel, it may have passed this process's blocks on to another.
            self._connection.close(peer_may_hold_blocks=self._has_had_channels)


def startup_timeout_text(seconds: float) -> str:
    """Return the end of the message for a step of start-up that has timed out. The step's name goes before it."""
    return (
        f"took more than {seconds:g} seconds, and was stopped. If it needs longer, raise `startup` in the config file."
    )


def _socket_pair(own_ends: contextlib.ExitStack, child_ends: contextlib.ExitStack) -> tuple[MessageSocket, int]:
    """Return this process's end of a new socket, and the descriptor of the other. Each stack closes its end."""
    own_end, child_end = MessageSocket.pair()
    own_ends.callback(own_end.close)
    child_ends.callback(child_end.close)
    return own_end, child_end.fileno()


def _next_slice(countdown: Countdown) -> float:
    """Return the milliseconds to wait before checking the countdown again."""
    return min(max(0, countdown()) * 1000, _SLICE_MILLISECONDS)


def _describe_exit(exit_code: int | None) -> str:
    """Say how a process ended, in words that follow its name."""
    if exit_code is None:
        return "was stopped"
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    number = -exit_code
    if number == signal.SIGKILL:
        return "was killed by SIGKILL, as when the machine runs out of memory,"
    if number in list(signal.Signals):
        return f"was killed by {signal.Signals(number).name}"
    return f"was killed by signal {number}"


@lifecycle.hook(Phase.END_WORKERS)
def _end_all() -> None:
    for process in list(_processes):
        process.end_at_exit()
    fork_servers.stop_all()


@lifecycle.hook(Phase.FORGET_PARENT)
def _disown_all() -> None:
    for process in list(_processes):
        process.disown()
