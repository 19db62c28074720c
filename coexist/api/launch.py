"""`launch` runs functions at the same time in fresh processes, and `plan` says how it would."""

import contextlib
import dataclasses
import functools
import math
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any

from coexist import config
from coexist.api.remarks import warn
from coexist.api.runner import Job, Runner, name_of, run_setup
from coexist.api.task import split_options
from coexist.broker import bookings
from coexist.broker.plans import Plan
from coexist.config import Config
from coexist.options import Options, parse_mode, parse_named, parse_timeout
from coexist.process.messages import Lane
from coexist.transport.values import Destination

_Work = list[tuple[Runner, Any]]


def plan(*fns: Callable[[], Any], mode: str | None = None) -> Plan:
    """What `launch` would do now, and why. It runs none of the functions, and reserves nothing."""
    settings = _settings(mode)
    return bookings.plan([runner.request for runner, _ in _runners(fns, settings, None)], settings, settings.mode)


def launch(*fns: Callable[[], Any], mode: str | None = None, timeout: float | None = None) -> tuple[Any, ...]:
    """Run the functions at the same time in fresh processes, and return their results in order.

    The first failure stops the others and is raised. Either way, the processes have been reaped by then, and
    their GPU memory is free. `timeout` limits each function, start-up aside; so does a task's own.
    """
    settings = _settings(mode)
    work = _runners(fns, settings, None if timeout is None else parse_named("timeout", parse_timeout, timeout))
    with contextlib.ExitStack() as cleanup:
        made, booked = bookings.book([runner.request for runner, _ in work], settings, settings.mode)
        for booking in booked:
            cleanup.callback(booking.release)
        for remark in made.warnings:
            warn(remark)
        if made.mode == "partition":
            jobs = [_share_a_process(work, booked[0], settings)]
        else:
            jobs = [(runner, runner.prepare(function)) for runner, function in work]
        remarks: list[str] = []
        for (runner, _), booking in zip(jobs, booked, strict=True):
            runner.booking, runner.warn = booking, remarks.append
            cleanup.callback(runner.close)
        try:
            results = _run_together(jobs)
        finally:
            for remark in dict.fromkeys(remarks):
                warn(remark)
    return tuple(results[0]) if made.mode == "partition" else results


def _settings(mode: str | None) -> Config:
    settings = config.load()
    return settings if mode is None else dataclasses.replace(settings, mode=parse_named("mode", parse_mode, mode))


def _runners(fns: Sequence[Any], settings: Config, timeout: float | None) -> _Work:
    work = []
    for function, options in map(split_options, fns):
        runner = Runner(name_of(function), options, settings)
        runner.decide(function)
        shorter = min(filter(None, (timeout, runner.request.timeout)), default=None)
        runner.request = dataclasses.replace(runner.request, timeout=shorter)
        work.append((runner, function))
    return work


def _share_a_process(work: _Work, booking: bookings.Booking, settings: Config) -> tuple[Runner, Job]:
    request = booking.placement.request
    frameworks = tuple(dict.fromkeys(name for runner, _ in work for name in runner.frameworks))
    setups = dict.fromkeys(runner.options.setup for runner, _ in work if runner.options.setup)
    setup = functools.partial(run_setup, *setups) if setups else None
    # The options that must agree have been checked, so the config file has no more to say.
    shared = Runner(request.name, Options(frameworks or None, python=request.python, setup=setup), Config())
    lanes = tuple(Lane(runner.request.name, runner.request.timeout) for runner, _ in work)
    # The worker times each function. This is for one that never lets go of the GIL.
    shared.request = dataclasses.replace(request, timeout=max(lane.timeout or math.inf for lane in lanes))
    shared.booking = booking
    jobs = [
        shared.prepare(function, destination=Destination(frameworks, lane=runner.frameworks))
        for runner, function in work
    ]
    return shared, Job(request.name, [job.parcels.pop() for job in jobs], jobs[-1].settings, lanes=lanes)


def _run_together(work: list[tuple[Runner, Job]]) -> tuple[Any, ...]:
    results: list[Any] = [None] * len(work)
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def run(index: int, runner: Runner, job: Job) -> None:
        try:
            results[index] = runner.run(job)
            runner.close()  # Now, so that its memory is free for those still running.
            outcomes.put(None)
        except BaseException as error:
            outcomes.put(error)

    threads = []
    try:
        for index, (runner, job) in enumerate(work):
            thread = threading.Thread(target=run, args=(index, runner, job), name="coexist-launch", daemon=True)
            thread.start()
            threads.append(thread)
        for _ in work:
            if (error := outcomes.get()) is not None:
                raise error
        return tuple(results)
    except BaseException:
        for runner, _ in work:
            runner.kill()
        raise
    finally:
        for thread in threads:
            thread.join()
        error = None  # It refers to this frame.
        results.clear()
