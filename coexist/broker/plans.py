"""What the planner decides, and how it prints."""

import dataclasses
from collections.abc import Mapping, Sequence

from coexist import registry
from coexist.base.text import format_table
from coexist.broker.devices import Gpu
from coexist.broker.requests import UNDECIDED, Request
from coexist.config.units import format_size

CAP, WATCHDOG, NOTHING = "allocator cap", "watchdog", "nothing"


def guard_on(gpu: Gpu, guard: str) -> str:
    """What is left of a guard on this GPU: the watchdog needs NVML's figures, and must be able to kill."""
    can_watch = gpu.is_attributed and not gpu.under_mps
    return ", ".join(part for part in guard.split(", ") if part != WATCHDOG or can_watch) or NOTHING


def describe_unguarded(name: str, gpu: Gpu) -> str:
    why = "a kill could harm other clients of MPS" if gpu.under_mps else "NVML does not say who uses what"
    return (
        f"The budget of {name} is reserved, but may not be enforced: its library has no allocator cap, "
        f"and on {gpu} {why}. Set a limit in the library itself."
    )


@dataclasses.dataclass(frozen=True)
class Placement:
    """One process. Each tuple has an entry for each of its GPUs."""

    request: Request
    gpus: tuple[Gpu, ...] = ()
    #: Each framework's cap. Without a budget it is what nobody has reserved, or absent if nobody has.
    caps: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    #: The budgets, the context and the slabs. Zero without a budget.
    reserved: tuple[int, ...] = ()
    #: For handing tensors to other processes, on each GPU.
    slabs: int = 0
    #: What its context is expected to cost.
    contexts: tuple[int, ...] = ()
    #: For `Entry.within`: the ledger file of the `coexist run` that it comes out of, or nothing.
    within: tuple[str, ...] = ()

    @property
    def guard(self) -> str:
        """What holds the process to its budget or, with none, keeps it out of others' reservations."""
        request, parts = self.request, set()
        for framework, budgets in request.budgets.items():
            is_fixed = registry.adapter_for(framework).preallocates or request.is_command
            can_cap = framework == UNDECIDED or registry.is_cappable(framework)
            if can_cap and (budgets or framework in self.caps or not is_fixed):
                parts.add(CAP)
            if not registry.is_cappable(framework) or request.is_command or (is_fixed and not request.has_budget):
                parts.add(WATCHDOG)
        return ", ".join(sorted(parts))

    def describe_cap(self, framework: str) -> str:
        caps = " / ".join(map(format_size, self.caps.get(framework, ())))
        if self.request.budgets.get(framework):
            return caps or "ignored"
        return f"best effort, up to {caps}" if caps else "best effort" if self.gpus else "-"


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """What `launch` would do, and why. It prints as a table."""

    mode: str
    placements: tuple[Placement, ...]
    reasons: tuple[str, ...]
    #: Those of the reasons that `launch` gives as warnings.
    warnings: tuple[str, ...] = ()

    def __repr__(self) -> str:
        rows = [("process", "framework", "device", "cap", "slabs", "reserved", "held by")]
        for placement in self.placements:
            name, reserved = placement.request.name, " / ".join(format_size(n) for n in placement.reserved if n)
            device = ", ".join(f"GPU {gpu.index}" for gpu in placement.gpus) or "CPU"
            slabs = format_size(placement.slabs) if placement.slabs else ""
            guard = guard_on(placement.gpus[0], placement.guard) if placement.gpus else ""
            for framework in placement.request.budgets or ["numpy"]:
                rows.append((name, framework, device, placement.describe_cap(framework), slabs, reserved, guard))
                name = slabs = reserved = guard = ""
        has_slabs = any(placement.slabs for placement in self.placements)
        table = format_table([row if has_slabs else (*row[:4], *row[5:]) for row in rows])
        return "\n".join([f"mode: {self.mode}", table, *(f"- {reason}" for reason in self.reasons)])


def combine(plans: Sequence[Plan]) -> Plan:
    """Those of several machines, as one."""
    return Plan(
        "partition" if all(plan.mode == "partition" for plan in plans) else "isolate",
        tuple(placement for plan in plans for placement in plan.placements),
        tuple(dict.fromkeys(reason for plan in plans for reason in plan.reasons)),
        tuple(warning for plan in plans for warning in plan.warnings),
    )
