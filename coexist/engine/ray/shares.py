"""Shares of GPUs that Ray has given this program, each held by a placement group.

Ray counts a node's GPUs as alike, and cannot be asked for a certain one. It puts a share on the fullest card that has
room. So a certain card is reached by holding whatever Ray gives on others, until it moves on.
"""

import collections
import dataclasses
import functools
import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from coexist.base import locks
from coexist.broker import devices
from coexist.engine.ray import connection
from coexist.engine.ray.connection import Answer
from coexist.errors import WorkerDied

# Ray places a share that is free within this time.
_FREE_SECONDS = 1.5
_LOCATING_SECONDS = 120.0


@dataclasses.dataclass(eq=False)
class Share:
    gpus: float
    group: Any
    ready: Answer
    #: The ids of its node and its card, once they are known.
    node: str = ""
    card: str = ""

    @property
    def options(self) -> dict[str, Any]:
        """Those that put a task or an actor on it."""
        return {"num_gpus": self.gpus, "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, 0)}


class Shares:
    """Those of one launch or worker on one node. Any thread may close it."""

    def __init__(self) -> None:
        self._connection, self._lock = connection.identity(), locks.rlock()
        self._held: list[Share] = []
        self._is_closed = False

    def ask(self, gpus: float, nodes: list[str]) -> Share:
        """Ask for that much on any of these nodes. Does not wait."""
        with self._lock:
            self._check_open()
            group = ray.util.placement_group([{"GPU": gpus}], bundle_label_selector=[connection.among(nodes)])
            self._held.append(share := Share(gpus, group, Answer(group.ready())))
            return share

    def locate(self, share: Share) -> None:
        """Find out which node and card a share that is ready is on."""
        with self._lock:
            self._check_open()
            answer = Answer(_locating().options(**share.options).remote())
        if not self._wait_for(answer, _LOCATING_SECONDS) or answer.error:
            raise WorkerDied("A Ray node was lost, or did not say which GPU it had given.")
        share.node, [share.card] = answer.value

    def gather(self, first: Share, needs: Mapping[str, float], most_tries: int) -> list[Share]:
        """Add to `first`, which has been located, until the shares on one card are what `needs` says for it.

        Returns those, or none if Ray has no such room now. The others are given back.
        """
        by_card: dict[str, list[Share]] = collections.defaultdict(list)
        chosen: list[Share] = []
        share: Share | None = first
        try:
            while share is not None:
                by_card[share.card].append(share)
                missing = round(needs.get(share.card, math.inf) - sum(each.gpus for each in by_card[share.card]), 4)
                if missing <= 0:
                    chosen = by_card.pop(share.card)
                if chosen or sum(map(len, by_card.values())) >= most_tries:
                    break
                rest = self.take_if_free(missing, first.node) if missing < 1 else None
                share = rest or self.take_if_free(first.gpus, first.node)
        finally:
            self.release(each for shares in by_card.values() for each in shares)
        return chosen

    def take_if_free(self, gpus: float, node: str) -> Share | None:
        """A share on that node, located."""
        share = self.ask(gpus, [node])
        if not self._wait_for(share.ready, _FREE_SECONDS):
            self.release([share])
            return None
        self.locate(share)
        return share

    def release(self, shares: Iterable[Share]) -> None:
        with self._lock:
            for share in list(shares):
                if share in self._held:
                    self._held.remove(share)
                    if connection.identity() == self._connection:
                        ray.util.remove_placement_group(share.group)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self.release(self._held)

    def _check_open(self) -> None:
        if self._is_closed or connection.identity() != self._connection:
            raise WorkerDied("The work on this Ray node has ended.")

    def _wait_for(self, answer: Answer, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not answer.wait() and time.monotonic() < deadline:
            self._check_open()
        return answer.is_done


def whereabouts() -> tuple[str, list[str]]:
    """In a task or an actor: its node's id, and its cards' UUIDs or, where no card shows, Ray's ids for them."""
    ids = list(map(str, ray.get_gpu_ids()))
    uuids = [gpu.uuid for gpu in devices.inventory().gpus] if ids else []
    return ray.get_runtime_context().get_node_id(), uuids if len(uuids) == len(ids) else ids


@functools.cache
def _locating() -> Any:
    def coexist_whereabouts() -> Any:
        return whereabouts()

    return ray.remote(num_cpus=0, max_retries=0, max_calls=0)(coexist_whereabouts)
