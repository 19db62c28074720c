"""Plans and reserves GPU memory, after a wait in the queue if need be. This is the engine's way into the broker.

    read the ledger -> admit -> write the entries -> read it again -> confirm by probes ---> done
       ^                 | must wait                    | collided        | a larger context, or no shim
       +-----------------+------------------------------+-----------------+

No lock decides who gets memory. If another program's entry has appeared by the second reading, this one withdraws and
starts over. Of two that collide, at least one sees the other. It also starts over while an entry has been deleted, and
its program has yet to write it again.
"""

import contextlib
import dataclasses
import functools
import logging
import math
import os
import random
import time
from collections.abc import Callable, Mapping, Sequence

from coexist.base import signals
from coexist.base.log import logger
from coexist.broker import auto_budgets, devices, measuring, nvml, own_entries, shims
from coexist.broker.admission import MustWait, admit, admit_wake, plan_by_turns
from coexist.broker.capacity import usable
from coexist.broker.claims import unreserved_used, usage
from coexist.broker.devices import Inventory
from coexist.broker.explanations import add_to_cause
from coexist.broker.lifetimes import Lifetime
from coexist.broker.own_entries import Reservation, snapshot
from coexist.broker.plans import Placement, Plan
from coexist.broker.queueing import POLL_SECONDS, QueuePlace
from coexist.broker.requests import Request, joined_name
from coexist.broker.slabs import reserve_slab, slabs_of
from coexist.broker.snapshots import HostSnapshot
from coexist.config import Config
from coexist.errors import BudgetError
from coexist.ledger import ledger_files
from coexist.ledger.entries import LedgerEntry

__all__ = [
    "Reservation",
    "enlarge",
    "plan",
    "reserve",
    "reserve_for_caller",
    "reserve_slab",
    "slabs_of",
    "snapshot",
    "unbudgeted_share",
]

#: How long a deleted entry is waited for. Its program may be stopped, or be unable to write.
RESTORE_SECONDS = 5.0
_UNRESTORED = (
    "Another program's entry has been deleted from the ledger and has not come back, so only the memory that it "
    "already uses is counted. Exempt the ledger's folder from the host's cleaners, or set COEXIST_STATE_DIR."
)

_jitter = random.SystemRandom()  # The script's own generator must not advance.


def plan(requests: Sequence[Request], config: Config, mode: str) -> Plan:
    """Return what `reserve` would do now, or raise `BudgetError` where it would wait for more than a turn."""
    host = snapshot()
    try:
        return _admit(host, requests, config, mode, queued=None)
    except MustWait as reason:
        if by_turns := plan_by_turns(host, _completed(requests, host, config), config, mode):
            return by_turns
        wait = "this program's own tasks" if reason.is_behind_own_tasks else f"up to {config.wait:g} seconds"
        raise BudgetError(add_to_cause(reason, f"It would wait for {wait}.")) from None


