"""The loops that a pipeline runs for its source and for each stage.

    source --channel--> stage --channel--> ... --channel--> caller

Each loop keeps a `Meter` in shared memory up to date, from which the caller reads its stats and checks its timeout.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Set
from types import GeneratorType
from typing import Any

from coexist.adapter import Array
from coexist.channels.channel import Channel
from coexist.channels.closing import writer_has_gone
from coexist.errors import WorkerDied
from coexist.protocol.meters import Meter
from coexist.worker import event_loop


class WrongCount(ValueError):
    """A stage with `batch` has not returned one result for each item."""


class _ReaderHasGone(Exception):
    """Ends a loop quietly, since the neighbour's own failure is the one to report."""


def class_in(stage: Any) -> type | None:
    """Return the class of a stage that is built once and then called for each item, or None for any other stage.

    A class such as `float`, whose instances cannot be called, is treated as a function.
    """
    while isinstance(stage, functools.partial):
        stage = stage.func
    if isinstance(stage, type) and any("__call__" in vars(base) for base in stage.__mro__):
        return stage
    return None


def build(stage: Any) -> Any:
    """Return the function to call for each item."""
    return stage() if class_in(stage) else stage


def apply(function: Callable[[Any], Any], inputs: list[Any], is_batched: bool) -> list[Any] | Generator[Any, Any, Any]:
    """Call a stage with one input or a batch, and return its results. `inputs` is emptied, so that they are freed."""
    count = len(inputs)
    result = event_loop.complete(function([inputs.pop(0) for _ in range(count)] if is_batched else inputs.pop()))
    if not is_batched:
        return result if type(result) is GeneratorType else [result]
    # Iterating over one of these gives something other than its rows.
    has_no_rows = isinstance(result, str | bytes | Mapping | Set) or hasattr(result, "columns")
    try:
        results = iter(None if has_no_rows else result)  # type: ignore[arg-type]
    except TypeError:
        raise WrongCount(
            f"A stage with `batch` returns a list or an array with a result for each item; got {result!r:.200}."
        ) from None
    taken = list(itertools.islice(results, count + 1))
    if len(taken) != count:
        returned = "more" if len(taken) > count else len(taken)
        raise WrongCount(
            f"A stage with `batch` was given {count} items, and returned {returned} results. Return one for each. To "
            "drop or add items, put a stage that yields after it."
        )
    return taken


def run_source(source: Callable[[], Any], outbox: Channel, meter: Array, fallback_reason: str) -> None:
    """Call a source function, and put its items. With a `fallback_reason`, GPU tensors go through the host."""
    with _Metering(meter) as fields:
        iterable = event_loop.complete(source())
        try:
            items = iter(iterable)
        except TypeError:
            raise TypeError(
                f"A source function must yield its items, or return an iterable; got {iterable!r:.200}."
            ) from None
        with _closing(items), contextlib.suppress(_ReaderHasGone):
            _Output(outbox, fields, fallback_reason).put_all(items, is_source=True)


def run_iterable(items: Iterator[Any], outbox: Channel, meter: Array) -> None:
    """Put the items of a source that is an iterable, and close the channel. This runs on a thread of the caller."""
    with _Metering(meter) as fields, outbox, contextlib.suppress(_ReaderHasGone):
        _Output(outbox, fields, "the source is read in the caller").put_all(items, is_source=True)


def run_stage(
    stage: Callable[..., Any], inbox: Channel, outbox: Channel, meter: Array, fallback_reason: str, batch: int | None
) -> None:
    """Apply a stage to each item or batch of `inbox`, and put the results. `fallback_reason` is as for `run_source`."""
    with _Metering(meter) as fields, contextlib.suppress(_ReaderHasGone):
        function = build(stage)
        output = _Output(outbox, fields, fallback_reason)
        while inputs := _take(inbox, fields, batch or 1):
            count = len(inputs)
            results = apply(function, inputs, batch is not None)
            with _closing(results):
                output.put_all(results)
            del results  # So that their blocks are returned with the next `get`.
            output.count(count)


def _closing(items: Any) -> contextlib.AbstractContextManager[object]:
    return contextlib.closing(items) if hasattr(items, "close") else contextlib.nullcontext()


class _Metering:
    """A context manager that gives the `Meter` in these bytes, and marks it as failed or idle at the end.

    It is a class because `contextlib.contextmanager` assigns to the exception, which a frozen dataclass forbids.
    """

    def __init__(self, memory: Array) -> None:
        self._meter = Meter.from_buffer(memory.data)

    def __enter__(self) -> Meter:
        return self._meter

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self._meter.has_failed = True
        else:
            self._meter.call_began = 0


class _Untimed:
    """A context manager for a stage's waits for its neighbours, after each of which its timeout starts again."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter

    def __enter__(self) -> None:
        self._meter.call_began = 0

    def __exit__(self, *_: object) -> None:
        self._meter.call_began = time.monotonic()


class _Output:
    """Puts a stage's results, and keeps its meter up to date."""

    def __init__(self, outbox: Channel, meter: Meter, fallback_reason: str) -> None:
        try:
            self._writer = outbox._writer()
        except (BrokenPipeError, WorkerDied):
            raise _ReaderHasGone from None
        self._writer.remove_probe_timeout()
        if fallback_reason:
            self._writer.gpu_sender.disable(fallback_reason)
        self._writer.wait_inside(_Untimed(meter))
        self._meter = meter
        meter.is_set_up = True
        self._start = meter.call_began = time.monotonic()

    def put_all(self, results: Iterable[Any], *, is_source: bool = False) -> None:
        """Put each result. The timeout starts again after each, so it covers `put`, which may wait for kernels."""
        for result in results:
            try:
                self._writer.put(result, timeout=None)
            except (BrokenPipeError, WorkerDied):
                raise _ReaderHasGone from None
            del result
            self.count(1 if is_source else 0)

    def count(self, items: int) -> None:
        """Record that so many more items are done."""
        meter, writer = self._meter, self._writer
        meter.call_began = time.monotonic()
        meter.items += items
        meter.blocked = writer.seconds_waited
        meter.busy = meter.call_began - self._start - meter.starved - meter.blocked
        meter.host_bytes = writer.host_bytes
        meter.gpu_bytes = writer.gpu_bytes
        meter.fallback_reason = writer.gpu_sender.last_fallback_reason.encode()[: Meter.fallback_reason.size]


def _take(inbox: Channel, meter: Meter, count: int) -> list[Any]:
    """Return the next items. They are fewer than `count` only once the writer has gone."""
    items: list[Any] = []
    try:
        reader = inbox._reader()
        if not meter.items:
            reader.wait_inside(_Untimed(meter))
        while len(items) < count:
            items.append(inbox.get())
    except Exception as error:
        if not writer_has_gone(error):
            raise
    if items:
        meter.starved = reader.seconds_waited
    return items
