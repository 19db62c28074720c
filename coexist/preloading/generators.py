"""Watches, in a preloader, what an import does with the global random generators, which each worker seeds anew."""

import random
import secrets

import numpy as np

from coexist import registry
from coexist.adapter import Adapter


class GeneratorWatch:
    """Build it just before the import."""

    def __init__(self) -> None:
        # `random` now has 623 words to go before it renews its table. Libraries draw a few, for ids.
        random.seed()
        random.getrandbits(32)
        self._python = random.getstate()[1]
        self._numpy = _numpy_state()
        self._next_seeds = {each: _next_seed(each) for each in registry.imported_frameworks()}

    def words_drawn(self) -> int:
        """Return how many 32-bit words the import has drawn from `random`, if it has no problem."""
        position: int = random.getstate()[1][-1]
        return position - int(self._python[-1])

    def problem(self) -> str:
        """Return why workers cannot share the import, or ""."""
        used = [adapter.name for adapter, seed in self._next_seeds.items() if adapter.draw_seed() != seed]
        if random.getstate()[1][:-1] != self._python[:-1]:
            used.append("Python")
        if _numpy_state() != self._numpy:
            used.append("numpy")
        return f"seeds or draws from the global random generator of {used[0]}" if used else ""


def _numpy_state() -> object:
    _, table, *rest = np.random.get_state(legacy=True)
    return np.asarray(table).tobytes(), rest


def _next_seed(adapter: Adapter) -> int | None:
    """Return what `draw_seed` will give next, unless the generator is used meanwhile."""
    if adapter.draw_seed() is None:  # Seeding it would seed the workers of a script that has not.
        return None
    adapter.seed(seed := secrets.randbits(32))
    expected = adapter.draw_seed()
    adapter.seed(seed)
    return expected
