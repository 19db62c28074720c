"""Stores the measured sizes of CUDA contexts, for each model of GPU, driver and set of frameworks.

They are kept in a file of the user's. It can be deleted at any time, and they are then measured again.
"""

import json
import os
from collections.abc import Iterable

from coexist.base import log
from coexist.base.log import logger
from coexist.broker import user_state
from coexist.config.units import MiB, format_size

VERSION = 1
#: No context is as large as this, so a larger figure is a wrong one.
LARGEST = 4096 * MiB

#: Pairs of a key and bytes. The key is frameworks joined by "+", or empty for the bare context.
ContextSizes = tuple[tuple[str, int], ...]
# As in the file: bytes by model, and then by key.
_Models = dict[str, dict[str, int]]

# The contents of each file that could not be written, by its path.
_unsaved: dict[str, _Models] = {}


def path() -> str:
    """Return the path of the file."""
    return user_state.path_of("contexts.json")


def load_all() -> dict[str, ContextSizes]:
    """Return what has been measured, by model."""
    return {model: tuple(sorted(sizes.items())) for model, sizes in _read().items()}


def load(model: str) -> ContextSizes:
    """Return what has been measured for one model."""
    return load_all().get(model, ())


def bare(sizes: ContextSizes) -> int:
    """Return the size of a context in which nothing has run, or 0 if that has not been measured."""
    return dict(sizes).get("", 0)


def record(model: str, frameworks: Iterable[str], size: int) -> None:
    """Store a measurement, if it is the largest so far for these frameworks."""
    models = _read()
    key = "+".join(sorted(frameworks))
    if not models.get(model, {}).get(key, 0) < size <= LARGEST:
        return
    logger.debug("Measured a context of %s with %s on %s.", format_size(size), key or "no framework", model)
    models.setdefault(model, {})[key] = size
    with log.ignoring("saving the measured contexts", OSError):
        user_state.write(path(), {"version": VERSION, "models": models})
        return
    _unsaved[path()] = models


def _read() -> _Models:
    if path() in _unsaved:
        return _unsaved[path()]
    if not os.path.exists(path()):
        return {}
    with log.ignoring("reading the measured contexts", *user_state.DAMAGE), open(path(), "rb") as file:
        return {
            model: {key: size for key, size in sizes.items() if type(size) is int and 0 < size <= LARGEST}
            for model, sizes in json.load(file)["models"].items()
        }
    return {}
