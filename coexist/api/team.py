"""Functions that run at the same time, in a process each or in one: what `launch` and `pipeline` share."""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from coexist import config
from coexist.api import waiting
from coexist.api.jobs import Job, run_setup
from coexist.api.remarks import warn
from coexist.api.runner import Runner
from coexist.broker import bookings
from coexist.config import Config
from coexist.options import Options, parse_mode, parse_named
from coexist.process.handle import Watch
from coexist.process.messages import Lane
from coexist.transport.values import Destination

# For the others when one has failed: enough to run their `finally` blocks, and hardly a delay to the error.
_SHORT_GRACE = 0.5


class Member(NamedTuple):
    runner: Runner
    function: Callable[..., Any]
    #: With these, `function` is coexist's own, and the first is what the user gave.
    args: tuple[Any, ...] = ()
    watch: Watch | None = None


def settings_for(mode: str | None) -> Config:
    settings = config.load()
    return settings if mode is None else dataclasses.replace(settings, mode=parse_named("mode", parse_mode, mode))


class Team:
    """Books, packs and starts. If that fails, nothing has run and nothing is held.

    With `chained`, a failure in a shared process waits for the functions after the one that failed.
    """

    def __init__(self, members: Sequence[Member], settings: Config, chained: bool = False) -> None:
        self.remarks: list[str] = []
        self._grace = settings.grace
        self._started = 0
        with contextlib.ExitStack() as cleanup:
            self.plan, booked = bookings.book([each.runner.request for each in members], settings, settings.mode)
            for booking in booked:
                cleanup.callback(booking.release)
            for remark in self.plan.warnings:
                warn(remark)
            shares = self.plan.mode == "partition"
            self._runners = (
                [_shared_runner(members, booked[0], settings)] if shares else [each.runner for each in members]
            )
            for runner, booking in zip(self._runners, booked, strict=True):
                runner.booking, runner.warn = booking, self.remarks.append
                cleanup.callback(runner.close)
            jobs = []
            for member in members:
                jobs.append(_prepare(member, self._runners[0] if shares else member.runner))
                cleanup.callback(jobs[-1].discard)
            if shares:
                jobs = [_merge(jobs, members, self._runners[0].request.name, chained)]
            else:  # In a chain only stages of one kind share, since the slowest may need every core.
                kinds = [runner.frameworks if chained else () for runner in self._runners]
                for runner, kind in zip(self._runners, kinds, strict=True):
                    runner.sharers = functools.partial(kinds.count, kind)
            #: One for each process, which has been reaped by the time that it has a result.
            self.outcomes: list[Future[Any]] = [Future() for _ in jobs]
            cleanup.callback(self._stop, jobs)
            for work in zip(self._runners, jobs, self.outcomes, strict=True):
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

    def _stop(self, jobs: list[Job]) -> None:
        def to_all(action: Callable[[Runner, Job], None]) -> None:
            for runner, job in zip(self._runners, jobs, strict=True):
                action(runner, job)

        def have_ended() -> bool:  # Not `Thread.join`, which takes a thread for finished once Ctrl-C has hit it.
            return all(outcome.done() for outcome in self.outcomes[: self._started])

        waiting.stop(lambda: to_all(Runner.interrupt), lambda: to_all(Runner.kill), have_ended, self._grace, math.inf)


def _run(runner: Runner, job: Job, outcome: Future[Any]) -> None:
    try:
        result = runner.run(job)
        runner.close()  # Now, so that its memory is free for those still running.
        outcome.set_result(result)
    except BaseException as error:
        outcome.set_exception(error)
        del outcome  # The exception refers to this frame.


def _prepare(member: Member, runner: Runner) -> Job:
    own = member.runner
    destination = Destination(runner.frameworks, lane=own.frameworks)
    shown = 1 if member.args else 0
    job = runner.prepare(member.function, member.args, what=own.request.name, shown=shown, destination=destination)
    return job._replace(watch=member.watch)


def _shared_runner(members: Sequence[Member], booking: bookings.Booking, settings: Config) -> Runner:
    request, runners = booking.placement.request, [member.runner for member in members]
    frameworks = tuple(dict.fromkeys(name for runner in runners for name in runner.frameworks))
    setups = dict.fromkeys(runner.options.setup for runner in runners if runner.options.setup)
    setup = functools.partial(run_setup, *setups) if setups else None
    # The options that must agree have been checked, so the config file has no more to say.
    settings = dataclasses.replace(settings, tables={})
    shared = Runner(request.name, Options(frameworks or None, python=request.python, setup=setup), settings)
    # The worker times each function. This is for one that never lets go of the GIL.
    shared.request = dataclasses.replace(request, timeout=max(each.request.timeout or math.inf for each in runners))
    return shared


def _merge(jobs: Sequence[Job], members: Sequence[Member], name: str, chained: bool) -> Job:
    watches = [job.watch for job in jobs if job.watch]
    return Job(
        name,
        [job.parcels.pop() for job in jobs],
        jobs[-1].settings,
        [each._replace(stub=each.stub._replace(lane=lane)) for lane, job in enumerate(jobs) for each in job.tickets],
        jobs[-1].context,
        lanes=tuple(Lane(each.runner.request.name, each.runner.request.timeout, chained) for each in members),
        watch=(lambda: min(watch() for watch in watches)) if watches else None,
    )
