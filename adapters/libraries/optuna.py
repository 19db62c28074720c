"""Optuna: a trial stays with its study."""

from typing import Any

from coexist.adapter import LibraryAdapter


class Optuna(LibraryAdapter):
    """Keeps a running trial in the caller. A copy would draw from a copy of the sampler, and report to nobody."""

    def stays_in_caller(self, value: Any) -> bool:
        from optuna.trial import FixedTrial, Trial

        # A `Study` is copied, so that a worker which calls its `optimize` runs the objective itself.
        return isinstance(value, Trial | FixedTrial)
