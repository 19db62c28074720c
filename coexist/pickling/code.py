"""Pickles the user's functions and classes: by value where importing them would do harm.

A function or class can refer to itself, so it is sent in two parts. The first makes an empty one, which `pickle`
memoises. The second is a list of *steps*: calls that fill it in as they are unpickled. `rebuild` has the functions that
both parts call.
"""

import dataclasses
import enum
import functools
import importlib
import itertools
import linecache
import marshal
import os
import pickle
import typing
import weakref
from collections.abc import Callable, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from coexist import registry
from coexist.analysis import origins, references
from coexist.analysis.bytecode import CodeFacts, facts_of
from coexist.base import log
from coexist.ipc.connection import Constant
from coexist.ipc.pool import Pool
from coexist.pickling import (
    arrays,
    class_hooks,
    classes,
    enums,
    generics,
    hints,
    identities,
    instances,
    namespaces,
    rebuild,
    registrations,
    subclasses,
    unnamed,
    values,
)
from coexist.pickling.bindings import BindingVersion, LazyValue
from coexist.pickling.guests import GuestFilter, LazyReduce, PackSeparately
from coexist.pickling.modules import ModuleReducer
from coexist.pickling.namespaces import Namespace
from coexist.pickling.trials import Trials
from coexist.pickling.values import CallOnLoad, Destination, ValuePickler

#: Reducers for the types that higher layers define, such as proxies.
Reducers = Mapping[type, Callable[[Any], Any]]

# Most of the functions in any pickle are the ones in these modules that rebuild its contents. They go by name at once.
_REBUILDERS = tuple(module.__name__ for module in (rebuild, namespaces, values, arrays, class_hooks, registrations))
_LRU_CACHE_WRAPPER = type(functools.cache(len))
_NUMPY_TYPES = (np.ndarray, np.generic)
_HEAP_TYPE_FLAG = 1 << 9  # Py_TPFLAGS_HEAPTYPE
# `dataclasses` compares these by identity.
_DATACLASS_SENTINELS = {id(getattr(dataclasses, name)): name for name in ("MISSING", "KW_ONLY", "_HAS_DEFAULT_FACTORY")}

#: Numbers the messages of this process, for their `BindingVersion`.
message_serials = itertools.count()
# A code object's facts live as long as it does. It cannot be the key itself: those from different files can be equal.
_pickled_code: weakref.WeakKeyDictionary[CodeFacts, Constant] = weakref.WeakKeyDictionary()


