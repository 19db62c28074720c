"""Pickles values so that array bytes go through shared memory, and tensors arrive as the receiver's own type."""

import contextvars
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from coexist import registry
from coexist.adapter import Adapter, Array, keep_off_gpu
from coexist.analysis import origins
from coexist.base import cuda
from coexist.errors import TransferError
from coexist.ipc.connection import LARGE_PICKLE_BYTES, Attachment, Payload
from coexist.ipc.pool import Pool
from coexist.pickling import arrays, by_reference, error_types, files, gradients, numpy_versions
from coexist.pickling.tensors import arrival_framework

#: While it is set, this list collects the models in the payloads that are unpickled.
arriving_models: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("arriving_models")


class Destination(NamedTuple):
    """The process that will unpickle a payload: a worker with its own frameworks, or the caller with none."""

    frameworks: tuple[str, ...] = ()
    is_caller: bool = False
    #: In a process that several functions share, the frameworks of this one, which tensors arrive as.
    tensor_frameworks: tuple[str, ...] = ()
    #: Whether it is a channel's reader, which may turn out to be any worker, or the caller.
    is_unknown: bool = False

    @property
    def may_be_caller(self) -> bool:
        """Whether it is the caller, or may turn out to be."""
        return self.is_caller or self.is_unknown

    def needs_by_value(self, module_name: object) -> bool:
        """Return whether this process must not import the module, so that what is defined there goes by value."""
        return origins.travels_by_value(module_name, None if self.is_caller else self.frameworks)


CALLER = Destination(is_caller=True)


class CallOnLoad:
    """Unpickles as the result of `function(*args)`."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.reduction = (function, args)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reduction


class Attachments:
    """Collects the blocks and constants of one pickle, which travel beside it as out-of-band buffers.

    This is apart from the pickler so that nothing which the pickler holds refers back to it. Such a cycle would keep
    blocks alive until the next garbage collection.
    """

    def __init__(self) -> None:
        #: In the order in which the pickle refers to them.
        self.in_order: list[Attachment] = []
        # By the placeholder's `id`, which stays its own while it is held here.
        self._placeholders: dict[int, tuple[pickle.PickleBuffer, Attachment]] = {}

    def attach(self, attachment: Attachment) -> pickle.PickleBuffer:
        """Return a placeholder that unpickles as the receiver's side of `attachment`."""
        placeholder = pickle.PickleBuffer(bytearray())
        self._placeholders[id(placeholder)] = (placeholder, attachment)
        return placeholder

    def on_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """Record a placeholder that the pickler has reached. Return whether the buffer goes in the pickle itself."""
        if id(buffer) not in self._placeholders:
            return True
        _, attachment = self._placeholders[id(buffer)]
        self.in_order.append(attachment)
        return False


class _Chunks:
    """A file that keeps what it is given as it is. `pickle` gives it large `bytes` themselves, and not copies."""

    def __init__(self) -> None:
        self._chunks: list[Any] = []
        self.write = self._chunks.append

    def take_payload(self, pool: Pool, attachments: list[Attachment]) -> Payload:
        """Return the payload of the pickle that has been written, and forget that."""
        views = [pickle.PickleBuffer(chunk).raw() for chunk in self._chunks]
        self._chunks.clear()
        size = sum(map(len, views))
        if size < LARGE_PICKLE_BYTES:
            return Payload(b"".join(views), attachments)
        block = pool.allocate(size)
        rest = block.view((size,), np.uint8).data
        for view in views:
            rest[: len(view)] = view
            rest = rest[len(view) :]
        return Payload(size, [block, *attachments])


class _EndMarker:
    """Tells the pickler that it has written all of a framework object."""


