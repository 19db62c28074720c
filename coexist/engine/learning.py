"""Learns what a function needs of a GPU from its calls, for `memory="auto"` and `Task.peak`."""

import dataclasses
import functools
import hashlib
import math
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from coexist.base import log
from coexist.broker import peaks
from coexist.config.options import Options
from coexist.config.units import Auto, format_size
from coexist.engine.calls import Usage

#: How often one call is run again.
MOST_RETRIES = 3
# A call that has outgrown a cap has needed more than that. If its measurement says less, this many times the cap is
# recorded in its place, or every later call would run twice.
_UNSEEN_GROWTH = 1.5
# A pool hands out its last block whole, and a library may take all the workspace that there is. So a figure above this
# part of a learned cap shows only that the cap was enough. To store it would raise the budget at every call.
_FULL_PART = 0.95
_MOST_WRAPPERS = 16

# By key, the peaks of this program's calls that had no learned budget. They are not stored, since they are less exact.
_seen: dict[str, int] = {}


def key_of(function: Any, options: Options) -> str:
    """Return what the function's peaks are stored under. That changes with its own code, its `setup` and its name."""
    return _key("function", options.name, *_identity(function), *_identity(options.setup))


def key_of_command(command: list[str], options: Options) -> str:
    """Return what a command's peaks are stored under: its folder, and its name or else all its words."""
    return _key("command", _real_path(os.curdir), options.name or command)


def with_key(options: Options, key: str) -> Options:
    """Return the options, with the key and its peaks in the budget if that is learned."""
    if not isinstance(options.memory, Auto):
        return options
    return dataclasses.replace(options, memory=Auto(key=key, peaks=peaks.load(key)))


def peak_of(key: str) -> int | None:
    """Return the largest peak that is known, on any model of GPU."""
    return max([*peaks.load(key).values(), *([_seen[key]] if key in _seen else [])], default=None)


def note(key: str, usage: Usage) -> None:
    """Keep the peak of a call that had no learned budget, for `peak_of`."""
    if usage.peaks and not usage.ran_out:
        _seen[key] = max(_seen.pop(key, 0), *usage.peaks.values())
        for oldest in list(_seen)[: -peaks.MOST_KEYS]:
            _seen.pop(oldest, None)


def learn(auto: Auto, usage: Usage, name: str) -> None:
    """Store the peak of a call that has not run out of memory. One that failed may have stopped short of its peak."""
    if not usage.cap or usage.ran_out:
        return
    if usage.has_returned and not usage.peaks:
        log.warn(
            f"The peak of {name} cannot be measured here, so each call takes all that is free on a GPU. It needs the "
            "driver cap, or NVML's figures for each process: see `coexist doctor`. Or give `memory` a size."
        )
    known = peaks.load(auto.key)
    measured = {}
    for card, size in usage.peaks.items():
        if auto.outgrown:
            is_blind = size <= auto.outgrown / 2
            size = min(usage.cap, int(auto.outgrown * _UNSEEN_GROWTH)) if is_blind else max(size, auto.outgrown)
        elif card in known and size > _FULL_PART * usage.cap:
            continue
        if usage.has_returned or card in known:
            measured[card] = size
    peaks.record(auto.key, measured)


def enlarged(auto: Auto, cap: int) -> Auto:
    """Return the budget for a call that has run out of memory under this cap: twice that, and next the most."""
    return dataclasses.replace(auto, outgrown=cap, wanted=math.inf if auto.outgrown else 2 * cap)


def give_up(auto: Auto, name: str, error: BaseException | None, why: str) -> None:
    """Have a call that has outgrown its budget, and cannot be run again, measured anew the next time."""
    peaks.forget(auto.key)
    text = f"With memory='auto' it is not run again, since {why}. Its next call is measured anew."
    if error is not None:
        error.add_note(text)
    elif auto.peaks:
        log.warn(f"{name} has caught an out-of-memory error, which its learned budget may have caused. {text}")


def describe_retry(name: str, cap: int) -> str:
    """Return the note for a call that is run again."""
    return f"{name} has outgrown its budget of {format_size(cap)}, and is run again with more. Its side effects repeat."


def _key(kind: str, *parts: object) -> str:
    """Return a digest, since a command's words may be long, or secret."""
    return f"{kind} {hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]}"


def _identity(function: Any) -> Iterator[object]:
    """Yield the names and the code of a callable, and of all that it wraps, in a form that is the same in every run."""
    layers = [] if function is None else [function]
    for layer in layers:  # The list grows.
        if len(layers) > _MOST_WRAPPERS:
            return
        if isinstance(layer, functools.partial):
            layers += [layer.func, *(each for each in layer.args if isinstance(each, types.FunctionType))]
        elif isinstance(layer, types.MethodType):
            layers += [layer.__func__, type(layer.__self__)]
        elif isinstance(layer, types.FunctionType):
            yield _file_of(layer.__module__), layer.__qualname__, _code_identity(layer.__code__)
            layers += [vars(layer)["__wrapped__"]] if "__wrapped__" in vars(layer) else []
        else:
            named = layer if isinstance(layer, type | types.BuiltinFunctionType) else type(layer)
            yield _file_of(named.__module__), named.__qualname__


def _file_of(module: str) -> str:
    """Return the module's file. A notebook has none, and its folder tells it from most others."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if isinstance(file, str):
        return _real_path(file)
    return _real_path(os.curdir) if module == "__main__" else str(module)


def _real_path(path: str) -> str:
    with log.ignoring("finding the working folder", OSError):
        return os.path.realpath(path)
    return path


def _code_identity(value: Any) -> object:
    """Describe code or one of its constants, without its line numbers."""
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_names, list(map(_code_identity, value.co_consts))
    if isinstance(value, frozenset):  # Its order differs between runs.
        return sorted(map(ascii, value))
    return hex(value) if type(value) is int else value  # A long one has no decimal form.
