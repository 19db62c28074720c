"""The host at one moment: its GPUs, and every program's entries. It says whether a request may go ahead."""

import dataclasses
import os
import sys
from collections.abc import Sequence

from coexist.broker import nvml, planner
from coexist.broker.devices import Gpu, Survey
from coexist.broker.entries import Entry, own_namespace
from coexist.broker.planner import NotNow
from coexist.broker.plans import Plan
from coexist.broker.requests import Request
from coexist.broker.rooms import Tenant, owner_of
from coexist.config import Config
from coexist.errors import BudgetError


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

    def tenants(self, entries: Sequence[Entry] | None = None) -> list[Tenant]:
        """By default, of every entry that is not waiting."""
        entries = [each for each in (*self.own, *self.others) if not each.ticket] if entries is None else entries
        totals = {gpu.uuid: gpu.total for gpu in self.survey.gpus}
        return [
            Tenant(
                self._name(entry),
                uuid,
                reserved,
                entry.pid if entry.is_here else 0,
                entry.grows,
                bool(entry.ticket),
                entry.is_here,
                entry.outside.get(uuid, 0),
            )
            for entry in entries
            for uuid, reserved in entry.reserved.items()
            if reserved <= totals.get(uuid, -1)  # More than the card has can only be damage.
        ]

    def queue(self) -> list[Entry]:
        return sorted((entry for entry in self.others if entry.ticket), key=lambda entry: (entry.ticket, entry.file))

    def admit(self, requests: Sequence[Request], config: Config, mode: str, place: Entry | None = None) -> Plan:
        """Raises `MustWait` if waiting can help. `place` is the request's own entry in the queue, if it has one."""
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
                    if reserved <= (most := gpu.total - config.reserve):
                        claims[gpu.uuid] = min(most, claims.get(gpu.uuid, 0) + reserved)
        return claims

    def _name(self, entry: Entry) -> str:
        return entry.name if entry in self.own else str(entry)

    def _held_here(self) -> list[Entry]:
        """By this program, which for a `multiprocessing` child includes its parent, or by what it runs in."""
        parent = "multiprocessing" in sys.modules and sys.modules["multiprocessing"].parent_process()
        return [*self.own, *self._held_by(own_namespace(), parent.pid if parent else os.getpid())]

    def _held_by(self, namespace: int, program: int) -> list[Entry]:
        """By that program, or by the worker or `coexist run` that it runs in."""
        lineage = nvml.lineage(program) if namespace == own_namespace() else ()
        holding = [each for each in self.others if not each.ticket and each.namespace == namespace]
        return [each for each in holding if each.program_pid == program or each.pid in lineage]

    def _needs_any_of(self, waiter: Entry, held: Sequence[Entry], config: Config) -> bool:
        for gpu in self._with_only(held).gpus:
            ours = [entry.reserved[gpu.uuid] for entry in held if gpu.uuid in entry.reserved]
            taken = max(sum(ours), gpu.total - gpu.free)
            needed = sum(
                entry.reserved.get(gpu.uuid, 0)
                for entry in (waiter, *self._held_by(waiter.namespace, waiter.program_pid))
            )
            is_short = taken and needed + taken > gpu.total - config.reserve
            if gpu.uuid in waiter.reserved and (is_short or (gpu.exclusive and ours)):
                return True
        return False

    def _with_only(self, held: Sequence[Entry]) -> Survey:
        """The GPUs as they would be once all else had left."""
        everyone, staying = {tenant.pid for tenant in self.tenants()}, {tenant.pid for tenant in self.tenants(held)}

        def emptied(gpu: Gpu) -> Gpu:
            holders = tuple(each for each in gpu.holders or () if owner_of(each, everyone) in {*staying, os.getpid()})
            return dataclasses.replace(gpu, holders=holders, free=gpu.total - sum(each.used or 0 for each in holders))

        return Survey(tuple(map(emptied, self.survey.gpus)))
