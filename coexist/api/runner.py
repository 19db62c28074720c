"""Runs calls in a worker process, and starts a new process whenever the last one is gone."""

import contextlib
import contextvars
import dataclasses
import functools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from coexist import registry, shield
from coexist.api import allowances, remarks
from coexist.api.jobs import Invocation, Job, Packer, name_of, run_setup
from coexist.broker import bookings, requests, watchdog
from coexist.capture import failures, frameworks, parcels, settings
from coexist.capture.pickler import Reducers
from coexist.channels import tickets
from coexist.config import Config
from coexist.errors import OutOfMemory, WorkerDied
from coexist.options import Options
from coexist.process import enforcer, interpreters, threads
from coexist.process.handle import EXIT_SECONDS, Patience, Process, Watch, too_slow_to_start
from coexist.process.messages import Allowance, Reply, Request
from coexist.sizes import format_size
from coexist.transport import flat
from coexist.transport.link import Parcel
from coexist.transport.values import Destination


class Lifespan(NamedTuple):
    """When a process is replaced."""

    calls: int | None = None
    host_memory: int | None = None


class Runner:
    """Any thread may `prepare`, `interrupt` or `kill`. The rest is for one thread at a time."""

    def __init__(
        self,
        name: str,
        options: Options,
        config: Config,
        lifespan: Lifespan | None = None,
        reducers: Reducers | None = None,
    ) -> None:
        self.options, self._config = options, config
        self.frameworks = options.framework or ()
        self.request = self._request(name)
        #: Its part of the GPUs, held until `close`. If none is given, the first process books one.
        self.booking: bookings.Booking | None = None
        self.process: Process | None = None
        self._released: deque[int] = deque()
        #: Tokens of the channels that were given to its objects, or to `setup`.
        self.kept_channels: set[bytes] = set()
        #: `launch` replaces this, so that warnings come from the thread, and the line, that called it.
        self.warn: Callable[[str], None] = remarks.warn
        #: How many processes share the cores with this one's, itself included. It is asked at each one's first call.
        self.sharers: Callable[[], int] = lambda: 1
        self.patience = Patience(config.startup or math.inf, config.grace)
        self._lifespan, self._packer = lifespan or Lifespan(), Packer(reducers or {})
        self._reader: settings.Reader | None = None
        self._last_sent: settings.Settings | None = None
        self._relayed = (False, False)
        self._allowance: Allowance | None = None
        self._first_settings: settings.Settings = {}
        self._seeds: settings.Seeds | None = None
        self._applied: settings.Settings = {}
        self._warned: set[str] = set()
        self._calls = 0
        self._queue = os.urandom(8)
        self.running: Job | None = None
        #: The identity of the thread that runs it.
        self.thread: int | None = None
        self._switching = threading.Lock()
        self._is_spent = self._is_unwanted = self._has_state = False
        self._ward: watchdog.Ward | None = None
        #: Why the watchdog stopped the process, until the user has been told.
        self._verdicts: list[str] = []

    def decide(self, *roots: Any, built: Any = None) -> None:
        """Take the frameworks that these use, unless the worker has some."""
        if not self.frameworks:
            self.frameworks = frameworks.used_by(*roots, self.options.setup, every_method_of=built)
            if self.frameworks and self.booking is None:
                self.request = self._request(self.request.name)

    def prepare(
        self,
        function: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        what: str = "",
        keeps: bool = False,
        shown: int = 0,
        destination: Destination | None = None,
        repeat: tuple[Hashable, Any] | None = None,
    ) -> Job:
        """`shown` is the index of the first argument that the user wrote. With `keeps`, the one before is run.

        `repeat` has a key for `prepare_repeat`, and the function or class of the user's that the call runs.
        """
        what, call = what or name_of(function), Invocation(function, args, kwargs or {}, shown)
        if (
            repeat
            and self._reader
            and flat.may_be_flat((*args[shown:], *call.kwargs.values()))
            and self._packer.learn(*repeat, call, what, self.frameworks)
            and (job := self.prepare_repeat(repeat[0], tuple(args[shown:]), call.kwargs))
        ):
            return job
        subject = args[shown - 1] if keeps else function
        self.decide(function, args, kwargs, built=subject if keeps else None)
        queue = None if destination else self._queue  # Functions that are given a destination run side by side.
        destination = destination or Destination(self.frameworks, lane=self.frameworks)
        parcel, channels, proxies = self._packer.pack(call, what, subject, destination)
        if self._seeds is None:
            self._first_settings = self._settings(None)
            self._seeds = settings.draw_seeds()
        now = self._settings(self.frameworks or None)
        if self.frameworks and not self._reader:
            self._reader = settings.Reader(functools.partial(_settings, self.request, self.frameworks), self.frameworks)
        issued = tickets.issue(channels.values(), what, destination.lane, queue)
        if keeps:
            self.kept_channels.update(channels)
        return Job(what, [parcel], now, issued, contextvars.copy_context(), keeps=keeps, proxies=proxies)

    def prepare_repeat(self, key: Hashable, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Job | None:
        """None unless the call is as an earlier one with this key was, but for the values of its flat arguments."""
        if kwargs:
            key, args = (key, *kwargs), (*args, *kwargs.values())
        repeat = self._packer.repeats.known.get(key)
        if not (
            repeat and self._reader and repeat.is_current() and (parcel := flat.pack(args, self._packer.pool, False))
        ):
            return None
        parcel.attachments.append(repeat.constant)
        return Job(repeat.what, [parcel], self._reader.read(), [], contextvars.copy_context(), True)

    def start(self, environment: Mapping[str, str] | None = None) -> Process:
        """The present process, or a new one that may still be starting."""
        if self.process is not None and self.process.has_died():
            self.end_process()
        if self.process is None:
            if self.booking is None:
                plan, [self.booking] = bookings.book(
                    [self.request], self._config, "isolate", lambda: not self._is_unwanted
                )
                self._warn_once(plan.warnings)
            self._allowance = allowances.allowance_of(self.booking, self._config)
            imports = tuple(name for name in self.frameworks if name != registry.NUMPY)
            environment = environment or self._settings(())["environment"]
            if self.booking.placement.gpus and not all(map(registry.is_cappable, self.request.budgets)):
                environment = interpreters.with_cuda_wheels(environment, self.request.python)
            self.process = Process(imports, environment, self.request.python, self.patience, self.booking.record)
            self._applied, self._last_sent, self._calls, self._is_spent = {}, None, 0, False
        return self.process

    def run(self, job: Job) -> Any:
        self.running, self.thread, self._is_unwanted = job, threading.get_ident(), False
        warm = self.process if self._calls else None
        try:
            try:
                return self._run(job)
            except WorkerDied:
                if not (warm and warm.died_idle):
                    raise
            return self._run(job)
        except WorkerDied:
            if not self._verdicts:
                raise
            others = self.booking.describe_others() if self.booking else ""
            raise OutOfMemory(f"The watchdog stopped {job.what}, because {self._verdicts.pop()} {others}") from None
        finally:
            with self._switching:
                self.running = self.thread = None
            job.discard()

    def release(self, key: int) -> None:
        """Let the worker drop a held object. Safe in a finaliser."""
        self._packer.repeats.clear()  # The worker's copies of these refer to it.
        self._released.append(key)

    def interrupt(self, job: Job) -> None:
        """If that job is running. It may be between two steps, so go on until it has ended. Does not wait."""
        with self._switching:
            self._is_unwanted |= self.running is job  # It may be waiting for memory.
            if self.running is job and (process := self.process):
                process.interrupt()

    def kill(self, job: Job) -> None:
        """As `interrupt`."""
        with self._switching:
            if self.running is job and (process := self.process):
                process.kill()

    def end_process(self) -> None:
        if process := self.process:
            process.end()
            self.process = None
            watchdog.dismiss(self._ward)
            if process.overstayed:
                self.warn(
                    f"The worker for {self.request.name} was killed, because its threads or exit handlers were "
                    f"still at work after {EXIT_SECONDS:g} seconds. Wait for them inside the function."
                )

    def close(self) -> None:
        try:
            self.end_process()
        finally:
            self._packer.pool.abandon()
            if self.booking is not None:
                self.booking.release()

    def _run(self, job: Job) -> Any:
        process = self.process
        # With no channel in play, a death since the last call shows in this one, which then goes to a new process.
        if process is None or process.ended or not self._calls or job.tickets or self._verdicts:
            process = self.start(job.settings["environment"])
            if self._verdicts and process.pid is None:
                self.warn(f"The watchdog stopped the worker between two calls, because {self._verdicts.pop()}")
            if not self._applied and (self.options.setup or self._allowance):
                self._set_up(process, job)
        watch, timeout = job.watch, self.request.timeout
        if timeout and not watch:
            watch = threads.countdown(timeout, functools.partial(threads.timed_out, job.what, timeout))
        try:
            return self._exchange(process, job, watch)
        finally:
            self._calls += 1
            calls, memory = self._lifespan
            if (
                self._calls == calls
                or self._is_spent
                or process.ended
                or (memory and self._has_outgrown(process, memory))
            ):
                self.end_process()

    def _set_up(self, process: Process, first: Job) -> None:
        """Budgets and `setup` are a call by themselves, since no other may run in a process where either failed."""
        limit = self.patience.startup
        watch = threads.countdown(limit, lambda: TimeoutError(f"Setting up {first.what} {too_slow_to_start(limit)}"))
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.end_process)
            self._put_under_watch(process)
            setup = self.prepare(run_setup, [self.options.setup], what="setup", keeps=True, shown=1)
            on_failure.callback(setup.discard)
            self._exchange(process, setup._replace(settings=first.settings, context=first.context), watch)
            on_failure.pop_all()

    def _put_under_watch(self, process: Process) -> None:
        def stop(reason: str) -> None:
            self._verdicts.append(reason)
            process.kill()

        assert self.booking is not None
        self.booking.amend(pid=process.wait_until_started())
        self._ward = watchdog.watch(self.booking, self._config, watchdog.Orders(stop, process.recap))

    def _request(self, name: str) -> requests.Request:
        request = requests.make(name, self.frameworks, self.options, self._config)
        interpreters.check(request.python, self.frameworks)
        return request

    def _settings(self, of: tuple[str, ...] | None) -> settings.Settings:
        return _settings(self.request, of)

    def _news(self, process: Process, job: Job) -> tuple[Any, ...]:
        assert self.booking is not None and self._seeds is not None
        wanted, seeds, allowance = job.settings, None, None
        if not self._applied:
            wanted, allowance = self._first_settings | wanted, self._allowance
            if (sharers := self.sharers()) > 1:
                wanted[settings.SHARE] = {"cores": max(1, len(os.sched_getaffinity(0)) // sharers)}
            seeds, self._seeds = self._seeds, settings.next_seeds(self._seeds)
            self._applied = {"environment": process.template.environment}
        changed, released, stubs = {}, [], []
        if wanted is not self._last_sent:
            changed, self._last_sent = settings.changes(self._applied, wanted), wanted
            self._applied |= wanted
        while self._released:
            released.append(self._released.popleft())
        for ticket in job.tickets:
            stubs.append(ticket.stub.with_slabs(bookings.slabs_of(self.booking, self._config)))
        request = Request(
            job.what,
            self.frameworks,
            changed,
            seeds,
            allowance,
            released,
            job.keeps,
            job.lanes,
            stubs,
            self._relayed,
            job.is_repeat,
        )
        return tuple(request)

    def _exchange(self, process: Process, job: Job, watch: Watch | None) -> Any:
        with shield.Up():
            before, self._relayed = self._relayed, process.streams.before_call()
            if job.is_repeat and job.settings is self._last_sent and before == self._relayed and not self._released:
                note, packed, _ = process.exchange(job.what, job.parcels, (), job.what, watch, job.context)
            else:
                note, wires = self._news(process, job), [ticket.wire for ticket in job.tickets]
                note, packed, _ = process.exchange(note, job.parcels, wires, job.what, watch, job.context)
        if note is not None:
            job.discard()
            self._heed(Reply(*note), packed, job.what)
        return parcels.unpack(packed[0], f"{job.what}'s result")

    def _heed(self, reply: Reply, packed: list[Parcel], what: str) -> None:
        """Raises if the call failed."""
        assert self.booking is not None
        self.frameworks = self.frameworks or reply.frameworks
        self._is_spent = bool(reply.poison)
        self._has_state = reply.has_state
        broken = reply.poison and f"{reply.poison} has broken the worker's CUDA context, so its process is replaced."
        if reply.warnings or broken:
            self._warn_once([*reply.warnings, *([broken] if broken and reply.failure is None else [])])
        if reply.failure is None:
            return
        if reply.out_of_memory and self._allowance:
            grant = self._allowance.grants[reply.out_of_memory]
            if self._ward and reply.out_of_memory in self._allowance.adjustable:
                grant = dataclasses.replace(grant, caps=self._ward.caps if self._ward.is_capped else None)
            raise allowances.out_of_memory(
                what, reply.out_of_memory, self.booking, grant, self._config
            ) from failures.unpack(reply.failure, packed)
        raise failures.with_note(failures.unpack(reply.failure, packed), broken)

    def _has_outgrown(self, process: Process, most: int) -> bool:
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


def _settings(request: requests.Request, of: tuple[str, ...] | None) -> settings.Settings:
    return settings.read({**enforcer.replaced, **request.env}, interpreters.module_path(request.python), of)
