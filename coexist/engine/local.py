"""Runs calls in a worker process on this machine, and starts a new process whenever the last one is gone."""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from coexist import registry
from coexist.base import signals, waits
from coexist.broker import measuring, requests, reservations, watchdog
from coexist.channels import transfers
from coexist.channels.channel import Channel
from coexist.config import Config
from coexist.config.options import LOCAL, Options
from coexist.config.units import format_size
from coexist.engine import assignments
from coexist.engine.base import Failure, PackSetup, RecyclePolicy, Supervisor
from coexist.engine.calls import PackedCall
from coexist.errors import OutOfMemory, WorkerDied
from coexist.ipc.connection import Payload
from coexist.ipc.slabs import SlabBudget
from coexist.limits import allocators
from coexist.process.handle import EXIT_SECONDS, Watch, WorkerProcess, startup_timeout_text
from coexist.protocol.messages import GpuAssignment, Reply, Request
from coexist.state import interpreters, settings
from coexist.state.interpreters import Interpreter


def request_for(name: str, frameworks: tuple[str, ...], options: Options, config: Config) -> requests.Request:
    """Raises unless this machine has the interpreter and the frameworks."""
    request = requests.make(name, frameworks, options, config)
    Interpreter(request.python, request.env).check(frameworks)
    return request


