"""Caps the frameworks of a script under `coexist run`. Runs in that script, just before it imports the first."""

import dataclasses
import functools
import os
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from coexist import registry
from coexist.adapter import Grant, versions
from coexist.base import cuda, lifecycle, log
from coexist.base.lifecycle import Phase
from coexist.limits import allocators, cap_reports
from coexist.limits.cap_reports import PoolUse

_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
# The command samples the GPU ten times a second.
_LINGER_SECONDS = 0.25


# The script may have another release of coexist than the command has. Then one release's sitecustomize.py imports
# this function from the other. So its module and its name must not change, and nor must the JSON that it is given.
def take_up(instructions: dict[str, Any]) -> None:
    """Apply the grants in the variable COEXIST_RUN, whose JSON is written by `run._limit_variables`."""
    chosen_gpus = _check_gpu_choice(instructions["variables"])
    is_learned = bool(instructions.get("is_learned"))  # An earlier release leaves it out.
    grants: dict[str, Grant | None] = {}
    for framework, fields in instructions["grants"].items():
        if framework not in allocators.grants:  # Otherwise the script has called `partition` for it.
            grant = None if fields is None else _load_grant(fields, chosen_gpus)
            grants[framework] = grant and dataclasses.replace(grant, is_learned=is_learned)
    versions.report_to(_warn)
    for warning in allocators.apply_grants(grants):
        _warn(warning)
    lifecycle.hook(Phase.INTERRUPT_CALLS)(functools.partial(_stay_for_a_sample, os.getpid()))
    if is_learned:
        lifecycle.hook(Phase.END_WORKERS)(functools.partial(_report_pools, os.getpid()))


def _report_pools(pid: int) -> None:
    """Tell the command how much of the caching pools was needed. The others cannot give any part back under a cap."""
    if os.getpid() != pid or not cuda.has_started():
        return
    with log.ignoring("reporting what the pools hold", Exception):
        granted = [
            registry.adapter_for(name) for name, grant in allocators.grants.items() if grant and len(grant.totals) == 1
        ]
        caching = [each for each in granted if each.imported() and not each.preallocates and each.started()]
        sizes = [(each.pool_bytes(0), each.peak_bytes(0)) for each in caching if cuda.has_primary_context(0)]
        if known := [(held, needed) for held, needed in sizes if held and needed]:
            cap_reports.send_pool_use(PoolUse(*map(sum, zip(*known, strict=True))))


def _stay_for_a_sample(pid: int) -> None:
    """Let the command see what the pools hold at the end, which for a short script is the only sign of its peak."""
    if os.getpid() == pid and cuda.has_started():  # Not in a fork, such as a DataLoader makes for each epoch.
        time.sleep(_LINGER_SECONDS)


def _check_gpu_choice(variables: Mapping[str, str]) -> list[int] | None:
    """Return the positions, among the command's GPUs, of those that the script has chosen. None stands for all.

    If the script has chosen a GPU outside its reservation, put the command's `variables` back.
    """
    if _VISIBLE_DEVICES not in variables:
        return None
    allowed = _split_devices(variables[_VISIBLE_DEVICES])
    chosen = _split_devices(os.environ.get(_VISIBLE_DEVICES, ""))
    if _VISIBLE_DEVICES in os.environ and chosen in ([""], ["-1"]):  # A script may always choose the CPU.
        return None
    if set(chosen) <= set(allowed):  # As each rank of a launcher does.
        return [allowed.index(device) for device in chosen]
    os.environ.update(variables)
    _warn(
        f"The script's {_VISIBLE_DEVICES} would leave its reservation, so it stays {','.join(allowed)!r}. Use --device."
    )
    return None


def _split_devices(text: str) -> list[str]:
    return text.replace(" ", "").split(",")


def _load_grant(fields: Sequence[Any], chosen_gpus: list[int] | None) -> Grant:
    """Build a grant from its JSON, for the chosen GPUs only."""

    def select(sizes: list[int]) -> tuple[int, ...]:
        if chosen_gpus is None:
            return tuple(sizes)
        return tuple(sizes[position] for position in chosen_gpus if position < len(sizes))

    totals, caps, *flags = fields  # An earlier release sends fewer flags.
    return Grant(select(totals), None if caps is None else select(caps), *flags)


def _warn(warning: str) -> None:
    print("coexist:", warning, file=sys.stderr)
