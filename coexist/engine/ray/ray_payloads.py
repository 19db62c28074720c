"""Payloads and calls in a form that Ray's object store can carry: arrays in place of blocks of shared memory."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from coexist.adapter import Array, aligned_copy
from coexist.channels.transfers import HandleInfo, HandleTransfer
from coexist.engine.calls import PackedCall, Startup
from coexist.errors import TransferError
from coexist.ipc.connection import Attachment, Constant, Payload
from coexist.ipc.pool import Pool
from coexist.ipc.shared import shared_block_of
from coexist.pickling.flat import FlatConstant, Restorer
from coexist.protocol import meters
from coexist.protocol.requests import abandon
from coexist.state.settings import Settings


class RayPayload(NamedTuple):
    """A `Payload` that can be pickled."""

    data: Any
    #: None stands for a pipeline's table of meters, of which each worker on Ray has a copy.
    attachments: list[Array | FlatConstant | None]


def export_payload(payload: Payload, label: str, meter_table: Array | None = None) -> RayPayload:
    """Convert a payload for Ray. This copies nothing, and keeps the payload's blocks alive."""

    def export(item: Attachment) -> Array | FlatConstant | None:
        if isinstance(item, Constant):
            return FlatConstant.of(item)
        if not item.arena.shared:
            return np.asarray(item)[: item.filled]
        if meter_table is not None and item is shared_block_of(meter_table):
            return None
        raise TransferError(
            f"Cannot send {label} through Ray: an array from `coexist.empty` is shared, and no memory is shared "
            "between machines. Send `array.copy()`, and return what has changed."
        )

    return RayPayload(payload.data, list(map(export, payload.attachments)))


def export_if_possible(payload: Payload) -> Any:
    """Convert one way of rebuilding an exception. Its receiver skips an empty one, and tries the next."""
    try:
        return export_payload(payload, "an exception")
    except TransferError:
        return RayPayload(b"", [])


def export_call(call: PackedCall, settings: Settings) -> PackedCall:
    """Convert a call for Ray, with these settings in place of its own. `ShmImporter.import_call` converts it back."""
    rows = call.meters or []
    table = rows[0].table if rows else None
    changes: dict[str, Any] = {
        "payloads": [export_payload(payload, f"{call.label} or its arguments", table) for payload in call.payloads],
        "meters": [meter._replace(table=meter.table.copy()) for meter in rows],
        "context": None,
    }
    return call._replace(settings=settings, proxies=None, scope=None, originals=None, **changes)


def export_startup(startup: Startup) -> Startup:
    """Convert a `Startup` for Ray. Its two functions are called now, and the node puts in a `serve` of its own."""
    return startup._replace(
        take_seeds=functools.partial(dict, startup.take_seeds()),
        count_cpu_sharers=functools.partial(int, startup.count_cpu_sharers()),
        setup=None if startup.setup is None else export_call(startup.setup, {}),
        serve=abandon,
    )


def import_payload(payload: RayPayload) -> Payload:
    """Convert a payload back, for this process to unpack. The store's arrays are read-only, and must not be held."""

    def imported(item: Any) -> Any:  # An array of its bytes serves for a block.
        return item.restore({}) if isinstance(item, FlatConstant) else aligned_copy(item)

    return Payload(payload.data, list(map(imported, payload.attachments)))


class ShmImporter:
    """Converts payloads back into shared memory, for other processes of this machine to unpack."""

    def __init__(self, pool: Pool | None = None) -> None:
        self._pool = pool or Pool()
        self._restorer = Restorer(self._pool)

    def import_payload(self, payload: Any, meter_table: Array | None = None) -> Payload:
        return Payload(payload.data, [self._import(item, meter_table) for item in payload.attachments])

    def import_call(
        self, call: PackedCall, settings: Settings, transfer_for: Callable[[HandleInfo], HandleTransfer]
    ) -> PackedCall:
        """Convert a call back, with these settings, and with meters and channel handles of this machine."""
        table = None
        rows = []
        if call.meters:
            table = meters.allocate(len(call.meters[0].table))
            rows = [meter._replace(table=table) for meter in call.meters]
        return call._replace(
            payloads=[self.import_payload(payload, table) for payload in call.payloads],
            settings=settings,
            context=contextvars.copy_context(),
            transfers=tuple(transfer_for(transfer.info) for transfer in call.transfers),
            meters=rows,
        )

    def close(self) -> None:
        self._pool.abandon()

    def _import(self, item: Array | FlatConstant | None, meter_table: Array | None) -> Attachment:
        if isinstance(item, FlatConstant):
            return self._restorer.constant_for(item)
        if item is None:
            block = None if meter_table is None else shared_block_of(meter_table)
            assert block is not None
            return block
        return self._restorer.block_for(item)
