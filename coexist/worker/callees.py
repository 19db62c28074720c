"""Finds the user's function inside a call, which one of coexist's own functions may wrap."""

import functools
import operator
import types
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from coexist.worker import objects, pool_jobs, stages


class Callee(NamedTuple):
    """The user's part of a call."""

    function: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    #: Whether it builds something that lives on in the worker, and so may keep what it is given.
    is_builder: bool = False
    #: Whether it is a pipeline's source or stage.
    is_stage: bool = False


def callee_of(function: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> Callee:
    """Return the user's function and arguments. This works in the caller too, and uses no proxy."""
    kwargs = kwargs or {}
    while type(function) is functools.partial:
        function, args, kwargs = function.func, (*function.args, *args), {**function.keywords, **kwargs}
    if function is objects.create:
        return callee_of(args[1], args[2:], kwargs)._replace(is_builder=True)
    if function is objects.run_setup:
        return callee_of(args[-1])._replace(is_builder=True)
    if function is pool_jobs.initialize:
        return callee_of(args[2] or args[1] or tuple, args[3:])
    if function is pool_jobs.map_chunk or function is pool_jobs.starmap_chunk:
        return callee_of(args[0])
    if function is pool_jobs.run_pickled:
        return callee_of(args[1])
    if function is objects.apply or function is objects.apply_for_copy:
        cls, _, path, action = args[:4]
        return Callee(_Member(cls, path, action), args[4:], kwargs)
    if function is stages.run_source or function is stages.run_stage:
        return callee_of(args[0])._replace(is_builder=stages.class_in(args[0]) is not None, is_stage=True)
    return Callee(function, args, kwargs)


class _Member(NamedTuple):
    """What a proxy was asked to do: `action`, on the attribute at `path` of an instance of `cls`, if that is known."""

    cls: type | None
    path: tuple[str, ...]
    action: Any


def code_of(function: Any) -> Any:
    """Return a callee's function itself or, for a proxy, the unbound method that is called, if that is known."""
    if type(function) is not _Member:
        return function
    if function.cls is None or function.action is not operator.call or len(function.path) > 1:
        return None
    name = function.path[0] if function.path else "__call__"
    return next((vars(base)[name] for base in function.cls.__mro__ if name in vars(base)), None)


def identify(function: Any) -> str:
    """Return a text that is the same for a function in every process, and differs where the code does."""
    if type(function) is _Member:
        return f"{identify(function.cls)} {function.path} {identify(function.action)}"
    if isinstance(function, types.MethodType):
        return identify(function.__func__)
    if isinstance(function, types.FunctionType):
        # All the functions that one decorator has wrapped share its code.
        wrapped = vars(function).get("__wrapped__")
        inner = _identify_code(wrapped.__code__) if isinstance(wrapped, types.FunctionType) else ""
        return _identify_code(function.__code__) + inner
    named = function if isinstance(function, type | types.BuiltinFunctionType) else type(function)
    return f"{named.__module__}.{named.__qualname__}"


def _identify_code(code: types.CodeType) -> str:
    # The line table has the columns, which tell apart two lambdas on one line.
    digest = zlib.crc32(code.co_code + code.co_linetable)
    return f"{code.co_filename}:{code.co_firstlineno} {code.co_qualname} {digest}"
