"""The program of a worker: it answers one call at a time, until its caller closes the connection.

    receive -> apply updates -> load -> run -> pack -> reply
    `_serve`   `_Worker.answer` .....................  `_serve`

Only `_serve` uses the connection, but for the requests that a call makes of its caller. protocol/messages.py describes
what it carries.
"""

import functools
import importlib
import os
import signal
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from coexist import registry
from coexist.adapter import Adapter, versions
from coexist.base import caller, isolation, relay
from coexist.base.tracebacks import skip_own_frames
from coexist.channels import channel, transfers
from coexist.channels.transfers import CallHandles
from coexist.errors import TransferError
from coexist.ipc import slabs
from coexist.ipc.connection import Connection, Payload
from coexist.ipc.pool import Pool
from coexist.ipc.sockets import MessageSocket, SpinPoller
from coexist.limits import allocators
from coexist.pickling import by_reference, exceptions, fetched_arrays, nested, originals, payloads
from coexist.pickling.values import CALLER
from coexist.preloading.importing import Preloaded
from coexist.preloading.recorder import Recorder
from coexist.protocol.crash_log import CrashLog
from coexist.protocol.forking import WorkerFds
from coexist.protocol.messages import CallHeader, ReplyHeader, ThreadSpec
from coexist.protocol.permits import NEXT_HAS_BEGUN, Permits
from coexist.state import settings
from coexist.worker import children, event_loop, exiting, loading, lost_writes, objects, relays, spawning, threads
from coexist.worker import streams as generators
from coexist.worker.batches import Batch
from coexist.worker.gpu_limits import GpuLimits
from coexist.worker.interrupts import Interrupts
from coexist.worker.loading import LoadedCall
from coexist.worker.requests import Requester
from coexist.worker.stdio import Streams
from coexist.worker.working_folder import WorkingFolder


def main(fds: WorkerFds, preloaded: Preloaded | None, known_variables: frozenset[str] | None) -> NoReturn:
    """Make this process a worker, serve its caller, and exit. The last two arguments are for the `Recorder`."""
    connection = Connection(MessageSocket(fds.connection))
    crash_log = CrashLog(fds.stderr_tail, fds.stacks)
    streams = Streams(fds, crash_log)
    exit_now = os._exit  # Before `record_stacks_at_death` wraps it.
    exit_code = 0
    try:
        exiting.record_stacks_at_death(crash_log)
        interrupts = Interrupts(crash_log)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())  # The fork server blocked the signals that now have handlers.
        recorder = Recorder(fds.imports, preloaded, known_variables)
        spawning.replace_main_module()
        spawning.send_definitions_to_children()
        worker = _Worker(interrupts, streams, MessageSocket(fds.caps), recorder)
        requester = Requester(connection, children.SharedSocket(fds.requests), interrupts, lambda: worker.frameworks)
        caller.connect(requester)
        relays.install(requester)
        _serve(connection, worker, requester, interrupts, streams, Batch(Permits(fds.permits)))
    except EOFError:  # The caller has finished with this worker.
        pass
    except BaseException:
        traceback.print_exc()
        exit_code = 1
    exiting.exit_worker(exit_code, streams, exit_now)


def _serve(
    connection: Connection[MessageSocket],
    worker: "_Worker",
    requester: Requester,
    interrupts: Interrupts,
    streams: Streams,
    batch: Batch,
) -> None:
    """Receive each call and send its reply, until the connection raises `EOFError`."""
    poller = SpinPoller([connection.socket])
    loop = event_loop.current()
    while True:
        if batch.rest:
            header, incoming, fds = batch.rest.popleft()
        else:
            # It spins for a moment, in case the next call comes at once.
            if not poller.wait(0) and loop.is_started:
                loop.run_while_idle(connection.socket)
            header, incoming, fds = connection.receive()
            if type(header) is list:
                header, incoming, fds = batch.begin(header, incoming)
        interrupts.begin_call()
        if relay.answers:
            relay.answers.clear()
        reply_header, outgoing = worker.answer(header, incoming, fds)
        streams.flush()
        interrupts.end_call()
        if batch.rest and batch.goes_on(has_news=reply_header is not None or requester.is_unsettled):
            reply_header = NEXT_HAS_BEGUN
        if requester.is_unsettled:
            requester.settle()
        connection.send(reply_header, outgoing)
        del reply_header, outgoing  # An idle worker must not keep the result.
        slabs.unmap_dropped()


class _Failure(NamedTuple):
    """The parts of a `ReplyHeader` that describe an exception."""

    records: list[Any]
    oom_framework: str


