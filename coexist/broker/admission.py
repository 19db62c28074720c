"""Whether a request may go ahead now, must wait its turn, or is refused."""

import dataclasses
from collections.abc import Sequence

from coexist.broker import planner
from coexist.broker.capacity import usable
from coexist.broker.planner import NotNow
from coexist.broker.plans import Plan
from coexist.broker.requests import Request
from coexist.broker.snapshots import HostSnapshot
from coexist.config import Config
from coexist.config.units import format_size
from coexist.errors import BudgetError
from coexist.ledger.entries import LedgerEntry


class MustWait(Exception):
    def __init__(self, why: str, claims: dict[str, int]) -> None:
        super().__init__(why)
        #: What later requests must leave for it, by UUID.
        self.claims = claims


def admit(
    host: HostSnapshot, requests: Sequence[Request], config: Config, mode: str, place: LedgerEntry | None = None
) -> Plan:
    """Plan the requests, or raise `MustWait` if waiting can help. `place` is their entry in the queue, if any."""
    command = host.enclosing_command()
    if command is None:
        return _admit_to_host(host, requests, config, mode, place)
    inside = host.inside(command, config)
    limit = f"the {format_size(max(command.reserved.values()))} that `coexist run` has reserved"
    try:
        plan = planner.plan(requests, inside.inventory, inside.claims(), config, mode)
    except BudgetError:
        why = f"{' + '.join(request.name for request in requests)} does not fit in what is left of {limit}."
    else:
        placements = tuple(dataclasses.replace(each, within=(command.file,)) for each in plan.placements)
        return dataclasses.replace(plan, placements=placements, reasons=(*plan.reasons, f"It is part of {limit}."))

    try:
        plan = _admit_to_host(host, requests, config, mode, place)
    except BudgetError as refusal:
        held = inside.held_here()
        try:
            planner.plan(requests, inside.with_only(held), inside.claims(held), config, mode)
        except BudgetError:
            raise BudgetError(f"{why} Nor does it fit beside that. {refusal}") from None
        raise MustWait(f"{why} Another process of the command holds the rest.", {}) from None
    warning = f"{why} So it reserves more, beside that. Raise --memory to cover it."
    return dataclasses.replace(plan, reasons=(*plan.reasons, warning), warnings=(*plan.warnings, warning))


def _admit_to_host(
    host: HostSnapshot, requests: Sequence[Request], config: Config, mode: str, place: LedgerEntry | None
) -> Plan:
    ahead = [each for each in host.queue() if place is None or (each.ticket, each.file) < (place.ticket, place.file)]
    if not any(request.has_budget for request in requests) and not any(gpu.exclusive for gpu in host.inventory.gpus):
        ahead = []
    held = host.held_here()
    # Some wait for what this program holds. To queue behind them would be to wait for itself.
    stuck = [entry for entry in ahead if _needs_any_of(host, entry, held, config)]
    ahead = [entry for entry in ahead if entry not in stuck]
    try:
        return planner.plan(requests, host.inventory, host.claims() + host.claims(ahead), config, mode)
    except NotNow as refusal:
        why = str(refusal)
    held += {
        each.file: each
        for waiter in stuck
        for each in host.held_by(waiter.namespace, waiter.program_pid)
        if each not in held
    }.values()
    try:
        at_best = planner.plan(requests, host.with_only(held), host.claims(held), config, mode)
    except NotNow:
        whose = "this program, or one that is waiting for this one," if stuck else "this program itself"
        raise BudgetError(f"{why} Waiting cannot help, because {whose} holds what is missing.") from None
    raise MustWait(why, _claims(host, at_best, config))


def _claims(host: HostSnapshot, plan: Plan, config: Config) -> dict[str, int]:
    """On every GPU that it could use, since nobody knows which will have room first."""
    claims: dict[str, int] = {}
    for placement in plan.placements:
        for own, reserved in zip(placement.gpus, placement.reserved, strict=True):
            for gpu in host.inventory.gpus if placement.request.device is None else [own]:
                if reserved <= (most := usable(gpu, config)):
                    claims[gpu.uuid] = min(most, claims.get(gpu.uuid, 0) + reserved)
    return claims


def _needs_any_of(host: HostSnapshot, waiter: LedgerEntry, held: Sequence[LedgerEntry], config: Config) -> bool:
    for gpu in host.with_only(held).gpus:
        ours = [entry.reserved[gpu.uuid] for entry in held if gpu.uuid in entry.reserved]
        taken = max(sum(ours), gpu.used - gpu.graphics)
        needed = sum(
            entry.reserved.get(gpu.uuid, 0) for entry in (waiter, *host.held_by(waiter.namespace, waiter.program_pid))
        )
        is_short = taken and needed + taken > usable(gpu, config)
        if gpu.uuid in waiter.reserved and (is_short or (gpu.exclusive and ours)):
            return True
    return False
