"""Helpers for capping PyTorch's allocator: the user's own memory fraction, and visiting each GPU."""

import re
import sys
import threading
from collections.abc import Iterator, Mapping

from coexist import driver

from . import torch_private

_FRACTION_OPTION = re.compile(r"per_process_memory_fraction\s*:\s*([0-9]*\.?[0-9]+)")


def allocator_variable(environment: Mapping[str, str]) -> str:
    """Return the variable from which torch reads its allocator's options. The older name wholly hides the newer."""
    return "PYTORCH_CUDA_ALLOC_CONF" if "PYTORCH_CUDA_ALLOC_CONF" in environment else "PYTORCH_ALLOC_CONF"


def user_fraction(environment: Mapping[str, str]) -> float | None:
    """Return the fraction of a GPU to which the user's own options cap torch, if they do."""
    match = _FRACTION_OPTION.search(environment.get(allocator_variable(environment), ""))
    return float(match[1]) if match else None


def without_fraction(options: str) -> str:
    """Return the allocator's options, less the one that sets a fraction."""
    return ",".join(option for option in options.split(",") if not _FRACTION_OPTION.search(option))


def each_device() -> Iterator[int]:
    """Yield each GPU's index, for a call that up to torch 2.9 makes that GPU current and gives it a context.

    So the current GPU comes last and, where there are several, the new contexts are destroyed again.
    """
    cuda = sys.modules["torch"].cuda
    current = cuda.current_device()
    count = torch_private.device_count()
    for device in sorted(range(count), key=lambda index: index == current):
        had_context = driver.has_primary_context(device)
        yield device
        has_new_context = not had_context and driver.has_primary_context(device) and cuda.current_device() == device
        if has_new_context and count > 1 and _is_only_thread():  # Another thread could be using the new context.
            torch_private.reset_current_device()
            driver.library().cuCtxSetCurrent(None)  # A destroyed context would look like some library's own.


def _is_only_thread() -> bool:
    """Return whether this is the only thread but for daemons, which a notebook's own threads are."""
    return [thread for thread in threading.enumerate() if not thread.daemon] == [threading.current_thread()]
