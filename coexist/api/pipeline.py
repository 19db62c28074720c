"""`pipeline`: a chain of stages that overlap, and the iterator over its results."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self

from coexist.api.pipeline_run import PipelineRun
from coexist.api.skipped import Skipped
from coexist.api.stage import Stage
from coexist.api.stats import Stats
from coexist.base import signals, waits
from coexist.base.finalisers import Finaliser
from coexist.base.tracebacks import hide_own_frames
from coexist.broker.plans import Plan
from coexist.channels.channel import check_capacity
from coexist.config.options import check_mode

# How long dropping a pipeline waits for it to close.
_DROP_SECONDS = 15.0


@hide_own_frames
@signals.deferred
def pipeline(
    source: Iterable[Any] | Callable[[], Iterable[Any]],
    *stages: Callable[..., Any] | Stage,
    buffer: int = 2,
    mode: str | None = None,
    engine: str | None = None,
) -> "Pipeline":
    """Pass each item of `source` through the stages, which run at the same time, and iterate over the results.

    Args:
        source: An iterable, which is read on a thread of the caller, or a generator function, which runs in a process.
        *stages: Each is a function of one item, or a class that is built once and then called. One that yields may
            give any number of results. Use `stage` for replicas, batches and options. A `timeout` is per item.
        buffer: The most items that wait between two stages.
        mode: As for `launch`.
        engine: As for `launch`.

    Returns:
        A `Pipeline`. If a stage fails, it gives every earlier result, and then raises as `launch` would.

    Raises:
        BudgetError: The budgets do not fit, or did not come free within `wait`.
        ConfigError: An option or the config file is wrong.
        TransferError: A stage cannot be sent to its process.

    Example:
        >>> list(coexist.pipeline(range(3), lambda n: n + 1, str))
        ['1', '2', '3']
    """
    steps = [each if isinstance(each, Stage) else Stage(each) for each in stages]
    length = None
    with contextlib.suppress(TypeError, NotImplementedError):
        length = len(source) if all(step.keeps_count for step in steps) else None  # type: ignore[arg-type]
    run = PipelineRun(source, steps, buffer=check_capacity("buffer", buffer), mode=check_mode(mode), engine=engine)
    return Pipeline(run, length)


class Pipeline(Iterator[Any]):
    """The results of `pipeline`, in order. It stops its processes when it ends, is closed or is dropped.

    It is a context manager, and has the length of its source if that has one and no stage yields or skips.
    """

    __module__ = "coexist"

    def __init__(self, run: PipelineRun, length: int | None) -> None:
        self._run = run
        self._length = length
        # It waits, so that the memory is free by the line after a `break`.
        Finaliser(self, waits.run_from_finaliser, run.close, _DROP_SECONDS)

    @property
    def plan(self) -> Plan:
        """Where the stages run, and why."""
        return self._run.plan

    @property
    def skipped(self) -> list[Skipped]:
        """The items skipped so far, by stage and in order. Each has its `stage`, `index`, `item` and `error`."""
        return [entry for skip_log in self._run.skip_logs.values() for entry in list(skip_log.entries)]

    def stats(self) -> Stats:
        """Return each stage's busy and waiting time, and the bytes that it sent. This works at any time."""
        return self._run.stats()

    def close(self) -> None:
        """Stop the stages, and return once they have been reaped."""
        self.__exit__(None, None, None)

    @hide_own_frames
    @signals.deferred
    def __next__(self) -> Any:
        try:
            return self._run.next_result()
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError("This pipeline has no length, because its source has none, or a stage yields or skips.")
        return self._length

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    @signals.deferred
    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._run.close(error)
        self._run.group.give_warnings()

    def __repr__(self) -> str:
        run = self._run
        state = "closed" if run.is_closed else "running"
        return f"<coexist.pipeline {' -> '.join(run.names)}, {state}, {run.delivered:,} results>"
