"""`launch` runs functions at the same time in fresh processes, and `plan` says how it would."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from coexist.analysis import detection
from coexist.api.group import FunctionSpec, WorkerGroup, check_mode, runner_for
from coexist.base import signals, waits
from coexist.broker.plans import Plan
from coexist.channels import channel
from coexist.channels.closing import is_secondary_error
from coexist.config import Config, load_config
from coexist.config.options import parse_named, parse_timeout
from coexist.engine import allocation

# How long a function's complaint about a channel waits for the failure behind it.
_KNOCK_ON_SECONDS = 5.0


def plan(*fns: Callable[[], Any], mode: str | None = None, engine: str | None = None) -> Plan:
    """What `launch` would do now, and why. It runs none of the functions, and reserves nothing."""
    settings, mode = load_config(), check_mode(mode)
    return allocation.plan([member.runner.station for member in _members(fns, engine, settings, None)], settings, mode)


def launch(
    *fns: Callable[[], Any], mode: str | None = None, timeout: float | None = None, engine: str | None = None
) -> tuple[Any, ...]:
    """Run the functions at the same time in fresh processes, and return their results in order.

    The first failure stops the others and is raised. Either way, the processes have been reaped by then, and
    their GPU memory is free. `timeout` limits each function, start-up aside; so does a task's own.
    """
    settings, mode = load_config(), check_mode(mode)
    limit = None if timeout is None else parse_named("timeout", parse_timeout, timeout)
    team = WorkerGroup(_members(fns, engine, settings, limit), settings, mode)
    try:
        results = _results(team.outcomes)
    except BaseException as error:
        team.close(error)
        raise
    finally:
        team.close()
        team.give_warnings()
    by_member: dict[int, Any] = {}
    for crew, result in zip(team.crews, results, strict=True):
        by_member.update(zip(crew.members, result if crew.is_shared else [result], strict=True))
    return tuple(by_member[index] for index in range(len(fns)))


def _members(fns: Sequence[Any], engine: str | None, settings: Config, timeout: float | None) -> list[FunctionSpec]:
    members = []
    for given in fns:
        runner, function = runner_for(given, engine, settings)
        runner.decide(function)
        station = runner.station
        needs_slabs = bool(channel.known) and detection.reaches(channel.Channel, function, station.options.setup)
        station.request = dataclasses.replace(station.request, needs_slabs=needs_slabs)
        members.append(FunctionSpec(runner, function, timeout=timeout))
    return members


def _results(outcomes: list[Future[Any]]) -> tuple[Any, ...]:
    def failures() -> list[BaseException]:
        return [error for outcome in outcomes if outcome.done() and (error := outcome.exception()) is not None]

    def have_ended() -> bool:
        return all(outcome.done() for outcome in outcomes)

    try:
        waits.until(lambda: have_ended() or failures(), outcomes)
        waits.until(lambda: have_ended() or not all(map(is_secondary_error, failures())), outcomes, _KNOCK_ON_SECONDS)
        with signals.defer_sigint():
            if failures():
                raise min(failures(), key=is_secondary_error)
            return tuple(outcome.result() for outcome in outcomes)
    finally:  # The exception refers to this frame, which must not keep it or the other results.
        outcomes = []
