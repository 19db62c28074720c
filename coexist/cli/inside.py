"""Inside a script under `coexist run`, just before its first framework is imported."""

import os
import sys
from typing import Any

from coexist.adapter import Grant, versions
from coexist.limits import allocators

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def take_up(orders: dict[str, Any]) -> None:
    given, chosen = (each.get(_VISIBLE, "").replace(" ", "").split(",") for each in (orders["variables"], os.environ))
    remarks, places = [], None
    if _VISIBLE in os.environ and chosen in ([""], ["-1"]):
        pass  # A script may always choose the CPU.
    elif _VISIBLE in orders["variables"] and set(chosen) <= set(given):  # As each rank of a launcher does.
        places = list(map(given.index, chosen))
    elif _VISIBLE in orders["variables"]:
        remarks.append(
            f"The script's {_VISIBLE} would leave its reservation, so it stays {','.join(given)!r}. Use --device."
        )
        os.environ.update(orders["variables"])

    def narrowed(sizes: list[int]) -> tuple[int, ...]:
        return tuple(sizes if places is None else (sizes[place] for place in places if place < len(sizes)))

    grants = {
        name: fields and Grant(narrowed(fields[0]), fields[1] and narrowed(fields[1]), *fields[2:])
        for name, fields in orders["grants"].items()
        if name not in allocators.grants  # The script has called `partition` for it.
    }
    versions.report_to(_say)
    for remark in remarks + allocators.apply_grants(grants):
        _say(remark)


def _say(remark: str) -> None:
    print("coexist:", remark, file=sys.stderr)
