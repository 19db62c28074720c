"""The host at one moment: its GPUs, and every program's ledger entries."""

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence

from coexist.base import linux
from coexist.broker import nvml
from coexist.broker.claims import GpuClaim, owner_of, unreserved_used, usage
from coexist.broker.devices import Gpu, Inventory
from coexist.config import Config
from coexist.ledger.entries import COMMAND, LedgerEntry


@dataclasses.dataclass(frozen=True)
class HostSnapshot:
    """The GPUs and the ledger, read together.

    Entries nest: a worker under `coexist run` is part of the command's entry, and a slab is part of its writer's. To a
    process in such a worker, the host is only the enclosing reservation, and `inside` gives that view.
    """

    inventory: Inventory
    #: This program's entries.
    own: Sequence[LedgerEntry]
    others: Sequence[LedgerEntry]
    #: In the view from inside a reservation, the bytes of each GPU that are outside it, by UUID.
    withheld: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @property
    def reservations(self) -> list[LedgerEntry]:
        """Every entry that is not waiting."""
        return [entry for entry in (*self.own, *self.others) if not entry.is_waiting]

    def queue(self) -> list[LedgerEntry]:
        """Return the entries that are waiting, in order."""
        return sorted((entry for entry in self.others if entry.is_waiting), key=lambda entry: entry.queue_order)

    def claims(self, entries: Sequence[LedgerEntry] | None = None) -> list[GpuClaim]:
        """Return the claims of these entries, or by default of all reservations, less those inside another."""
        claims = self.claims_of(self.reservations if entries is None else entries)
        for uuid, size in self.withheld.items():
            claims.append(GpuClaim("the host beyond `coexist run`", uuid, size, is_process=False))
        return claims

    def claims_of(self, entries: Sequence[LedgerEntry]) -> list[GpuClaim]:
        """Like `claims`, but without the claim on what is withheld, so that they can be added to those."""
        totals = {gpu.uuid: gpu.total for gpu in self.inventory.gpus}
        return [
            self._claim(entry, uuid)
            for entry in entries
            if not self.outer_of(entry)
            for uuid, reserved in entry.reserved.items()
            if uuid in totals and reserved <= totals[uuid]  # More than the GPU has can only be damage.
        ]

    def estimate_use(self, entry: LedgerEntry, gpu: Gpu) -> int:
        """Estimate what an entry's process uses, where NVML does not say.

        That is what has come into use since the entry was made, and fits in no other reservation.
        """
        beside = [each for each in self.reservations if each.file != entry.file and each.file not in entry.within]
        reserved = sum(claim.reserved for claim in self.claims(beside) if claim.uuid == gpu.uuid)
        growth = gpu.used - entry.unreserved_used.get(gpu.uuid, 0) - reserved
        return max(0, min(growth, entry.reserved.get(gpu.uuid, 0)))

    # Nested entries.

    def outer_of(self, entry: LedgerEntry) -> LedgerEntry | None:
        """Return the nearest live reservation that encloses this entry, and so already counts its memory."""
        return next((each for file in entry.within for each in self.reservations if each.file == file), None)

    def enclosing_command(self) -> LedgerEntry | None:
        """Return the nearest `coexist run` with a budget that this process's memory is charged to."""
        running = [entry for entry in self.reservations if entry.in_own_namespace and entry.pid]
        commands = [entry for entry in running if entry.program == COMMAND and any(entry.reserved.values())]
        if not (commands and self.inventory.gpus):
            return None
        nearest_first = (entry for pid in linux.lineage(os.getpid()) for entry in running if entry.pid == pid)
        for entry in nearest_first:
            if entry in commands:
                return entry
            if not self.outer_of(entry):  # It was reserved beside the command, and its descendants are its own.
                return None
        return None

    def seen_by(self, entry: LedgerEntry, config: Config) -> "HostSnapshot":
        """Return the host as it is to that entry's process: only the reservation around it, if there is one."""
        outer = self.outer_of(entry)
        return self.inside(outer, config) if outer else self

    def inside(self, outer: LedgerEntry, config: Config) -> "HostSnapshot":
        """Return a host with only the processes, the entries and the memory that are part of `outer`."""
        own = [entry for entry in self.own if self.outer_of(entry) is outer]
        others = [entry for entry in self.others if self.outer_of(entry) is outer]
        inner = [*own, *others]
        pids = {each.pid for each in self.reservations if each.in_own_namespace and each.within in ((), outer.within)}
        gpus = []
        withheld = {}
        for gpu in self.inventory.gpus:
            size = outer.reserved.get(gpu.uuid, 0)
            processes = None
            if gpu.is_attributed:
                processes = tuple(each for each in gpu.processes if owner_of(each, pids) == outer.pid)
            elif not any(entry.grows for entry in inner):
                reserved_inside = sum(entry.reserved.get(gpu.uuid, 0) for entry in inner)
                size -= max(0, self.estimate_use(outer, gpu) - reserved_inside)  # What the command's own process uses.
            gpus.append(dataclasses.replace(gpu, free=gpu.total - nvml.total_used(processes or ()), holders=processes))
            withheld[gpu.uuid] = max(0, gpu.total - config.reserve - size)
        return HostSnapshot(Inventory(tuple(gpus), self.inventory.notes), own, others, withheld)

    # What a program holds, and so must not wait for.

    def own_workers(self) -> list[LedgerEntry]:
        """Return this program's entries for other processes than itself, on a GPU, that it must end itself."""
        lasting = [entry for entry in self.own if not (entry.ends or entry.waits_for_reader)]
        return [entry for entry in lasting if entry.reserved and entry.pid != os.getpid()]

    def own_tasks(self) -> list[LedgerEntry]:
        """Return this program's entries on a GPU that will end by themselves."""
        return [entry for entry in self.own if entry.reserved and entry.ends]

    def held_by_this_program(self) -> list[LedgerEntry]:
        """Return this program's reservations, with those of what it runs in, and of its parent if it is in a pool.

        Here and in `held_by`, a sleeper counts with only what it would keep, and a task that will end not at all.
        """
        modules = filter(None, map(sys.modules.get, ("multiprocessing", "multiprocess")))
        parent = next(filter(None, (module.parent_process() for module in modules)), None)
        own = [entry.once_asleep() for entry in self.own if not entry.ends]
        held = [*own, *self.held_by(linux.pid_namespace(), parent.pid if parent else os.getpid())]
        return [entry for entry in held if not self.outer_of(entry)]

    def held_by(self, namespace: int, program_pid: int) -> list[LedgerEntry]:
        """Return another program's reservations, with that of the worker or `coexist run` that it runs in."""
        lineage = linux.lineage(program_pid) if namespace == linux.pid_namespace() else ()
        return [
            entry if entry.pid in lineage else entry.once_asleep()
            for entry in self.others
            if not entry.is_waiting and not self.outer_of(entry) and entry.namespace == namespace
            if (entry.program_pid == program_pid and not entry.ends) or entry.pid in lineage
        ]

    def held_by_waiter(self, waiter: LedgerEntry) -> list[LedgerEntry]:
        """Return the reservations that last for as long as this request waits, less those that this program holds."""
        blocked = [entry for entry in self.reservations if entry.ends and entry.file in waiter.blocks]
        return [*self.held_by(waiter.namespace, waiter.program_pid), *blocked]

    def without(self, ended: Sequence[LedgerEntry]) -> tuple[Inventory, list[GpuClaim]]:
        """Return the GPUs and the claims as if these had ended. Only unreserved memory shows as used."""
        claims = self.claims()
        gpus = []
        for gpu in self.inventory.gpus:
            used = usage(gpu, claims)
            freed = sum(used.get(entry.pid, 0) for entry in ended if entry.pid and not entry.reserved.get(gpu.uuid))
            unreserved = max(0, unreserved_used(gpu, claims) - freed)
            gpus.append(dataclasses.replace(gpu, free=gpu.total - unreserved, holders=()))
        staying = self.claims([entry for entry in self.reservations if not any(entry is each for each in ended)])
        return Inventory(tuple(gpus)), [claim.as_unused() for claim in staying]

    def inventory_with_only(self, held: Sequence[LedgerEntry]) -> Inventory:
        """Return the GPUs as they would be once all but this process and those of `held` had ended."""
        all_pids = {claim.pid for claim in self.claims()}
        staying = {claim.pid for claim in self.claims(held)} | {os.getpid()}
        gpus = []
        for gpu in self.inventory.gpus:
            processes = tuple(each for each in gpu.processes if owner_of(each, all_pids) in staying)
            graphics = 0 if self.withheld else gpu.graphics  # They are outside a reservation.
            free = gpu.total - nvml.total_used(processes) - graphics
            gpus.append(dataclasses.replace(gpu, holders=processes, free=free))
        return Inventory(tuple(gpus))

    def _claim(self, entry: LedgerEntry, uuid: str) -> GpuClaim:
        in_own_namespace = entry.in_own_namespace
        return GpuClaim(
            name=entry.name if any(entry.file == own.file for own in self.own) else str(entry),
            uuid=uuid,
            reserved=entry.reserved[uuid],
            pid=entry.pid if in_own_namespace else 0,
            grows=entry.grows,
            is_waiting=entry.is_waiting,
            in_own_namespace=in_own_namespace,
            unreserved_used=entry.unreserved_used.get(uuid, 0),
            is_process=not entry.is_slab,
            is_fully_used=entry.is_slab,
            spreads=entry.spreads,
        )
