"""The few of NumPy's objects whose own pickles do not cross between versions 1 and 2."""

import sys
from typing import Any

import numpy as np

from coexist.adapter.versions import numbers

#: The first release that loads NumPy 2's pickles.
LOADS_NUMPY_2 = "1.26.1"


def conflict(python: str, theirs: str) -> str:
    """Why values cannot cross between this interpreter and one with that NumPy, or empty if they can."""
    sides = sorted([(theirs, python), (np.__version__, sys.executable)], key=lambda side: numbers(side[0]))
    (older, behind), (newer, ahead) = sides
    if numbers(older) >= numbers(LOADS_NUMPY_2) or numbers(newer) < numbers("2"):
        return ""
    return (
        f"{behind} has NumPy {older}, which cannot load values from the NumPy {newer} of {ahead}. "
        f"Upgrade the first to {LOADS_NUMPY_2} or later, or use NumPy 1 in both."
    )


def reduce(value: Any) -> Any:
    """A reduction that loads in both, or None."""
    if value is np.bool_:
        return getattr, (np.dtype("?"), "type")
    cls = type(value)
    if isinstance(value, tuple) and str(cls.__module__).startswith("numpy.linalg"):
        return _linalg_result, (cls.__name__, *value)
    if cls is np.recarray:
        return _records, (value.view((np.void, value.dtype), np.ndarray),)
    if not str(cls.__module__).startswith("numpy.random."):
        return None
    if cls is np.random.Generator:
        return cls, (value.bit_generator,)
    if cls is np.random.RandomState:
        return cls, (value._bit_generator,), value.get_state(legacy=False)
    if isinstance(value, np.random.BitGenerator):
        seed = getattr(value, "seed_seq" if hasattr(value, "seed_seq") else "_seed_seq")  # Public from NumPy 1.25.
        if type(seed) in (np.random.SeedSequence, type(None)):
            return _bit_generator, (cls, getattr(seed, "state", None), value.state)
    return None


def _linalg_result(name: str, *fields: Any) -> Any:
    return getattr(vars(np.linalg).get("_linalg") or vars(np.linalg)["linalg"], name)(*fields)


def _records(array: Any) -> Any:
    return array.view(np.recarray)


def _bit_generator(cls: Any, seed: dict[str, Any] | None, state: dict[str, Any]) -> Any:
    made = cls(seed and np.random.SeedSequence(**seed))
    made.state = state
    return made
