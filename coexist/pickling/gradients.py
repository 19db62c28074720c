"""Warns when a tensor that needs a gradient leaves its graph behind. `worker.lost_writes` does so for results."""

from typing import Any

from coexist.adapter import Adapter
from coexist.base import isolation


def warn_if_cut(tensor: Any, owner: Adapter, route: str) -> None:
    """Warn if the tensor needs a gradient. `route` completes the sentence "A tensor ... is ..."."""
    if owner.needs_gradient(tensor):
        isolation.warn(
            f"gradient {route}",
            f"A {owner.backend()} tensor that needs a gradient is {route}, which cuts it off from its graph: no "
            "gradient will flow back through it. Keep the loss and the backward pass in one function and one "
            "framework, or pass the gradient back as a value. If none is needed, detach the tensor first.",
        )
