"""Pickles the few of NumPy's objects whose own pickles do not cross between versions 1 and 2."""

import sys
from typing import Any

import numpy as np

from coexist.adapter.versions import numbers

#: The first release that loads NumPy 2's pickles.
LOADS_NUMPY_2 = "1.26.1"


def conflict(python: str, theirs: str) -> str:
    """Return why values cannot cross to `python`, whose NumPy version is `theirs`, or an empty string if they can."""
    sides = sorted([(theirs, python), (np.__version__, sys.executable)], key=lambda side: numbers(side[0]))
    (older, older_python), (newer, newer_python) = sides
    if numbers(older) >= numbers(LOADS_NUMPY_2) or numbers(newer) < numbers("2"):
        return ""
    return (
        f"{older_python} has NumPy {older}, which cannot load values from the NumPy {newer} of {newer_python}. "
        f"Upgrade the first to {LOADS_NUMPY_2} or later, or use NumPy 1 in both."
    )


def reduce(value: Any) -> Any:
    """Return a reduction that loads in both versions, or None if the value needs none."""
    if value is np.bool_:
        return getattr, (np.dtype("?"), "type")
    cls = type(value)
    if isinstance(value, tuple) and str(cls.__module__).startswith("numpy.linalg"):
        return _rebuild_linalg_result, (cls.__name__, *value)
    if not str(cls.__module__).startswith("numpy.random."):
        return None
    if cls is np.random.Generator:
        return cls, (value.bit_generator,)
    if cls is np.random.RandomState:
        return cls, (value._bit_generator,), value.get_state(legacy=False)
    if isinstance(value, np.random.BitGenerator):
        seed = getattr(value, "seed_seq" if hasattr(value, "seed_seq") else "_seed_seq")  # Public from NumPy 1.25.
        if type(seed) in (np.random.SeedSequence, type(None)):
            return _rebuild_bit_generator, (cls, getattr(seed, "state", None), value.state)
    return None


# In the receiver


def _rebuild_linalg_result(name: str, *fields: Any) -> Any:
    module = vars(np.linalg).get("_linalg") or vars(np.linalg)["linalg"]  # NumPy 2 made it private.
    return getattr(module, name)(*fields)


def _rebuild_bit_generator(cls: Any, seed: dict[str, Any] | None, state: dict[str, Any]) -> Any:
    generator = cls(np.random.SeedSequence(**seed) if seed else None)
    generator.state = state
    return generator
