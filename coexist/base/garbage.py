"""Keeps the garbage collector from slowing large imports down."""

import contextlib
import gc
from collections.abc import Iterator

_ALLOCATIONS_BETWEEN_COLLECTIONS = 10_000_000


@contextlib.contextmanager
def seldom_collected() -> Iterator[None]:
    """Put off collections in the block. Nearly all that an import makes stays alive, so they would find little."""
    usual = gc.get_threshold()
    raised = (_ALLOCATIONS_BETWEEN_COLLECTIONS, *usual[1:])
    gc.set_threshold(*raised)
    try:
        yield
    finally:
        if gc.get_threshold() == raised:  # An import may have chosen its own.
            gc.set_threshold(*usual)
