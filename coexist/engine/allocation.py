"""Which engine runs a function: this machine, or a Ray cluster."""

import contextlib
import dataclasses
import importlib.util
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from coexist.broker import reservations
from coexist.broker.plans import Plan, combine
from coexist.config import Config
from coexist.config.options import LOCAL, RAY, Options
from coexist.engine.base import RecyclePolicy, Supervisor
from coexist.engine.local import LocalSupervisor, request_for
from coexist.engine.sites import Here, Site
from coexist.errors import ConfigError
from coexist.state.interpreters import Interpreter

if TYPE_CHECKING:
    from coexist.api.group import Chain


def station_for(
    name: str, frameworks: tuple[str, ...], options: Options, config: Config, lifespan: RecyclePolicy
) -> Supervisor:
    if _engine(name, frameworks, options, config) == LOCAL:
        return LocalSupervisor(request_for(name, frameworks, options, config), frameworks, options, config, lifespan)
    if importlib.util.find_spec("ray") is None:
        raise ConfigError("engine='ray' needs Ray. In coexist's folder, run: pip install \".[ray]\"")
    from coexist.engine.ray.supervisor import RaySupervisor

    return RaySupervisor(name, frameworks, options, config, lifespan)


def settle(station: Supervisor, used_by: Callable[..., tuple[str, ...]]) -> Supervisor:
    """The station for the frameworks that `used_by` finds: this one, unless they call for another engine."""
    options, config = station.options, station.config
    is_local = station.engine == LOCAL

    is_sent_away = bool(options.python) or not is_local
    elsewhere = {name for name, table in config.tables.items() if table.python or table.engine == RAY}

    def is_available(framework: str) -> bool:
        if is_local and options.python:
            return Interpreter(station.request.python, station.request.env).has(framework)
        return framework in elsewhere or Interpreter(None, station.request.env).has(framework)

    # In this environment a worker can wait to see what it imports. Any other must be chosen beforehand.
    found = used_by(is_available=is_available, reads_source=is_sent_away or bool(elsewhere))
    if not found and is_sent_away:  # That was for a reason, so the import is meant.
        found = used_by(is_available=lambda _: True, reads_source=True)
    if found and not station.is_booked:
        fitting = station_for(station.request.name, found, options, config, station.lifespan)
        station.request, fitting.sharers = fitting.request, station.sharers
        station = station if fitting.engine == station.engine else fitting
    station.frameworks = found
    # A job is packed for one engine, so the first settles that for good.
    station.options = dataclasses.replace(options, engine=station.engine)
    return station


def occupy(
    stations: Sequence[Supervisor],
    config: Config,
    mode: str | None,
    chain: "Chain | None",
    cleanup: contextlib.ExitStack,
) -> list[tuple[Site, list[int]]]:
    """The sites, each with the indices of its stations. `cleanup` closes them."""
    local, remote = _by_engine(stations, mode)
    sites: list[tuple[Site, list[int]]] = []
    if remote:
        from coexist.engine.ray import nodes

        for node, group in nodes.occupy([stations[index] for index in remote], config, mode, cleanup, *chain or ()):
            sites.append((node, [remote[index] for index in group]))
    if local or not remote:
        sites.append((cleanup.enter_context(contextlib.closing(Here(config))), local))
    return sites


def plan(stations: Sequence[Supervisor], config: Config, mode: str | None) -> Plan:
    local, remote = _by_engine(stations, mode)
    plans = []
    if remote:
        from coexist.engine.ray import placement

        plans += [group.bids[0].plan for group in placement.divide([stations[index] for index in remote], mode)]
    if local or not remote:
        plans.append(reservations.plan([stations[index].request for index in local], config, mode or config.mode))
    return combine(plans)


def _engine(name: str, frameworks: tuple[str, ...], options: Options, config: Config) -> str:
    named = {config.tables.get(framework, Options()).engine or config.engine for framework in frameworks}
    if options.engine is None and len(named) > 1:
        raise ConfigError(
            f"{name} runs {' and '.join(frameworks)} in one process, but the config file gives them different "
            "engines. Pass `engine` as an argument, or give each a function of its own."
        )
    return options.engine or next(iter(named), config.engine)


def _by_engine(stations: Sequence[Supervisor], mode: str | None) -> tuple[list[int], list[int]]:
    local = [index for index, station in enumerate(stations) if station.engine == LOCAL]
    remote = [index for index in range(len(stations)) if index not in local]
    if local and remote and mode == "partition":
        names = (stations[group[0]].request.name for group in (local, remote))
        raise ConfigError(f"{' and '.join(names)} differ in `engine`, so they cannot share a process.")
    return local, remote
