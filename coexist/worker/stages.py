"""The loops that a pipeline runs for its source and for each stage.

    source --channel--> stage --channel--> ... --channel--> caller

Each loop keeps a `Meter` in shared memory up to date, from which the caller reads its stats and checks its timeout.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from coexist.adapter import Array
from coexist.channels.channel import Channel
from coexist.channels.closing import writer_has_gone
from coexist.errors import WorkerDied
from coexist.protocol.meters import Meter

_END_OF_ITEMS = object()


def class_in(stage: Any) -> type | None:
    """Return the class of a stage that is built once and then called for each item, or None for any other stage.

    A class such as `float`, whose instances cannot be called, is treated as a function.
    """
    while isinstance(stage, functools.partial):
        stage = stage.func
    if isinstance(stage, type) and any("__call__" in vars(base) for base in stage.__mro__):
        return stage
    return None


def run_source(source: Callable[[], Any], outbox: Channel, meter: Array, fallback_reason: str) -> None:
    """Call a source function, and put its items. With a `fallback_reason`, GPU tensors go through the host."""
    with _Metering(meter) as fields:
        iterable = source()
        try:
            items = iter(iterable)
        except TypeError:
            raise TypeError(
                f"A source function must yield its items, or return an iterable; got {iterable!r:.200}."
            ) from None
        closing = contextlib.closing(items) if hasattr(items, "close") else contextlib.nullcontext()
        with closing:
            _run_loop(lambda _: next(items, _END_OF_ITEMS), None, outbox, fields, fallback_reason=fallback_reason)


def run_iterable(items: Iterator[Any], outbox: Channel, meter: Array) -> None:
    """Put the items of a source that is an iterable, and close the channel. This runs on a thread of the caller."""
    reason = "the source is read in the caller"
    with _Metering(meter) as fields, outbox:
        _run_loop(lambda _: next(items, _END_OF_ITEMS), None, outbox, fields, fallback_reason=reason)


def run_stage(stage: Callable[..., Any], inbox: Channel, outbox: Channel, meter: Array, fallback_reason: str) -> None:
    """Apply a stage to each item of `inbox`, and put the results. `fallback_reason` is as for `run_source`."""
    with _Metering(meter) as fields:
        function = stage() if class_in(stage) else stage
        _run_loop(function, inbox, outbox, fields, fallback_reason=fallback_reason)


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


def _run_loop(
    function: Callable[[Any], Any], inbox: Channel | None, outbox: Channel, meter: Meter, *, fallback_reason: str
) -> None:
    """Put `function(item)` for each item of `inbox`. A source has no inbox, and returns `_END_OF_ITEMS` at its end.

    When a neighbour goes, for whatever reason, this just returns: the neighbour's own failure is the one to report.
    """
    try:
        writer = outbox._writer()
    except (BrokenPipeError, WorkerDied):
        return
    writer.remove_probe_timeout()
    if fallback_reason:
        writer.gpu_sender.disable(fallback_reason)
    writer.wait_inside(_Untimed(meter))
    meter.is_set_up = True
    start = time.monotonic()
    while True:
        meter.call_began = time.monotonic()  # Both `get` and `put` may wait for the stage's kernels.
        item = None if inbox is None else _next_item(inbox, meter)
        if item is _END_OF_ITEMS:
            return
        item = function(item)  # Reusing the name drops the input before the result is put.
        if item is _END_OF_ITEMS:
            return
        try:
            writer.put(item, timeout=None)
        except (BrokenPipeError, WorkerDied):
            return
        del item  # So that its blocks are returned with the next `get`.

        meter.items += 1
        meter.starved = 0 if inbox is None else inbox._reader().seconds_waited
        meter.blocked = writer.seconds_waited
        meter.busy = time.monotonic() - start - meter.starved - meter.blocked
        meter.host_bytes = writer.host_bytes
        meter.gpu_bytes = writer.gpu_bytes
        meter.fallback_reason = writer.gpu_sender.last_fallback_reason.encode()[: Meter.fallback_reason.size]


def _next_item(inbox: Channel, meter: Meter) -> Any:
    """Return the next item, or `_END_OF_ITEMS` once the writer has gone."""
    try:
        if not meter.items:
            inbox._reader().wait_inside(_Untimed(meter))
        return inbox.get()
    except Exception as error:
        if writer_has_gone(error):
            return _END_OF_ITEMS
        raise
