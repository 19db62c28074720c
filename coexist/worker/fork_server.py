"""The program of a template: it imports its frameworks, runs nothing, and forks workers.

    caller -- control: a request, with these descriptors ---> template
           <-- status: the pid, and later the exit code ---      | fork
           --- status: "interrupt"; end of file, "kill" --->     v
           <============ link: calls and results ============> worker

The caller's death closes every status wire, so it kills every worker too. During the imports, when nothing here
is listening, the kernel does that instead, by way of the lifeline.
"""

import contextlib
import gc
import importlib
import io
import os
import selectors
import signal
import socket
import subprocess
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from coexist import registry
from coexist.base import cuda, lifecycle, linux
from coexist.ipc.sockets import MessageSocket
from coexist.ledger import ledger_files
from coexist.protocol.crash_log import SHOW_STACKS, CrashLog
from coexist.state import python_state, settings
from coexist.state.interpreters import Interpreter
from coexist.worker import main


class ForkServerConfig(NamedTuple):
    """The first message on the control wire."""

    frameworks: tuple[str, ...]
    idle_seconds: float


def command(python: Interpreter, function: str, fds: Sequence[int]) -> list[str]:
    """Runs a function of this module in a new interpreter, which need not have coexist installed."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    bootstrap = registry.bootstrap_statement(*python.spares())
    steps = ["import sys", "sys.path[:] = sys.argv[1:]", bootstrap, f"from {__name__} import {function}"]
    program = "; ".join([*steps, f"{function}(*{list(fds)})"])
    return [python.executable, *flags, "-c", program, *python.module_path()]


def serve(control_fd: int, death_pipe_fd: int, *crash_log_fds: int) -> NoReturn:
    for fd in (death_pipe_fd, *crash_log_fds):
        os.set_inheritable(fd, False)
    control, crash_log = MessageSocket(control_fd), CrashLog(*crash_log_fds)
    crash_log.record_stacks()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # It was inherited from whichever thread started this.
    with contextlib.suppress(EOFError):
        fork_server = _ForkServer(control, control.receive()[0])
        linux.disarm_death_pipe(death_pipe_fd)
        os.close(death_pipe_fd)
        crash_log.stop_recording()
        crash_log.close()
        fork_server.run()
    os._exit(0)


def work_alone(*fds: int) -> NoReturn:
    """It imports its frameworks only once it knows its GPUs."""
    for fd in fds:
        os.set_inheritable(fd, False)
    main.main(*fds)


def _import(frameworks: tuple[str, ...]) -> None:
    before = python_state.describe_filters()
    registry.adapters()
    package = sys.modules["coexist"]
    for name in package.__all__:  # Now, or each worker that uses one would import it.
        getattr(package, name)
    for framework in frameworks:
        importlib.import_module(registry.adapter_for(framework).modules[0])
    settings.blas()
    python_state.import_filters += [added for added in python_state.describe_filters() if added not in before]


class _ForkServer:
    def __init__(self, control: MessageSocket, recipe: ForkServerConfig) -> None:
        self._control, self._recipe = control, recipe
        self._environment = dict(os.environ)
        self._workers: dict[int, MessageSocket] = {}
        self._until_reaped: dict[int, contextlib.ExitStack] = {}
        self._orphans: set[int] = set()
        self._failure = ""
        try:
            _import(recipe.frameworks)
        except BaseException:
            self._failure = traceback.format_exc()
        self._must_exec = cuda.has_started()
        self._helpers = linux.children()  # Of the imports.
        linux.adopt_orphans()
        sys.stdout.flush()  # Or every worker would print it again.
        gc.freeze()  # A collection in a worker would otherwise copy every page that holds an object.
        os.chdir("/")

        self._selector = selectors.PollSelector()
        self._selector.register(control, selectors.EVENT_READ)
        self._signals, self._wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._selector.register(self._signals, selectors.EVENT_READ)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)

    def run(self) -> None:
        while self._workers or self._orphans or self._control.fileno() >= 0:
            events = self._selector.select(None if self._workers else self._recipe.idle_seconds)
            if not events:
                # Requests already sent can still be read, and later ones fail, so none is lost.
                self._control.shutdown(socket.SHUT_RD)
            for key, _ in events:
                if key.fileobj is self._control:
                    self._take_request()
                elif key.fileobj == self._signals:
                    os.read(self._signals, 4096)
                else:
                    self._take_order(key.data)
            self._reap()
        for helper in self._helpers:
            linux.kill_with_group(helper)

    def _take_request(self) -> None:
        try:
            path, (status_fd, *fds) = self._control.receive()
        except EOFError:
            self._selector.unregister(self._control)
            self._control.close()
            return
        status, until_reaped = MessageSocket(status_fd), contextlib.ExitStack()
        if path:
            until_reaped.callback(ledger_files.remove_if_ended, path)  # If the caller has died, nobody else will.
            lifecycle.close_in_children(until_reaped.enter_context(io.FileIO(fds.pop())))
        try:
            if self._failure:
                self._control.shutdown(socket.SHUT_RD)
                _report(status, self._failure)
            elif not status.wait(0):  # Otherwise the caller gave up during the import.
                pid = self._fork(fds, until_reaped)
                self._workers[pid], self._until_reaped[pid] = status, until_reaped.pop_all()
                self._selector.register(status, selectors.EVENT_READ, pid)
                _report(status, pid)
        except OSError as error:
            _report(status, f"{error!r}\n")
        until_reaped.close()
        for fd in fds:
            os.close(fd)
        if status not in self._workers.values():
            status.close()

    def _take_order(self, pid: int) -> None:
        try:
            self._workers[pid].receive()
        except EOFError:
            self._selector.unregister(self._workers[pid])
            linux.kill_with_group(pid)
        else:
            linux.signal_main_thread(pid, SHOW_STACKS)
            linux.signal_main_thread(pid, signal.SIGINT)

    def _fork(self, fds: list[int], until_reaped: contextlib.ExitStack) -> int:
        fork_server = os.getpid()
        death_pipe, held_here = os.pipe()  # If this process is killed, so is the worker's whole group.
        lifecycle.close_in_children(until_reaped.enter_context(io.FileIO(held_here, "w")))
        # Held back until the worker has its handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, (SHOW_STACKS, signal.SIGINT))
        with warnings.catch_warnings(action="ignore"):  # The threads that it warns of are idle pools.
            pid = os.fork()
        if pid:
            os.close(death_pipe)
            with contextlib.suppress(OSError):  # Both sides set it, so that neither has to be first.
                os.setpgid(pid, pid)
            return pid
        try:
            os.setpgid(0, 0)
            os.set_inheritable(death_pipe, self._must_exec)
            linux.arm_death_pipe(death_pipe, os.getpid())
            if os.getppid() == fork_server:
                self._become_worker(fds)
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def _become_worker(self, fds: list[int]) -> NoReturn:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.close(self._signals)
        os.close(self._wakeup)
        if self._must_exec:  # A driver that has started is useless after a fork.
            for fd in fds:
                os.set_inheritable(fd, True)
            arguments = command(Interpreter(), "work_alone", fds)
            os.execve(arguments[0], arguments, self._environment)
        main.main(*fds)

    def _reap(self) -> None:
        while (pid := linux.dead_child()) is not None:
            linux.kill_with_group(pid)
            code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
            self._helpers.discard(pid)
            if status := self._workers.pop(pid, None):
                self._until_reaped.pop(pid).close()
                _report(status, code)
                with contextlib.suppress(KeyError):
                    self._selector.unregister(status)
                status.close()
        if not self._workers:  # Until then an orphan may belong to one that is still at work.
            self._orphans = linux.children() - self._helpers
            for orphan in self._orphans:
                linux.kill_with_group(orphan)


def _report(status: MessageSocket, news: Any) -> None:
    with contextlib.suppress(EOFError):
        status.send(news)
