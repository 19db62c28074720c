"""The caller's handles on the actors that its task calls share. Each lasts until the program ends, or is lost."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import ray

from coexist.base import lifecycle, locks
from coexist.base.lifecycle import Phase
from coexist.engine.ray import connection
from coexist.engine.ray.actors import THREADS_PER_WORKER, ActorHandle
from coexist.engine.ray.node.task_actor import TaskActor

# Ray starts all of an actor's threads at once. A node that runs more calls than this gets a further actor.
_CALLS_PER_ACTOR = 32

_RemoteTaskActor = ray.remote(
    num_cpus=0, max_restarts=0, max_task_retries=0, max_concurrency=THREADS_PER_WORKER * _CALLS_PER_ACTOR
)(TaskActor)


class _Shared:
    """One actor, and the numbers of the calls that it holds."""

    def __init__(self, node_id: str) -> None:
        self.node_id = node_id
        self.connection = connection.identity()
        self.actor = _RemoteTaskActor.options(label_selector=connection.label_selector([node_id])).remote()
        self.calls: set[int] = set()


_lock = locks.rlock()
_actors: list[_Shared] = []
_numbers = itertools.count()


class SharedActorHandle(ActorHandle):
    """Calls one task call's `NodeActor` inside a shared actor. Closing it leaves the other calls alone."""

    def __init__(self, node_ids: Sequence[str], on_close: Callable[[], None]) -> None:
        """Join an actor on the node that has the fewest of this program's calls. The first call must be `open`."""
        with _lock:
            self._shared = _choose(node_ids)
            self._number = next(_numbers)
            self._shared.calls.add(self._number)
        self.node_id = self._shared.node_id
        super().__init__(self._shared.actor, on_close)

    def submit(self, method: str, *arguments: Any, returns: int = 1) -> Any:
        if method == "open":
            return super().submit(method, self._number, *arguments)
        return super().submit("forward", self._number, method, *arguments, returns=returns)

    def retire(self) -> None:
        """Give no more calls to an actor that does not answer."""
        with _lock:
            if self._shared in _actors:
                _actors.remove(self._shared)

    def _end(self) -> None:
        self._shared.calls.discard(self._number)
        self._actor.drop.remote(self._number)


def close_all() -> None:
    """End the actors, and so their fork servers."""
    with _lock:
        while _actors:
            shared = _actors.pop()
            if shared.connection == connection.identity():
                ray.kill(shared.actor)


def _choose(node_ids: Sequence[str]) -> _Shared:
    _actors[:] = [shared for shared in _actors if shared.connection == connection.identity()]

    def load(node_id: str) -> tuple[int, bool]:
        there = [shared for shared in _actors if shared.node_id == node_id]
        return sum(len(shared.calls) for shared in there), not there

    node_id = min(node_ids, key=load)
    for shared in _actors:
        if shared.node_id == node_id and len(shared.calls) < _CALLS_PER_ACTOR:
            return shared
    _actors.append(_Shared(node_id))
    return _actors[-1]


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_parents_actors() -> None:
    _actors.clear()
