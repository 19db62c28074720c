"""Decides whether requests may go ahead now, must wait in the queue, or are refused."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from coexist.broker import giving_way, planner
from coexist.broker.capacity import usable
from coexist.broker.claims import GpuClaim
from coexist.broker.devices import Inventory
from coexist.broker.explanations import RELEASE_OWN, add_to_cause
from coexist.broker.planner import DoesNotFitNow
from coexist.broker.plans import Plan
from coexist.broker.requests import Request, joined_name
from coexist.broker.snapshots import HostSnapshot
from coexist.config import Config
from coexist.config.units import format_size
from coexist.errors import BudgetError
from coexist.ledger.entries import LedgerEntry

T = TypeVar("T")
#: Fits a request on the GPUs beside the claims, or raises `DoesNotFitNow`.
_Attempt = Callable[[Inventory, Sequence[GpuClaim]], T]


@dataclasses.dataclass(eq=False)
class MustWait(Exception):
    """The requests do not fit now, and waiting can help."""

    #: Says who holds the memory.
    reason: str
    #: The bytes that later requests must leave for these, by UUID.
    needed: Mapping[str, int]
    #: The files of the sleepers that should give way.
    sleepers: tuple[str, ...] = ()
    #: Whether this program's own workers can make the room.
    is_own_turn: bool = False
    #: For `LedgerEntry.within`, if they wait for part of a command's reservation.
    within: tuple[str, ...] = ()
    #: Whether they wait for this program's own tasks, which does not count against `wait`.
    is_behind_own_tasks: bool = False

    def __str__(self) -> str:
        return self.reason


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
        if inside.own_tasks() or any(entry.sleep for entry in inside.reservations):
            plan = _admit_to_host(inside, requests, config, mode, queued)
        else:
            plan = planner.plan(requests, inside.inventory, inside.claims(), config, mode)
    except (BudgetError, MustWait) as refusal:
        if isinstance(refusal, MustWait) and (refusal.sleepers or inside.queue() or inside.own_tasks()):
            raise dataclasses.replace(refusal, within=(command.file,)) from None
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


def admit_wake(
    host: HostSnapshot, entry: LedgerEntry, extra: Mapping[str, int], config: Config, queued: LedgerEntry | None
) -> None:
    """Raise `MustWait` or `BudgetError` unless a sleeper's reservation may grow by `extra` now."""
    view = host.seen_by(entry, config)
    attempt = giving_way.attempt_to_add(entry.name, extra, config)
    try:
        _take_turn(view, attempt, _before(queued, view), lambda _: extra, config)
    except MustWait as reason:
        raise dataclasses.replace(reason, within=entry.within) from None


def plan_by_turns(host: HostSnapshot, requests: Sequence[Request], config: Config, mode: str) -> Plan | None:
    """Return the plan that sleepers would make room for, or None if they cannot."""
    if command := host.enclosing_command():
        host = host.inside(command, config)
    sleepers = giving_way.choose(host, _attempt_for(requests, config, mode), ahead=())
    if not sleepers:
        return None
    plan = planner.plan(requests, *giving_way.after_sleep(host, sleepers), config, mode)
    names = " and ".join(entry.name if entry in host.own else str(entry) for entry in sleepers)
    # The GPUs are given as they are now, since that says what can enforce a budget on each.
    gpus = {gpu.uuid: gpu for gpu in host.inventory.gpus}
    placements = [
        dataclasses.replace(each, gpus=tuple(gpus[gpu.uuid] for gpu in each.gpus)) for each in plan.placements
    ]
    reason = f"This fits only by turns: {names} would sleep first."
    return dataclasses.replace(plan, placements=tuple(placements), reasons=(*plan.reasons, reason))


def _attempt_for(requests: Sequence[Request], config: Config, mode: str) -> _Attempt[Plan]:
    return lambda inventory, claims: planner.plan(requests, inventory, claims, config, mode)


def _admit_to_host(
    host: HostSnapshot, requests: Sequence[Request], config: Config, mode: str, queued: LedgerEntry | None
) -> Plan:
    ahead = _ahead_in_queue(host, requests, queued)
    attempt = _attempt_for(requests, config, mode)
    return _take_turn(host, attempt, ahead, lambda plan: _needed_by(plan, host, config), config)


