"""`stage`: a pipeline's stage with replicas, batches, or a rule for bad items."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, Literal, Unpack

from coexist.api.task import split_options, task
from coexist.base import signals
from coexist.base.tracebacks import hide_own_frames
from coexist.config.options import TaskOptions
from coexist.errors import ConfigError
from coexist.worker import objects, stages

MOST_REPLICAS = 1024


@dataclasses.dataclass(frozen=True)
class Stage:
    """A pipeline's function and how to run it, as `stage` returns them. A plain function gets the defaults."""

    #: A function, a class or a task.
    function: Any
    replicas: int = 1
    batch: int | None = None
    on_error: str = "raise"

    @property
    def is_fed_by_caller(self) -> bool:
        """Whether its items pass through the caller, which must know what each process has been given."""
        return self.replicas > 1 or self.on_error == "skip"

    @property
    def keeps_count(self) -> bool:
        """Whether it gives one result for each item, as far as its definition shows."""
        function = split_options(self.function)[0]
        called = cls.__call__ if (cls := stages.class_in(function)) else function
        kinds = map(objects.kind_of, (called, type(called).__call__))
        return self.on_error == "raise" and (self.batch is not None or objects.Kind.GENERATOR not in kinds)


@hide_own_frames
@signals.deferred
def stage(
    fn: Callable[..., Any],
    *,
    replicas: int = 1,
    batch: int | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    **options: Unpack[TaskOptions],
) -> Stage:
    """Describe a stage for `pipeline`.

    Args:
        fn: A function, or a class that is built once in each process and then called. If it yields, it may give any
            number of results for each item.
        replicas: How many processes run it, each with a budget of its own. The results keep their order.
        batch: With a number, `fn` takes a list of that many items, or fewer at the end, and returns as many results.
        on_error: With "skip", an item that raises, times out or crashes its process is logged and left out.
            `Pipeline.skipped` lists those.
        **options: Those of `task`, for each replica.

    Raises:
        ConfigError: An option is unknown, or its value is wrong.
        TypeError: `fn` cannot be called.

    Example:
        >>> numbers = coexist.stage(int, replicas=2, on_error="skip")
        >>> list(coexist.pipeline(["1", "two", "3"], numbers))
        [1, 3]
    """
    if not callable(fn):
        raise TypeError(f"stage takes a function or a class, and got {type(fn).__name__}.")
    if not _is_count(replicas) or replicas > MOST_REPLICAS:
        raise ConfigError(f"`replicas` must be a whole number from 1 to {MOST_REPLICAS:,}; got {replicas!r}.")
    if batch is not None and not _is_count(batch):
        raise ConfigError(f"`batch` must be None or a whole number of items above 0; got {batch!r}.")
    if on_error not in ("raise", "skip"):
        raise ConfigError(f"`on_error` must be 'raise' or 'skip'; got {on_error!r}.")
    return Stage(task(fn, **options) if options else fn, int(replicas), batch and int(batch), on_error)


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 1
