"""The caller's templates: one for each set of frameworks and of the settings that importing them reads."""

import contextlib
import importlib.util
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

from coexist import registry
from coexist.base import lifecycle, linux, locks
from coexist.base.lifecycle import Phase
from coexist.base.linux import require_linux
from coexist.ipc.sockets import MessageSocket
from coexist.ledger import ledger_files
from coexist.process.output import OutputForwarder
from coexist.protocol.crash_log import SHOW_STACKS
from coexist.state.interpreters import Interpreter
from coexist.worker import fork_server

IDLE_SECONDS = 600.0
MAX_FORK_SERVERS = 8
#: Caps a script under `coexist run`. Its workers have budgets of their own.
RUN_VARIABLE = "COEXIST_RUN"
_STOP_SECONDS = 2.0

# Prefixes of the variables that Python, the loader, NumPy or the maths libraries read only once.
_START_UP_VARIABLES = (
    *("PYTHON", "LD_", "LANG", "LC_", "TZ", "MALLOC_", "GLIBC_", "NPY_", "NUMPY_", "SCIPY_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "BLIS_", "DNNL_", "ONEDNN_", "CUDA_HOME", "CUDA_PATH"),
)


class ForkServer:
    """Starts the process and returns; requests wait in the socket until its imports are done."""

    def __init__(self, frameworks: tuple[str, ...], environment: Mapping[str, str], python: Interpreter) -> None:
        self.name, self.python = " and ".join(frameworks) or "NumPy", python.executable
        #: What a new worker has, apart from the variables that the imports set.
        self.environment = {name: text for name, text in environment.items() if name != RUN_VARIABLE}
        self.has_forked = False
        self._last_words: str | None = None
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self.control, control = MessageSocket.pair()
            ours.callback(self.control.close)
            theirs.callback(control.close)
            death_pipe, held_here = os.pipe()
            theirs.callback(os.close, death_pipe)
            self._death_pipe = ours.enter_context(open(held_here, "wb", 0))
            lifecycle.close_in_children(self._death_pipe)
            self.forwarder = ours.enter_context(contextlib.closing(OutputForwarder(theirs)))
            stdout, stderr, *crash_log = self.forwarder.far_fds
            fds = [control.fileno(), death_pipe, *crash_log]
            self.process = subprocess.Popen(
                fork_server.command(python, "serve", fds),
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                env=self.environment,
                pass_fds=fds,
                start_new_session=True,  # Ctrl-C is for the caller, which decides what to stop.
            )
            linux.arm_death_pipe(death_pipe, self.process.pid)
            self.control.send(fork_server.ForkServerConfig(frameworks, IDLE_SECONDS))
            self._resources = ours.pop_all()

    def last_words(self) -> tuple[int | None, str]:
        """The exit code of one that has hung up, with its stack and the end of its stderr."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        with _lock:
            return self.process.returncode, self._read_crash_log()

    def abandon(self) -> str:
        """Kill one whose import hangs, and say where it did."""
        with _lock:
            if self.process.poll() is None:
                self.process.send_signal(SHOW_STACKS)
                deadline = time.monotonic() + 1
                while not self.forwarder.crash_log.has_stacks() and time.monotonic() < deadline:
                    time.sleep(0.01)
                time.sleep(0.05)  # It is written piece by piece.
                linux.kill_with_group(self.process.pid)
        return self.last_words()[1]

    def release(self) -> bool:
        """Close all that is held for it, if it has exited."""
        if self.process.poll() is None:
            return False
        self._read_crash_log()
        self._resources.close()
        return True

    def _read_crash_log(self) -> str:
        if self._last_words is None:
            self.forwarder.drain()
            self._last_words = self.forwarder.crash_log.take_stacks() + self.forwarder.crash_log.last_lines()
        return self._last_words


_lock = locks.rlock()
lifecycle.hold_across_forks(lifecycle.ForkLock.FORK_SERVERS, _lock)
_servers: dict[object, ForkServer] = {}  # The least recently used first.
_retired: list[ForkServer] = []


def request_worker(
    frameworks: tuple[str, ...],
    environment: Mapping[str, str],
    python: Interpreter,
    fds: Sequence[int],
    reservation: ledger_files.LedgerFile | None,
) -> ForkServer:
    """Have a worker forked with these descriptors: its status wire, and those that `worker.main` takes."""
    require_linux()
    request: tuple[str, Sequence[int]] = (
        (reservation.path, [*fds, reservation.file.fileno()]) if reservation else ("", fds)
    )
    key = python.python, _key(frameworks, environment)
    with _lock:
        _retired[:] = [old for old in _retired if not old.release()]
        if key in _servers:
            chosen = _servers[key] = _servers.pop(key)
            try:
                chosen.control.send(*request)
                return chosen
            except EOFError:
                _retire(key)
        if len(_servers) >= MAX_FORK_SERVERS:
            _retire(next(iter(_servers)))
        chosen = _servers[key] = ForkServer(frameworks, environment, python)
        with contextlib.suppress(EOFError):  # The status wire will tell of its death.
            chosen.control.send(*request)
        return chosen


def stop_all() -> None:
    """End the templates, and so their workers, and reap them."""
    with _lock:
        for key in list(_servers):
            _retire(key)
        deadline = time.monotonic() + _STOP_SECONDS
        while _retired:
            old = _retired.pop()
            if old.has_forked:  # It is listening, and has its workers' descendants to end.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    old.process.wait(deadline - time.monotonic())
            if old.process.poll() is None:
                linux.kill_with_group(old.process.pid)
                old.process.wait()
            old.release()


def _retire(key: object) -> None:
    """It exits once its workers have."""
    _servers[key].control.close()
    _retired.append(_servers.pop(key))


def _key(frameworks: tuple[str, ...], environment: Mapping[str, str]) -> object:
    adapters = [registry.adapter_for(name) for name in sorted(frameworks)]
    prefixes = _START_UP_VARIABLES + tuple(p for adapter in adapters for p in adapter.import_variables)
    variables = sorted(item for item in environment.items() if item[0].startswith(prefixes))
    return sys.executable, *(_location(adapter.modules[0]) for adapter in adapters), *variables


def _location(module: str) -> tuple[str, object]:
    package = module.partition(".")[0]
    if loaded := sys.modules.get(package):
        return module, getattr(loaded, "__file__", None)
    spec = importlib.util.find_spec(package)
    return module, spec and spec.origin


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parents() -> None:
    for inherited in (*_servers.values(), *_retired):
        inherited.process.returncode = 0  # It is no child of this process.
    _servers.clear()
    _retired.clear()
