"""The engine "local": workers on this machine."""

import contextlib
import dataclasses
import functools
import logging
import math
import os
import pickle
from collections.abc import Sequence

from coexist import registry
from coexist.base import waits
from coexist.base.log import logger
from coexist.broker import measuring, reservations, watchdog
from coexist.broker.job_peaks import peaks_of
from coexist.broker.lifetimes import Lifetime
from coexist.broker.plans import Plan
from coexist.broker.reservations import Reservation
from coexist.config import Config
from coexist.config.units import format_size
from coexist.engine import assignments
from coexist.engine.base import Engine, StopCheck, Supervisor, Warn
from coexist.engine.calls import Failure, PackedCall, Startup, Usage
from coexist.engine.headers import HeaderBuilder
from coexist.engine.sleeping import WorkerSleep, may_give_way
from coexist.engine.spec import WorkerSpec
from coexist.errors import OutOfMemory, WorkerDied
from coexist.ipc.connection import Payload
from coexist.limits import allocators
from coexist.process import preloads
from coexist.process.worker_process import EXIT_SECONDS, Timeouts, WorkerProcess, startup_timeout_text
from coexist.protocol import meters
from coexist.protocol.messages import GpuAssignment, ReplyHeader
from coexist.protocol.permits import Permits
from coexist.shim import variables as shim_variables
from coexist.state import interpreters, settings
from coexist.state.settings import Settings

# Stands in for `setup` where only the budgets have to be put in force.
_EMPTY_CALL = pickle.dumps((tuple, (), {}))
_KEPT_FOR_STREAMS = "but its process is kept for as long as any stream is open. Let them all end now and then."


class LocalEngine(Engine[Reservation]):
    """Reserves in this host's ledger."""

    def __init__(self, config: Config, lifetime: Lifetime) -> None:
        self._config = config
        self._lifetime = lifetime
        self._reservations: list[Reservation] = []

    def reserve(self, specs: Sequence[WorkerSpec], mode: str | None, stop: StopCheck) -> tuple[Plan, list[Reservation]]:
        requests = [spec.request for spec in specs]
        mode = mode or self._config.mode
        plan, self._reservations = reservations.reserve(
            requests, self._config, mode, is_wanted=lambda: not stop(), lifetime=self._lifetime
        )
        return plan, self._reservations

    def supervise(self, spec: WorkerSpec, reservation: Reservation, warn: Warn) -> Supervisor:
        return LocalSupervisor(spec, reservation, warn)

    def close(self) -> None:
        for reservation in self._reservations:
            reservation.release_and_log("it is no longer needed")


def read_settings(spec: WorkerSpec, frameworks: tuple[str, ...] | None) -> Settings:
    """Read the script's settings for a worker on this machine."""
    variables = {
        **interpreters.activation_variables(spec.request.python),
        **allocators.original_variables,
        **spec.request.env,
    }
    if shim_variables.COUNTERS in os.environ:  # A worker's assignment says which of them it is charged to.
        variables[shim_variables.COUNTERS] = None
    return settings.read(variables, spec.interpreter.module_path(), frameworks)


