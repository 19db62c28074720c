"""Notices when a function trains its copy of the caller's model and does not return it, which loses the training."""

from collections.abc import Iterable
from typing import Any

from coexist import registry
from coexist.analysis import graph


class ModelCopies:
    """The models that came with a call, each with a fingerprint of its weights from before the call ran."""

    def __init__(self, models: Iterable[Any]) -> None:
        self._before = [(model, _fingerprint(model)) for model in models]

    def lost_training_warning(self, label: str, results: Iterable[Any]) -> str | None:
        """Return a warning if a model's weights have changed, and no result holds a model."""
        changed = [model for model, before in self._before if before is not None and _fingerprint(model) != before]
        if not changed or any(map(_holds_model, results)):
            return None
        return (
            f"{label} changed the weights of a {type(changed[0]).__name__} in its worker, which has only "
            "a copy: the caller's model is as it was. Return the model or its weights, or use `Worker.create`."
        )


def _fingerprint(model: Any) -> object:
    """Return a value that changes when the model's weights do, or None if no adapter can give one."""
    adapter = registry.owner_of(type(model))
    return adapter.fingerprint(model) if adapter else None


def _holds_model(result: Any) -> bool:
    """Return whether the result, or one of its parts, is a model."""
    for value in [result, *(part for _, _, part in graph.parts(result))]:
        adapter = registry.owner_of(type(value))
        if adapter and adapter.is_model(value):
            return True
    return False
