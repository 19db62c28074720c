"""`status`: who holds the GPUs' memory, and who waits for it. The keys of its result are a released format."""

import collections
import dataclasses
import time
from collections.abc import Sequence
from typing import Any

from coexist.base import linux, signals
from coexist.base.tracebacks import hide_own_frames
from coexist.broker import own_entries, reservations, shims
from coexist.broker.capacity import Capacity
from coexist.broker.claims import owner_of, usage
from coexist.broker.devices import Gpu
from coexist.broker.nvml import GpuProcess
from coexist.broker.plans import NOTHING, describe_missing_driver_cap, guard_on
from coexist.broker.snapshots import HostSnapshot
from coexist.config import Config, load_config
from coexist.config.units import format_size
from coexist.ledger import entries, ledger_files
from coexist.ledger.entries import CountedUse, LedgerEntry


@hide_own_frames
@signals.deferred
def status() -> dict[str, Any]:
    """Return the visible GPUs, the processes that hold their memory, and the queue, as plain data.

    It is what `coexist status --json` prints. It imports no framework, and creates no CUDA context.

    Returns:
        A dict with these keys. Sizes are in bytes, or None where NVML gives no figure.

        - "gpus": for each, its "index", "uuid", "name", "total", "free", "exclusive", what is "available" to reserve,
          and its "holders". A holder has a "user", "program", "name", "framework", "pid", "budget", "reserved" and
          "used", and the "guard" that enforces its budget. Its "driver_cap" is None, or has what that has counted:
          "used", "peak" and "refusals". Where NVML gives no figure, "used" is that one, which leaves out contexts.
          Its "sleep" is None, or has its "state" and the bytes "on_host".
        - "queue": for each waiting request in order, its "user", "program", "name" and "pid", what it "wants" as
          "gpu" and "bytes", the "seconds" that it has waited, and whether it is a sleeper that is "waking".
        - "notes": sentences on what could not be found out.
        - "ledger": the folder in which reservations are recorded.

    Raises:
        ConfigError: The config file is not valid.

    Example:
        >>> report = coexist.status()
        >>> sorted(report)
        ['gpus', 'ledger', 'notes', 'queue']
        >>> available = {gpu["index"]: gpu["available"] for gpu in report["gpus"]}
    """
    own_entries.record_use()
    host = reservations.snapshot()
    config = load_config()
    gpus = host.inventory.gpus
    indices = {gpu.uuid: gpu.index for gpu in gpus}
    graphics_notes = [
        f"Graphics use {format_size(gpu.estimated_graphics)} of {gpu}." for gpu in gpus if gpu.estimated_graphics
    ]
    return {
        "gpus": [_gpu_row(gpu, host, config) for gpu in gpus],
        "queue": [_queue_row(entry, indices) for entry in host.queue() if indices.keys() & entry.reserved.keys()],
        "notes": [*host.inventory.notes, *graphics_notes, *_shim_notes(gpus)],
        "ledger": ledger_files.folder(),
    }


def _shim_notes(gpus: Sequence[Gpu]) -> list[str]:
    shim = shims.look_up(gpus, {}) if gpus else None
    return [describe_missing_driver_cap(shim)] if shim and shim.problem else []


def _gpu_row(gpu: Gpu, host: HostSnapshot, config: Config) -> dict[str, Any]:
    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "name": gpu.name,
        "total": gpu.total,
        "free": gpu.free,
        "exclusive": gpu.exclusive,
        "available": Capacity.now(gpu, host.claims(), config).available,
        "holders": _holder_rows(gpu, host),
    }


def _queue_row(entry: LedgerEntry, indices: dict[str, int]) -> dict[str, Any]:
    return {
        "user": entry.user,
        "program": entry.program,
        "name": entry.name,
        "pid": entry.program_pid,
        "wants": [{"gpu": indices[uuid], "bytes": size} for uuid, size in entry.reserved.items() if uuid in indices],
        "seconds": max(0, int(time.time()) - entry.since),
        "waking": entry.is_waking,
    }


def _holder_rows(gpu: Gpu, host: HostSnapshot) -> list[dict[str, Any]]:
    """Return a row for each reservation on the GPU, the oldest first, and then for each process that has none."""
    shown = _entries_to_show(gpu, host)
    # What is inside `coexist run` has a row of its own, and the command's row has the rest.
    reserved_inside = collections.Counter[str]()
    for entry in shown:
        if outer := host.outer_of(entry):
            reserved_inside[outer.file] += entry.reserved[gpu.uuid]
    unnested = [dataclasses.replace(entry, within=()) for entry in shown]
    claims = [claim for claim in host.claims(unnested) if claim.uuid == gpu.uuid]
    used = usage(gpu, claims)
    rows = [
        {
            "user": entry.user,
            "program": entry.program,
            "name": entry.name,
            "framework": entry.framework,
            "pid": entry.pid or None,
            "budget": entry.budget.get(gpu.uuid),
            "reserved": max(0, entry.reserved[gpu.uuid] - reserved_inside[entry.file]),
            "used": _used_by(entry, gpu, used, has_inner_entries=entry.file in reserved_inside),
            "guard": guard_on(gpu, entry.guard),
            "driver_cap": _driver_cap_row(entry.counted.get(gpu.uuid)),
            "sleep": entry.sleep and {"state": entry.sleep.state, "on_host": entry.sleep.on_host},
        }
        for entry in sorted(shown, key=lambda entry: (entry.since, entry.pid))
    ]
    pids = {claim.pid for claim in claims}
    return rows + [_unreserved_row(process) for process in gpu.processes if owner_of(process, pids) not in pids]


def _entries_to_show(gpu: Gpu, host: HostSnapshot) -> list[LedgerEntry]:
    """Return the reservations on the GPU, less those that are damaged and the slabs that a writer's row covers."""
    live_files = {entry.file for entry in host.reservations}
    shown = []
    for entry in host.reservations:
        has_live_writer = entry.is_slab and entry.within and entry.within[0] in live_files
        if gpu.uuid in entry.reserved and entry.reserved[gpu.uuid] <= gpu.total and not has_live_writer:
            shown.append(entry)
    return shown


def _used_by(entry: LedgerEntry, gpu: Gpu, used: dict[int, int], *, has_inner_entries: bool) -> int | None:
    if entry.is_slab:
        return entry.reserved[gpu.uuid]
    if gpu.is_attributed and entry.in_own_namespace:
        return used.get(entry.pid, 0)
    counted = entry.counted.get(gpu.uuid)
    return counted.used if counted and not has_inner_entries else None  # A command's count includes its workers'.


def _driver_cap_row(counted: CountedUse | None) -> dict[str, int] | None:
    return None if counted is None else {"used": counted.used, "peak": counted.peak, "refusals": counted.refusals}


def _unreserved_row(process: GpuProcess) -> dict[str, Any]:
    uid = linux.owner_uid(process.pid)
    return {
        "user": "" if uid is None else entries.user_name(uid),
        "program": process.program,
        "name": "",
        "framework": "",
        "pid": process.pid,
        "budget": None,
        "reserved": 0,
        "used": process.used,
        "guard": NOTHING,
        "driver_cap": None,
        "sleep": None,
    }
