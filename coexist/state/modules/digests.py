"""Computes a checksum of a value, which is the same for an equal value in another process.

It is that of a pickle which nobody loads. So code counts by its name, and what cannot be pickled by its type.
"""

import copyreg
import itertools
import pickle
import zlib
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from coexist import registry
from coexist.adapter import Adapter, Array
from coexist.analysis import graph, origins, references
from coexist.state.modules import records

_SAMPLE_SIZE = 512
_MAX_UNSAMPLED_ELEMENTS = 1 << 14
_GENERATOR_MODULES = ("random", "numpy.random")


class Digest(pickle.Pickler):
    """The checksum of one value, with what was met on the way.

    Args:
        value: What to look at.
        is_exact: Whether to read all of a large array or container, and not only a sample.
        is_by_value: Whether a module's functions and classes are sent by value. If so, their contents count too.
    """

    def __init__(self, value: Any, is_exact: bool, is_by_value: Callable[[object], bool] = lambda _: False) -> None:
        self._checksum = _Checksum()
        super().__init__(self._checksum, protocol=5)
        self._root = value
        self._is_exact = is_exact
        self._is_by_value = is_by_value
        self._has_met_model = False
        #: The user's functions, classes and modules in the value.
        self.code: list[Any] = []
        self.is_opaque = False
        self.has_tensors = False
        try:
            self.dump(self._sample_of_container(value))
        except Exception:
            self.is_opaque = True
        self.clear_memo()
        self._root = None
        self.value = self._checksum.value
        #: About how many bytes the value has.
        self.size = self._checksum.size

    def reducer_override(self, value: Any) -> Any:
        """Return a reduction that stands for the value. `pickle` calls this."""
        if value is tuple:
            return NotImplemented
        try:
            summary = self._summary(value)
            if summary is None:
                cls: Any = type(value)
                reducer = copyreg.dispatch_table.get(cls)
                reduction: Any = reducer(value) if reducer else cls.__reduce_ex__(value, 4)
                if not isinstance(reduction, str):
                    function, arguments, *rest = reduction
                    return tuple, (function, arguments), *rest[:3]
                summary = reduction
        except Exception:
            self.is_opaque = True
            summary = records.type_name(value)
        return tuple, (), summary  # As state, it may refer back to the value.

    def _summary(self, value: Any) -> Any:
        """Return what counts in place of the value's own reduction, or None."""
        cls = type(value)
        if cls is FunctionType or issubclass(cls, type) or references.is_module(value):
            return self._summary_of_code(value)
        if cls is BuiltinFunctionType:
            return value.__qualname__, value.__self__
        if issubclass(cls, np.ndarray) and not value.dtype.hasobject:
            return cls, self._summary_of_array(np.asarray(value))
        if callable(value) and "__wrapped__" in records.attributes(value):  # The rest is a cache, as in `jax.jit`.
            return cls, value.__wrapped__
        if cls in references.WRAPPERS:
            return cls, [part for _, _, part in references.contents(value)]
        if is_generator(value) or str(cls.__module__).startswith("coexist."):
            raise TypeError("Each process has its own.")
        if value is self._root and (name := _name_in_library(value)):
            return cls, name
        owner = registry.owner_of(cls)
        return owner and self._summary_in_framework(value, owner)

    def _summary_of_code(self, value: Any) -> Any:
        if references.is_module(value):
            module = name = references.module_name(value)
        else:
            module = value.__module__ if isinstance(value, type) else value.__globals__.get("__name__")
            name = f"{module}.{value.__qualname__}"
        if origins.is_library(module):
            is_wrapper = type(value) is FunctionType and value.__closure__
            return (name, _wrapped_by(value)) if is_wrapper else name

        self.code.append(value)
        is_by_value = self._is_by_value(module)
        if type(value) is FunctionType:
            used = references.used_globals(value) if is_by_value else None
            code = id(value.__code__) if is_by_value else value.__code__.co_code
            return name, code, references.closure(value), references.defaults(value), used
        if isinstance(value, type) and is_by_value:
            return name, value.__bases__, [each for each in vars(value).items() if each[0][:2] not in ("__", "_a")]
        return name

    def _summary_in_framework(self, value: Any, owner: Adapter) -> Any:
        if owner.is_tensor(value):
            self.has_tensors = True
            is_left_to_model = self._has_met_model and owner.on_gpu(value)
            return type(value), None if is_left_to_model else self._summary_of_array(owner.to_numpy(value))
        if not owner.is_model(value):
            return None
        is_outermost = not self._has_met_model
        self.has_tensors = self._has_met_model = True
        cls: Any = type(value)
        is_pickled_plainly = cls.__reduce__ is object.__reduce__ and owner.reduce(value, True) is NotImplemented
        return cls, is_outermost and owner.fingerprint(value), vars(value) if is_pickled_plainly else None

    def _summary_of_array(self, array: Array) -> Any:
        self._checksum.size += array.nbytes
        elements: Any = array
        if not self._is_exact and array.size > _MAX_UNSAMPLED_ELEMENTS:
            elements = array.flat[np.linspace(0, array.size - 1, _SAMPLE_SIZE, dtype=np.intp)]
        if array.dtype.hasobject:
            return elements.tolist()
        return str(array.dtype), array.shape, zlib.crc32(np.ascontiguousarray(elements).reshape(-1).view(np.uint8).data)

    def _sample_of_container(self, value: Any) -> Any:
        if type(value) not in (dict, list, tuple, set, frozenset):
            return value
        if isinstance(value, set | frozenset) and graph.ATOMS.issuperset(map(type, itertools.islice(value, 8))):
            is_read = self._is_exact or len(value) <= _MAX_UNSAMPLED_ELEMENTS
            self._checksum.size += 8 * len(value)
            return sorted(map(repr, value)) if is_read else len(value)  # Each process has another order.
        if self._is_exact or len(value) <= 4 * _SAMPLE_SIZE or isinstance(value, set | frozenset):
            return value
        self._checksum.size += 32 * len(value)
        if isinstance(value, dict):
            ends = (value.items(), reversed(value.items()))
            return len(value), [list(itertools.islice(each, _SAMPLE_SIZE // 2)) for each in ends]
        return len(value), value[:: len(value) // _SAMPLE_SIZE], value[-1]


class _Checksum:
    """A file that keeps only the checksum and the size of what is written to it."""

    def __init__(self) -> None:
        self.value = 0
        self.size = 0

    def write(self, data: bytes) -> None:
        self.value = zlib.crc32(data, self.value)
        self.size += len(data)


def is_generator(value: Any) -> bool:
    """Return whether this is a random generator. A copy of the caller's would give every worker the same numbers."""
    cls = type(value)
    return str(cls.__module__).startswith(_GENERATOR_MODULES) or bool(
        registry.owner_of(cls) and "Generator" in str(cls)
    )


def _name_in_library(value: Any) -> str | None:
    """Return the name of an object that a library's package exports, as loguru does its `logger`."""
    package = origins.loaded(str(type(value).__module__).partition(".")[0])
    if package is None or registry.owner_of(type(value)) or not origins.is_library(package.__name__):
        return None
    return next((name for name, member in list(origins.namespace(package).items()) if member is value), None)


def _wrapped_by(wrapper: FunctionType) -> list[Any]:
    """Return the user's functions in a library's closure, with the table of a `functools.singledispatch`."""
    variables = references.closure(wrapper).values()
    functions = [each for each in variables if type(each) is FunctionType and not references.is_from_library(each)]
    return [functions, dict(wrapper.__dict__["registry"]) if is_dispatcher(wrapper) else None]


def is_dispatcher(value: Any) -> bool:
    """Return whether `functools.singledispatch` made this function."""
    return type(value) is FunctionType and value.__code__.co_qualname == "singledispatch.<locals>.wrapper"
