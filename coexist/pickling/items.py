"""Pickles a channel's items. Who will read them is not known, so what depends on that is settled on arrival."""

import contextvars
import pickle
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from coexist import registry
from coexist.adapter import Adapter, Array, keep_off_gpu
from coexist.analysis import origins
from coexist.errors import TransferError
from coexist.ipc.connection import Constant, Payload
from coexist.ipc.pool import Pool
from coexist.pickling import identities, payloads
from coexist.pickling.code import CodePickler
from coexist.pickling.namespaces import FROM_A_CHANNEL, Deferred
from coexist.pickling.values import Call, Destination

ANYONE = Destination(is_unknown=True)

_readers_frameworks: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("readers_frameworks")

#: Given a tensor on a GPU and its adapter, a reduction that keeps it there, or None.
HandOff = Callable[["ItemPickler", Any, Adapter], Any]

#: The classes that one channel has carried, each as it was then.
Definitions = weakref.WeakKeyDictionary[type, Constant]


def pack(item: Any, pool: Pool, hand_off: HandOff, definitions: Definitions) -> Payload:
    def new_pickler(*arguments: Any) -> ItemPickler:
        return ItemPickler(hand_off, definitions, *arguments)

    return payloads.pack(item, pool, ANYONE, {"the item": item}, new_pickler=new_pickler)


def unpack(payload: Payload, frameworks: tuple[str, ...], in_caller: bool) -> Any:
    def open_it() -> Any:
        _readers_frameworks.set(frameworks)
        keep_off_gpu.set(in_caller)
        return payloads.unpack(payload, "the item")

    if type(payload.data) is tuple:
        return payloads.unpack(payload, "the item", frameworks)
    return contextvars.copy_context().run(open_it)


def kind_for(origin: str, frameworks: Sequence[str] | None = None) -> str:
    """What a tensor of that framework arrives as: for a reader with these, or for the one that is opening an item."""
    frameworks = _readers_frameworks.get() if frameworks is None else frameworks
    return origin if origin in frameworks else next(iter(frameworks), registry.NUMPY)


class ItemPickler(CodePickler):
    def __init__(self, hand_off: HandOff, definitions: Definitions, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._hand_off, self._definitions = hand_off, definitions

    def _reduce_foreign_tensor(self, tensor: Any, owner: Adapter) -> Any:
        try:
            on_gpu = owner.on_gpu(tensor)
            handed = on_gpu and self._hand_off(self, tensor, owner)
            return handed or (_tensor, (owner.backend(), owner.to_numpy(tensor), on_gpu))
        except TransferError as error:  # It may still arrive as itself.
            return self._reduce_native(tensor, owner, Call(_refuse_unless, owner.backend(), str(error)))

    def _by_reference(self, value: Any) -> Any:
        reduced = super()._by_reference(value)
        if reduced is not None or not isinstance(value, type):
            return reduced
        if value not in self._definitions:
            self._definitions[value] = Constant(pickle.dumps(Call(Deferred.open, _define(value, self.pool))))
        place = (value.__module__, value.__qualname__)
        return _definition, (identities.token_of(value), place, self.attach(self._definitions[value]))


def _define(value: Any, pool: Pool) -> Deferred:
    """The whole of a class, for a reader whose own call did not bring it. Other readers never open this."""
    try:
        payload = payloads.pack(value, pool, ANYONE, {value.__qualname__: value}, stamp=FROM_A_CHANNEL)
        return Deferred(*payloads.detached(payload))
    except TransferError as error:
        return Deferred(b"", [], f"{error} Or name {value.__qualname__} in the function that reads the channel.")


def _definition(token: bytes, place: tuple[str, str], whole: Constant) -> Any:
    known = identities.find(token)
    if known is not None:
        return known if identities.is_made_here(known) or known in identities.of_this_call else whole.value
    # A module that the writer or the reader imported for itself has classes with no token in common.
    if place[0] != "__main__" and (module := origins.loaded(place[0])):
        known = origins.namespace(module).get(place[1])
    return whole.value if known is None else known


def _tensor(origin: str, array: Array, on_gpu: bool) -> Any:
    return registry.adapter_for(kind_for(origin)).from_numpy(array, on_gpu)


def _refuse_unless(framework: str, refusal: str) -> None:
    if kind_for(framework) != framework:
        raise TransferError(refusal)