class _Worker:
    """Turns calls into replies, and holds what lasts from one call to the next."""

    def __init__(
        self, interrupts: Interrupts, streams: Streams, caps_socket: MessageSocket, recorder: Recorder
    ) -> None:
        self._interrupts = interrupts
        self._streams = streams
        self._caps_socket = caps_socket
        self._recorder = recorder
        self._pool = Pool()
        self._folder = WorkingFolder()
        self._settings = settings.Receiver()
        #: None unless the caller has assigned GPUs, or hidden them.
        self._limits: GpuLimits | None = None
        #: Those that the caller has named, and those that have been imported since the worker started.
        self._frameworks: tuple[str, ...] = ()
        self._imported: list[Adapter] = []
        #: They go to the caller with the next reply.
        self._warnings: list[str] = []
        self._calls_with_limits = 0
        self._may_stream = False
        #: As of the last reply that had a header.
        self._has_streams = False
        versions.report_to(lambda message: self._warnings.append(message))  # Each reply replaces the list.
        allocators.call_after_imports(self._on_import)
        allocators.watch_imports()

    @property
    def frameworks(self) -> tuple[str, ...]:
        """Those that the caller has named or, with none, the first that a call has used."""
        return self._frameworks or self._first_framework_used()

    def answer(self, plain_header: Any, incoming: list[Payload], fds: list[int]) -> tuple[object, list[Payload]]:
        """Run the call in a message, and return the header and the payloads of the reply.

        This empties `incoming`, so that those blocks go back with the reply.
        """
        header = None
        call_handles: Sequence[CallHandles] = ()
        if type(plain_header) is str:  # A cached call with no updates.
            label = plain_header
        else:
            header = CallHeader(*plain_header)
            label = header.label
            isolation.set_running(isolation.LOADING)
            self._streams.set_forwarding(*header.forwarded)
            call_handles = _take_channel_handles(header, fds, function_count=len(incoming))

        failure = None
        try:
            self._folder.restore()
            if header:
                self._apply_updates(header)
                self._folder.choose(after_call=header.persistent)
            if self._limits:
                allocators.check_current_context()

            if header and not header.is_cached:
                result = self._load_and_run(header, incoming, call_handles)
                by_reference.report_dropped()
                originals.report_dropped()
            else:  # No variable holds the loaded call, since it would keep the arguments' blocks.
                result = self._interrupts.run(*loading.load_cached_call(label, incoming, self._settings))
            if type(result) in generators.KINDS:
                result = self._keep_generator(result, label, has_channels=bool(call_handles))
            if fetched_arrays.watched:
                fetched_arrays.check_all()

            outgoing = [
                nested.pack(result, self._pool, CALLER)
                or payloads.pack(result, self._pool, CALLER, {f"{label}'s result": result})
            ]
            for handles in call_handles:
                handles.release(None)
        except BaseException as error:
            for handles in call_handles:
                handles.release(error)
            failure, outgoing = self._pack_failure(error)
            incoming.clear()

        if not (self._recorder.is_checked or label == "setup" or generators.by_key):  # A generator has yet to run.
            self._recorder.check_first_call(label)
        if relay.pending:
            relays.finish_call()
        if self._limits and label != "setup":
            self._warnings += self._limits.choices.check(self.frameworks)
        if isolation.unsent and label != "setup":  # Nobody unpacks the reply to that, so they wait for the next.
            outgoing[0] = outgoing[0]._replace(data=isolation.WithNotices(outgoing[0].data, isolation.take_unsent()))
        if header or failure or self._warnings or self._limits or self._has_streams is not bool(generators.by_key):
            return self._reply_header(header, failure), outgoing
        return None, outgoing

    def _apply_updates(self, header: CallHeader) -> None:
        """Apply all that must be in force before any of the user's code is loaded."""
        self._frameworks = header.frameworks or self._frameworks
        for key in header.released_keys:
            objects.by_key.pop(key, None)
            generators.by_key.pop(key, None)
        self._may_stream = header.may_stream
        if header.seeds:
            self._settings.seed(header.seeds)
        if header.assignment:
            self._limits = GpuLimits(header.assignment, self._settings.device_choices, self._caps_socket)
        if header.settings:
            self._settings.apply(header.settings)
            if self._limits:
                self._limits.set_variables()
        if self._limits and header.assignment:
            self._warnings += self._limits.apply_grants(self._frameworks)
            self._limits.start_cap_updates(self._frameworks)
            for name in self._frameworks:  # If the fork server could not, import them now, as part of the start-up.
                importlib.import_module(registry.adapter_for(name).modules[0])
        if header.is_first:
            allocators.warn_if_too_old(self._frameworks)
            self._recorder.begin(allocators.original_variables)

    def _load_and_run(self, header: CallHeader, incoming: list[Payload], call_handles: Sequence[CallHandles]) -> Any:
        """Load a call that is not cached, and return its result. In partition mode, that is a tuple of results."""
        calls, models = loading.load_calls(header.label, incoming, self._settings)
        if header.thread_specs:
            return self._run_on_threads(calls, header.thread_specs, call_handles)
        return self._interrupts.run(lost_writes.run, (header.label, *calls[0], models), {"is_warm": header.is_warm})

    def _keep_generator(self, result: Any, label: str, *, has_channels: bool) -> generators.Opened:
        if not self._may_stream:
            raise TransferError(
                f"Cannot return {label}'s result, a generator. Only a task or a Worker streams. Here, return a list."
            )
        if has_channels:
            raise TransferError(f"{label} cannot both yield and use a Channel, which closes when the call returns.")
        return generators.keep(result)

    def _run_on_threads(
        self, calls: list[LoadedCall], specs: Sequence[ThreadSpec], call_handles: Sequence[CallHandles]
    ) -> Any:
        """Run the calls at once, each on a thread that has this thread's settings."""
        thread_settings = self._settings.thread_settings()

        def run(label: str, function: Any, args: Any, kwargs: Any) -> Any:
            self._settings.apply_thread_settings(thread_settings)
            isolation.running_on_thread.set(loading.identify((function, args, kwargs)))
            return lost_writes.run(label, function, args, kwargs, is_warm=False)

        functions = [functools.partial(run, spec.label, *call) for spec, call in zip(specs, calls, strict=True)]
        return self._interrupts.run(threads.run_together, (functions, specs, call_handles), {})

    def _pack_failure(self, error: BaseException) -> tuple[_Failure, list[Payload]]:
        """Pack the exception for the caller, and free the values in its frames."""
        error = error.with_traceback(skip_own_frames(error.__traceback__))
        oom_framework = ""
        if self._limits:
            error, oom_framework = self._limits.diagnose(error, self._frameworks)
        records, outgoing = exceptions.pack(error, self._pool)
        traceback.clear_frames(error.__traceback__)  # Or a cycle would keep their tensors until a collection.
        return _Failure(records, oom_framework), outgoing

    def _reply_header(self, header: CallHeader | None, failure: _Failure | None) -> tuple[Any, ...] | None:
        """Return the `ReplyHeader` as a plain tuple, or None if only a label came and there is nothing to report."""
        frameworks = self.frameworks
        sticky_cuda_error = ""
        pool_sizes: tuple[int | None, ...] = ()
        peaks: tuple[int | None, ...] = ()
        was_refused = False
        if self._limits:
            self._warnings += self._limits.new_warnings(frameworks)
            sticky_cuda_error = self._limits.sticky_cuda_error()
            # After calls 1, 2, 4 and so on, since a context grows mostly at first. Setting up is call 0.
            if self._calls_with_limits.bit_count() == 1 and not sticky_cuda_error:
                pool_sizes = self._limits.pool_sizes(frameworks)
            if self._calls_with_limits and not sticky_cuda_error:
                peaks = self._limits.peaks(self._frameworks)
                was_refused = self._limits.has_new_refusals()
            self._calls_with_limits += 1
        had_streams, self._has_streams = self._has_streams, bool(generators.by_key)
        has_news = sticky_cuda_error or pool_sizes or was_refused or had_streams != self._has_streams
        if not (header or failure or self._warnings or has_news):
            return None

        warnings, self._warnings = self._warnings, []  # In one step, since any thread may add one.
        reply = ReplyHeader(
            failure=failure.records if failure else None,
            oom_framework=failure.oom_framework if failure else "",
            frameworks=frameworks,
            warnings=warnings,
            sticky_cuda_error=sticky_cuda_error,
            has_state=bool(objects.by_key or (channel.known and transfers.persistent_handles())),
            pool_sizes=pool_sizes,
            peaks=peaks,
            was_refused=was_refused,
            has_streams=self._has_streams,
        )
        return tuple(reply)

    def _on_import(self, adapter: Adapter) -> None:
        """Record a framework that has just been imported, and apply the settings that were waiting for it."""
        self._imported.append(registry.adapter_for(adapter.backend()))
        self._settings.apply_pending()
        allocators.warn_if_too_old([adapter.backend()])

    def _first_framework_used(self) -> tuple[str, ...]:
        """Return the one framework that a worker with none has turned out to use, or an empty tuple."""
        # A library may have imported one only to see whether it is there, so prefer any that has started.
        used = [adapter for adapter in self._imported if adapter.started()] or self._imported
        return (used[0].name,) if used else ()


def _take_channel_handles(header: CallHeader, fds: list[int], function_count: int) -> list[CallHandles]:
    """Return each function's handles on its channels. A single function with no channels needs none."""
    if not (fds or header.thread_specs):
        return []
    return [CallHandles(header.handles, fds, index, header.persistent) for index in range(function_count)]
