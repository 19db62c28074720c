"""The host at one moment: its GPUs, and every program's entries."""

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence

from coexist.base import linux
from coexist.broker.capacity import GpuClaim, owner_of
from coexist.broker.devices import Gpu, Inventory
from coexist.config import Config
from coexist.ledger.entries import COMMAND, LedgerEntry


@dataclasses.dataclass(frozen=True)
class HostSnapshot:
    inventory: Inventory
    #: This program's.
    own: Sequence[LedgerEntry]
    others: Sequence[LedgerEntry]
    #: In the view from inside a reservation, how much of each GPU is outside it.
    withheld: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @property
    def reservations(self) -> list[LedgerEntry]:
        """Every entry that is not waiting."""
        return [entry for entry in (*self.own, *self.others) if not entry.ticket]

    def outer_of(self, entry: LedgerEntry) -> LedgerEntry | None:
        """The reservation that already counts this entry's memory."""
        return next((each for file in entry.within for each in self.reservations if each.file == file), None)

    def claims(self, entries: Sequence[LedgerEntry] | None = None) -> list[GpuClaim]:
        """The tenants of these entries, or by default of all reservations, less those that are part of another."""
        entries = self.reservations if entries is None else entries
        totals = {gpu.uuid: gpu.total for gpu in self.inventory.gpus}
        found = [
            GpuClaim(
                self._name(entry),
                uuid,
                reserved,
                pid=entry.pid if entry.is_here else 0,
                grows=entry.grows,
                is_waiting=bool(entry.ticket),
                is_here=entry.is_here,
                outside=entry.outside.get(uuid, 0),
                is_process=not entry.is_slab,
                is_spent=entry.is_slab,
            )
            for entry in entries
            if not self.outer_of(entry)
            for uuid, reserved in entry.reserved.items()
            if reserved <= totals.get(uuid, -1)  # More than the card has can only be damage.
        ]
        rest = "the host beyond `coexist run`"
        return found + [GpuClaim(rest, uuid, size, is_process=False) for uuid, size in self.withheld.items()]

    def seen_by(self, entry: LedgerEntry, config: Config) -> "HostSnapshot":
        """The host as it is to that entry's process: only the reservation around it, if there is one."""
        outer = self.outer_of(entry)
        return self.inside(outer, config) if outer else self

    def queue(self) -> list[LedgerEntry]:
        return sorted((entry for entry in self.others if entry.ticket), key=lambda entry: (entry.ticket, entry.file))

    def enclosing_command(self) -> LedgerEntry | None:
        """The nearest `coexist run` with a budget that this process's memory is charged to."""
        here = [entry for entry in self.reservations if entry.is_here and entry.pid]
        commands = [entry for entry in here if entry.program == COMMAND and any(entry.reserved.values())]
        for pid in linux.lineage(os.getpid()) if commands and self.inventory.gpus else ():
            for entry in (entry for entry in here if entry.pid == pid):
                if entry in commands:
                    return entry
                if not self.outer_of(entry):  # It was reserved beside the command, and its descendants are its own.
                    return None
        return None

    def inside(self, outer: LedgerEntry, config: Config) -> "HostSnapshot":
        """A host with only the processes and entries that are part of `outer`, and only its room for them."""
        own = [entry for entry in self.own if self.outer_of(entry) is outer]
        others = [entry for entry in self.others if self.outer_of(entry) is outer]
        pids = {each.pid for each in self.reservations if each.is_here and each.within in ((), outer.within)}
        gpus, withheld = [], {}
        for gpu in self.inventory.gpus:
            room, holders = outer.reserved.get(gpu.uuid, 0), None
            if gpu.is_attributed:
                holders = tuple(each for each in gpu.holders or () if owner_of(each, pids) == outer.pid)
            elif not any(entry.grows for entry in (*own, *others)):
                lent = sum(entry.reserved.get(gpu.uuid, 0) for entry in (*own, *others))
                room -= max(0, self.likely_use(outer, gpu) - lent)  # What the command's own process uses.
            free = gpu.total - sum(each.used or 0 for each in holders or ())
            gpus.append(dataclasses.replace(gpu, free=free, holders=holders))
            withheld[gpu.uuid] = max(0, gpu.total - config.reserve - room)
        return HostSnapshot(Inventory(tuple(gpus), self.inventory.notes), own, others, withheld)

    def likely_use(self, entry: LedgerEntry, gpu: Gpu) -> int:
        """Where NVML does not say: what has come into use since the entry was made, and fits no other reservation."""
        beside = [each for each in self.reservations if each.file != entry.file and each.file not in entry.within]
        reserved = sum(claim.reserved for claim in self.claims(beside) if claim.uuid == gpu.uuid)
        since = gpu.used - entry.outside.get(gpu.uuid, 0) - reserved
        return max(0, min(since, entry.reserved.get(gpu.uuid, 0)))

    def held_here(self) -> list[LedgerEntry]:
        """By this program, which for a `multiprocessing` child includes its parent, or by what it runs in."""
        parent = "multiprocessing" in sys.modules and sys.modules["multiprocessing"].parent_process()
        held = [*self.own, *self.held_by(linux.pid_namespace(), parent.pid if parent else os.getpid())]
        return [entry for entry in held if not self.outer_of(entry)]

    def held_by(self, namespace: int, program: int) -> list[LedgerEntry]:
        """By that program, or by the worker or `coexist run` that it runs in."""
        lineage = linux.lineage(program) if namespace == linux.pid_namespace() else ()
        holding = [
            each for each in self.others if not (each.ticket or self.outer_of(each)) and each.namespace == namespace
        ]
        return [each for each in holding if each.program_pid == program or each.pid in lineage]

    def with_only(self, held: Sequence[LedgerEntry]) -> Inventory:
        """The GPUs as they would be once all else had left."""
        everyone, staying = {claim.pid for claim in self.claims()}, {claim.pid for claim in self.claims(held)}

        def emptied(gpu: Gpu) -> Gpu:
            holders = tuple(each for each in gpu.holders or () if owner_of(each, everyone) in {*staying, os.getpid()})
            used = sum(each.used or 0 for each in holders) + (0 if self.withheld else gpu.graphics)
            return dataclasses.replace(gpu, holders=holders, free=gpu.total - used)

        return Inventory(tuple(map(emptied, self.inventory.gpus)))

    def _name(self, entry: LedgerEntry) -> str:
        return entry.name if entry in self.own else str(entry)
