"""The Ray actor that a program's task calls share on one node, so that they share its fork servers too."""

from typing import Any

from coexist.engine.ray.node.actor import NodeActor


class TaskActor:
    """Holds a `NodeActor` for each call, as a plain object. It has no GPU itself: each call's caller holds a share."""

    def __init__(self) -> None:
        self._calls: dict[int, NodeActor] = {}

    def open(self, number: int, *arguments: Any) -> None:
        """Make the `NodeActor` for a call."""
        self._calls[number] = NodeActor(*arguments)

    def forward(self, number: int, method: str, *arguments: Any) -> Any:
        """Call a method of that `NodeActor`."""
        return getattr(self._calls[number], method)(*arguments)

    def drop(self, number: int) -> None:
        """End what is left of a call."""
        if actor := self._calls.pop(number, None):
            actor.close()