def reserve(
    requests: Sequence[Request],
    config: Config,
    mode: str,
    is_wanted: Callable[[], bool] = lambda: True,
    *,
    pid: int = 0,
    program: str | None = None,
    lifetime: Lifetime | None = None,
    visible: str | None = None,
    take_snapshot: Callable[[Inventory], HostSnapshot] = snapshot,
) -> tuple[Plan, list[Reservation]]:
    """Plan and reserve for all of the requests, or for none.

    Args:
        requests: What to reserve for.
        config: Its `wait` limits the time in the queue.
        mode: "auto", "isolate" or "partition".
        is_wanted: Polled in the queue. Once it returns False, the wait ends as if its time were up.
        pid: The process that will use the memory, if it is already running.
        program: What `status` shows as the program, in place of the script's name.
        lifetime: Says whether the reservations will end by themselves. By default they will not.
        visible: The GPUs to choose among, in place of this process's CUDA_VISIBLE_DEVICES.
        take_snapshot: Reads the ledger at each attempt, given the GPUs.

    Returns:
        The plan, and a reservation for each of its placements.

    Raises:
        BudgetError: The requests cannot fit, or have not within `wait`.
    """
    lifetime = lifetime or Lifetime()
    new_reservation = functools.partial(Reservation, config=config, pid=pid, program=program, lifetime=lifetime)
    place = QueuePlace(joined_name(requests), config, is_wanted, time.monotonic())
    lacking_since = math.inf
    try:
        while True:
            inventory = devices.inventory(visible)  # With no lock held, since the driver may never answer.
            try:
                with own_entries.lock, ledger_files.folder_lock() if inventory.gpus else contextlib.nullcontext():
                    host = take_snapshot(inventory)
                    admitted = _admit(host, requests, config, mode, place.entry)
                    is_lacking = own_entries.lacks_entries(host)
                    lacking_since = min(lacking_since, time.monotonic()) if is_lacking else math.inf
                    reservations = None
                    if not is_lacking or time.monotonic() - lacking_since > RESTORE_SECONDS:
                        reservations = _write_entries(admitted, host, functools.partial(new_reservation, host=host))
            except MustWait as reason:
                place.wait(reason, host)
                continue

            if reservations is not None:
                place.hold()
            if reservations is None:
                event = "another program's entry is missing" if is_lacking else "another program has just reserved"
                logger.debug("Planning %s again, since %s.", joined_name(requests), event)
            elif _confirm(admitted, reservations, config):
                return _with_ledger_warnings(admitted, reservations, is_lacking), reservations
            else:
                logger.debug("Planning %s again, since a probe has contradicted the plan.", joined_name(requests))
            signals.allow(time.sleep, _jitter.uniform(0, POLL_SECONDS))
    finally:
        place.leave()


def enlarge(
    reservation: Reservation,
    sizes: Mapping[str, int],
    extra: Mapping[str, int],
    config: Config,
    is_wanted: Callable[[], bool],
    start: float,
) -> None:
    """Raise a sleeper's reservation to `sizes`, once `extra` more bytes fit. It queues as `reserve` does.

    `wait` counts from `start`, which is a moment of `time.monotonic`.
    """
    place = QueuePlace(reservation.entry.name, config, is_wanted, start, is_waking=True)
    lacking_since = math.inf
    try:
        while True:
            inventory = devices.whole_machine_with(reservation.placement.gpus)
            try:
                with own_entries.lock, ledger_files.folder_lock():
                    host = snapshot(inventory)
                    admit_wake(host, reservation.entry, extra, config, place.entry)
                    is_lacking = own_entries.lacks_entries(host)
                    lacking_since = min(lacking_since, time.monotonic()) if is_lacking else math.inf
                    may_write = not is_lacking or time.monotonic() - lacking_since > RESTORE_SECONDS
                    if may_write and _amend_unless_collided(reservation, sizes, host):
                        place.hold()
                        return
            except MustWait as reason:
                place.wait(reason, host)
            else:
                signals.allow(time.sleep, _jitter.uniform(0, POLL_SECONDS))
    finally:
        place.leave()


def reserve_for_caller(request: Request, config: Config, replacing: Reservation | None) -> tuple[Plan, Reservation]:
    """Reserve for the calling process. What it already uses, and the reservation `replacing`, count as free."""
    take_snapshot = functools.partial(_snapshot_without_caller, replacing)
    admitted, [reservation] = reserve([request], config, "isolate", pid=os.getpid(), take_snapshot=take_snapshot)
    return admitted, reservation


def unbudgeted_share(own: Sequence[Reservation], config: Config) -> float:
    """Return the largest share of a GPU that those of `own` with no budget use beyond their contexts."""
    host = snapshot(devices.whole_machine())
    claims = host.claims()
    largest = 0.0
    for gpu in host.inventory.gpus:
        growing = [each for each in own if each.entry.grows and gpu.uuid in each.entry.reserved]
        if not growing:
            continue
        if gpu.is_attributed:
            used = sum(usage(gpu, claims).get(each.entry.pid, 0) for each in growing)
        else:  # All that has been allocated since they were reserved is taken to be theirs.
            used = unreserved_used(gpu, claims) - growing[0].entry.unreserved_used[gpu.uuid]
        contexts = sum(each.placement.contexts[0] for each in growing)
        largest = max(largest, (used - contexts) / max(1, usable(gpu, config)))
    return largest