class LocalSupervisor(Supervisor):
    """Runs calls in a process on this machine, and starts a new one whenever the last is gone."""

    def __init__(self, spec: WorkerSpec, reservation: Reservation, warn: Warn) -> None:
        super().__init__(spec, warn)
        self._is_budget_learned = bool(self._spec.request.auto)  # Read after every warm call.
        self._reservation = reservation
        self._warned: set[str] = set()
        #: Why the watchdog stopped the process, until the user has been told.
        self._watchdog_reasons: list[str] = []
        self._counters = reservation.driver_cap.counters if reservation.driver_cap else None
        self._refusals_before_call = 0
        self.usage = Usage(cap=max(reservation.entry.budget.values(), default=0))
        self._sleep = WorkerSleep(spec, reservation) if may_give_way(reservation) else None
        #: For `_sleep`, a batch is one call, since the worker does not pause within it.
        self._is_in_batch = False
        #: The last that a process has been started for. A cached call does not say.
        self._function = preloads.Function()
        # The rest describes the present process.
        self._process: WorkerProcess | None = None
        self._headers = HeaderBuilder(spec, reservation, self._released_keys)
        self._assignment: GpuAssignment | None = None
        self._watched: watchdog.WatchedProcess | None = None
        self._call_count = 0
        self._is_setting_up = False
        self._has_state = False
        self._has_streams = False
        self._sticky_cuda_error = ""

    @property
    def pid(self) -> int | None:
        process = self._process
        return None if process is None or process.has_died() else process.pid

    @property
    def last_known_pid(self) -> int | None:
        """Like `pid`, but it does not ask whether the process has died, and so is safe while another thread ends it."""
        process = self._process
        return None if process is None or process.ended else process.pid

    @property
    def is_warm(self) -> bool:
        is_ready = self._headers.has_started and not self._is_setting_up
        return is_ready and self._process is not None and not self._process.ended

    @property
    def permits(self) -> Permits | None:
        max_calls, max_host_memory, _ = self._spec.recycle
        acts_between_calls = max_calls or max_host_memory or self._spec.request.sleep is not None or self._counters
        return self._process.permits if self._process and self.is_warm and not acts_between_calls else None

    @property
    def has_begun_follower(self) -> bool:
        process = self._process
        return process is not None and bool(process.followers)

    def start(self, settings: Settings) -> None:
        self._start_process(settings)

    def wait_for_pid(self, settings: Settings) -> int:
        return self._started_process(settings).wait_until_started()

    def run(self, call: PackedCall, startup: Startup | None) -> Payload | Failure | None:
        self.frameworks = call.frameworks or self.frameworks
        if self._sleep and not self._is_in_batch:
            self._sleep.begin_call()
        try:
            if self._counters:
                self._refusals_before_call = self._counters.refusals
            return self._run_warm(call) if startup is None else self._run_first(call, startup)
        except WorkerDied as death:
            self.usage = Usage(self.usage.cap, ran_out=bool(self._watchdog_reasons or self._refusal_message(call)))
            if self._watchdog_reasons:
                reason = self._watchdog_reasons.pop()
                others = self._reservation.describe_others()
                raise OutOfMemory(f"The watchdog stopped {self._describe(call)}, because {reason} {others}") from None
            if message := self._refusal_message(call):  # Many libraries abort when an allocation fails.
                raise OutOfMemory(f"{message}\n{death}") from None
            raise
        finally:
            if self._sleep:
                self._is_in_batch = self.has_begun_follower
                if not self._is_in_batch:
                    self._sleep.end_call(call.is_followed, bool(self.frameworks))

    def sleep(self) -> None:
        placement = self._reservation.placement
        reason = self._sleep.sleep() if self._sleep else ""
        if placement.gpus and not placement.request.sleep:
            self._warn(f"{self._spec.name} has no `sleep`, so it keeps its tensors on the GPU. Pass `sleep=True`.")
        elif reason:
            self._warn(f"{self._spec.name} has given back only its cache, because {reason}.")

    def is_asleep(self) -> bool:
        return self._sleep is not None and self._sleep.sleeper.is_asleep

    def interrupt(self) -> None:
        if not (self._sleep and self._sleep.stop_waking()) and (process := self._process):
            process.interrupt()

    def kill(self) -> None:
        if not (self._sleep and self._sleep.stop_waking()) and (process := self._process):
            process.kill()

    def close(self) -> None:
        try:
            self._end_process("its work is done")  # Its exit handlers may need it woken.
        finally:
            if self._sleep:
                self._sleep.close()
            self._reservation.release_and_log("its worker has ended")

    def close_without_locks(self) -> bool:
        if self._process is not None and not self._process.ended:
            return False
        if self._sleep:
            self._sleep.close()
        self._reservation.release()
        return True

    def _start_process(self, settings: Settings) -> WorkerProcess:
        """Return the present process, or a new one that may still be starting."""
        if self._process is not None and self._process.has_died():
            self._end_process("it has died")
        if self._process is None:
            config = self._spec.config
            python = self._spec.interpreter
            environment = settings["environment"]
            imports = tuple(name for name in self.frameworks if name != registry.NUMPY)
            if self._reservation.placement.gpus and not all(map(registry.is_cappable, self._spec.request.budgets)):
                environment = python.with_cuda_wheels(environment)
            timeouts = Timeouts(startup=config.startup or math.inf, grace=config.grace)
            logger.debug("Starting a process for %s.", self._spec.name)
            self._assignment = assignments.assignment_of(self._reservation, config)
            if self._assignment and self._assignment.shim_folder:
                environment = {**environment, **shim_variables.for_shim(self._assignment.shim_folder, environment)}
            self._call_count = 0
            self._has_streams = False
            self._sticky_cuda_error = ""
            self._headers = HeaderBuilder(self._spec, self._reservation, self._released_keys)
            assigned = self._assignment.variables if self._assignment else ()
            wanted = preloads.imports_for(self._function, imports, settings, assigned, timeouts.startup)
            self._process = WorkerProcess(imports, environment, python, timeouts, self._reservation.ledger_file, wanted)
            if self._counters:
                self._send_to_shim(self._process, self._counters.fd)
        return self._process

    def _send_to_shim(self, process: WorkerProcess, counters_fd: int) -> None:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._end_process, "its shim cannot be set up")
            if self._sleep and self._reservation.placement.can_sleep:
                with self._sleep.open_control() as other_end:
                    process.send_to_shim([counters_fd, other_end.fileno()])
            else:
                process.send_to_shim([counters_fd])
            on_failure.pop_all()

    def _started_process(self, settings: Settings, *, may_retry: bool = True) -> WorkerProcess:
        """Return the present process or a new one, once it has been forked."""
        process = self._start_process(settings)
        try:
            process.wait_until_started()
        except Exception:
            self._end_process("it did not start")
            if not (may_retry and process.lost_fork_server):
                raise
            return self._started_process(settings, may_retry=False)
        return process

    def _end_process(self, reason: str) -> None:
        process = self._process
        if process is None:
            return
        try:
            process.end()
        finally:
            self._process = None
            watchdog.unwatch(self._watched)
            if self._sleep:
                self._sleep.detach()
        name = self._spec.name
        logger.debug("Ended process %s of %s, with exit code %s: %s.", process.pid, name, process.exit_code, reason)
        if process.exit_timed_out:
            self._warn(
                f"The worker for {name} was killed, because its threads or exit handlers were "
                f"still at work after {EXIT_SECONDS:g} seconds. Wait for them inside the function."
            )

    def _run_first(self, call: PackedCall, startup: Startup) -> Payload | Failure:
        self._function = call.function or self._function
        process = self._started_process(call.settings)
        for warning in process.warnings:
            self._warn_once(warning)
        if self._watchdog_reasons and not self._headers.has_started:
            self._warn(f"The watchdog stopped the worker between two calls, because {self._watchdog_reasons.pop()}")
        if self._headers.has_started:
            return self._run_call(process, call, None)
        process.serve_requests(self._sleep.marking_callbacks(startup.serve) if self._sleep else startup.serve)
        if startup.setup is None and self._assignment is None:
            return self._run_call(process, call, startup)
        try:
            self._is_setting_up = True
            if failure := self._set_up(process, call, startup):
                return failure
        finally:
            self._is_setting_up = False
        return self._run_call(process, call, None)

    def _run_warm(self, call: PackedCall) -> Payload | Failure | None:
        process = self._process
        if process is None or not self._headers.has_started:
            return None
        # Usually a death since the last call shows in this one. But a channel's handle can be sent only once.
        if (call.transfers or self._watchdog_reasons) and not process.followers and process.has_died():
            self._end_process("it has died")
            return None
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("Reusing process %s of %s for %s.", process.pid, self._spec.name, call.label)
        try:
            return self._run_call(process, call, None)
        except WorkerDied:
            if not process.died_idle:
                raise
        return None

    def _set_up(self, process: WorkerProcess, first: PackedCall, startup: Startup) -> Failure | None:
        """Apply the budgets and run `setup`, as a call of their own: nothing else may run where either failed."""
        setup = startup.setup or PackedCall("setup", [Payload(_EMPTY_CALL, [])], {}, (), first.context)
        setup = setup._replace(settings=first.settings, context=first.context)
        limit = self._spec.config.startup or math.inf
        message = f"Setting up {self._describe(first)} {startup_timeout_text(limit)}"
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._end_process, "setting it up failed")
            self._watch(process)
            outcome = self._exchange(process, setup, startup, waits.countdown(limit, lambda: TimeoutError(message)))
            if isinstance(outcome, Failure):
                return outcome
            on_failure.pop_all()
        if self._sleep and self._assignment and self._assignment.empties_cache:
            self._sleep.attach(process)
        return None

    def _watch(self, process: WorkerProcess) -> None:
        """Record the process in the ledger, and put it under the watchdog."""

        def stop(reason: str) -> None:
            self._watchdog_reasons.append(reason)
            process.kill()

        self._reservation.amend(pid=process.wait_until_started())
        callbacks = watchdog.Callbacks(stop, process.update_caps)
        self._watched = watchdog.watch(self._reservation, self._spec.config, callbacks)
        if self._watched and self._assignment:
            self._assignment = self._assignment._replace(watchdog=self._watched.inbox.address)

    def _run_call(self, process: WorkerProcess, call: PackedCall, startup: Startup | None) -> Payload | Failure:
        countdown = self._countdown(process, call) if call.meters or self._spec.request.timeout else None
        try:
            return self._exchange(process, call, startup, countdown)
        finally:
            self._call_count += call.is_counted
            if reason := self._reason_to_replace(process, call):
                self._end_process(reason)

    def _countdown(self, process: WorkerProcess, call: PackedCall) -> waits.Countdown:
        if call.meters:
            return meters.countdown(call.meters, process.is_stopped)
        timeout = self._spec.request.timeout or math.inf
        return waits.countdown(timeout, functools.partial(waits.timed_out, self._describe(call), timeout))

    def _exchange(
        self, process: WorkerProcess, call: PackedCall, startup: Startup | None, countdown: waits.Countdown | None
    ) -> Payload | Failure:
        header, outgoing = None, call.payloads
        if not process.followers:
            header = self._headers.build(process, call, self.frameworks, startup, self._assignment)
        if call.followers and type(header) is str:
            header = [header, *(label for label, _ in call.followers)]
            outgoing = [*outgoing, *(payload for _, payload in call.followers)]
        sockets = [transfer.socket for transfer in call.transfers if transfer.socket] if call.transfers else ()
        reply, payloads, _ = process.exchange(header, outgoing, sockets, self._describe(call), countdown, call.context)
        if reply is None:
            if self._is_budget_learned:
                self.usage = Usage(self.usage.cap, was_refused=self._has_cap_refused())
            return payloads[0]
        reply = ReplyHeader(*reply)
        outcome = self._handle_reply(reply, payloads, call)
        self.usage = self.usage._replace(
            peaks=peaks_of(self._reservation, reply.peaks, self._watched) if reply.peaks else {},
            has_returned=startup is None and not isinstance(outcome, Failure),
            ran_out=isinstance(outcome, Failure) and bool(outcome.oom_message),
            was_refused=reply.was_refused or self._has_cap_refused(),
        )
        return outcome

    def _handle_reply(self, reply: ReplyHeader, payloads: list[Payload], call: PackedCall) -> Payload | Failure:
        self.frameworks = self.frameworks or reply.frameworks
        self._sticky_cuda_error = reply.sticky_cuda_error
        self._has_state, self._has_streams = reply.has_state, reply.has_streams
        if any(size is not None for size in reply.pool_sizes):
            reservation = self._reservation
            measuring.measure_worker(
                reservation.entry.pid, reply.frameworks, reservation.placement.gpus, reply.pool_sizes
            )
        for warning in reply.warnings:
            self._warn_once(warning)
        note = ""
        if reply.sticky_cuda_error:
            note = f"{reply.sticky_cuda_error} has broken the worker's CUDA context, so its process is replaced."
        if reply.failure is None:
            if note:
                self._warn_once(note)
            return payloads[0]
        if message := self._refusal_message(call):
            return Failure(reply.failure, payloads, oom_message=f"{message} {note}".strip())
        if reply.oom_framework and self._assignment:
            return Failure(reply.failure, payloads, oom_message=self._oom_message(call, reply.oom_framework))
        return Failure(reply.failure, payloads, note)

    def _refusal_message(self, call: PackedCall) -> str:
        """Return the text of an `OutOfMemory` if the driver cap has refused a request during the call, or else ""."""
        if not self._has_cap_refused():
            return ""
        return assignments.refusal_message(self._describe(call), self.frameworks, self._reservation)

    def _has_cap_refused(self) -> bool:
        return self._counters is not None and self._counters.refusals != self._refusals_before_call

    def _oom_message(self, call: PackedCall, framework: str) -> str:
        assert self._assignment is not None
        grant = self._assignment.grants[framework]
        if self._watched and framework in self._assignment.adjustable:
            grant = dataclasses.replace(grant, caps=self._watched.caps if self._watched.is_capped else None)
        return assignments.oom_message(self._describe(call), framework, self._reservation, grant, self._spec.config)

    def _reason_to_replace(self, process: WorkerProcess, call: PackedCall) -> str:
        """Say why the process must not take another call, or return "" if it may."""
        max_calls, max_host_memory, restart = self._spec.recycle
        if process.ended:
            return "it died or was stopped"
        if self._sticky_cuda_error:
            return f"{self._sticky_cuda_error} has broken its CUDA context"
        if call.object_key and not call.is_counted:  # It is part of a restart.
            return ""
        if max_calls and self._call_count >= max_calls:
            if not self._has_streams:
                return f"it has reached max_calls={max_calls}"
            if self._call_count > max_calls:
                self._warn_once(f"The worker has passed max_calls={max_calls}, {_KEPT_FOR_STREAMS}")
        if max_host_memory and process.host_memory() > max_host_memory:
            limit = f"max_host_memory={format_size(max_host_memory)}"
            if self._has_streams:
                self._warn_once(f"The worker has grown past {limit}, {_KEPT_FOR_STREAMS}")
            elif restart or not self._has_state:
                return f"it has grown past {limit}"
            else:
                self._warn_once(
                    f"The worker has grown past {limit}, but its process is kept for as long as it holds objects from "
                    "`create`, or channels. Drop their proxies, or pass `restart=True`."
                )
        return ""

    def _describe(self, call: PackedCall) -> str:
        """Name the call for a message, with the worker's own name if the user gave it one."""
        name = self._spec.options.name
        return call.label if name is None or name == call.label else f"{call.label} in {name}"

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self._warn(message)
