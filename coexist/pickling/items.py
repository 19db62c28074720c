"""Pickles a channel's items. The writer does not know its reader, so what depends on that is decided on arrival.

writer                                             reader
a tensor   as an array, or in a slab          -->  becomes a tensor of the reader's framework
a class    as its token, with its definition  -->  is the reader's own class, or else is built from the definition
"""

import contextvars
import functools
import pickle
import weakref
from collections.abc import Callable
from typing import Any

from coexist import registry
from coexist.adapter import Adapter, Array, keep_off_gpu
from coexist.analysis import origins
from coexist.errors import TransferError
from coexist.ipc.connection import Constant, Payload
from coexist.ipc.pool import Pool
from coexist.pickling import identities, originals, payloads
from coexist.pickling.bindings import CHANNEL_VERSION, LazyValue
from coexist.pickling.code import CodePickler
from coexist.pickling.tensors import arrival_framework, reader_frameworks
from coexist.pickling.values import CallOnLoad, Destination

#: Given a tensor on a GPU and its adapter, returns a reduction that keeps it there, or None.
HandOff = Callable[["ItemPickler", Any, Adapter], Any]

#: The pickled definition of each class that one channel has carried, as it was the first time.
Definitions = weakref.WeakKeyDictionary[type, Constant]

ANY_READER = Destination(is_unknown=True)


def pack(item: Any, pool: Pool, hand_off: HandOff, definitions: Definitions) -> Payload:
    """Pickle an item for whichever process will read it."""
    pickler_class = functools.partial(ItemPickler, hand_off, definitions)
    return payloads.pack(item, pool, ANY_READER, {"the item": item}, pickler_class=pickler_class)


def unpack(payload: Payload, frameworks: tuple[str, ...], in_caller: bool) -> Any:
    """Return the item in a payload, for a reader with these frameworks."""
    if type(payload.data) is tuple:  # The fast path needs no context.
        return payloads.unpack(payload, "the item", frameworks)

    def unpickle() -> Any:
        reader_frameworks.set(frameworks)
        keep_off_gpu.set(in_caller)
        originals.is_in_item.set(True)
        return payloads.unpack(payload, "the item")

    return contextvars.copy_context().run(unpickle)


class ItemPickler(CodePickler):
    """Pickles one item, leaving the choice of each tensor's framework, and of each class, to the reader."""

    def __init__(self, hand_off: HandOff, definitions: Definitions, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._hand_off = hand_off
        self._definitions = definitions

    def _reduce_foreign_tensor(self, tensor: Any, owner: Adapter) -> Any:
        try:
            on_gpu = owner.on_gpu(tensor)
            if on_gpu and (reduction := self._hand_off(self, tensor, owner)):
                return reduction
            return _rebuild_tensor, (owner.backend(), owner.to_numpy(tensor), on_gpu)
        except TransferError as error:  # It cannot be converted, but a reader with its framework can still take it.
            check = CallOnLoad(_require_framework, owner.backend(), str(error))
            return self._reduce_unconverted(tensor, owner, check)

    def _reduce_by_reference(self, value: Any) -> Any:
        reduction = super()._reduce_by_reference(value)
        if reduction is not None or not isinstance(value, type):
            return reduction
        if value not in self._definitions:
            self._definitions[value] = _pickle_definition(value, self.pool)
        definition = self.attach(self._definitions[value])
        return _find_class, (identities.token_of(value), value.__module__, value.__qualname__, definition)


def _pickle_definition(cls: type, pool: Pool) -> Constant:
    """Pickle a whole class, for a reader whose own call did not bring it. Other readers never unpickle this."""
    try:
        payload = payloads.pack(cls, pool, ANY_READER, {cls.__qualname__: cls}, version=CHANNEL_VERSION)
        lazy = LazyValue(*payloads.detached(payload))
    except TransferError as error:
        message = f"{error} Or name {cls.__qualname__} in the function that reads the channel."
        lazy = LazyValue(b"", [], error_message=message)
    return Constant(pickle.dumps(CallOnLoad(LazyValue.load, lazy)))


# In the reader


def _find_class(token: bytes, module_name: str, qualname: str, definition: Constant) -> Any:
    """Return the reader's own class if it has an up-to-date one, or else unpickle the writer's definition."""
    cls = identities.find(token)
    if cls is not None:
        is_up_to_date = identities.is_original(cls) or cls in identities.updated_by_this_call
        return cls if is_up_to_date else definition.value
    # A module that the writer or the reader imported for itself has classes with no token in common.
    if module_name != "__main__" and (module := origins.loaded(module_name)):
        cls = origins.namespace(module).get(qualname)
    return definition.value if cls is None else cls


def _rebuild_tensor(origin: str, array: Array, on_gpu: bool) -> Any:
    return registry.adapter_for(arrival_framework(origin)).from_numpy(array, on_gpu)


def _require_framework(framework: str, error_message: str) -> None:
    """Raise unless the reader takes this framework's tensors unconverted."""
    if arrival_framework(framework) != framework:
        raise TransferError(error_message)
