"""Puts into words why a request does not fit, and who holds the memory.

A refusal has one line for its cause, a line for each holder, and then the fix:

    This does not fit now. 2,048 MiB for train + 1 x 512 MiB of context = 2,560 MiB, but GPU 0 (A10) offers ...
    GPU 0 (A10) has 1,592 MiB free of 8,192 MiB:
    - encoder has reserved 4,608 MiB, and its process (pid 4243) uses 4,300 MiB
    - python (pid 977) uses 2,300 MiB
    Lower `memory`, or choose another `device`.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple

from coexist.broker.claims import GpuClaim
from coexist.broker.devices import Gpu
from coexist.broker.nvml import GpuProcess
from coexist.config.units import format_size

#: The fix where this program's own workers hold the memory.
RELEASE_OWN = (
    "If this program has an earlier Worker that it no longer needs, as when a notebook's cell runs again, call its "
    "`shutdown()` first. A pipeline has `close()`. Workers with `sleep=True` take turns."
)


class Shortfall(NamedTuple):
    """Why a request does not fit, and what the user can do about it, if anything."""

    cause: str
    fix: str = ""


def format_refusal(
    summary: str, shortfall: Shortfall, gpus: Sequence[Gpu] = (), claims: Sequence[GpuClaim] = ()
) -> str:
    """Return the text of a `BudgetError`, with the holders of `gpus`."""
    lines = [f"{summary} {shortfall.cause}"]
    for gpu in gpus:
        lines.append(_describe_free(gpu))
        lines += [f"- {holder}" for holder in _describe_holders(gpu, claims)]
    if shortfall.fix:
        lines.append(shortfall.fix)
    return "\n".join(lines)


def add_to_cause(refusal: Exception | str, sentence: str) -> str:
    """Return the text of a refusal, with a sentence added to its first line."""
    cause, newline, rest = str(refusal).partition("\n")
    return f"{cause} {sentence}{newline}{rest}"


def describe_other_holders(gpu: Gpu, claims: Sequence[GpuClaim], pid: int) -> str:
    """Return one sentence on who holds the GPU's memory, other than this process."""
    return f"{_describe_free(gpu)} {'; '.join(_describe_holders(gpu, claims, besides=pid))}."


def _describe_free(gpu: Gpu) -> str:
    return f"{gpu} has {format_size(gpu.free)} free of {format_size(gpu.total)}:"


def _describe_holders(gpu: Gpu, claims: Sequence[GpuClaim], besides: int | None = None) -> list[str]:
    """Return a clause for each holder, with both what it has reserved and what it uses."""
    claims = [claim for claim in claims if claim.uuid == gpu.uuid and (not besides or claim.pid != besides)]
    processes = [process for process in gpu.processes if process.pid != besides]
    clauses = []
    for claim in claims:
        if not claim.reserved:
            continue
        verb = "is ahead in the queue for" if claim.is_waiting else "has reserved"
        clause = f"{claim.name} {verb} {format_size(claim.reserved)}"
        own_process = next((process for process in processes if claim.pid and process.pid == claim.pid), None)
        if own_process:
            processes.remove(own_process)
            clause += f", and its process {_describe_use(own_process)}"
        clauses.append(clause)

    names = {claim.pid: claim.name for claim in claims} | {os.getpid(): "this program"}
    for process in processes:
        clauses.append(f"{names.get(process.pid) or process.program or 'a process'} {_describe_use(process)}")
    if gpu.estimated_graphics:
        clauses.append(f"graphics use {format_size(gpu.estimated_graphics)}")
    return clauses or ["NVML does not say who uses it" if gpu.holders is None else "nobody else uses it"]


def _describe_use(process: GpuProcess) -> str:
    amount = "an unknown amount" if process.used is None else format_size(process.used)
    return f"(pid {process.pid}) uses {amount}"
