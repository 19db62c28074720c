"""What the planner decides, and how it prints."""

import dataclasses
from collections.abc import Mapping, Sequence

from coexist import registry
from coexist.base.text import format_table
from coexist.broker.devices import Gpu
from coexist.broker.requests import UNDECIDED, Request
from coexist.config.units import format_size
from coexist.shim.self_test import Shim

# A guard is what enforces a budget: any of the first three, joined by ", ". These texts are in the ledger.
CAP = "allocator cap"
DRIVER_CAP = "driver cap"
WATCHDOG = "watchdog"
NOTHING = "nothing"

_COLUMNS = ("process", "framework", "device", "cap", "slabs", "reserved", "held by")


def guard_on(gpu: Gpu, guard: str) -> str:
    """Return the parts of a guard that work on this GPU. The watchdog needs NVML's figures, and to be free to kill."""
    can_watch = gpu.is_attributed and not gpu.under_mps
    return ", ".join(part for part in guard.split(", ") if part != WATCHDOG or can_watch) or NOTHING


def describe_missing_driver_cap(shim: Shim) -> str:
    """Say why there is no driver cap, given a shim that has a problem."""
    return f"There is no driver cap. {shim.problem} {shim.fix}"


def describe_unguarded(request: Request, gpu: Gpu) -> str:
    """Return the warning for a budget that nothing enforces on this GPU."""
    why = "a kill could harm other clients of MPS" if gpu.under_mps else "NVML does not say who uses what"
    fix = describe_missing_driver_cap(request.shim) if request.shim else "Turn `driver_cap` on."
    return (
        f"The budget of {request.name} is reserved, but may not be enforced: its library has no allocator cap, "
        f"and on {gpu} {why}. {fix} Or set a limit in the library itself."
    )


@dataclasses.dataclass(frozen=True)
class Placement:
    """The GPUs and memory of one process. Sizes are in bytes, and each tuple of them has an entry for each GPU."""

    request: Request
    gpus: tuple[Gpu, ...] = ()
    #: Each framework's cap. Without a budget it is what nobody has reserved, or absent if nobody has.
    caps: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    #: The caps, the context and the slabs. Zero without a budget.
    reserved: tuple[int, ...] = ()
    #: What it may take on each GPU, for handing tensors to other processes.
    slabs: int = 0
    #: What its context is expected to take.
    contexts: tuple[int, ...] = ()
    #: For `LedgerEntry.within`: the ledger file of the `coexist run` that it comes out of, or nothing.
    within: tuple[str, ...] = ()

    @property
    def has_driver_cap(self) -> bool:
        """Whether the shim holds its process to its budget."""
        shim = self.request.shim
        return bool(self.gpus and self.request.wants_driver_cap and shim and not shim.problem)

    @property
    def can_sleep(self) -> bool:
        """Whether its process runs behind the shim's sleep layer."""
        shim = self.request.sleep_shim
        return bool(self.gpus and shim and not shim.problem)

    @property
    def shim(self) -> Shim | None:
        """The shim that its process runs behind, if any."""
        if self.can_sleep:
            return self.request.sleep_shim
        return self.request.shim if self.has_driver_cap else None

    @property
    def guard(self) -> str:
        """What enforces the process's budget or, with none, keeps it out of others' reservations."""
        request = self.request
        if request.is_caller and UNDECIDED in request.budgets:  # A notebook.
            return NOTHING
        parts = {DRIVER_CAP, WATCHDOG} if self.has_driver_cap else set()
        for framework, budgets in request.budgets.items():
            is_cappable = registry.is_cappable(framework)
            # A cap that is fixed at the start cannot follow later reservations.
            is_fixed = registry.adapter_for(framework).preallocates or request.is_command
            gets_cap = bool(budgets) or framework in self.caps or not is_fixed
            if gets_cap and (is_cappable or framework == UNDECIDED):
                parts.add(CAP)
            if not is_cappable or request.is_command or (is_fixed and not request.has_budget):
                parts.add(WATCHDOG)
        return ", ".join(sorted(parts))

    def describe_cap(self, framework: str) -> str:
        """Return the framework's cap, as a plan shows it."""
        caps = " / ".join(map(format_size, self.caps.get(framework, ())))
        if self.request.budgets.get(framework):
            return caps or "ignored"
        if caps:
            return f"best effort, up to {caps}"
        return "best effort" if self.gpus else "-"


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """What `launch` would do, and why. `coexist.plan` returns one, and it prints as a table.

    Attributes:
        mode: "isolate" if each function gets a process, or "partition" if they share one.
        placements: One for each process. Each has its `request` (with `name` and `budgets`), its `gpus`, the `caps`
            by framework, what is `reserved` and set aside for `slabs`, and the `guard` that enforces its budget.
            Sizes are in bytes, and caps and reservations have an entry for each GPU.
        reasons: A sentence for each decision.
        warnings: Those of the reasons that `launch` gives as warnings.

    Example:
        >>> plan = coexist.plan(coexist.task(np.ones, name="ones"))
        >>> plan.mode
        'isolate'
        >>> [placement.request.name for placement in plan.placements]
        ['ones']
    """

    __module__ = "coexist"  # Its public name.

    mode: str
    placements: tuple[Placement, ...]
    reasons: tuple[str, ...]
    warnings: tuple[str, ...] = ()

    def __repr__(self) -> str:
        has_slabs = any(placement.slabs for placement in self.placements)
        columns = [column for column in _COLUMNS if column != "slabs" or has_slabs]
        rows = [row for placement in self.placements for row in _table_rows(placement)]
        table = format_table([columns, *([row.get(column, "") for column in columns] for row in rows)])
        return "\n".join([f"mode: {self.mode}", table, *(f"- {reason}" for reason in self.reasons)])


def combine(plans: Sequence[Plan]) -> Plan:
    """Join the plans of several machines into one."""
    return Plan(
        mode="partition" if all(plan.mode == "partition" for plan in plans) else "isolate",
        placements=tuple(placement for plan in plans for placement in plan.placements),
        reasons=tuple(dict.fromkeys(reason for plan in plans for reason in plan.reasons)),
        warnings=tuple(warning for plan in plans for warning in plan.warnings),
    )


def _table_rows(placement: Placement) -> list[dict[str, str]]:
    """Return a row for each framework, by column. Only the first has the columns of the whole process."""
    device = ", ".join(f"GPU {gpu.index}" for gpu in placement.gpus) or "CPU"
    rows = [
        {"framework": framework, "device": device, "cap": placement.describe_cap(framework)}
        for framework in placement.request.budgets or ["numpy"]
    ]
    rows[0] |= {
        "process": placement.request.name,
        "slabs": format_size(placement.slabs) if placement.slabs else "",
        "reserved": " / ".join(format_size(size) for size in placement.reserved if size),
        "held by": guard_on(placement.gpus[0], placement.guard) if placement.gpus else "",
    }
    return rows
