"""The program of a template: it imports its frameworks, runs nothing, and forks workers.

    caller -- control: "fork", with the descriptors below --> template
           <-- status: the pid, and later the exit code ---      | fork
           --- status: end of file, which means "kill" --->      v
           <============ link: calls and results ============> worker

The caller's death closes every status wire, so it kills every worker too.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import selectors
import signal
import socket
import subprocess
import sys
import traceback
import warnings
from typing import Any, NamedTuple, NoReturn

from coexist import driver, registry
from coexist.capture import interpreter
from coexist.process import interpreters, worker
from coexist.transport.wire import Wire

_PR_SET_PDEATHSIG = 1


class Recipe(NamedTuple):
    """The first message on the control wire."""

    frameworks: tuple[str, ...]
    idle_seconds: float


def command(python: str | None, function: str, fd: int) -> list[str]:
    """Runs a function of this module in a new interpreter that finds modules where this one does."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    home = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    program = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import {function}; {function}({fd})"
    path = interpreters.module_path(python)
    return [python or sys.executable, *flags, "-c", program, *path, *([] if python else [home])]


def serve(control_fd: int) -> NoReturn:
    control = Wire(control_fd)
    with contextlib.suppress(EOFError):
        _Template(control, control.receive()[0]).run()
    os._exit(0)


def work_alone(link_fd: int) -> NoReturn:
    """It imports its frameworks only once it knows its GPUs."""
    worker.main(link_fd)


def _import(frameworks: tuple[str, ...]) -> None:
    before = interpreter.describe_filters()
    registry.adapters()
    for framework in frameworks:
        importlib.import_module(registry.adapter_for(framework).modules[0])
    interpreter.import_filters += [added for added in interpreter.describe_filters() if added not in before]


class _Template:
    def __init__(self, control: Wire, recipe: Recipe) -> None:
        self._control, self._recipe = control, recipe
        self._environment = dict(os.environ)
        self._workers: dict[int, Wire] = {}
        self._failure = ""
        try:
            _import(recipe.frameworks)
        except BaseException:
            self._failure = traceback.format_exc()
        self._must_exec = driver.has_started()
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
        while self._workers or self._control.fileno() >= 0:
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
                    self._selector.unregister(key.fileobj)
                    _kill_with_descendants(key.data)
            self._reap()

    def _take_request(self) -> None:
        try:
            _, (status_fd, *fds) = self._control.receive()
        except EOFError:
            self._selector.unregister(self._control)
            self._control.close()
            return
        status = Wire(status_fd)
        try:
            if self._failure:
                self._control.shutdown(socket.SHUT_RD)
                _report(status, self._failure)
            elif not status.wait(0):  # Otherwise the caller gave up during the import.
                pid = self._fork(*fds)
                self._workers[pid] = status
                self._selector.register(status, selectors.EVENT_READ, pid)
                _report(status, pid)
        except OSError as error:
            _report(status, f"{error!r}\n")
        for fd in fds:
            os.close(fd)
        if status not in self._workers.values():
            status.close()

    def _fork(self, link_fd: int, stdout_fd: int, stderr_fd: int) -> int:
        template = os.getpid()
        with warnings.catch_warnings(action="ignore"):  # The threads that it warns of are idle pools.
            pid = os.fork()
        if pid:
            with contextlib.suppress(OSError):  # Both sides set it, so that neither has to be first.
                os.setpgid(pid, pid)
            return pid
        try:
            os.setpgid(0, 0)
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            if os.getppid() == template:
                self._become_worker(link_fd, stdout_fd, stderr_fd)
        except BaseException:
            traceback.print_exc()
        os._exit(1)

    def _become_worker(self, link_fd: int, stdout_fd: int, stderr_fd: int) -> NoReturn:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(stdout_fd, 1)
        os.dup2(stderr_fd, 2)
        for fd in (stdout_fd, stderr_fd, self._signals, self._wakeup):
            os.close(fd)
        if self._must_exec:  # A driver that has started is useless after a fork.
            os.set_inheritable(link_fd, True)
            arguments = command(None, "work_alone", link_fd)
            os.execve(arguments[0], arguments, self._environment)
        worker.main(link_fd)

    def _reap(self) -> None:
        for pid, status in list(self._workers.items()):
            # Until it is reaped, its pid cannot come to mean some other group of processes.
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                _kill_with_descendants(pid)
                _report(status, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                with contextlib.suppress(KeyError):
                    self._selector.unregister(status)
                self._workers.pop(pid).close()


def _kill_with_descendants(pid: int) -> None:
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)


def _report(status: Wire, news: Any) -> None:
    with contextlib.suppress(EOFError):
        status.send(news)
