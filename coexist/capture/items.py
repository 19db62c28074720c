"""Pickles a channel's items. Who will read them is not known, so what depends on that is settled on arrival."""

import contextvars
import pickle
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from coexist import registry
from coexist.adapter import Adapter, Array, keep_off_gpu
from coexist.capture import identities, origins, parcels
from coexist.capture.namespaces import Deferred, Stamp
from coexist.capture.pickler import CodePickler
from coexist.errors import TransferError
from coexist.transport.arenas import Block
from coexist.transport.link import Constant, Parcel
from coexist.transport.pool import Pool
from coexist.transport.values import Call, Destination

ANYONE = Destination(is_unknown=True)

#: The framework that tensors arrive as, while an item is being opened.
arriving_as: contextvars.ContextVar[str] = contextvars.ContextVar("arriving_as")

#: Given a tensor on a GPU and its adapter, a reduction that keeps it there, or None.
HandOff = Callable[["ItemPickler", Any, Adapter], Any]

# Older than any other delivery, so that it fills in only what the reader has not had from its own caller.
_AS_A_LAST_RESORT = Stamp(0, late=True)

_definitions: weakref.WeakKeyDictionary[Any, Constant] = weakref.WeakKeyDictionary()


def pack(item: Any, pool: Pool, hand_off: HandOff) -> Parcel:
    def new_pickler(*arguments: Any) -> ItemPickler:
        return ItemPickler(hand_off, *arguments)

    return parcels.pack(item, pool, ANYONE, {"the item": item}, new_pickler=new_pickler)


def unpack(parcel: Parcel, framework: str, in_caller: bool) -> Any:
    def open_it() -> Any:
        arriving_as.set(framework)
        keep_off_gpu.set(in_caller)
        return parcels.unpack(parcel, "the item")

    return contextvars.copy_context().run(open_it)


class ItemPickler(CodePickler):
    def __init__(self, hand_off: HandOff, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._hand_off = hand_off

    def _reduce_foreign_tensor(self, tensor: Any, owner: Adapter) -> Any:
        try:
            on_gpu = owner.on_gpu(tensor)
            handed = on_gpu and self._hand_off(self, tensor, owner)
            return handed or (_tensor, (owner.to_numpy(tensor), on_gpu))
        except TransferError as error:  # It may still arrive as itself.
            return self._reduce_native(tensor, owner, Call(_refuse_unless, owner.backend(), str(error)))

    def _by_reference(self, value: Any) -> Any:
        reduced = super()._by_reference(value)
        if reduced is not None or not (isinstance(value, type) or identities.is_top_level(value)):
            return reduced
        if value not in _definitions:
            _definitions[value] = Constant(pickle.dumps(Call(Deferred.open, _define(value, self.pool))))
        place = (value.__module__, value.__qualname__)
        return _definition, (identities.token_of(value), place, self.attach(_definitions[value]))


def _define(value: Any, pool: Pool) -> Deferred:
    """The whole of a class or function, for a reader that has never met it. Other readers never open this."""
    try:
        data, attachments = parcels.pack(value, pool, ANYONE, {value.__qualname__: value}, stamp=_AS_A_LAST_RESORT)
        if any(isinstance(each, Block) and each.arena.shared for each in attachments):
            raise TransferError(f"{value.__qualname__} uses an array from `coexist.empty`.")
    except TransferError as error:
        return Deferred(b"", [], f"{error} Or name {value.__qualname__} in the function that reads the channel.")
    return Deferred(data, [np.array(each) if isinstance(each, Block) else each for each in attachments])


def _definition(token: bytes, place: tuple[str, str], whole: Constant) -> Any:
    known = identities.find(token)
    # A module that the writer or the reader imported for itself has definitions with no token in common.
    if known is None and place[0] != "__main__" and (module := origins.loaded(place[0])):
        known = origins.namespace(module).get(place[1])
    return whole.value if known is None else known


def _tensor(array: Array, on_gpu: bool) -> Any:
    return registry.adapter_for(arriving_as.get()).from_numpy(array, on_gpu)


def _refuse_unless(framework: str, refusal: str) -> None:
    if arriving_as.get() != framework:
        raise TransferError(refusal)
