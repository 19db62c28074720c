"""Chooses the sleepers that must give way to a request. The request's own program does this, and names them in its
entry. Each program then acts only on its own workers."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from coexist.broker.capacity import Capacity
from coexist.broker.claims import GpuClaim, unreserved_used
from coexist.broker.devices import Inventory
from coexist.broker.explanations import Shortfall, format_refusal
from coexist.broker.planner import DoesNotFitNow
from coexist.broker.snapshots import HostSnapshot
from coexist.config import Config
from coexist.config.units import format_size
from coexist.errors import BudgetError
from coexist.ledger.entries import FALLING, IDLE, LedgerEntry

#: Tries to fit a request on the GPUs beside the claims, and raises `DoesNotFitNow` if it cannot.
Attempt = Callable[[Inventory, Sequence[GpuClaim]], object]


def choose(
    host: HostSnapshot, attempt: Attempt, ahead: Sequence[LedgerEntry], among: Sequence[LedgerEntry] | None = None
) -> list[LedgerEntry] | None:
    """Return the fewest sleepers whose sleep makes the attempt succeed, or None if that of all would not.

    Those that are falling asleep come first, then the idle ones, and within each the least recently used.
    `ahead` is what must be left for earlier requests. By default any sleeper on the host may be chosen.
    """

    def is_enough(sleepers: Sequence[LedgerEntry]) -> bool:
        inventory, claims = after_sleep(host, sleepers)
        try:
            attempt(inventory, claims + host.claims_of(ahead))
        except BudgetError:
            return False
        return True

    candidates = [entry for entry in (host.reservations if among is None else among) if entry.can_give_way]
    chosen = sorted((entry for entry in candidates if not host.outer_of(entry)), key=_order)
    if not chosen or not is_enough(chosen):
        return None
    for entry in reversed(chosen.copy()):
        if is_enough(others := [each for each in chosen if each is not entry]):
            chosen = others
    return chosen


def after_sleep(host: HostSnapshot, sleepers: Sequence[LedgerEntry]) -> tuple[Inventory, list[GpuClaim]]:
    """Return the GPUs and the claims as they would be once these were asleep. Only unreserved memory shows as used."""
    files = {entry.file for entry in sleepers}
    entries = [entry.once_asleep() if entry.file in files else entry for entry in host.reservations]
    claims = [claim.as_unused() for claim in host.claims(entries)]
    gpus = []
    for gpu in host.inventory.gpus:
        unreserved = [entry for entry in sleepers if not entry.reserved.get(gpu.uuid)]
        freed = sum(entry.sleep.frees.get(gpu.uuid, 0) for entry in unreserved if entry.sleep)
        used = max(0, unreserved_used(gpu, host.claims()) - freed)
        gpus.append(dataclasses.replace(gpu, free=gpu.total - used, holders=()))
    return Inventory(tuple(gpus)), claims


def attempt_to_add(name: str, sizes: Mapping[str, int], config: Config) -> Attempt:
    """Return the attempt to reserve these further bytes on each GPU, for a process that is there already."""

    def attempt(inventory: Inventory, claims: Sequence[GpuClaim]) -> None:
        for gpu in inventory.gpus:
            size, available = sizes.get(gpu.uuid, 0), Capacity.now(gpu, claims, config).available
            if size > available:
                cause = f"It needs {format_size(size)} more, but {gpu} offers {format_size(available)}."
                raise DoesNotFitNow(format_refusal(f"{name} cannot wake now.", Shortfall(cause), [gpu], claims))

    return attempt


def choose_for_earlier_release(host: HostSnapshot, waiter: LedgerEntry, config: Config) -> list[LedgerEntry]:
    """Choose for a waiting request that names no sleeper. Its entry lists each GPU that it could use."""
    for uuid, size in waiter.reserved.items():
        chosen = choose(host, attempt_to_add(waiter.name, {uuid: size}, config), ahead=())
        if chosen:
            return chosen
    return []


def _order(entry: LedgerEntry) -> tuple[bool, bool, int]:
    assert entry.sleep is not None
    return entry.sleep.state != FALLING, entry.sleep.state != IDLE, entry.sleep.used_at