class LocalSupervisor(Supervisor):
    engine = LOCAL

    def __init__(
        self,
        request: requests.Request,
        frameworks: tuple[str, ...],
        options: Options,
        config: Config,
        lifespan: RecyclePolicy,
    ) -> None:
        super().__init__(request, frameworks, options, config, lifespan)
        #: If none is given, the first process books one.
        self.reservation: reservations.Reservation | None = None
        self.process: WorkerProcess | None = None
        self._last_sent: settings.Settings | None = None
        self._relayed = (False, False)
        self._assignment: GpuAssignment | None = None
        self._applied: settings.Settings = {}
        self._warned: set[str] = set()
        self._calls = 0
        self._is_spent = self._is_unwanted = self._has_state = False
        self._watched: watchdog.WatchedProcess | None = None
        #: Why the watchdog stopped the process, until the user has been told.
        self._verdicts: list[str] = []

    @property
    def is_booked(self) -> bool:
        return self.reservation is not None

    @property
    def pid(self) -> int | None:
        process = self.process
        return None if process is None or process.has_died() else process.pid

    def read_settings(self, frameworks: tuple[str, ...] | None) -> settings.Settings:
        python, env = self.request.python, self.request.env
        path = Interpreter(python, env).module_path()
        return settings.read(
            {**interpreters.variables(python), **allocators.original_variables, **env}, path, frameworks
        )

    def issue(
        self, channels: Iterable[Channel], name: str, frameworks: tuple[str, ...], queue: bytes | None
    ) -> list[transfers.HandleTransfer]:
        return transfers.issue(channels, name, frameworks, queue)

    def start(self, settings: settings.Settings) -> None:
        self._start(settings["environment"])

    def wait_for_pid(self, settings: settings.Settings) -> int:
        try:
            return self._start(settings["environment"]).wait_until_started()
        except Exception:
            self._end_process()
            raise

    def run(self, job: PackedCall, pack_setup: PackSetup) -> Payload | Failure:
        self.running, self.thread, self._is_unwanted = job, threading.get_ident(), False
        warm = self.process if self._calls else None
        try:
            try:
                return self._run(job, pack_setup)
            except WorkerDied:
                if not (warm and warm.died_idle):
                    raise
            return self._run(job, pack_setup)
        except WorkerDied:
            if not self._verdicts:
                raise
            others = self.reservation.describe_others() if self.reservation else ""
            raise OutOfMemory(f"The watchdog stopped {job.label}, because {self._verdicts.pop()} {others}") from None
        finally:
            self.running = self.thread = None  # First, since Ctrl-C can land in any call.
            job.discard()
            with self._switching:  # An `interrupt` that has seen this job must not reach the next.
                pass

    def interrupt(self, job: PackedCall) -> None:
        with self._switching:
            self._is_unwanted |= self.running is job  # It may be waiting for memory.
            if self.running is job and (process := self.process):
                process.interrupt()

    def kill(self, job: PackedCall) -> None:
        with self._switching:
            if self.running is job and (process := self.process):
                process.kill()

    def close(self) -> None:
        try:
            self._end_process()
        finally:
            if self.reservation is not None:
                self.reservation.release()

    def abandon(self) -> None:
        if self.process is not None and not self.process.ended:
            waits.run_from_finaliser(self.close)
        elif self.reservation is not None:
            self.reservation.release()

    def _start(self, environment: Mapping[str, str]) -> WorkerProcess:
        """The present process, or a new one that may still be starting."""
        if self.process is not None and self.process.has_died():
            self._end_process()
        if self.process is None:
            if self.reservation is None:
                plan, [self.reservation] = reservations.reserve(
                    [self.request], self.config, "isolate", lambda: not self._is_unwanted
                )
                self._warn_once(plan.warnings)
            self._assignment = assignments.assignment_of(self.reservation, self.config)
            imports = tuple(name for name in self.frameworks if name != registry.NUMPY)
            python = Interpreter(self.request.python, self.request.env)
            if self.reservation.placement.gpus and not all(map(registry.is_cappable, self.request.budgets)):
                environment = python.with_cuda_wheels(environment)
            self.process = WorkerProcess(imports, environment, python, self.patience, self.reservation.ledger_file)
            self._applied, self._last_sent, self._calls, self._is_spent = {}, None, 0, False
        return self.process

    def _end_process(self) -> None:
        if process := self.process:
            process.end()
            self.process = None
            watchdog.unwatch(self._watched)
            if process.exit_timed_out:
                self.warn(
                    f"The worker for {self.request.name} was killed, because its threads or exit handlers were "
                    f"still at work after {EXIT_SECONDS:g} seconds. Wait for them inside the function."
                )

    def _run(self, job: PackedCall, pack_setup: PackSetup) -> Payload | Failure:
        process = self.process
        # With no channel in play, a death since the last call shows in this one, which then goes to a new process.
        if process is None or process.ended or not self._calls or job.tickets or self._verdicts:
            process = self._start(job.settings["environment"])
            if self._verdicts and process.pid is None:
                self.warn(f"The watchdog stopped the worker between two calls, because {self._verdicts.pop()}")
            needs_setup = not self._applied and (self.options.setup or self._assignment)
            if needs_setup and (failure := self._set_up(process, job, pack_setup)):
                return failure
        watch = self._watch(job) if job.timers or self.request.timeout else None
        try:
            return self._exchange(process, job, watch)
        finally:
            self._calls += 1
            calls, memory = self.lifespan
            if (
                self._calls == calls
                or self._is_spent
                or process.ended
                or (memory and self._has_outgrown(process, memory))
            ):
                self._end_process()

    def _watch(self, job: PackedCall) -> Watch:
        meters, timers, timeout = self.meters, job.timers, self.request.timeout
        if meters is not None and timers:
            return lambda: min(timer.left(meters) for timer in timers)
        assert timeout is not None
        return waits.countdown(timeout, functools.partial(waits.timed_out, job.label, timeout))

    def _set_up(self, process: WorkerProcess, first: PackedCall, pack_setup: PackSetup) -> Failure | None:
        """Budgets and `setup` are a call by themselves, since no other may run in a process where either failed."""
        limit = self.patience.startup
        watch = waits.countdown(limit, lambda: TimeoutError(f"Setting up {first.label} {startup_timeout_text(limit)}"))
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._end_process)
            self._put_under_watch(process)
            setup = pack_setup()
            on_failure.callback(setup.discard)
            outcome = self._exchange(process, setup._replace(settings=first.settings, context=first.context), watch)
            if isinstance(outcome, Failure):
                return outcome
            on_failure.pop_all()
        return None

    def _put_under_watch(self, process: WorkerProcess) -> None:
        def stop(reason: str) -> None:
            self._verdicts.append(reason)
            process.kill()

        assert self.reservation is not None
        self.reservation.amend(pid=process.wait_until_started())
        self._watched = watchdog.watch(self.reservation, self.config, watchdog.Callbacks(stop, process.update_caps))
        if self._watched and self._assignment:
            self._assignment = self._assignment._replace(watchdog=self._watched.inbox.address)

    def _news(self, process: WorkerProcess, job: PackedCall) -> tuple[Any, ...]:
        assert self.reservation is not None and self.seeds is not None
        wanted, seeds, assignment = job.settings, None, None
        if not self._applied:
            wanted, assignment = self.first_settings | wanted, self._assignment
            if (sharers := self.sharers()) > 1:
                wanted[settings.SHARE] = {"cores": max(1, len(os.sched_getaffinity(0)) // sharers)}
            seeds, self.seeds = self.seeds, settings.next_seeds(self.seeds)
            self._applied = {"environment": process.fork_server.environment}
        changed, released, handles = {}, [], []
        if wanted is not self._last_sent:
            changed, self._last_sent = settings.changes(self._applied, wanted), wanted
            self._applied |= wanted
        while self.released:
            released.append(self.released.popleft())
        for ticket in job.tickets:
            size = reservations.slabs_of(self.reservation, self.config)
            reserve = functools.partial(reservations.reserve_slab, self.reservation.entry)
            handles.append(ticket.info.with_slabs(SlabBudget(size, reserve)))
        request = Request(
            job.label,
            self.frameworks,
            changed,
            seeds,
            assignment,
            released,
            job.persistent,
            job.thread_specs,
            handles,
            self._relayed,
            job.is_cached,
        )
        return tuple(request)

    def _exchange(self, process: WorkerProcess, job: PackedCall, watch: Watch | None) -> Payload | Failure:
        with signals.defer_sigint():
            before, self._relayed = self._relayed, process.streams.before_call()
            if job.is_cached and job.settings is self._last_sent and before == self._relayed and not self.released:
                note, packed, _ = process.exchange(job.label, job.payloads, (), job.label, watch, job.context)
            else:
                note, wires = self._news(process, job), [ticket.socket for ticket in job.tickets if ticket.socket]
                note, packed, _ = process.exchange(note, job.payloads, wires, job.label, watch, job.context)
        return packed[0] if note is None else self._heed(Reply(*note), packed, job.label)

    def _heed(self, reply: Reply, packed: list[Payload], label: str) -> Payload | Failure:
        assert self.reservation is not None
        self.frameworks = self.frameworks or reply.frameworks
        self._is_spent = bool(reply.sticky_cuda_error)
        self._has_state = reply.has_state
        if any(size is not None for size in reply.pools):
            measuring.measure_worker(
                self.reservation.entry.pid, reply.frameworks, self.reservation.placement.gpus, reply.pools
            )
        broken = (
            reply.sticky_cuda_error
            and f"{reply.sticky_cuda_error} has broken the worker's CUDA context, so its process is replaced."
        )
        if reply.warnings or broken:
            self._warn_once([*reply.warnings, *([broken] if broken and reply.failure is None else [])])
        if reply.failure is None:
            return packed[0]
        if reply.out_of_memory and self._assignment:
            grant = self._assignment.grants[reply.out_of_memory]
            if self._watched and reply.out_of_memory in self._assignment.adjustable:
                grant = dataclasses.replace(grant, caps=self._watched.caps if self._watched.is_capped else None)
            shortage = assignments.oom_message(label, reply.out_of_memory, self.reservation, grant, self.config)
            return Failure(reply.failure, packed, shortage=shortage)
        return Failure(reply.failure, packed, broken)

    def _has_outgrown(self, process: WorkerProcess, most: int) -> bool:
        if process.host_memory() <= most:
            return False
        if self._has_state:
            self._warn_once(
                [
                    f"The worker has grown past max_host_memory={format_size(most)}, but its process is kept for "
                    "as long as it holds objects from `create`, or channels. Drop their proxies."
                ]
            )
        return not self._has_state

    def _warn_once(self, messages: Sequence[str]) -> None:
        for message in messages:
            if message not in self._warned:
                self._warned.add(message)
                self.warn(message)
