"""Pickles values so that array bytes go through shared memory and tensors arrive as the receiver's kind."""

import contextvars
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from coexist import registry
from coexist.adapter import Adapter, Array, keep_off_gpu
from coexist.base import cuda
from coexist.errors import TransferError
from coexist.ipc.connection import Attachment, Payload
from coexist.ipc.pool import Pool
from coexist.pickling import arrays, numpy_versions

# These releases have a low limit on recursion in C, which no setting raises.
MOST_LEVELS = 450 if (3, 12) <= sys.version_info[:3] < (3, 12, 3) else 1000
TOO_DEEP = (
    f"It is nested too deeply: 200 levels always pass, and up to {MOST_LEVELS:,} with a higher "
    "`sys.setrecursionlimit`. Flatten it."
)

#: While it is set, collects the models in the parcels that are opened.
arriving_models: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("arriving_models")

_Placeholders = dict[int, tuple[pickle.PickleBuffer, Attachment]]


class Destination(NamedTuple):
    """The process that will open a parcel: a worker with its own frameworks, or the caller with none."""

    frameworks: tuple[str, ...] = ()
    is_caller: bool = False
    #: In a process that several functions share, the frameworks of this one, which tensors arrive as.
    tensor_frameworks: tuple[str, ...] = ()
    #: A channel's reader, which may turn out to be any worker, or the caller.
    is_unknown: bool = False

    @property
    def may_be_caller(self) -> bool:
        return self.is_caller or self.is_unknown


CALLER = Destination(is_caller=True)


class Call:
    """Stands in a pickle for the result of a call that is made when it loads."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.reduced = (function, args)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduced


class _EndOfNative:
    """Tells the pickler that it has written all of a native object."""


class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Packs one value.

    A native object is an instance of a framework's class that is no tensor, such as a model. It arrives
    as itself, and so do the tensors inside it.
    """

    def __init__(self, pool: Pool, destination: Destination) -> None:
        self._file = io.BytesIO()
        self._attachments: list[Attachment] = []
        self._placeholders: _Placeholders = {}
        # No bound method as the callback: that cycle would keep blocks alive until a collection.
        super().__init__(self._file, 5, _collector(self._placeholders, self._attachments))
        self.pool, self.destination = pool, destination
        #: The outermost native objects met so far.
        self.natives: list[Any] = []
        #: Whether a tensor was converted before a native object that may hold it was met.
        self.converted_too_soon = False
        self._converted: set[str] = set()
        self._inside: list[str] = []
        self._in_model = [False]
        self._entering: Any = None

    def pack(self, value: Any) -> Payload:
        self.dump(value)
        return Payload(self._file.getvalue(), self._attachments)

    def attach(self, attachment: Attachment) -> pickle.PickleBuffer:
        """A placeholder that loads as the receiver's side of `attachment`."""
        placeholder = pickle.PickleBuffer(bytearray())
        self._placeholders[id(placeholder)] = (placeholder, attachment)
        return placeholder

    def reducer_override(self, value: Any) -> Any:
        cls = type(value)
        if cls is np.ndarray or cls is np.memmap:
            return self._reduce_array(value)
        if cls is _EndOfNative:
            self._inside.pop()
            self._in_model.pop()
            return bool, ()
        if owner := registry.owner_of(cls):
            return self._reduce_owned(value, owner)
        return numpy_versions.reduce(value) or super().reducer_override(value)

    def _reduce_array(self, array: Array) -> Any:
        if array.dtype.hasobject or not array.dtype.itemsize:
            return NotImplemented
        layout, block = arrays.lay_out(array, self.pool)
        return arrays.rebuild, (layout, block and self.attach(block))

    def _reduce_owned(self, value: Any, owner: Adapter) -> Any:
        gpu_allowed = not self.destination.is_caller
        if value is self._entering:
            self._entering = None
            return owner.reduce(value, gpu_allowed)

        framework = owner.backend()
        is_tensor = owner.is_tensor(value)
        kinds = self.destination.tensor_frameworks or self.destination.frameworks
        if framework not in kinds and framework not in self._inside:
            if is_tensor:
                self._converted.add(framework)
                return self._reduce_foreign_tensor(value, owner)
            if (plain := owner.plain(value)) is not NotImplemented:
                return _same, (plain,)

        is_model = owner.is_model(value)
        if self.destination.may_be_caller and (is_tensor or is_model):
            return self._reduce_native(value, owner, Call(_refuse_to_take_gpu, framework, self.destination.is_caller))
        if is_tensor or (framework in self._inside and (self._in_model[-1] or not is_model)):
            return owner.reduce(value, gpu_allowed)
        return self._reduce_native(value, owner, None)

    def _reduce_foreign_tensor(self, tensor: Any, owner: Adapter) -> Any:
        target = (self.destination.tensor_frameworks or self.destination.frameworks or (registry.NUMPY,))[0]
        return _tensor, (target, owner.to_numpy(tensor), owner.on_gpu(tensor))

    def _reduce_native(self, value: Any, owner: Adapter, guard: Call | None) -> Any:
        """`guard` runs in the receiver first, and may refuse."""
        framework, is_model = owner.backend(), owner.is_model(value)
        if not self._inside:
            self.natives.append(value)
        self.converted_too_soon |= framework in self._converted
        # Pickle has no hook for leaving an object, so wrap it: it comes by again, and then the marker.
        self._inside.append(framework)
        self._in_model.append(is_model or self._in_model[-1])
        self._entering = value
        return _native, (guard, value, _EndOfNative())


def _collector(placeholders: _Placeholders, attachments: list[Attachment]) -> Callable[[Any], bool]:
    def in_band(buffer: pickle.PickleBuffer) -> bool:
        if id(buffer) not in placeholders:
            return True
        attachments.append(placeholders[id(buffer)][1])
        return False

    return in_band


def _same(value: Any) -> Any:
    return value


def _tensor(framework: str, array: Array, on_gpu: bool) -> Any:
    return registry.adapter_for(framework).from_numpy(array, on_gpu)


def _native(_guard: None, value: Any, _end: bool) -> Any:
    owner = registry.owner_of(type(value))
    if owner is not None and owner.is_model(value):
        arriving_models.get([]).append(value)
    return value


def _refuse_to_take_gpu(framework: str, in_caller: bool) -> None:
    if (in_caller or keep_off_gpu.get()) and registry.adapter_for(framework).would_take_gpu() and cuda.may_have_gpu():
        raise TransferError(
            f"Rebuilding this {framework} model here would take the GPU. Return its weights, save it to a "
            "file, or keep it in a worker with `Worker.create`."
        )
