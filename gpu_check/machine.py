"""Prints what the report says of the machine, as JSON. It runs in a child, because a faulty driver can hang it."""

import importlib.metadata
import importlib.util
import json
import os
import platform
import sys
from typing import Any

FRAMEWORKS = ("tensorflow", "torch", "cupy", "jax")
_PACKAGES = (*FRAMEWORKS, "coexist", "cuda", "keras", "ml_dtypes", "ml-dtypes", "numpy", "nvidia", "triton")


def describe() -> dict[str, Any]:
    from coexist.broker import devices, nvml
    from coexist.ipc import arenas

    inventory = devices.inventory()
    # Reversed, so that of two with one name the one that is imported wins.
    versions = {str(each.name): each.version for each in reversed(list(importlib.metadata.distributions()))}
    return {
        "python": platform.python_version(),
        "interpreter": sys.executable,
        "kernel": f"{platform.release()} {platform.version()}",
        "cores": os.cpu_count(),
        "allows_madv_remove": arenas.can_punch_holes(),
        "driver": nvml.versions(),
        "gpus": [
            {key: getattr(gpu, key) for key in ("name", "capability", "total", "free", "exclusive")}
            for gpu in inventory.gpus
        ],
        "notes": inventory.notes,
        "frameworks": [name for name in FRAMEWORKS if importlib.util.find_spec(name)],
        "packages": {name: versions[name] for name in sorted(versions) if name.startswith(_PACKAGES)},
    }


if __name__ == "__main__":
    print(json.dumps(describe()))