def _take_turn(
    host: HostSnapshot,
    attempt: _Attempt[T],
    ahead: Sequence[LedgerEntry],
    needed_by: Callable[[T], Mapping[str, int]],
    config: Config,
) -> T:
    """Return the result of the attempt behind the waiters `ahead`, or raise `MustWait` or `BudgetError`."""
    held = host.held_by_this_program()
    # Some wait for what this program holds. To queue behind them would be to wait for itself.
    blocked = [waiter for waiter in ahead if _needs_any_of(held, waiter, host, config)]
    ahead = [waiter for waiter in ahead if waiter not in blocked]
    try:
        return attempt(host.inventory, host.claims() + host.claims_of(ahead))
    except DoesNotFitNow as refusal:
        reason = str(refusal)

    # Nor will those release what they hold while this program waits.
    for waiter in blocked:
        files = {entry.file for entry in held}
        held += [entry for entry in host.held_by_waiter(waiter) if entry.file not in files]
    try:
        best_case = attempt(host.inventory_with_only(held), host.claims(held))
    except DoesNotFitNow:
        holder = "this program, or one that is waiting for this one," if blocked else "this program itself"
        message = add_to_cause(reason, f"Waiting cannot help, because {holder} holds what is missing.")
        raise BudgetError("\n".join([message, *_fixes_for(held, host)])) from None
    sleepers = giving_way.choose(host, attempt, ahead)
    is_own_turn = any(entry.has_cache for entry in host.own) or (
        sleepers is not None and giving_way.choose(host, attempt, ahead, among=host.own) is not None
    )
    wait = MustWait(reason, needed_by(best_case), tuple(entry.file for entry in sleepers or ()), is_own_turn)
    tasks = host.own_tasks()
    if (tasks or any(waiter.is_own for waiter in ahead)) and _is_behind(tasks, host, attempt, held):
        # A callback may be waiting for this very request, in a way that nothing shows. So that wait has a limit.
        are_all_waiting = bool(tasks) and all(entry.has_callback_running for entry in tasks)
        wait = dataclasses.replace(wait, is_own_turn=True, is_behind_own_tasks=not are_all_waiting)
    raise wait


def _is_behind(tasks: Sequence[LedgerEntry], host: HostSnapshot, attempt: _Attempt[T], held: list[LedgerEntry]) -> bool:
    """Return whether the end of these tasks would be enough for the attempt, or is needed whatever others do."""

    def fits(inventory: Inventory, claims: Sequence[GpuClaim]) -> bool:
        try:
            attempt(inventory, claims)
        except DoesNotFitNow:
            return False
        return True

    staying = [*held, *tasks]
    return fits(*host.without(tasks)) or not fits(host.inventory_with_only(staying), host.claims(staying))


def _fixes_for(held: Sequence[LedgerEntry], host: HostSnapshot) -> list[str]:
    """Say what to do about a request that would wait for these reservations for ever."""
    fixes = [RELEASE_OWN] if host.own_workers() else []
    if tasks := [entry.name for entry in held if entry.reserved and (entry.ends or entry.waits_for_reader)]:
        names = " and ".join(tasks)
        fixes.append(
            f"{names} cannot end while a call from inside it waits. Make that call afterwards, or lower a budget."
        )
    return fixes


def _ahead_in_queue(host: HostSnapshot, requests: Sequence[Request], queued: LedgerEntry | None) -> list[LedgerEntry]:
    """Return the waiting entries that come before these requests."""
    if not any(request.has_budget for request in requests) and not any(gpu.exclusive for gpu in host.inventory.gpus):
        return []
    return _before(queued, host)


def _before(queued: LedgerEntry | None, host: HostSnapshot) -> list[LedgerEntry]:
    """Return the waiting entries that come before this one, less those that wait inside a command's reservation."""
    waiters = [waiter for waiter in host.queue() if not host.outer_of(waiter)]
    return [waiter for waiter in waiters if queued is None or waiter.queue_order < queued.queue_order]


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
    waiters_entries = [waiter, *host.held_by_waiter(waiter)]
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