class CodePickler(ValuePickler):
    """Pickles one value, with the functions, classes and modules in it.

    Args:
        pool: Where large arrays are copied to.
        destination: The process that will unpickle it.
        reducers: For types that higher layers define.
        pack_separately: Packs a part that is to be sent lazily.
        version: That of the globals and class attributes in it. By default it is newer than any before.
    """

    def __init__(
        self,
        pool: Pool,
        destination: Destination,
        reducers: Reducers,
        pack_separately: PackSeparately,
        version: BindingVersion | None,
    ) -> None:
        super().__init__(pool, destination)
        self._reducers = reducers
        self._version = version or BindingVersion(next(message_serials), is_lazy=False)
        self._guests = GuestFilter(destination, self._attachments, self._version, pack_separately)
        self._modules = ModuleReducer(destination, self._attachments, self._version, self._guests)
        self._trials = Trials(self._guests, pack_separately)
        self._instances = instances.InstanceReducer(destination, self._trials)
        self._unnamed = unnamed.Finder(destination.frameworks)
        self._generics = generics.GenericsReducer()
        # For the types that have been met, whether all their instances go by their own pickles.
        self._is_ordinary: dict[type, bool] = {}
        # By the cell's `id`, which stays its own while it is held here.
        self._cells: dict[int, tuple[CellType, CallOnLoad]] = {}

    def reducer_override(self, value: Any) -> Any:
        """Return the value's reduction, or `NotImplemented` for the usual one. `pickle` calls this."""
        cls = type(value)
        if self._is_ordinary.get(cls):
            return self._instances.reduce(value)
        if cls is CallOnLoad:
            return value.reduction
        if cls is FunctionType and value.__module__ in _REBUILDERS:
            return NotImplemented

        if cls is FunctionType:
            return self._reduce_function(value)
        if issubclass(cls, type):
            return self._reduce_class(value)
        if issubclass(cls, ModuleType):
            return self._modules.reduce(value)
        if cls is LazyValue:
            return self._guests.reduce_lazy_value(value)
        if reducer := self._reducers.get(cls):
            return reducer(value)

        # Objects of the standard library whose usual pickles fail, or lose something.
        if cls is dataclasses.Field and self._guests.is_active:
            return self._guests.reduce_field(value)
        if cls is functools.cached_property:  # Python 3.11 puts a lock in it.
            return rebuild.cached_property, (value.func, value.attrname)
        if cls is weakref.WeakKeyDictionary or cls is weakref.WeakValueDictionary:  # As in `singledispatch`.
            return cls, (), None, None, iter(list(value.items()))
        if cls is object:  # A sentinel, which must be the same object in every message.
            return identities.permanent, (identities.permanent_token_of(value),)
        if cls in generics.TYPES and not self._can_import_generic(value):
            return self._generics.reduce(value, self._guests.filter_type) or super().reducer_override(value)
        if cls is typing.ForwardRef:
            return hints.reduce_forward_ref(value)
        if id(value) in _DATACLASS_SENTINELS:
            return getattr, (dataclasses, _DATACLASS_SENTINELS[id(value)])
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
            return self._reduce_decorated(value)
        if cls is weakref.ref:
            return self._instances.reduce_weak_reference(value)
        if isinstance(cls, enum.EnumType) and self.destination.needs_by_value(cls.__module__):
            return enums.reduce_member(value)
        return self._reduce_instance(value)

    def _reduce_instance(self, value: Any) -> Any:
        """Reduce an object as its adapter says, or else by its own pickle, with what that would lose."""
        reduction = super().reducer_override(value)
        if reduction is NotImplemented and issubclass(type(value), _NUMPY_TYPES):
            reduction = subclasses.reduce_numpy(value)
        if reduction is NotImplemented and type(value) not in self._is_ordinary:
            self._is_ordinary[type(value)] = not _may_vary(type(value))
        return self._instances.reduce(value) if reduction is NotImplemented else reduction

    def _reduce_by_reference(self, value: Any) -> Any:
        """Return a reduction that does not copy the function or class, or None if it must go by value."""
        if not self.destination.needs_by_value(value.__module__):
            path = references.import_path(value) or _path_in_lazy_module(value)
            if path and path.decorators:
                return rebuild.imported, tuple(path)
            if path:
                return NotImplemented  # `pickle` itself finds it by name.
        is_returning = self.destination.is_caller and identities.came_in_call(value)
        if is_returning and (isinstance(value, type) or identities.is_top_level(value)):
            return rebuild.original, (identities.token_of(value), value.__qualname__)
        return None

    def _can_import_generic(self, value: Any) -> bool:
        """Return whether the receiver can import this type alias or type parameter by its name."""
        module = origins.loaded(value.__module__) if hasattr(value, "__name__") else None
        if module is None or origins.namespace(module).get(value.__name__) is not value:
            return False
        return not self.destination.needs_by_value(value.__module__)

    def _reduce_decorated(self, wrapper: Any) -> Any:
        """Reduce a callable object that a decorator made from a function."""
        path = references.import_path(wrapper)
        if path and not self.destination.needs_by_value(path.module):
            return rebuild.imported, tuple(path)
        if type(wrapper) is _LRU_CACHE_WRAPPER:
            return rebuild.lru_cached, (identities.token_of(wrapper), wrapper.__wrapped__, wrapper.cache_parameters())
        return self._reduce_instance(wrapper)

    def _reduce_class(self, cls: type) -> Any:
        is_written_in_c = not cls.__flags__ & _HEAP_TYPE_FLAG or cls.__module__ == "builtins"
        if is_written_in_c:
            return super().reducer_override(cls)
        by_reference = self._reduce_by_reference(cls)
        if by_reference is not None:
            return by_reference
        if self._trials.is_owner(cls):
            return object, ()
        make, arguments, steps = classes.disassemble(cls, self._guests, self._version)
        steps += self._modules.registration_steps(cls)
        steps += registrations.steps(cls, self.destination, self._trials)
        return rebuild.with_steps(make, arguments, steps)

    def _reduce_function(self, function: FunctionType) -> Any:
        by_reference = self._reduce_by_reference(function)
        if by_reference is not None:
            return by_reference

        code = function.__code__
        closure = references.closure(function)
        steps = [CallOnLoad(rebuild.fill_function, function, self._attributes_of(function), closure)]
        # Where its globals are. The receiver imports a library's module, and is sent those of the user's.
        scope: Any = references.module_of(function)
        has_lazy_globals = False
        if not references.is_from_library(function):
            scope = self._modules.namespace_for(function.__globals__, scope)
            bindings = self._modules.globals_of(function)
            has_lazy_globals = any(type(value) in (LazyReduce, LazyValue) for value in bindings.values())
            steps.append(CallOnLoad(Namespace.bind, scope, bindings, self._version, facts_of(code).augmented))
            steps += self._modules.local_module_steps(function, closure)
            steps += self._modules.registration_steps(function)
            steps += self._unnamed_definitions(function)

        # A closure is a snapshot of its variables, so it has no token, and each message makes a new one.
        is_closure = any(name != "__class__" for name in code.co_freevars)
        token = None if is_closure else identities.token_of(function)
        cells = tuple(self._empty_cell_for(cell) for cell in function.__closure__ or ())
        arguments = (token, self.attach(_pickle_code(code)), scope, cells, has_lazy_globals)
        return rebuild.with_steps(rebuild.function_skeleton, arguments, steps)

    def _unnamed_definitions(self, function: FunctionType) -> list[Any]:
        """Return the classes and functions that this one may use without naming them, if they can be sent."""
        if self.destination.may_be_caller or self._trials.is_running():
            return []
        found = self._unnamed.used_by(function)
        return [each for each in found if not self._guests.is_imported_by(each) and self._trials.can_pack(each, None)]

    def _attributes_of(self, function: FunctionType) -> dict[str, Any]:
        attributes = {
            "__name__": function.__name__,
            "__qualname__": function.__qualname__,
            "__module__": function.__module__,
            "__doc__": function.__doc__,
            "__defaults__": function.__defaults__,
            "__kwdefaults__": function.__kwdefaults__,
            **hints.as_attribute(self._guests.annotations_of(function)),
            "__dict__": dict(function.__dict__),
        }
        if parameters := getattr(function, "__type_params__", None):
            attributes["__type_params__"] = parameters
        return attributes

    def _empty_cell_for(self, cell: CellType) -> CallOnLoad:
        """Return what unpickles as the cell's copy: the same each time, so that closures go on sharing a variable."""
        _, copy = self._cells.setdefault(id(cell), (cell, CallOnLoad(rebuild.new_cell)))
        return copy


