"""The driver cap of one reservation: its limits, and what its refusals mean."""

import itertools
from collections.abc import Mapping, Sequence

from coexist.base import locks
from coexist.broker.claims import GpuClaim
from coexist.broker.plans import Placement
from coexist.broker.snapshots import HostSnapshot
from coexist.config.units import GRANULE, MiB, format_size
from coexist.ledger.entries import CountedUse, LedgerEntry
from coexist.shim import counters, variables
from coexist.shim.counters import UNLIMITED, Counters, Limit

# A pool may have taken the whole budget before these make their handles. A quarter of the context is reserved for them.
_MATH_LIBRARIES = "lib@(cublas|cudnn|cufft|curand|cusolver|cusparse)*"
_MATH_PART_OF_CONTEXT = 4


class DriverCap:
    """Holds a reservation's processes to its budget or, with none, keeps them out of the other reservations.

    For a sleeper that has no driver cap, it only counts.
    """

    def __init__(self, placement: Placement, entry: LedgerEntry, claims: Sequence[GpuClaim]) -> None:
        self._placement = placement
        limits = {gpu.uuid: Limit(UNLIMITED) for gpu in placement.gpus}
        budgets = entry.budget if placement.has_driver_cap else {}
        for (uuid, budget), context in zip(budgets.items(), placement.contexts, strict=False):
            limits[uuid] = Limit(cap=budget, total=budget, margin=context // _MATH_PART_OF_CONTEXT)
        self.counters = Counters(limits, cap_elsewhere=0 if budgets else UNLIMITED, margin_pattern=_MATH_LIBRARIES)
        self._lock = locks.lock()
        self._caps = {uuid: limit.cap for uuid, limit in limits.items()}
        self._held_at: Mapping[str, int] | None = None
        self.follow_reservations(claims)

    def follow_reservations(self, claims: Sequence[GpuClaim]) -> None:
        """With no budget, move the cap to all that is not reserved. This needs no figure from NVML."""
        if self._placement.request.has_budget or not self._placement.has_driver_cap:
            return
        for gpu, context in zip(self._placement.gpus, self._placement.contexts, strict=True):
            reserved = sum(claim.reserved for claim in claims if claim.uuid == gpu.uuid)
            unreserved = max(0, gpu.total - reserved - context) // GRANULE * GRANULE
            self._caps[gpu.uuid] = unreserved if reserved else UNLIMITED
        self._apply()

    def hold_at(self, sizes: Mapping[str, int] | None) -> None:
        """Lower the caps to what a sleeping process holds or, with None, raise them again."""
        if sizes is None and self._placement.has_driver_cap and not self._placement.request.has_budget:
            self._caps = dict.fromkeys(self._caps, UNLIMITED)  # It was set before the sleep, and may now be too low.
        self._held_at = sizes
        self._apply()

    def read_use(self) -> dict[str, CountedUse]:
        """Return the figures for each GPU, by UUID."""
        used, peaks = self.counters.used(), self.counters.peaks()
        return {uuid: CountedUse(used[uuid], peaks[uuid], self.counters.refusals) for uuid in used}

    def describe_refusal(self) -> str:
        """Say what the last refused request was, who made it, and what the limit is."""
        refusal = self.counters.last_refusal()
        size = format_size(refusal.size) if refusal.size >= MiB else f"{refusal.size:,} bytes"
        request = f"The driver cap refused {size} to {refusal.library or 'it'}"
        gpu = next((gpu for gpu in self._placement.gpus if gpu.uuid == refusal.uuid), None)
        if gpu is None:
            return f"{request}, on a GPU on which it has no reservation."
        cap = self.counters.cap(gpu.uuid)
        if self._placement.request.has_budget:
            limit = f"Its budget is {format_size(cap)}."
        elif cap == UNLIMITED:
            limit = "It has no budget, and the rest was reserved."
        else:
            limit = f"It has no budget, and may use the {format_size(cap)} that nobody has reserved."
        return f"{request}, with {format_size(refusal.used)} in use on {gpu}. {limit}"

    def _apply(self) -> None:
        with self._lock:
            for uuid, cap in self._caps.items():
                self.counters.set_cap(uuid, cap if self._held_at is None else self._held_at.get(uuid, 0))


def enclosing_counters(placement: Placement, host: HostSnapshot) -> list[str]:
    """Return the paths of the counters of the `coexist run` that the placement is part of, and of those around it.

    A process that is reserved beside a command, or that a worker starts, is not charged to that one's counters.
    """
    command = host.enclosing_command() if placement.within else None
    if command is None:
        return []
    inherited = variables.inherited_counters()
    return list(itertools.dropwhile(lambda path: not counters.is_owned_by(path, command.pid), inherited))
