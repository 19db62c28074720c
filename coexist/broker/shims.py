"""Decides which requests run behind the shim, and has the shim test itself before the first relies on it."""

import dataclasses
import os
from collections.abc import Mapping, Sequence

from coexist.broker.devices import Gpu
from coexist.broker.plans import Placement
from coexist.broker.requests import Request
from coexist.errors import BudgetError
from coexist.ledger import ledger_files
from coexist.shim import self_test
from coexist.shim.self_test import Shim

_LOCK_SECONDS = 5


def look_up(gpus: Sequence[Gpu], env: Mapping[str, str], *, with_sleep: bool = False) -> Shim:
    """Return what is known of the shim, for a process with these changes to the environment."""
    library_path = env.get("LD_LIBRARY_PATH", os.environ.get("LD_LIBRARY_PATH", ""))
    return self_test.look_up(library_path, max(gpu.driver for gpu in gpus), with_sleep=with_sleep)


def add_to(request: Request, gpus: Sequence[Gpu]) -> Request:
    """Return the request with the shims that it wants. Raise `BudgetError` if it insists on the driver cap in vain."""
    if not (gpus and request.wants_gpu):
        return request
    shim = look_up(gpus, request.env) if request.wants_driver_cap else None
    if shim and shim.problem and request.driver_cap:
        raise BudgetError(
            f"{request.name} asks for `driver_cap`, which cannot be enforced here. {shim.problem}\n"
            f"{shim.fix} To go on with the watchdog alone, leave `driver_cap` out."
        )
    sleep_shim = look_up(gpus, request.env, with_sleep=True) if request.sleep else None
    return dataclasses.replace(request, shim=shim, sleep_shim=sleep_shim)


def confirm(placement: Placement) -> bool:
    """Return whether the shim works, if the placement relies on it. It must be reserved, so that a test has room."""
    shim = placement.shim
    if not (shim and shim.is_untested):
        return True
    # Another program may be measuring a context by the GPU's total use, or be running the same test.
    with ledger_files.folder_lock(_LOCK_SECONDS):
        shim = self_test.recall(shim.folder)
        if shim.is_untested:
            shim = self_test.run(shim.folder, placement.gpus[0].uuid)
    return shim.has_passed
