"""Functions that run at the same time, in a process each or in one: what `launch` and `pipeline` share."""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from coexist.adapter import Array
from coexist.api.task import split_options
from coexist.base import waits
from coexist.base.log import warn
from coexist.broker import plans
from coexist.broker.requests import Request
from coexist.channels.channel import Channel
from coexist.config import Config
from coexist.config.options import Options, parse_mode, parse_named
from coexist.engine import allocation
from coexist.engine.calls import PackedCall, name_of, run_setup
from coexist.engine.client import Client
from coexist.engine.sites import Site
from coexist.pickling.values import Destination
from coexist.protocol.messages import ThreadSpec
from coexist.protocol.meters import Timer

# For the others when one has failed: enough to run their `finally` blocks, and hardly a delay to the error.
_SHORT_GRACE = 0.5


class FunctionSpec(NamedTuple):
    runner: Client
    function: Callable[..., Any]
    #: With these, `function` is coexist's own, and the first is what the user gave.
    args: tuple[Any, ...] = ()
    #: Besides its own.
    timeout: float | None = None
    #: In a chain, which of the meters is its own.
    row: int = 0


class Chain(NamedTuple):
    """What joins a pipeline's stages. A failure in a shared process waits for the stages after it."""

    meters: Array
    channels: Sequence[Channel]


class GroupProcess(NamedTuple):
    """One process."""

    runner: Client
    site: Site
    #: The indices of the members that it runs.
    members: list[int]
    is_shared: bool


def check_mode(mode: str | None) -> str | None:
    return None if mode is None else parse_named("mode", parse_mode, mode)


def runner_for(given: Any, engine: str | None, settings: Config) -> tuple[Client, Any]:
    """With the plain function. A task's own engine wins."""
    function, options = split_options(given)
    return Client(name_of(function), options.over(Options.parse({"engine": engine})), settings), function