class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles the arrays, tensors and framework objects in one value, and leaves the rest to cloudpickle.

    A *framework object* is an instance of a framework's class that is not a tensor, such as a model or an optimiser. It
    is never converted to another framework, and nor are the tensors inside it.
    """

    def __init__(self, pool: Pool, destination: Destination) -> None:
        self._file = _Chunks()
        self._attachments = Attachments()
        super().__init__(self._file, protocol=5, buffer_callback=self._attachments.on_buffer)
        self.pool = pool
        self.destination = destination
        #: Returns a placeholder that unpickles as the receiver's side of a block or a constant.
        self.attach = self._attachments.attach
        #: The outermost framework objects met so far.
        self.framework_objects: list[Any] = []
        #: Whether a tensor was converted before a framework object that may hold it was met.
        self.needs_second_pass = False
        self._tensor_frameworks = destination.tensor_frameworks or destination.frameworks
        self._converted_frameworks: set[str] = set()
        # Two stacks, with an entry for each framework object that is being written.
        self._enclosing_frameworks: list[str] = []
        self._is_in_model = [False]
        # The framework object that has just been wrapped, and that the pickler is about to meet again.
        self._wrapped: Any = None

    def pack(self, value: Any) -> Payload:
        """Return the value's payload. A pickler packs only once."""
        self.dump(value)
        return self._file.take_payload(self.pool, self._attachments.in_order)

    def reducer_override(self, value: Any) -> Any:
        """Return the value's reduction, or `NotImplemented` for the usual one. `pickle` calls this."""
        cls = type(value)
        if cls is np.ndarray or cls is np.memmap:
            return self._reduce_array(value)
        if cls is _EndMarker:
            self._enclosing_frameworks.pop()
            self._is_in_model.pop()
            return bool, ()
        if by_reference.always_stays(value):
            to = self.destination
            if reduction := by_reference.reduce(value, to_caller=to.is_caller, to_channel=to.is_unknown):
                return reduction
        if owner := registry.owner_of(cls):
            return self._reduce_framework_value(value, owner)
        reduction = _reduce_by_library(value) or numpy_versions.reduce(value) or error_types.reduce_value(value)
        return reduction or files.reduce(value) or super().reducer_override(value)

    def _reduce_array(self, array: Array) -> Any:
        if array.dtype.hasobject or not array.dtype.itemsize:
            return NotImplemented
        layout, block = arrays.lay_out(array, self.pool)
        placeholder = None if block is None else self.attach(block)
        return arrays.rebuild, (layout, placeholder)

    def _reduce_framework_value(self, value: Any, owner: Adapter) -> Any:
        """Reduce a tensor or a framework object. `owner` is the adapter of its framework."""
        gpu_allowed = not self.destination.is_caller
        if value is self._wrapped:
            self._wrapped = None
            return _reduce_by_library(value) or owner.reduce(value, gpu_allowed)

        framework = owner.backend()
        is_tensor = owner.is_tensor(value)
        is_enclosed = framework in self._enclosing_frameworks
        if is_tensor and not is_enclosed and not self.destination.is_caller:
            self._warn_if_gradient_is_cut(value, owner)
        if framework not in self._tensor_frameworks and not is_enclosed:
            if is_tensor:
                self._converted_frameworks.add(framework)
                return self._reduce_foreign_tensor(value, owner)
            plain = owner.plain(value)
            if plain is not NotImplemented:
                return identity, (plain,)

        is_model = owner.is_model(value)
        if self.destination.may_be_caller and (is_tensor or is_model):
            check = CallOnLoad(_check_caller_stays_off_gpu, framework, self.destination.is_caller)
            return self._reduce_unconverted(value, owner, check)
        # An outermost model is wrapped even inside another framework object, so that the receiver can list it.
        is_outermost_model = is_model and not self._is_in_model[-1]
        if is_tensor or (is_enclosed and not is_outermost_model):
            return _reduce_by_library(value) or owner.reduce(value, gpu_allowed)
        return self._reduce_unconverted(value, owner, check=None)

    def _warn_if_gradient_is_cut(self, tensor: Any, owner: Adapter) -> None:
        if self.destination.is_unknown:
            gradients.warn_if_cut(tensor, owner, "put in a channel")
        elif owner.backend() not in self._tensor_frameworks:
            gradients.warn_if_cut(tensor, owner, "sent to another framework")
        elif not owner.is_leaf(tensor):  # The worker watches what becomes of a leaf.
            gradients.warn_if_cut(tensor, owner, "sent to a worker")

    def _reduce_foreign_tensor(self, tensor: Any, owner: Adapter) -> Any:
        """Reduce a tensor of a framework that the receiver does not have."""
        target = arrival_framework(owner.backend(), self._tensor_frameworks)
        return _rebuild_tensor, (target, owner.to_numpy(tensor), owner.on_gpu(tensor))

    def _reduce_unconverted(self, value: Any, owner: Adapter, check: CallOnLoad | None) -> Any:
        """Reduce a value that keeps its framework. `check` runs first in the receiver, and may raise."""
        framework = owner.backend()
        is_model = owner.is_model(value)
        if not self._enclosing_frameworks:
            self.framework_objects.append(value)
        self.needs_second_pass |= framework in self._converted_frameworks
        # `pickle` has no hook for leaving an object. So wrap it: the pickler meets it again, and then the marker.
        self._enclosing_frameworks.append(framework)
        self._is_in_model.append(is_model or self._is_in_model[-1])
        self._wrapped = value
        return _unwrap, (check, value, _EndMarker())


def _reduce_by_library(value: Any) -> Any:
    """Return the reduction that the adapter of the value's library gives, or None."""
    for library in registry.libraries_of(type(value)):
        reduction = library.reduce(value)
        if reduction is not NotImplemented:
            return reduction
    return None


# In the receiver


def identity(value: Any) -> Any:
    """Return the value. A reduction must call something, even to give what it has been handed."""
    return value


def _rebuild_tensor(framework: str, array: Array, on_gpu: bool) -> Any:
    return registry.adapter_for(framework).from_numpy(array, on_gpu)


def _unwrap(_check: None, value: Any, _end_marker: bool) -> Any:
    """Return a value that kept its framework, and add it to `arriving_models` if it is a model."""
    owner = registry.owner_of(type(value))
    if owner is not None and owner.is_model(value):
        arriving_models.get([]).append(value)
    return value


def _check_caller_stays_off_gpu(framework: str, sent_to_caller: bool) -> None:
    """Raise if this is the caller, and rebuilding one of this framework's models would take the GPU."""
    is_caller = sent_to_caller or keep_off_gpu.get()
    if is_caller and registry.adapter_for(framework).would_take_gpu() and cuda.may_have_gpu():
        raise TransferError(
            f"Rebuilding this {framework} model here would take the GPU. Return its weights, save it to a "
            "file, or keep it in a worker with `Worker.create`."
        )
