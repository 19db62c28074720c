"""`status`: who holds the GPUs, and who waits."""

import collections
import dataclasses
import time
from typing import Any

from coexist.base import linux
from coexist.broker import reservations
from coexist.broker.capacity import Capacity, owner_of, usage
from coexist.broker.devices import Gpu
from coexist.broker.plans import NOTHING, guard_on
from coexist.broker.snapshots import HostSnapshot
from coexist.config import load_config
from coexist.config.units import format_size
from coexist.ledger import entries, ledger_files


def status() -> dict[str, Any]:
    """The visible GPUs with their holders, and the queue, as plain data. Sizes are bytes, or None if unknown."""
    host, settings = reservations.snapshot(), load_config()
    indices = {gpu.uuid: gpu.index for gpu in host.inventory.gpus}
    gpus = [
        {name: getattr(gpu, name) for name in ("index", "uuid", "name", "total", "free", "exclusive")}
        | {"available": Capacity.now(gpu, host.claims(), settings).available, "holders": _holders(gpu, host)}
        for gpu in host.inventory.gpus
    ]
    queue = [
        {
            **{name: getattr(entry, name) for name in ("user", "program", "name")},
            "pid": entry.program_pid,
            "wants": [
                {"gpu": indices[uuid], "bytes": size} for uuid, size in entry.reserved.items() if uuid in indices
            ],
            "seconds": max(0, int(time.time()) - entry.since),
        }
        for entry in host.queue()
        if indices.keys() & entry.reserved.keys()
    ]
    notes = list(host.inventory.notes)
    notes += [f"Graphics use {format_size(gpu.desktop)} of {gpu}." for gpu in host.inventory.gpus if gpu.desktop]
    return {"gpus": gpus, "queue": queue, "notes": notes, "ledger": ledger_files.folder()}


def _holders(gpu: Gpu, host: HostSnapshot) -> list[dict[str, Any]]:
    files = {each.file for each in host.reservations}
    here = [
        each
        for each in host.reservations
        if each.reserved.get(gpu.uuid, gpu.total + 1) <= gpu.total
        if not (each.is_slab and files.intersection(each.within[:1]))  # Its writer's row covers it.
    ]
    # What is inside `coexist run` has a row of its own, and the command's row has the rest.
    lent = collections.Counter[str]()
    for entry in here:
        if outer := host.outer_of(entry):
            lent[outer.file] += entry.reserved[gpu.uuid]
    claims = [t for t in host.claims([dataclasses.replace(each, within=()) for each in here]) if t.uuid == gpu.uuid]
    used, pids = usage(gpu, claims), {claim.pid for claim in claims}
    rows = [
        {
            **{name: getattr(entry, name) for name in ("user", "program", "name", "framework")},
            "pid": entry.pid or None,
            "budget": entry.budget.get(gpu.uuid),
            "reserved": max(0, entry.reserved[gpu.uuid] - lent[entry.file]),
            "used": entry.reserved[gpu.uuid] if entry.is_slab else _used_by(entry, gpu, used),
            "guard": guard_on(gpu, entry.guard),
        }
        for entry in sorted(here, key=lambda entry: (entry.since, entry.pid))
    ]
    return rows + [
        {"user": _user_of(holder.pid), "program": holder.program, "name": "", "framework": "", "pid": holder.pid}
        | {"budget": None, "reserved": 0, "used": holder.used, "guard": NOTHING}
        for holder in gpu.holders or ()
        if owner_of(holder, pids) not in pids
    ]


def _used_by(entry: entries.LedgerEntry, gpu: Gpu, used: dict[int, int]) -> int | None:
    return used.get(entry.pid, 0) if gpu.is_attributed and entry.is_here else None


def _user_of(pid: int) -> str:
    uid = linux.owner_uid(pid)
    return "" if uid is None else entries.user_name(uid)
