"""Measures CUDA contexts: a bare one in a short-lived child, and a worker's once it has done some work."""

import dataclasses
import logging
import os
import subprocess
import sys
from collections.abc import Sequence

from coexist import registry
from coexist.base import cuda
from coexist.broker import contexts, devices, nvml
from coexist.broker.devices import Gpu
from coexist.broker.placer import context_of
from coexist.broker.plans import Placement
from coexist.config import Config
from coexist.config.units import MiB
from coexist.ledger import ledger_files

_PROBE_SECONDS = 60
_TURN_SECONDS = 5
_ATTEMPTS = 3
# The card's free memory may move this much without spoiling a measurement.
_NOISE = 8 * MiB

# Each model that has been tried in vain, with the file that would have kept its figure.
_unmeasurable: set[tuple[str, str]] = set()


def confirm_contexts(placement: Placement, config: Config) -> bool:
    """Whether a placement that is reserved allows enough for its contexts. A new card is measured, in that room."""
    if placement.request.is_idle or not placement.caps:
        return True
    for gpu, planned in zip(placement.gpus, placement.contexts, strict=True):
        if not contexts.bare(gpu.contexts):
            _measure_bare_context(gpu)
            measured = dataclasses.replace(gpu, contexts=contexts.recall(gpu.model))
            if context_of(placement.request.budgets, measured, config) > planned:
                return False
    return True


def measure_worker(pid: int, frameworks: Sequence[str], gpus: Sequence[Gpu], pools: Sequence[int | None]) -> None:
    """Remember what an idle worker uses beyond `pools`, which is the most that it has allocated on each GPU."""
    now = {gpu.uuid: gpu for gpu in devices.whole_machine().gpus if gpu.is_attributed}
    for gpu, pool in zip(gpus, pools, strict=True):
        if gpu.uuid in now and pool is not None:
            size = nvml.used_by(pid, now[gpu.uuid].holders) - pool
            # Any more is some other library's allocations, which later workers need not make.
            if size <= 2 * contexts.bare(contexts.recall(gpu.model)):
                contexts.remember(gpu.model, frameworks, size)


def print_bare_context(uuid: str) -> None:
    """Print the bytes that a bare context takes. It runs in a child that sees only that GPU."""
    cuda.library().cuInit(0)
    for _ in range(_ATTEMPTS):
        before = _card(uuid)
        with cuda.temporary_context(0):
            during = _card(uuid)
        after = _card(uuid)
        size = nvml.used_by(os.getpid(), during.holders)
        if not size and before.free and during.free and after.free and abs(before.free - after.free) <= _NOISE:
            size = before.free - during.free
        if size > 0:
            print(size)
            return
    sys.exit("NVML has no figure for the process, and no steady one for the card.")


def _measure_bare_context(gpu: Gpu) -> None:
    """Measure and remember it, unless that has been done or cannot be. There must be room for it on the card."""
    attempt = (contexts.path(), gpu.model)
    if not gpu.model or attempt in _unmeasurable:
        return
    with ledger_files.turn(_TURN_SECONDS):  # Where only the card's total is known, two at once would count each other.
        if contexts.bare(contexts.recall(gpu.model)):
            return
        try:
            contexts.remember(gpu.model, (), _ask_child(gpu.uuid))
        except (OSError, ValueError, IndexError, subprocess.SubprocessError) as error:
            said = getattr(error, "stderr", None) or error
            logging.getLogger("coexist").info("The cost of a context on %s could not be measured: %s", gpu, said)
    if not contexts.bare(contexts.recall(gpu.model)):
        _unmeasurable.add(attempt)


def _ask_child(uuid: str) -> int:
    steps = [
        "import sys",
        "sys.path[:] = sys.argv[2:]",
        registry.bootstrap_statement(),
        f"import {__name__} as measuring",
    ]
    program = "; ".join([*steps, "measuring.print_bare_context(sys.argv[1])"])
    done = subprocess.run(
        [sys.executable, "-c", program, uuid, *map(os.fspath, sys.path)],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": uuid},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=_PROBE_SECONDS,
        check=True,
    )
    return int(done.stdout.split()[-1])


def _card(uuid: str) -> nvml.NvmlDevice:
    return next(card for card in nvml.cards() if card.uuid == uuid)