class WorkerGroup:
    """Books, packs and starts. If that fails, nothing has run and nothing is held."""

    def __init__(
        self, members: Sequence[FunctionSpec], settings: Config, mode: str | None, chain: Chain | None = None
    ) -> None:
        self.remarks: list[str] = []
        self._members, self._chain, self._grace = members, chain, settings.grace
        self._timers: dict[int, Timer] = {}
        self._started = 0
        with contextlib.ExitStack() as cleanup:
            #: In the order of their last members.
            self.crews: list[GroupProcess] = []
            sites = allocation.occupy([each.runner.station for each in members], settings, mode, chain, cleanup)
            self.plan = plans.combine([self._book(site, group, mode, cleanup) for site, group in sites])
            self.crews.sort(key=lambda crew: crew.members[-1])
            for remark in self.plan.warnings:
                warn(remark)
            jobs = [self._prepare(crew, cleanup) for crew in self.crews]
            self._members, self._chain = (), None  # Their shared memory must not outlast `close`.
            #: One for each crew, whose process has been reaped by the time that it has a result.
            self.outcomes: list[Future[Any]] = [Future() for _ in jobs]
            cleanup.callback(self._stop, jobs)
            for crew, job, outcome in zip(self.crews, jobs, self.outcomes, strict=True):
                work = (crew.runner, job, outcome)
                threading.Thread(target=_run, args=work, name="coexist-launch", daemon=True).start()
                self._started += 1
            self._cleanup = cleanup.pop_all()

    def close(self, cause: BaseException | None = None) -> None:
        """Stop what still runs, and return once every process has been reaped."""
        if not isinstance(cause, KeyboardInterrupt):
            self._grace = min(self._grace, _SHORT_GRACE)
        self._cleanup.close()
        self.outcomes = []  # An exception in one refers to the frame that raised it, and so to this.

    def give_warnings(self) -> None:
        """On the user's own thread, so that they point at the user's line."""
        remarks, self.remarks[:] = dict.fromkeys(self.remarks), []
        for remark in remarks:
            warn(remark)

    def _book(self, site: Site, group: list[int], mode: str | None, cleanup: contextlib.ExitStack) -> plans.Plan:
        runners = [self._members[index].runner for index in group]
        plan = site.book(list(map(self._timed_request, group)), mode)
        if plan.mode == "partition":
            crews = [GroupProcess(_shared_runner(runners, plan.placements[0].request), site, group, True)]
        else:
            crews = [GroupProcess(runner, site, [index], False) for runner, index in zip(runners, group, strict=True)]
        # In a chain only stages of one kind share the cores, since the slowest may need them all.
        kinds = [crew.runner.station.frameworks if self._chain else () for crew in crews]
        for placement, crew in enumerate(crews):
            station = crew.runner.station
            station.warn, station.sharers = self.remarks.append, functools.partial(kinds.count, kinds[placement])
            if self._chain:
                station.meters, station.rows = self._chain.meters, [self._members[n].row for n in crew.members]
                cleanup.callback(setattr, station, "meters", None)
            cleanup.callback(crew.runner.close)
            site.assign(station, placement)
        self.crews += crews
        return plan

    def _timed_request(self, index: int) -> Request:
        member = self._members[index]
        station = member.runner.station
        timeout = min(filter(None, (member.timeout, station.request.timeout)), default=None)
        if self._chain and timeout:
            self._timers[index], timeout = Timer(station.request.name, member.row, timeout), None
        station.request = dataclasses.replace(station.request, timeout=timeout)
        return station.request

    def _prepare(self, crew: GroupProcess, cleanup: contextlib.ExitStack) -> PackedCall:
        jobs, thread_specs = [], []
        for member in map(self._members.__getitem__, crew.members):
            own, shown = member.runner.station, 1 if member.args else 0
            destination = Destination(crew.runner.station.frameworks, tensor_frameworks=own.frameworks)
            jobs.append(
                crew.runner.prepare(
                    member.function, member.args, label=own.request.name, shown=shown, destination=destination
                )
            )
            cleanup.callback(jobs[-1].discard)
            thread_specs.append(ThreadSpec(own.request.name, own.request.timeout, bool(self._chain)))
        job = _merge(jobs, crew.runner.station.request.name, thread_specs) if crew.is_shared else jobs[0]
        return job._replace(timers=tuple(self._timers[index] for index in crew.members if index in self._timers))

    def _stop(self, jobs: list[PackedCall]) -> None:
        def to_all(action: str) -> None:
            for crew, job in zip(self.crews, jobs, strict=True):
                getattr(crew.runner.station, action)(job)

        def have_ended() -> bool:  # Not `Thread.join`, which takes a thread for finished once Ctrl-C has hit it.
            return all(outcome.done() for outcome in self.outcomes[: self._started])

        waits.interrupt_then_kill(
            lambda: to_all("interrupt"), lambda: to_all("kill"), have_ended, grace=self._grace, kill_timeout=math.inf
        )


def _run(runner: Client, job: PackedCall, outcome: Future[Any]) -> None:
    try:
        result = runner.run(job)
        runner.close()  # Now, so that its memory is free for those still running.
        outcome.set_result(result)
    except BaseException as error:
        outcome.set_exception(error)
        del outcome  # The exception refers to this frame.


def _shared_runner(runners: Sequence[Client], request: Request) -> Client:
    stations = [runner.station for runner in runners]
    frameworks = tuple(dict.fromkeys(name for station in stations for name in station.frameworks))
    setups = dict.fromkeys(station.options.setup for station in stations if station.options.setup)
    options = Options(
        frameworks or None,
        python=request.python,
        setup=functools.partial(run_setup, *setups) if setups else None,
        engine=stations[0].engine,
    )
    # The options that must agree have been checked, so the config file has no more to say.
    shared = Client(request.name, options, dataclasses.replace(stations[0].config, tables={}))
    # The worker times each function. This is for one that never lets go of the GIL.
    timeout = max(station.request.timeout or math.inf for station in stations)
    shared.station.request = dataclasses.replace(request, timeout=timeout)
    return shared


def _merge(jobs: Sequence[PackedCall], name: str, thread_specs: Sequence[ThreadSpec]) -> PackedCall:
    return PackedCall(
        name,
        [job.payloads.pop() for job in jobs],
        jobs[-1].settings,
        [
            each._replace(info=each.info._replace(function_index=lane))
            for lane, job in enumerate(jobs)
            for each in job.tickets
        ],
        jobs[-1].context,
        thread_specs=tuple(thread_specs),
    )
