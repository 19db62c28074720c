"""What a pipeline runs for its source and for each stage."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from coexist.adapter import Array
from coexist.channels.channel import Channel
from coexist.channels.closing import writer_has_gone
from coexist.errors import WorkerDied
from coexist.protocol.meters import Meter

_NO_MORE = object()


def class_in(stage: Any) -> type | None:
    """The class whose instance does the work. One such as `float`, whose instances cannot be called, is none."""
    while isinstance(stage, functools.partial):
        stage = stage.func
    return stage if isinstance(stage, type) and any("__call__" in vars(base) for base in stage.__mro__) else None


def run_source(source: Callable[[], Any], outbox: Channel, meter: Array, refusal: str) -> None:
    with _Metered(meter) as own:
        made = source()
        try:
            items = iter(made)
        except TypeError:
            raise TypeError(
                f"A source function must yield its items, or return an iterable; got {made!r:.200}."
            ) from None
        with contextlib.closing(items) if hasattr(items, "close") else contextlib.nullcontext():
            _pump(lambda _: next(items, _NO_MORE), None, outbox, own, refusal)


def run_iterable(items: Iterator[Any], outbox: Channel, meter: Array) -> None:
    with _Metered(meter) as own, outbox:
        _pump(lambda _: next(items, _NO_MORE), None, outbox, own, "the source is read in the caller")


def run_stage(stage: Callable[..., Any], inbox: Channel, outbox: Channel, meter: Array, refusal: str) -> None:
    with _Metered(meter) as own:
        _pump(stage() if class_in(stage) else stage, inbox, outbox, own, refusal)


class _Metered:
    """No generator, since `contextmanager` assigns to the exception, which a frozen dataclass forbids."""

    def __init__(self, memory: Array) -> None:
        self._meter = Meter.from_buffer(memory.data)

    def __enter__(self) -> Meter:
        return self._meter

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is not None:
            self._meter.has_failed = True


def _pump(work: Callable[[Any], Any], inbox: Channel | None, outbox: Channel, meter: Meter, refusal: str) -> None:
    """Returns when a neighbour goes, for whatever reason: the neighbour's own failure is the one to tell."""
    try:
        writer = outbox._writer()
    except (BrokenPipeError, WorkerDied):
        return
    writer.patience, writer.gpu_sender.refusal = math.inf, refusal or writer.gpu_sender.refusal
    meter.is_set_up, start = True, time.monotonic()
    while (item := None if inbox is None else _take(inbox)) is not _NO_MORE:
        meter.call_began = time.monotonic()
        item = work(item)
        meter.call_began = 0
        if item is _NO_MORE:
            return
        try:
            writer.put(item, None)
        except (BrokenPipeError, WorkerDied):
            return
        del item  # So that its blocks go back with the next `get`.
        meter.items += 1
        meter.starved, meter.blocked = 0 if inbox is None else inbox._reader().waited, writer.waited
        meter.busy = time.monotonic() - start - meter.starved - meter.blocked
        meter.host_bytes, meter.gpu_bytes = writer.host_bytes, writer.gpu_bytes
        meter.detour = writer.gpu_sender.last_detour.encode()[: Meter.detour.size]


def _take(inbox: Channel) -> Any:
    try:
        return inbox.get()
    except Exception as error:
        if writer_has_gone(error):
            return _NO_MORE
        raise
