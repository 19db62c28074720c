"""The program of a fork server: it imports its frameworks, runs none of the user's code, and forks workers.

    caller --- control socket: a request for a worker -----------> fork server
           <-- status socket: its pid, and later its exit code ---      | fork
           --- status socket: interrupt; end of file to kill ---->      v
           <================ connection: calls and results =======> worker

The caller's death closes every status socket, so it kills every worker too. During the imports, when nothing here is
listening, the kernel kills the fork server instead, by way of the death pipe. protocol/forking.py has the messages.

A worker may also be the spare of a preloader, which this process adopts. The package `preloading` describes that.

Nothing here logs. The caller does that, from the messages.
"""

import contextlib
import importlib
import io
import os
import pickle
import selectors
import signal
import socket
import sys
import traceback
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from coexist import registry
from coexist.base import garbage, lifecycle, linux, signals
from coexist.ipc.sockets import MessageSocket
from coexist.ledger.ledger_files import LedgerFile
from coexist.preloading import program
from coexist.preloading.handles import Preloader
from coexist.preloading.preloaders import Preloaders, Wait
from coexist.preloading.program import WorkerJob
from coexist.protocol import forking, imports
from coexist.protocol.crash_log import DUMP_STACKS, CrashLog
from coexist.protocol.forking import (
    DumpStacks,
    Exited,
    ForkServerConfig,
    ForkServerFds,
    PreloadRequest,
    Started,
    StartFailed,
    WorkerFds,
)
from coexist.protocol.imports import Imports
from coexist.state import python_state, settings
from coexist.worker import main
from coexist.worker.forker import Forker
from coexist.worker.suspension import Suspension


def run_fork_server(*inherited: int) -> NoReturn:
    """Run a fork server in this new interpreter. `forking.fork_server_command` names this function."""
    fds = ForkServerFds(*inherited)
    for fd in (fds.death_pipe, fds.stderr_tail, fds.stacks):
        os.set_inheritable(fd, False)
    control = MessageSocket(fds.control)
    crash_log = CrashLog(fds.stderr_tail, fds.stacks)
    crash_log.enable_stack_dumps()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # The mask was inherited from whichever thread started this.
    with contextlib.suppress(EOFError):  # The caller has gone.
        config, _fds = control.receive()
        server = _Server(control, config, fds.death_pipe)
        crash_log.disable_stack_dumps()  # Only the imports need it.
        crash_log.close()
        server.serve()
    os._exit(0)


def run_worker(*inherited: int) -> NoReturn:
    """Run a worker in this new interpreter. `forking.worker_command` names this function.

    Such a worker imports its frameworks itself, once it knows its GPUs.
    """
    for fd in inherited:
        os.set_inheritable(fd, False)
    main.main(WorkerFds(*inherited), None, None)


class _Request(NamedTuple):
    """A request that has been read, and may have to wait for a preloader."""

    imports: Imports
    #: None if it only asks for the imports.
    status: MessageSocket | None = None
    fds: Sequence[int] = ()
    ledger_file: LedgerFile | None = None


