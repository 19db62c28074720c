"""Reserves the GPU memory through which a worker hands tensors to other processes.

caller: `slabs_of` adds the most that a worker may take to its reservation
worker: `reserve_slab` makes an entry for each slab -- its descriptor travels with the slab's --> reader
"""

import dataclasses
import os

from coexist.base.log import logger
from coexist.broker import devices, own_entries
from coexist.broker.capacity import Capacity, slabs_that_fit
from coexist.broker.own_entries import OwnEntry, Reservation
from coexist.config import Config
from coexist.config.units import format_size
from coexist.ledger import ledger_files
from coexist.ledger.entries import LedgerEntry


def slabs_of(reservation: Reservation, config: Config) -> int:
    """Return the bytes that a worker may take for slabs. One planned before it had a channel gets what fits now."""
    placement = reservation.placement
    if placement.request.needs_slabs is None and placement.gpus:
        inventory = devices.inventory()  # With no lock held, since the driver may never answer.
        with own_entries.lock, ledger_files.folder_lock():
            size = _enlarge(reservation, config, inventory)
        reservation.set_slabs(size)
        logger.debug("Gave %s %s for slabs, since it now uses a channel.", placement.request.name, format_size(size))
    return reservation.placement.slabs


def reserve_slab(writer: LedgerEntry, uuid: str, size: int) -> int | None:
    """Make an entry that keeps a slab reserved after its writer has ended. This runs in the worker.

    Return the entry's descriptor, or None if the ledger cannot be used. The entry ends when the last copy of that
    descriptor is closed.
    """
    if not writer.file:
        return None
    entry = dataclasses.replace(
        writer,
        name=f"a slab of {writer.name}",
        reserved={uuid: size},
        budget={},
        guard="",
        grows=False,
        pid=0,
        within=(writer.file, *writer.within),
        is_slab=True,
    )
    ledger_file = OwnEntry(entry).ledger_file
    if ledger_file is None:
        return None
    with ledger_file.file:
        return os.dup(ledger_file.file.fileno())


def _enlarge(reservation: Reservation, config: Config, inventory: devices.Inventory) -> int:
    """Add the slabs that fit to the reservation, and return their size, which is 0 after a collision."""
    host = own_entries.snapshot(inventory)
    view = host.seen_by(reservation.entry, config)
    before = reservation.entry.reserved
    capacities = [Capacity.now(gpu, view.claims(), config) for gpu in view.inventory.gpus if gpu.uuid in before]
    size = slabs_that_fit(capacities, config) if capacities else 0
    # A worker with no budget still reserves nothing.
    reservation.amend(reserved={uuid: reserved + size if reserved else 0 for uuid, reserved in before.items()})
    if own_entries.has_collided(host) or own_entries.lacks_entries(host):
        reservation.amend(reserved=before)
        return 0
    return size
