"""Starts, reuses and stops the caller's fork servers.

There is one for each interpreter, set of frameworks, and values of the environment variables that their imports read.
protocol/forking.py shows the messages, and worker/fork_server.py is the program.
"""

import contextlib
import importlib.util
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from typing import NamedTuple

from coexist import registry
from coexist.base import lifecycle, linux, locks, log, memory, signals
from coexist.base.lifecycle import Phase
from coexist.base.log import logger
from coexist.ipc.sockets import MessageSocket
from coexist.process import import_variables
from coexist.process.output import OutputForwarder
from coexist.protocol import forking
from coexist.protocol.crash_log import DUMP_STACKS
from coexist.protocol.forking import ForkRequest, ForkServerConfig, ForkServerFds, PreloadRequest
from coexist.state.interpreters import Interpreter

IDLE_SECONDS = 600.0
MAX_FORK_SERVERS = 8
# When another starts, those that are kept may have this share of the host memory that is available.
_MEMORY_SHARE = 0.25
#: The variable that caps a script under `coexist run`. Its workers do not get it, since they have their own budgets.
RUN_VARIABLE = "COEXIST_RUN"
#: A fork server that reads nothing for this long is killed. One that is at work may only be slow, and has longer.
WEDGED_SECONDS = 5.0
_WEDGED_SECONDS_AT_WORK = 60.0
_STOP_SECONDS = 2.0

