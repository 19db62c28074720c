"""Starts, reuses and stops the caller's fork servers.

There is one for each interpreter, set of frameworks, and values of the environment variables that their imports read.
protocol/forking.py shows the messages, and worker/fork_server.py is the program.
"""

import contextlib
import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import NamedTuple

from coexist import registry
from coexist.base import lifecycle, linux, locks
from coexist.base.lifecycle import Phase
from coexist.base.log import logger
from coexist.ipc.sockets import MessageSocket
from coexist.process.output import OutputForwarder
from coexist.protocol import forking
from coexist.protocol.crash_log import DUMP_STACKS
from coexist.protocol.forking import ForkRequest, ForkServerConfig, ForkServerFds
from coexist.state.interpreters import Interpreter

IDLE_SECONDS = 600.0
MAX_FORK_SERVERS = 8
#: The variable that caps a script under `coexist run`. Its workers do not get it, since they have their own budgets.
RUN_VARIABLE = "COEXIST_RUN"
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
        self._has_forked = False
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
            self._control.send(ForkServerConfig(frameworks, IDLE_SECONDS))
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

    def request_worker(self, request: ForkRequest) -> None:
        """Send the request. Raise `EOFError` if the fork server takes no more."""
        request.send(self._control)

    def mark_forked(self) -> None:
        """Record that it has forked a worker, and so has finished its imports."""
        self._has_forked = True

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
        if self._has_forked:  # It is listening, and has its workers' descendants to end.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(deadline - time.monotonic())
        if self._process.poll() is None:
            linux.kill_with_group(self.pid)
            self._process.wait()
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
    linux.require_linux()
    key = _key_for(frameworks, environment, python)
    with _lock:
        _retired[:] = [server for server in _retired if not server.close_if_exited()]
        if key in _servers:
            server = _servers[key] = _servers.pop(key)  # It is now the most recently used.
            try:
                server.request_worker(request)
            except EOFError:
                _retire(key, "it was idle for too long, failed in an import, or has died")
                reason = "the last one takes no more requests"
            else:
                logger.debug("Reusing fork server %d for %s.", server.pid, server.name)
                return server
        else:
            reason = _why_none_suits(key)

        if len(_servers) >= MAX_FORK_SERVERS:
            _retire(next(iter(_servers)), f"only {MAX_FORK_SERVERS} are kept, and it is the least recently used")
        server = _servers[key] = ForkServer(frameworks, environment, python)
        with contextlib.suppress(EOFError):  # The status socket will tell of its death.
            server.request_worker(request)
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


def _retire(key: _Key, reason: str) -> None:
    server = _servers[key]
    server.retire()
    _retired.append(_servers.pop(key))
    logger.debug("Retired fork server %d for %s, because %s.", server.pid, server.name, reason)


def _key_for(frameworks: tuple[str, ...], environment: Mapping[str, str], python: Interpreter) -> _Key:
    adapters = [registry.adapter_for(name) for name in sorted(frameworks)]
    prefixes = _START_UP_VARIABLES + tuple(prefix for adapter in adapters for prefix in adapter.import_variables)
    modules = tuple(adapter.modules[0] for adapter in adapters)
    return _Key(
        interpreters=(python.python, sys.executable),
        modules=modules,
        files=tuple(map(_package_file, modules)),
        variables=frozenset((name, value) for name, value in environment.items() if name.startswith(prefixes)),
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
