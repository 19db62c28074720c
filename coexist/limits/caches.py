"""Makes this process's frameworks give their cached blocks back to the driver."""

import gc

from coexist import registry
from coexist.base import cuda, log


def empty() -> None:
    """Empty every imported framework's cache. Any thread may call this, and it starts nothing."""
    if not cuda.has_started():
        return
    gc.collect()  # A cycle may be all that keeps a tensor.
    for adapter in registry.adapters().values():
        if adapter.imported():
            with log.ignoring(f"emptying the cache of {adapter.name}", Exception):
                adapter.empty_cache()