def _may_vary(cls: type) -> bool:
    """Return whether some instances of the class may need a special reduction, though another has needed none."""
    if registry.owner_of(cls) or any(instances.has_library_hook(cls, name) for name in ("reduce", "stays_in_caller")):
        return True
    # One callable may be a decorated function, and one file a standard stream.
    is_callable_or_file = any("__call__" in vars(base) or "flush" in vars(base) for base in cls.__mro__)
    return is_callable_or_file or cls in generics.TYPES or issubclass(cls, np.ndarray)


def _path_in_lazy_module(value: Any) -> references.ImportPath | None:
    """Return the path of a library's function or class whose module, such as `numpy.rec`, has not been imported."""
    if not origins.loaded(value.__module__) and origins.loaded(value.__module__.partition(".")[0]):
        with log.ignoring(f"importing {value.__module__}", ImportError):
            importlib.import_module(value.__module__)
            return references.import_path(value)
    return None


def _pickle_code(code: CodeType) -> Constant:
    """Return the code object's pickle. It is the same constant each time, so each peer is sent it only once."""
    facts = facts_of(code)
    constant = _pickled_code.get(facts)
    if constant is None:
        # A notebook cell's source is in no file, yet tracebacks, AutoGraph and TorchScript read it.
        source = [] if os.path.isfile(code.co_filename) else linecache.getlines(code.co_filename)
        # `marshal` keeps the file name, which cloudpickle replaces.
        data = pickle.dumps(CallOnLoad(rebuild.code_object, marshal.dumps(code), source))
        constant = _pickled_code.setdefault(facts, Constant(data))  # Another thread may have been first.
    return constant