# Prefixes of the variables that Python, the loader, NumPy or the maths libraries read only once.
_START_UP_VARIABLES = (
    *("PYTHON", "LD_", "LANG", "LC_", "TZ", "MALLOC_", "GLIBC_", "NPY_", "NUMPY_", "SCIPY_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "BLIS_", "DNNL_", "ONEDNN_", "CUDA_HOME", "CUDA_PATH"),
)


class ForkServer:
    """The caller's handle on one fork server.

    The constructor starts the process, and does not wait. Requests queue in the socket until the imports are done.
    """

    def __init__(self, frameworks: tuple[str, ...], environment: Mapping[str, str], python: Interpreter) -> None:
        #: What it imports, for messages.
        self.name = " and ".join(frameworks) or "NumPy"
        self.executable = python.executable
        #: The variables that a new worker has, apart from those that the imports set.
        self.environment = {name: value for name, value in environment.items() if name != RUN_VARIABLE}
        #: Whether it has forked a worker, and so has finished its imports.
        self.has_forked = False
        self._crash_report: str | None = None
        with contextlib.ExitStack() as child_ends, contextlib.ExitStack() as own_ends:
            self._control, child_control = MessageSocket.pair()
            own_ends.callback(self._control.close)
            child_ends.callback(child_control.close)

            read_end, write_end = os.pipe()
            child_ends.callback(os.close, read_end)
            self._death_pipe = own_ends.enter_context(open(write_end, "wb", buffering=0))
            lifecycle.close_in_children(self._death_pipe)

            self._forwarder = own_ends.enter_context(contextlib.closing(OutputForwarder(child_ends)))
            fds = ForkServerFds(
                control=child_control.fileno(),
                death_pipe=read_end,
                stderr_tail=self._forwarder.crash_log.stderr_tail_fd,
                stacks=self._forwarder.crash_log.stacks_fd,
            )
            self._process = subprocess.Popen(
                forking.fork_server_command(python, fds),
                stdin=subprocess.DEVNULL,
                stdout=self._forwarder.write_ends["stdout"],
                stderr=self._forwarder.write_ends["stderr"],
                env=self.environment,
                pass_fds=fds,
                start_new_session=True,  # Ctrl-C is for the caller, which decides what to stop.
            )
            linux.arm_death_pipe(read_end, self._process.pid)
            self._tag = linux.tag(self._process.pid)
            own_ends.callback(self._kill)
            self._control.watch_stalls(_take_no_more)
            with contextlib.suppress(EOFError):  # A worker's status socket will tell of its death.
                self._control.send(ForkServerConfig(frameworks, IDLE_SECONDS, os.getpid()))
            threading.Thread(target=self._clean_up_if_killed, name="coexist-fork-server", daemon=True).start()
            self._resources = own_ends.pop_all()

    def __repr__(self) -> str:
        return f"<ForkServer for {self.name}, pid {self.pid}>"

    @property
    def pid(self) -> int:
        """The fork server's own pid."""
        return self._process.pid

    @property
    def exit_code(self) -> int | None:
        """Its exit code, once it has been reaped."""
        return self._process.returncode

    def send_request(self, request: ForkRequest | PreloadRequest) -> None:
        """Send the request. Raise `EOFError` if the fork server takes no more."""
        if self.has_forked and linux.is_stopped(self.pid):
            self._ping()  # Which continues it, so that it goes on serving its workers.
            raise EOFError
        request.send(self._control)

    def mark_forked(self) -> None:
        """Record that it has forked a worker."""
        self.has_forked = True

    def wait_for(self, answer: MessageSocket, timeout: float) -> bool:
        """Wait for a message that needs this fork server to act, and return whether it came in time.

        A fork server that is stopped is continued. One that is wedged is killed, and `answer` then has end of file.
        """
        # Both are counted in slices, since a clock would also count a time for which this process was suspended.
        waited = silent_seconds = 0.0
        while not answer.wait(seconds := min(timeout - waited, signals.SLICE_SECONDS)):
            waited += seconds
            silent_seconds = 0 if self._ping() else silent_seconds + seconds
            if waited >= timeout:
                return False
            if silent_seconds > (_WEDGED_SECONDS_AT_WORK if linux.is_at_work(self.pid) else WEDGED_SECONDS):
                logger.warning("Killing the fork server for %s and its workers, since it does not answer.", self.name)
                self._kill()
                answer.shutdown(socket.SHUT_RDWR)
        return True

    def drain_output(self) -> None:
        """Wait until what it has printed so far has been forwarded."""
        self._forwarder.drain()

    def wait_for_crash_report(self) -> str:
        """Wait a moment for a dying fork server to exit, and return its stack and the end of its stderr."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=1)
        with _lock:
            return self._read_crash_log()

    def kill_hung_import(self) -> str:
        """Kill a fork server whose import hangs, and return the crash report that shows where."""
        with _lock:
            if self._process.poll() is None:
                self._process.send_signal(DUMP_STACKS)
                deadline = time.monotonic() + 1
                while not self._forwarder.crash_log.has_stacks() and time.monotonic() < deadline:
                    time.sleep(0.01)
                time.sleep(0.05)  # The stacks are written piece by piece.
                linux.kill_with_group(self.pid)
                logger.debug("Killed fork server %d, because importing %s took too long.", self.pid, self.name)
        return self.wait_for_crash_report()

    def retire(self) -> None:
        """Tell it that no more requests will come. It exits once its workers have."""
        self._control.close()

    def stop(self, deadline: float) -> None:
        """Give a retired fork server until the deadline to exit, then kill it. Reap it either way."""
        if self.has_forked:  # It is listening, and has its workers' descendants to end.
            self._ping()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(deadline - time.monotonic())
        self._kill()
        self.close_if_exited()

    def close_if_exited(self) -> bool:
        """Close its pipes and files if it has exited, and return whether it has."""
        if self._process.poll() is None:
            return False
        self._read_crash_log()  # A worker's handle may yet ask for the report.
        self._resources.close()
        logger.debug("Fork server %d has ended, with exit code %s.", self.pid, self.exit_code)
        return True

    def disown(self) -> None:
        """In a forked child, keep `Popen` from waiting for a process that is not this one's child."""
        self._process.returncode = 0

    @signals.deferred
    def _ping(self) -> bool:
        """Return whether it has read the last ping, and send the next. During its imports none is due."""
        with _lock:
            if self._process.poll() is not None:
                return True
            if linux.is_stopped(self.pid):
                _retire_stopped(self)
                self._process.send_signal(signal.SIGCONT)
            if not self.has_forked:
                return True
            has_read = not linux.unread_bytes(self._death_pipe.fileno())
            if has_read:
                linux.write_without_sigpipe(self._death_pipe.fileno(), b".")
            return has_read

    def _kill(self) -> None:
        """Kill it if it still runs, and reap it. Unless it has exited by itself, kill its descendants too."""
        if self._process.poll() is None:
            linux.kill_with_group(self.pid)
            with contextlib.suppress(subprocess.TimeoutExpired):  # It is stuck in the kernel.
                self._process.wait(_STOP_SECONDS)
        if self._process.returncode != 0:
            self._kill_descendants()

    def _clean_up_if_killed(self) -> None:
        """Wait for the server to end, and kill its descendants if it was killed before it could do so itself."""
        with contextlib.suppress(ChildProcessError):  # It has been reaped, after which `_kill` does this.
            ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
            if ended and ended.si_status != 0:
                self._kill_descendants()

    def _kill_descendants(self) -> None:
        with log.ignoring("killing the descendants of a fork server", OSError):
            linux.kill_tagged(self._tag)

    def _read_crash_log(self) -> str:
        if self._crash_report is None:
            self._forwarder.drain()
            self._crash_report = self._forwarder.crash_log.take_report()
        return self._crash_report


class _Key(NamedTuple):
    """All that decides what a fork server's imports do. Workers with equal keys share a fork server."""

    #: The interpreter that was asked for, and the caller's own.
    interpreters: tuple[str | None, str]
    #: Each framework's main module, and the file that the caller finds for it.
    modules: tuple[str, ...]
    files: tuple[str | None, ...]
    #: The names and values of the variables that are read at start-up or by the imports.
    variables: frozenset[tuple[str, str]]


_lock = locks.rlock()
lifecycle.hold_across_forks(lifecycle.ForkLock.FORK_SERVERS, _lock)
_servers: dict[_Key, ForkServer] = {}  # The least recently used comes first.
_retired: list[ForkServer] = []  # These take no more requests, and have not been reaped.


def request_worker(
    frameworks: tuple[str, ...], environment: Mapping[str, str], python: Interpreter, request: ForkRequest
) -> ForkServer:
    """Send the request to a fork server that suits it, which is started if need be, and return that fork server."""
    import_variables.stop_watching()
    return _send(frameworks, environment, python, request)


def request_preload(
    frameworks: tuple[str, ...], environment: Mapping[str, str], python: Interpreter, request: PreloadRequest
) -> None:
    """Like `request_worker`. The variables that the script's imports set from now on do not outdate the fork server."""
    import_variables.start_watching()
    _send(frameworks, environment, python, request)


def _send(
    frameworks: tuple[str, ...],
    environment: Mapping[str, str],
    python: Interpreter,
    request: ForkRequest | PreloadRequest,
) -> ForkServer:
    linux.require_linux()
    key = _key_for(frameworks, environment, python)
    with _lock:
        _retired[:] = [server for server in _retired if not server.close_if_exited()]
        if key in _servers:
            server = _servers[key] = _servers.pop(key)  # It is now the most recently used.
            if _offer(key, request):
                logger.debug("Reusing fork server %d for %s.", server.pid, server.name)
                return server
            reason = "the last one takes no more requests"
        else:
            reason = _why_none_suits(key)

        _make_room()
        server = _servers[key] = ForkServer(frameworks, environment, python)
        _offer(key, request)  # If it has died already, the status socket will tell.
        logger.debug(
            "Started fork server %d for %s in %s, because %s.", server.pid, server.name, server.executable, reason
        )
        return server


def stop_all() -> None:
    """End all fork servers, and so their workers, and reap them."""
    with _lock:
        for key in list(_servers):
            _retire(key, "all fork servers are being stopped")
        deadline = time.monotonic() + _STOP_SECONDS
        while _retired:
            _retired.pop().stop(deadline)


def _make_room() -> None:
    """Retire the least recently used fork servers, until their number and their memory allow another."""
    if len(_servers) >= MAX_FORK_SERVERS:
        _retire(next(iter(_servers)), f"only {MAX_FORK_SERVERS} are kept, and it is the least recently used")
    while (
        _servers
        and sum(linux.private_memory(each.pid) for each in _servers.values()) > memory.available() * _MEMORY_SHARE
    ):
        _retire(next(iter(_servers)), "the host is short of memory, and it is the least recently used")


def _offer(key: _Key, request: ForkRequest | PreloadRequest) -> bool:
    """Send the request to the key's fork server. If that does not take it, retire it and return False."""
    try:
        _servers[key].send_request(request)
    except EOFError:
        _retire(key, "it was idle for too long, failed in an import, is stopped, or has died")
        return False
    except BaseException:  # Half a request may have been sent, and the next would be taken for the rest.
        _retire(key, "a request to it was cut short")
        raise
    return True


def _take_no_more(_seconds: float) -> None:
    """Give up on a control socket that is full, since the wait for it would be under `_lock`."""
    raise EOFError


def _retire_stopped(server: ForkServer) -> None:
    for key in [key for key, each in _servers.items() if each is server]:
        _retire(key, "it was stopped")


def _retire(key: _Key, reason: str) -> None:
    if server := _servers.pop(key, None):
        server.retire()
        _retired.append(server)
        logger.debug("Retired fork server %d for %s, because %s.", server.pid, server.name, reason)


def _key_for(frameworks: tuple[str, ...], environment: Mapping[str, str], python: Interpreter) -> _Key:
    adapters = [registry.adapter_for(name) for name in sorted(frameworks)]
    prefixes = _START_UP_VARIABLES + tuple(prefix for adapter in adapters for prefix in adapter.import_variables)
    modules = tuple(adapter.modules[0] for adapter in adapters)
    variables = import_variables.without_imports(environment, modules)
    return _Key(
        interpreters=(python.python, sys.executable),
        modules=modules,
        files=tuple(map(_package_file, modules)),
        variables=frozenset((name, value) for name, value in variables.items() if name.startswith(prefixes)),
    )


def _package_file(module: str) -> str | None:
    """Return the file of the module's top-level package, without importing it."""
    package = module.partition(".")[0]
    if imported := sys.modules.get(package):
        return getattr(imported, "__file__", None)
    spec = importlib.util.find_spec(package)
    return spec.origin if spec else None


def _why_none_suits(key: _Key) -> str:
    """Say, for the log, how the key differs from the last one used for the same frameworks."""
    similar = [other for other in _servers if other.modules == key.modules]
    if not similar:
        return "there is none for these frameworks"
    last = similar[-1]
    if last.interpreters != key.interpreters:
        return "the last one runs in another interpreter"
    if last.files != key.files:
        return "the last one imported them from other files"
    names = sorted({name for name, _value in last.variables ^ key.variables})
    return f"the last one differs in {', '.join(names)}"


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parents_servers() -> None:
    for server in (*_servers.values(), *_retired):
        server.disown()
    _servers.clear()
    _retired.clear()
