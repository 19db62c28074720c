"""Inside a script under `coexist run`, just before its first framework is imported."""

import os
import sys
from typing import Any

from coexist.adapter import Grant
from coexist.process import enforcer


def take_up(orders: dict[str, Any]) -> None:
    remarks = []
    if os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() not in ("", "-1"):  # A script may always choose the CPU.
        for name, value in orders["variables"].items():
            if os.environ.get(name) != value:
                remarks.append(f"The script's {name} would leave its reservation, so it stays {value!r}. Use --device.")
                os.environ[name] = value
    grants = {
        name: fields and Grant(tuple(fields[0]), fields[1] and tuple(fields[1]), fields[2])
        for name, fields in orders["grants"].items()
    }
    for remark in remarks + enforcer.impose(grants):
        print("coexist:", remark, file=sys.stderr)
