"""The caller's part in preloading: what it tells a fork server of a worker's imports, and what it hears back."""

import logging
import os
import sys
import time
import zlib
from collections.abc import Iterable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from coexist import registry
from coexist.analysis import detection, origins, program, references
from coexist.base.log import logger
from coexist.protocol.imports import Imports, Surroundings
from coexist.state.python_state import plain_text
from coexist.state.settings import Settings

# With one of these, a function may set what its imports will read.
_SETTERS = frozenset({"environ", "environb", "putenv", "unsetenv", "chdir"})
_MAX_REMEMBERED = 256
# These cost a worker little or nothing.
_IN_EVERY_WORKER = sys.stdlib_module_names | {"coexist", "numpy"}

#: The modules that the script has given to `preload`, in order.
named: dict[str, None] = {}
_warned: set[str] = set()
_predictions: dict[tuple[str, tuple[str, ...]], tuple[str, ...]] = {}


class Function(NamedTuple):
    """What a fork server is told of the function that a process is started for."""

    identity: str = ""
    #: The libraries' modules that its code refers to.
    modules: tuple[str, ...] = ()


def describe(identity: str, function: Any, setup: Any, frameworks: tuple[str, ...]) -> Function:
    """Describe the user's function, which has this identity, for a worker with this `setup` and these frameworks."""
    key = (identity, frameworks)
    if (modules := _predictions.get(key)) is None:
        if len(_predictions) >= _MAX_REMEMBERED:
            _predictions.clear()
        modules = _predictions[key] = _predict(function, setup, frameworks)
    return Function(identity, modules)


def imports_for(
    function: Function, frameworks: Sequence[str], settings: Settings, assigned: Iterable[str], startup_seconds: float
) -> Imports:
    """Return the `Imports` of a worker with these frameworks and settings. `assigned` is as in that."""
    python = settings["python"]
    environment = {plain_text(name): plain_text(value) for name, value in settings["environment"].items()}
    path, argv = ([*map(plain_text, python[name])] for name in ("path", "argv"))
    surroundings = Surroundings(environment, python["folder"], path, argv, bool(logging.root.handlers), _terminals())
    assigned = frozenset(assigned)
    # An import may depend on a framework's settings, so what has been learned holds only for the same ones.
    circumstances = [sorted(assigned), *(settings.get(name) for name in registry.adapters())]
    identity = function.identity and f"{function.identity} {zlib.crc32(ascii(circumstances).encode())}"
    own = tuple(plain_text(name) for name in list(named) if origins.frameworks_of(name) <= set(frameworks))
    return Imports(surroundings, own, identity, function.modules, assigned, time.monotonic() + startup_seconds / 2)


def warnings_for(left_out: Iterable[tuple[str, str, bool]]) -> list[str]:
    """Log the modules that a fork server has left out. Return a warning for each that `preload` named, only once."""
    warnings = []
    for module, reason, is_notable in left_out:
        logger.debug("Not preloading %s, because it %s.", module, reason)
        if is_notable and module in named and module not in _warned:
            _warned.add(module)
            warnings.append(
                f"`preload` leaves out {module}, because it {reason}. A worker that needs it imports it itself."
            )
    return warnings


def _terminals() -> tuple[int, ...]:
    streams = {1: (sys.stdout, sys.__stdout__), 2: (sys.stderr, sys.__stderr__)}
    return tuple(fd for fd, (stream, original) in streams.items() if stream is original and os.isatty(fd))


def _predict(function: Any, setup: Any, frameworks: tuple[str, ...]) -> tuple[str, ...]:
    if not _SETTERS.isdisjoint(program.names_in(function) | program.names_in(setup)):
        return ()
    names: dict[str, None] = {}
    for each in detection.instances((ModuleType, type, FunctionType), setup, function):
        name = references.module_name(each) if references.is_module(each) else each.__module__
        is_standard = str(name).partition(".")[0] in _IN_EVERY_WORKER
        if origins.loaded(name) and origins.is_library(name) and not is_standard:
            names[plain_text(name)] = None
    return tuple(name for name in names if origins.frameworks_of(name) <= set(frameworks))