class _Server:
    """Forks workers, signals them for the caller, and reaps them."""

    def __init__(self, control: MessageSocket, config: ForkServerConfig, death_pipe: int) -> None:
        """Import the frameworks, and prepare to fork."""
        self._control = control
        self._idle_seconds = config.idle_seconds
        first_environment = dict(os.environ)
        #: Each worker's status socket, by its pid.
        self._workers: dict[int, MessageSocket] = {}
        #: What stays open until each worker has been reaped: its ledger file and its death pipe.
        self._until_reaped: dict[int, contextlib.ExitStack] = {}
        self._suspension = Suspension(config.caller_pid)
        self._waiting: list[_Request] = []
        #: Descendants of dead workers, which have been killed but not yet reaped.
        self._orphans: set[int] = set()
        self._import_traceback = ""
        try:
            with garbage.seldom_collected():
                _import_for_workers(config.frameworks)
        except BaseException:
            self._import_traceback = traceback.format_exc()
        self._forker = Forker(first_environment, self._own_fds)
        self._children_of_imports = linux.children()
        linux.adopt_orphans()
        sys.stdout.flush()  # Or every worker would print it again.
        program.prepare_to_fork()
        os.chdir("/")

        self._selector = selectors.PollSelector()
        self._selector.register(control, selectors.EVENT_READ)
        self._preloaders = Preloaders(self._selector, self._forker.start)
        linux.continue_on_pipe_event(death_pipe)
        self._pings = io.FileIO(death_pipe)
        lifecycle.close_in_children(self._pings)
        self._selector.register(self._pings, selectors.EVENT_READ)
        # A child's death wakes the selector through this pipe.
        self._wakeup_reader, self._wakeup_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._selector.register(self._wakeup_reader, selectors.EVENT_READ)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._wakeup_writer, warn_on_full_buffer=False)

    def serve(self) -> None:
        """Handle events until the control socket has closed, and every worker and its descendants are reaped."""
        while self._workers or self._orphans or self._waiting or self._control.fileno() >= 0:
            is_idle = not (self._workers or self._waiting or self._preloaders.is_busy)
            period = signals.SLICE_SECONDS if self._waiting or self._preloaders.is_busy else None
            events = self._selector.select(self._idle_seconds if is_idle else self._suspension.period or period)
            # Idle for too long. Requests already sent can be read and later ones fail, so none is lost.
            if is_idle and not events:
                self._control.shutdown(socket.SHUT_RD)
            for key, _mask in events:
                if key.fileobj is self._control:
                    self._handle_request()
                elif key.fileobj is self._pings:
                    if not self._pings.read(1):
                        self._selector.unregister(self._pings)
                elif key.fileobj == self._wakeup_reader:
                    os.read(self._wakeup_reader, 4096)
                elif type(key.data) is Preloader:
                    self._preloaders.handle_message(key.data)
                else:
                    self._interrupt_or_kill(pid=key.data)
            self._reap()
            self._preloaders.drop_overdue()
            for request in list(self._waiting):
                self._answer(request)
            if self._control.fileno() < 0 and not self._waiting:
                self._preloaders.close()
                self._forker.drop_spare()
            self._kill_orphans()
            self._suspension.follow_caller()
        for pid in self._children_of_imports:
            linux.kill_with_group(pid)

    def _handle_request(self) -> None:
        """Read one request from the control socket, and queue it."""
        try:
            request = forking.receive_request(self._control)
        except EOFError:
            self._selector.unregister(self._control)
            self._control.close()
            self._waiting = [each for each in self._waiting if each.status]
            return
        except OSError:  # No descriptors are left for it. Its status socket is closed, and the other workers go on.
            self._control.shutdown(socket.SHUT_RD)
            return
        if isinstance(request, PreloadRequest):
            self._waiting.append(_Request(imports.read_file(request.imports_fd)[0]))
            os.close(request.imports_fd)
            return
        ledger_file = None if request.ledger_fd is None else LedgerFile(request.ledger_path, request.ledger_fd)
        wanted = imports.read_file(request.worker_fds.imports)[0]
        self._waiting.append(_Request(wanted, MessageSocket(request.status_fd), request.worker_fds, ledger_file))

    def _answer(self, request: _Request) -> None:
        """Answer a request with a new worker or the reason for none, unless it has to wait for a preloader."""
        status = request.status
        is_wanted = not (self._import_traceback or (status and status.wait(0)))  # The caller may have given up.
        preloader = self._preloaders.choose(request.imports) if is_wanted and not self._forker.must_exec else None
        if preloader is Wait.WAIT:
            return
        self._waiting.remove(request)
        if status is None:
            return
        is_repeated = bool(request.imports.function) and self._preloaders.plan_for(request.imports).has_had_worker
        with contextlib.ExitStack() as until_reaped:
            if request.ledger_file:  # If the caller has died, nobody else will remove it.
                until_reaped.callback(request.ledger_file.close)
            try:
                if self._import_traceback:
                    self._control.shutdown(socket.SHUT_RD)  # So that a later request gets a new try at the import.
                    _send_status(status, StartFailed(self._import_traceback))
                elif is_wanted:
                    self._start_worker(request, status, preloader, until_reaped)
            except OSError as error:
                _send_status(status, StartFailed(f"{error!r}\n"))
        for fd in request.fds:
            os.close(fd)
        if status not in self._workers.values():
            status.close()
        elif is_repeated and preloader is None:  # What has been started twice is likely to be started again.
            self._forker.fork_spare()

    def _start_worker(
        self, request: _Request, status: MessageSocket, preloader: Preloader | None, until_reaped: contextlib.ExitStack
    ) -> None:
        plan = self._preloaders.plan_for(request.imports)
        imports_file = until_reaped.enter_context(io.FileIO(os.dup(WorkerFds(*request.fds).imports)))
        lifecycle.close_in_children(imports_file)
        job = WorkerJob(plan.own_variables)
        try:
            spare = preloader.take_spare() if preloader else self._forker.take_spare()
            pid = self._forker.start(job, request.fds, spare, until_reaped)
        except EOFError:
            preloader = None
            pid = self._forker.start(job, request.fds, None, until_reaped)
        plan.note_worker()
        until_reaped.callback(lambda: self._preloaders.learn(imports.read_file(imports_file.fileno())))
        if request.ledger_file:
            until_reaped.enter_context(self._suspension.including(pid, request.ledger_file))
        self._workers[pid] = status
        self._until_reaped[pid] = until_reaped.pop_all()
        self._selector.register(status, selectors.EVENT_READ, data=pid)
        _send_status(status, Started(pid, preloader.modules if preloader else (), self._preloaders.take_news()))

    def _interrupt_or_kill(self, pid: int) -> None:
        """Read a worker's status socket, where a message asks for a signal, and end of file for a kill."""
        status = self._workers[pid]
        try:
            request, _fds = status.receive()
        except EOFError:
            self._selector.unregister(status)
            linux.kill_with_group(pid)
        else:
            linux.signal_main_thread(pid, DUMP_STACKS if isinstance(request, DumpStacks) else signal.SIGINT)

    def _own_fds(self) -> list[int]:
        return [self._wakeup_reader, self._wakeup_writer, *(fd for request in self._waiting for fd in request.fds)]

    def _reap(self) -> None:
        """Reap each dead child, kill what it has left running, and tell the caller if it was a worker."""
        while (pid := linux.dead_child()) is not None:
            self._preloaders.note_death(pid)
            if self._forker.spare and self._forker.spare.pid == pid:
                self._forker.drop_spare()
            linux.kill_with_group(pid)  # Before the reaping, after which the pid could mean another group.
            _, wait_status = os.waitpid(pid, 0)
            self._children_of_imports.discard(pid)
            if status := self._workers.pop(pid, None):
                self._until_reaped.pop(pid).close()
                _send_status(status, Exited(pid, os.waitstatus_to_exitcode(wait_status)))
                with contextlib.suppress(KeyError):  # A request to kill has unregistered it already.
                    self._selector.unregister(status)
                status.close()

    def _kill_orphans(self) -> None:
        # Until then an orphan may belong to a worker that is still running, or be a spare.
        if not (self._workers or self._preloaders.is_forking):
            spares = [self._forker.spare.pid] if self._forker.spare else []
            self._orphans = linux.children().difference(self._children_of_imports, self._preloaders.pids, spares)
            for orphan in self._orphans:
                linux.kill_with_group(orphan)


def _import_for_workers(frameworks: tuple[str, ...]) -> None:
    """Import the frameworks, and all else that each worker would otherwise import or look up for itself."""
    filters_before = python_state.describe_filters()
    registry.adapters()
    package = sys.modules["coexist"]
    for name in package.__all__:  # The package imports these on first use.
        if name != "Pool":  # It needs multiprocess, which another environment may lack.
            getattr(package, name)
    for framework in frameworks:
        importlib.import_module(registry.adapter_for(framework).modules[0])
        registry.adapter_for(framework).warm_up()
    settings.blas_controller()
    python_state.keep_import_filters(filters_before)
    # The caller has most of these filters too. Unpickling compiles their patterns, which `re` then keeps.
    pickle.loads(pickle.dumps(python_state.describe_filters()))


def _send_status(status: MessageSocket, message: Started | StartFailed | Exited) -> None:
    with contextlib.suppress(EOFError):  # The caller has gone, or no longer wants this worker.
        status.send(message)
