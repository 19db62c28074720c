"""What the planner decides, and how it prints."""

import dataclasses
from collections.abc import Mapping

from coexist.broker.devices import Gpu
from coexist.broker.requests import Request
from coexist.sizes import format_size


@dataclasses.dataclass(frozen=True)
class Placement:
    """One process. Each tuple has an entry for each of its GPUs."""

    request: Request
    gpus: tuple[Gpu, ...] = ()
    #: Each framework's cap. Without a budget it is what nobody has reserved, or absent if nobody has.
    caps: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    #: The budgets and the context.
    reserved: tuple[int, ...] = ()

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
        rows = [("process", "framework", "device", "cap", "reserved")]
        for placement in self.placements:
            name, reserved = placement.request.name, " / ".join(format_size(n) for n in placement.reserved if n)
            device = ", ".join(f"GPU {gpu.index}" for gpu in placement.gpus) or "CPU"
            for framework in placement.request.budgets or ["numpy"]:
                rows.append((name, framework, device, placement.describe_cap(framework), reserved))
                name = reserved = ""
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([f"mode: {self.mode}", *table, *(f"- {reason}" for reason in self.reasons)])
