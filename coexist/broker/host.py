"""The host at one moment: its GPUs, and every program's entries. It says whether a request may go ahead."""

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence

from coexist.broker import nvml, planner
from coexist.broker.devices import Gpu, Survey
from coexist.broker.entries import COMMAND, Entry, own_namespace
from coexist.broker.planner import NotNow
from coexist.broker.plans import Plan
from coexist.broker.requests import Request
from coexist.broker.rooms import Tenant, owner_of, usable
from coexist.config import Config
from coexist.errors import BudgetError
from coexist.sizes import format_size


class MustWait(Exception):
    def __init__(self, why: str, claims: dict[str, int]) -> None:
        super().__init__(why)
        #: What later requests must leave for it, by UUID.
        self.claims = claims


@dataclasses.dataclass(frozen=True)
class Host:
    survey: Survey
    #: This program's.
    own: Sequence[Entry]
    others: Sequence[Entry]
    #: In the view from inside a reservation, how much of each GPU is outside it.
    withheld: Mapping[str, int] = dataclasses.field(default_factory=dict)

    @property
    def reservations(self) -> list[Entry]:
        """Every entry that is not waiting."""
        return [entry for entry in (*self.own, *self.others) if not entry.ticket]

    def outer_of(self, entry: Entry) -> Entry | None:
        """The reservation that already counts this entry's memory."""
        return next((each for each in self.reservations if each.file == entry.within), None) if entry.within else None

    def tenants(self, entries: Sequence[Entry] | None = None) -> list[Tenant]:
        """The tenants of these entries, or by default of all reservations, less those that are part of another."""
        entries = self.reservations if entries is None else entries
        totals = {gpu.uuid: gpu.total for gpu in self.survey.gpus}
        found = [
            Tenant(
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
        return found + [Tenant(rest, uuid, size, is_process=False) for uuid, size in self.withheld.items()]

    def seen_by(self, entry: Entry, config: Config) -> "Host":
        """The host as it is to that entry's process: only the reservation around it, if there is one."""
        outer = self.outer_of(entry)
        return self._inside(outer, config) if outer else self

    def queue(self) -> list[Entry]:
        return sorted((entry for entry in self.others if entry.ticket), key=lambda entry: (entry.ticket, entry.file))

    def admit(self, requests: Sequence[Request], config: Config, mode: str, place: Entry | None = None) -> Plan:
        """Raises `MustWait` if waiting can help. `place` is the request's own entry in the queue, if it has one."""
        command = self._enclosing_command()
        if command is None:
            return self._admit_to_host(requests, config, mode, place)
        inside = self._inside(command, config)
        limit = f"the {format_size(max(command.reserved.values()))} that `coexist run` has reserved"
        try:
            plan = planner.plan(requests, inside.survey, inside.tenants(), config, mode)
        except BudgetError:
            why = f"{' + '.join(request.name for request in requests)} does not fit in what is left of {limit}."
        else:
            placements = tuple(dataclasses.replace(each, within=command.file) for each in plan.placements)
            return dataclasses.replace(plan, placements=placements, reasons=(*plan.reasons, f"It is part of {limit}."))

        try:
            plan = self._admit_to_host(requests, config, mode, place)
        except BudgetError as refusal:
            held = inside._held_here()
            try:
                planner.plan(requests, inside._with_only(held), inside.tenants(held), config, mode)
            except BudgetError:
                raise BudgetError(f"{why} Nor does it fit beside that. {refusal}") from None
            raise MustWait(f"{why} Another process of the command holds the rest.", {}) from None
        warning = f"{why} So it reserves more, beside that. Raise --memory to cover it."
        return dataclasses.replace(plan, reasons=(*plan.reasons, warning), warnings=(*plan.warnings, warning))

    def _enclosing_command(self) -> Entry | None:
        """The nearest `coexist run` with a budget that this process descends from."""
        commands = {
            entry.pid: entry
            for entry in self.others
            if entry.program == COMMAND and entry.is_here and not entry.ticket and any(entry.reserved.values())
        }
        ancestors = nvml.lineage(os.getpid())[1:] if commands and self.survey.gpus else ()
        return next((commands[pid] for pid in ancestors if pid in commands), None)

    def _inside(self, outer: Entry, config: Config) -> "Host":
        """A host with only the processes and entries that are part of `outer`, and only its room for them."""
        pids = {each.pid for each in self.reservations if each.is_here and each.within == outer.within}
        gpus = []
        for gpu in self.survey.gpus:
            holders = tuple(
                each for each in gpu.holders or () if gpu.is_attributed and owner_of(each, pids) == outer.pid
            )
            free = gpu.total - sum(each.used or 0 for each in holders)
            gpus.append(dataclasses.replace(gpu, free=free, holders=holders if gpu.is_attributed else None))
        return Host(
            Survey(tuple(gpus), self.survey.notes),
            [entry for entry in self.own if entry.within == outer.file],
            [entry for entry in self.others if entry.within == outer.file],
            {gpu.uuid: max(0, gpu.total - config.reserve - outer.reserved.get(gpu.uuid, 0)) for gpu in gpus},
        )

    def _admit_to_host(self, requests: Sequence[Request], config: Config, mode: str, place: Entry | None) -> Plan:
        ahead = [
            each for each in self.queue() if place is None or (each.ticket, each.file) < (place.ticket, place.file)
        ]
        if not any(request.has_budget for request in requests) and not any(gpu.exclusive for gpu in self.survey.gpus):
            ahead = []
        held = self._held_here()
        # Some wait for what this program holds. To queue behind them would be to wait for itself.
        stuck = [entry for entry in ahead if self._needs_any_of(entry, held, config)]
        ahead = [entry for entry in ahead if entry not in stuck]
        try:
            return planner.plan(requests, self.survey, self.tenants() + self.tenants(ahead), config, mode)
        except NotNow as refusal:
            why = str(refusal)
        held += {
            each.file: each
            for waiter in stuck
            for each in self._held_by(waiter.namespace, waiter.program_pid)
            if each not in held
        }.values()
        try:
            at_best = planner.plan(requests, self._with_only(held), self.tenants(held), config, mode)
        except NotNow:
            whose = "this program, or one that is waiting for this one," if stuck else "this program itself"
            raise BudgetError(f"{why} Waiting cannot help, because {whose} holds what is missing.") from None
        raise MustWait(why, self._claims(at_best, config))

    def _claims(self, plan: Plan, config: Config) -> dict[str, int]:
        """On every GPU that it could use, since nobody knows which will have room first."""
        claims: dict[str, int] = {}
        for placement in plan.placements:
            for own, reserved in zip(placement.gpus, placement.reserved, strict=True):
                for gpu in self.survey.gpus if placement.request.device is None else [own]:
                    if reserved <= (most := usable(gpu, config)):
                        claims[gpu.uuid] = min(most, claims.get(gpu.uuid, 0) + reserved)
        return claims

    def _name(self, entry: Entry) -> str:
        return entry.name if entry in self.own else str(entry)

    def _held_here(self) -> list[Entry]:
        """By this program, which for a `multiprocessing` child includes its parent, or by what it runs in."""
        parent = "multiprocessing" in sys.modules and sys.modules["multiprocessing"].parent_process()
        held = [*self.own, *self._held_by(own_namespace(), parent.pid if parent else os.getpid())]
        return [entry for entry in held if not self.outer_of(entry)]

    def _held_by(self, namespace: int, program: int) -> list[Entry]:
        """By that program, or by the worker or `coexist run` that it runs in."""
        lineage = nvml.lineage(program) if namespace == own_namespace() else ()
        holding = [
            each for each in self.others if not (each.ticket or self.outer_of(each)) and each.namespace == namespace
        ]
        return [each for each in holding if each.program_pid == program or each.pid in lineage]

    def _needs_any_of(self, waiter: Entry, held: Sequence[Entry], config: Config) -> bool:
        for gpu in self._with_only(held).gpus:
            ours = [entry.reserved[gpu.uuid] for entry in held if gpu.uuid in entry.reserved]
            taken = max(sum(ours), gpu.used - gpu.desktop)
            needed = sum(
                entry.reserved.get(gpu.uuid, 0)
                for entry in (waiter, *self._held_by(waiter.namespace, waiter.program_pid))
            )
            is_short = taken and needed + taken > usable(gpu, config)
            if gpu.uuid in waiter.reserved and (is_short or (gpu.exclusive and ours)):
                return True
        return False

    def _with_only(self, held: Sequence[Entry]) -> Survey:
        """The GPUs as they would be once all else had left."""
        everyone, staying = {tenant.pid for tenant in self.tenants()}, {tenant.pid for tenant in self.tenants(held)}

        def emptied(gpu: Gpu) -> Gpu:
            holders = tuple(each for each in gpu.holders or () if owner_of(each, everyone) in {*staying, os.getpid()})
            used = sum(each.used or 0 for each in holders) + (0 if self.withheld else gpu.desktop)
            return dataclasses.replace(gpu, holders=holders, free=gpu.total - used)

        return Survey(tuple(map(emptied, self.survey.gpus)))
