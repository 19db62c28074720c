"""Measures CUDA contexts: a bare one in a short-lived child, and a worker's once it has done some work.

caller: `confirm_contexts` -- starts --> child: `print_bare_context` -- bytes, on stdout --> contexts.json
caller: `measure_worker`, which is NVML's figure for the worker less its pools ------------> contexts.json
"""

import dataclasses
import os
import sys
from collections.abc import Sequence

from coexist import registry
from coexist.base import cuda, probes
from coexist.base.log import logger
from coexist.broker import contexts, devices, nvml
from coexist.broker.capacity import context_of
from coexist.broker.devices import Gpu
from coexist.broker.plans import Placement
from coexist.config import Config
from coexist.config.units import MiB
from coexist.ledger import ledger_files

_PROBE_SECONDS = 60
_LOCK_SECONDS = 5
_ATTEMPTS = 3
# The GPU's free memory may change by this much without spoiling a measurement.
_NOISE = 8 * MiB

# The path of contexts.json and the model, for each measurement that has failed. None is tried twice.
_failed: set[tuple[str, str]] = set()


def confirm_contexts(placement: Placement, config: Config) -> bool:
    """Return whether a placement allows enough for its contexts, measuring them first on a new model of GPU.

    The placement must be reserved, so that there is memory for the measurement.
    """
    if placement.request.shows_no_gpu_use or not placement.caps:
        return True
    for gpu, planned in zip(placement.gpus, placement.contexts, strict=True):
        if not contexts.bare(gpu.contexts):
            _measure_bare_context(gpu)
            measured = dataclasses.replace(gpu, contexts=contexts.load(gpu.model))
            if context_of(placement.request.budgets, measured, config) > planned:
                return False
    return True


def measure_worker(pid: int, frameworks: Sequence[str], gpus: Sequence[Gpu], pools: Sequence[int | None]) -> None:
    """Record what an idle worker uses beyond `pools`, which is the most that it has allocated on each GPU."""
    attributed = {gpu.uuid: gpu for gpu in devices.whole_machine().gpus if gpu.is_attributed}
    for gpu, pool in zip(gpus, pools, strict=True):
        if gpu.uuid in attributed and pool is not None:
            size = nvml.used_by(pid, attributed[gpu.uuid].processes) - pool
            # Any more is some other library's allocations, which later workers need not make.
            if size <= 2 * _stored_bare_context(gpu):
                contexts.record(gpu.model, frameworks, size)


def less_context(used: int, gpu: Gpu) -> int:
    """Return NVML's figure for a process without its bare context, as a budget must cover it."""
    return max(0, used - _stored_bare_context(gpu))


def sample_use(pid: int, gpu: Gpu) -> int | None:
    """Return what the process uses now, context included, or None if NVML does not say."""
    now = next((each for each in devices.whole_machine().gpus if each.uuid == gpu.uuid and each.is_attributed), None)
    return None if now is None else nvml.used_by(pid, now.processes)


def print_bare_context(uuid: str) -> None:
    """Print the bytes that a bare context takes. This runs in a child that sees only that GPU."""
    cuda.library().cuInit(0)
    for _ in range(_ATTEMPTS):
        before = _read_device(uuid)
        with cuda.temporary_context(0):
            during = _read_device(uuid)
        after = _read_device(uuid)
        size = nvml.used_by(os.getpid(), during.processes)
        if not size and before.free and during.free and after.free and abs(before.free - after.free) <= _NOISE:
            size = before.free - during.free
        if size > 0:
            print(size)
            return
    sys.exit("NVML has no figure for the process, and no steady one for the GPU.")


def _measure_bare_context(gpu: Gpu) -> None:
    """Measure and record it, unless that has been done or has failed before."""
    attempt = (contexts.path(), gpu.model)
    if not gpu.model or attempt in _failed:
        return
    # Where only the GPU's total is known, two measurements at once would count each other.
    with ledger_files.folder_lock(_LOCK_SECONDS):
        if _stored_bare_context(gpu):
            return
        try:
            contexts.record(gpu.model, frameworks=(), size=_ask_child(gpu.uuid))
        except probes.ProbeFailed as failure:
            logger.info("The cost of a context on %s could not be measured: %s", str(gpu), str(failure))
    if not _stored_bare_context(gpu):
        _failed.add(attempt)


def _ask_child(uuid: str) -> int:
    statements = [
        "import sys",
        "sys.path[:] = sys.argv[2:]",
        registry.bootstrap_statement(),
        f"import {__name__} as measuring",
        "measuring.print_bare_context(sys.argv[1])",
    ]
    size = probes.run(
        [sys.executable, "-c", "; ".join(statements), uuid, *map(os.fspath, sys.path)],
        check=True,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": uuid},
        timeout=_PROBE_SECONDS,
    )
    if not isinstance(size, int):
        raise probes.ProbeFailed("it printed something other than a size")
    return size


def _stored_bare_context(gpu: Gpu) -> int:
    return contexts.bare(contexts.load(gpu.model))


def _read_device(uuid: str) -> nvml.NvmlDevice:
    return next(device for device in nvml.list_devices() if device.uuid == uuid)
