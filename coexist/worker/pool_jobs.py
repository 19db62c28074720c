"""The functions that a `Pool` sends to its workers."""

import pickle
from collections.abc import Callable
from typing import Any

from coexist.pickling import bindings
from coexist.worker.event_loop import complete

#: Whether this process is a pool's. Code that is written for one expects copies, and is not warned of lost writes.
is_pool_worker = False


def initialize(
    is_inline: bool, setup: Callable[[], object] | None, initializer: Callable[..., object] | None, /, *initargs: Any
) -> None:
    """Prepare a new process: run the option `setup`, and then the pool's initializer."""
    global is_pool_worker
    is_pool_worker = bindings.keeps_own_state = is_pool_worker or not is_inline
    if setup is not None:
        complete(setup())
    if initializer is not None:
        complete(initializer(*initargs))


def map_chunk(function: Callable[[Any], Any], /, *items: Any) -> tuple[Any, ...]:
    """Call the function with each item. A tuple of results may take the fast path, which a list cannot."""
    return tuple([complete(function(item)) for item in items])


def starmap_chunk(function: Callable[..., Any], /, *items: Any) -> tuple[Any, ...]:
    """Call the function with each item's values."""
    return tuple([complete(function(*item)) for item in items])


def run_pickled(runner: Callable[..., Any], function: Callable[..., Any], arguments: bytes) -> Any:
    """Call `runner`, which is one of the above or `operator.call`, with the function and these plain arguments."""
    args, kwargs = pickle.loads(arguments)
    return runner(function, *args, **kwargs)
