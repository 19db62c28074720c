"""Decides whether requests may go ahead now, must wait in the queue, or are refused."""

import dataclasses
from collections.abc import Sequence

from coexist.broker import planner
from coexist.broker.capacity import usable
from coexist.broker.explanations import RELEASE_OWN, add_to_cause
from coexist.broker.planner import DoesNotFitNow
from coexist.broker.plans import Plan
from coexist.broker.requests import Request, joined_name
from coexist.broker.snapshots import HostSnapshot
from coexist.config import Config
from coexist.config.units import format_size
from coexist.errors import BudgetError
from coexist.ledger.entries import LedgerEntry


class MustWait(Exception):
    """The requests do not fit now, and waiting can help. The text says who holds the memory."""

    def __init__(self, reason: str, needed: dict[str, int]) -> None:
        super().__init__(reason)
        #: The bytes that later requests must leave for these, by UUID.
        self.needed = needed


def admit(
    host: HostSnapshot, requests: Sequence[Request], config: Config, mode: str, queued: LedgerEntry | None = None
) -> Plan:
    """Plan the requests, or raise `MustWait` or `BudgetError`. `queued` is their entry in the queue, if any.

    Under `coexist run` they come out of the command's reservation or, failing that, are reserved beside it.
    """
    command = host.enclosing_command()
    if command is None:
        return _admit_to_host(host, requests, config, mode, queued)
    inside = host.inside(command, config)
    limit = f"the {format_size(max(command.reserved.values()))} that `coexist run` has reserved"
    try:
        plan = planner.plan(requests, inside.inventory, inside.claims(), config, mode)
    except BudgetError:
        cause = f"{joined_name(requests)} does not fit in what is left of {limit}."
    else:
        placements = tuple(dataclasses.replace(each, within=(command.file,)) for each in plan.placements)
        return dataclasses.replace(plan, placements=placements, reasons=(*plan.reasons, f"It is part of {limit}."))

    try:
        plan = _admit_to_host(host, requests, config, mode, queued)
    except BudgetError as refusal:
        try:
            _plan_beside_only(inside.held_by_this_program(), inside, requests, config, mode)
        except BudgetError:
            raise BudgetError(f"{cause} Nor does it fit beside that. {refusal}") from None
        raise MustWait(f"{cause} Another process of the command holds the rest.", needed={}) from None
    warning = f"{cause} So it reserves more, beside that. Raise --memory to cover it."
    return dataclasses.replace(plan, reasons=(*plan.reasons, warning), warnings=(*plan.warnings, warning))


def _admit_to_host(
    host: HostSnapshot, requests: Sequence[Request], config: Config, mode: str, queued: LedgerEntry | None
) -> Plan:
    held = host.held_by_this_program()
    ahead = _ahead_in_queue(host, requests, queued)
    # Some wait for what this program holds. To queue behind them would be to wait for itself.
    blocked = [waiter for waiter in ahead if _needs_any_of(held, waiter, host, config)]
    ahead = [waiter for waiter in ahead if waiter not in blocked]
    try:
        return planner.plan(requests, host.inventory, host.claims() + host.claims(ahead), config, mode)
    except DoesNotFitNow as refusal:
        reason = str(refusal)

    # Nor will those release what they hold while this program waits.
    for waiter in blocked:
        held += [entry for entry in host.held_by(waiter.namespace, waiter.program_pid) if entry not in held]
    try:
        best_case = _plan_beside_only(held, host, requests, config, mode)
    except DoesNotFitNow:
        holder = "this program, or one that is waiting for this one," if blocked else "this program itself"
        message = add_to_cause(reason, f"Waiting cannot help, because {holder} holds what is missing.")
        raise BudgetError(f"{message}\n{RELEASE_OWN}" if host.own_workers() else message) from None
    raise MustWait(reason, _needed_by(best_case, host, config))


def _ahead_in_queue(host: HostSnapshot, requests: Sequence[Request], queued: LedgerEntry | None) -> list[LedgerEntry]:
    """Return the waiting entries that come before these requests."""
    if not any(request.has_budget for request in requests) and not any(gpu.exclusive for gpu in host.inventory.gpus):
        return []
    return [waiter for waiter in host.queue() if queued is None or waiter.queue_order < queued.queue_order]


def _plan_beside_only(
    held: Sequence[LedgerEntry], host: HostSnapshot, requests: Sequence[Request], config: Config, mode: str
) -> Plan:
    """Plan as if everything but the reservations in `held` had ended."""
    return planner.plan(requests, host.inventory_with_only(held), host.claims(held), config, mode)


def _needed_by(plan: Plan, host: HostSnapshot, config: Config) -> dict[str, int]:
    """Return what the plan needs on every GPU that it could use, since nobody knows which will be free first."""
    needed: dict[str, int] = {}
    for placement in plan.placements:
        for planned, reserved in zip(placement.gpus, placement.reserved, strict=True):
            candidates = host.inventory.gpus if placement.request.device is None else (planned,)
            for gpu in candidates:
                most = usable(gpu, config)
                if reserved <= most:
                    needed[gpu.uuid] = min(most, needed.get(gpu.uuid, 0) + reserved)
    return needed


def _needs_any_of(held: Sequence[LedgerEntry], waiter: LedgerEntry, host: HostSnapshot, config: Config) -> bool:
    """Return whether the waiter cannot go ahead on one of its GPUs for as long as `held` lasts."""
    waiters_entries = [waiter, *host.held_by(waiter.namespace, waiter.program_pid)]
    for gpu in host.inventory_with_only(held).gpus:
        if gpu.uuid not in waiter.reserved:
            continue
        reservations = [entry.reserved[gpu.uuid] for entry in held if gpu.uuid in entry.reserved]
        if gpu.exclusive and reservations:
            return True
        taken = max(sum(reservations), gpu.used - gpu.graphics)
        needed = sum(entry.reserved.get(gpu.uuid, 0) for entry in waiters_entries)
        if taken and needed + taken > usable(gpu, config):
            return True
    return False