def _admit(
    host: HostSnapshot, requests: Sequence[Request], config: Config, mode: str, queued: LedgerEntry | None
) -> Plan:
    """Admit the requests, and tell the user if a framework in the caller has taken the GPU."""
    warnings = []
    for_workers = not any(request.is_caller for request in requests)
    if host.inventory.gpus and for_workers and any(each.wants_gpu and not each.shows_no_gpu_use for each in requests):
        warnings = own_entries.describe_uncapped_frameworks()
    requests = _completed(requests, host, config)
    try:
        admitted = admit(host, requests, config, mode, queued)
    except BudgetError as error:
        raise BudgetError("\n".join([str(error), *warnings])) from None
    return dataclasses.replace(
        admitted, reasons=(*admitted.reasons, *warnings), warnings=(*admitted.warnings, *warnings)
    )


def _completed(requests: Sequence[Request], host: HostSnapshot, config: Config) -> list[Request]:
    """Fill in what may have changed since the last attempt: learned budgets, and what is known of the shim."""
    return [shims.add_to(each, host.inventory.gpus) for each in auto_budgets.bring_up_to_date(requests, host, config)]


def _write_entries(
    admitted: Plan, host: HostSnapshot, new_reservation: Callable[[Placement], Reservation]
) -> list[Reservation] | None:
    """Reserve each placement. After a collision, withdraw them all and return None."""
    with contextlib.ExitStack() as withdrawal:
        reservations = []
        for placement in admitted.placements:
            reservation = new_reservation(placement)
            withdrawal.callback(reservation.release)
            reservations.append(reservation)
        if own_entries.has_collided(host):
            return None
        withdrawal.pop_all()
    return reservations


def _amend_unless_collided(reservation: Reservation, sizes: Mapping[str, int], host: HostSnapshot) -> bool:
    with contextlib.ExitStack() as withdrawal:
        withdrawal.callback(reservation.amend, reserved=reservation.entry.reserved)
        reservation.amend(reserved=sizes)
        if own_entries.has_collided(host):
            return False
        withdrawal.pop_all()
    return True


def _confirm(admitted: Plan, reservations: Sequence[Reservation], config: Config) -> bool:
    """Keep and log the reservations if their contexts suffice and the shim works. Otherwise withdraw them."""
    with contextlib.ExitStack() as withdrawal:
        for reservation in reservations:
            withdrawal.callback(reservation.release)
        for reservation in reservations:
            if not (measuring.confirm_contexts(reservation.placement, config) and shims.confirm(reservation.placement)):
                return False
        if logger.isEnabledFor(logging.DEBUG):
            _log_reserved(admitted, reservations)
        withdrawal.pop_all()
    return True


def _log_reserved(admitted: Plan, reservations: Sequence[Reservation]) -> None:
    for reservation in reservations:
        placement = reservation.placement
        caps = [f"{framework} {placement.describe_cap(framework)}" for framework in placement.caps]
        logger.debug("Reserved for %s. Caps: %s.", str(reservation), "; ".join(caps) or "none")
    logger.debug("The plan's reasons: %s", " ".join(admitted.reasons))


def _with_ledger_warnings(admitted: Plan, reservations: Sequence[Reservation], is_lacking: bool) -> Plan:
    warnings = {reservation.warning for reservation in reservations if reservation.warning}
    if is_lacking and not warnings:
        warnings.add(_UNRESTORED)
    return dataclasses.replace(admitted, warnings=(*admitted.warnings, *warnings))


def _snapshot_without_caller(replacing: Reservation | None, inventory: Inventory) -> HostSnapshot:
    """Return the host as it would be without this process and its present reservation."""
    host = snapshot(inventory)
    gpus = []
    for gpu in host.inventory.gpus:
        if gpu.is_attributed:
            used = nvml.used_by(os.getpid(), gpu.processes)
        else:
            used = host.estimate_use(replacing.entry, gpu) if replacing else 0
        others = None
        if gpu.holders is not None:
            others = tuple(process for process in gpu.processes if process.pid != os.getpid())
        gpus.append(dataclasses.replace(gpu, free=gpu.free + used, holders=others))
    return snapshot(dataclasses.replace(host.inventory, gpus=tuple(gpus)), besides=replacing)
