"""Chooses the mode and the GPUs: a pure function from requests, GPUs and config to a plan."""

import dataclasses
from collections.abc import Sequence

from coexist.broker.devices import Survey
from coexist.broker.packer import Packer
from coexist.broker.plans import Placement, Plan
from coexist.broker.requests import Request, merge
from coexist.broker.rooms import Room, Tenant, describe_holders
from coexist.config import Config
from coexist.errors import BudgetError, ConfigError


class NotNow(BudgetError):
    """It would fit on empty GPUs."""


def plan(requests: Sequence[Request], survey: Survey, tenants: Sequence[Tenant], config: Config, mode: str) -> Plan:
    if mode == "partition" and requests:
        shared = _place([merge(requests)], survey, tenants, config)
        return _with_mode(shared, "partition", "One process runs every function, as mode='partition' asks.")
    try:
        isolated = _place(requests, survey, tenants, config)
    except BudgetError as refusal:
        if mode != "auto" or len(requests) < 2 or not any(gpu.exclusive for gpu in survey.gpus):
            raise
        try:
            shared = _place([merge(requests)], survey, tenants, config)
        except ConfigError as error:
            raise type(refusal)(f"{refusal} Nor can they share a process: {error}") from None
        why = (
            "The GPU is in exclusive-process mode, so the functions share one process, and its state and fate. "
            "Pass mode='partition' to silence this."
        )
        return dataclasses.replace(_with_mode(shared, "partition", why), warnings=(why,))
    return _with_mode(isolated, "isolate", "Each function has a process of its own.")


def _with_mode(plan: Plan, mode: str, why: str) -> Plan:
    return dataclasses.replace(plan, mode=mode, reasons=(why, *plan.reasons))


def _place(requests: Sequence[Request], survey: Survey, tenants: Sequence[Tenant], config: Config) -> Plan:
    if not survey.gpus:
        note = "Everything runs on the CPU, and budgets are ignored."
        return Plan("", tuple(map(Placement, requests)), (*survey.notes, note))
    packer = Packer(requests, [Room.now(gpu, tenants, config) for gpu in survey.gpus], config)
    if (unplaced := packer.pack()) is not None:
        on_empty = Packer(requests, [Room.when_empty(gpu, config) for gpu in survey.gpus], config)
        if (never := on_empty.pack()) is not None:
            raise BudgetError(f"This can never fit. {on_empty.explain(never)}")
        holders = " ".join(describe_holders(room.gpu, tenants) for room in packer.rooms_for(unplaced))
        raise NotNow(f"This does not fit now. {packer.explain(unplaced)} {holders}")
    placements = packer.placements()
    return Plan("", placements, (*packer.reasons, *survey.notes))
