"""Shares of GPUs that Ray has given this program, each held by a placement group.

Ray counts a node's GPUs as alike, and cannot be asked for a certain one. It puts a share on the fullest GPU that has
room. So a certain GPU is reached by holding whatever Ray gives on others, until it moves on.
"""

import collections
import functools
import math
import os
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from coexist.base import locks
from coexist.broker import devices
from coexist.engine.ray import connection
from coexist.engine.ray.connection import AsyncResult
from coexist.errors import WorkerDied

# Ray places a share that is free within this time.
_FREE_SECONDS = 1.5
_LOCATING_SECONDS = 120.0


class Share(NamedTuple):
    """A placement group for part of a GPU, or for several whole ones."""

    gpus: float
    group: Any
    #: Done once Ray has given it. It also tells this share from others.
    ready: AsyncResult
    #: These are known once `Shares.locate` has returned it.
    node_id: str = ""
    gpu_ids: tuple[str, ...] = ()
    #: The value of CUDA_VISIBLE_DEVICES that Ray gives a task on it.
    visible: str | None = None

    @property
    def gpu_id(self) -> str:
        """The GPU of a share that is for part of one."""
        return self.gpu_ids[0]

    @property
    def options(self) -> dict[str, Any]:
        """The options that put a task or an actor on it."""
        return {"num_gpus": self.gpus, "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group, 0)}


class Shares:
    """The shares of one launch or `Worker` on one node. Any thread may close it."""

    def __init__(self) -> None:
        self._connection = connection.identity()
        self._lock = locks.rlock()
        self._held: dict[AsyncResult, Share] = {}
        self._is_closed = False

    def request(self, gpus: float, node_ids: list[str]) -> Share:
        """Ask for that much on any of these nodes, and do not wait."""
        with self._lock:
            self._check_open()
            selector = connection.label_selector(node_ids)
            group = ray.util.placement_group([{"GPU": gpus}], bundle_label_selector=[selector])
            share = Share(gpus, group, AsyncResult(group.ready()))
            self._held[share.ready] = share
            return share

    def locate(self, share: Share) -> Share:
        """Return a share that is ready, with the node and the GPU that it is on."""
        with self._lock:
            self._check_open()
            result = AsyncResult(_locating_task().options(**share.options).remote())
        if not self._wait_for(result, _LOCATING_SECONDS) or result.error:
            raise WorkerDied("A Ray node was lost, or did not say which GPU it had given.")
        node_id, gpu_ids, visible = result.value
        return share._replace(node_id=node_id, gpu_ids=tuple(gpu_ids), visible=visible)

    def gather(self, first: Share, needs: Mapping[str, float], most_tries: int) -> list[Share]:
        """Add to `first`, which has been located, until the shares on one GPU are what `needs` says for it.

        Return those, or none if Ray has no such room now. The others are released.
        """
        by_gpu: dict[str, list[Share]] = collections.defaultdict(list)
        chosen: list[Share] = []
        share: Share | None = first
        try:
            while share is not None:
                by_gpu[share.gpu_id].append(share)
                held = sum(each.gpus for each in by_gpu[share.gpu_id])
                missing = round(needs.get(share.gpu_id, math.inf) - held, 4)
                if missing <= 0:
                    chosen = by_gpu.pop(share.gpu_id)
                if chosen or sum(map(len, by_gpu.values())) >= most_tries:
                    break
                rest = self.take_if_free(missing, first.node_id) if missing < 1 else None
                share = rest or self.take_if_free(first.gpus, first.node_id)
        finally:
            self.release(each for shares in by_gpu.values() for each in shares)
        return chosen

    def take_if_free(self, gpus: float, node_id: str) -> Share | None:
        """Return a located share on that node, or None if Ray has none free."""
        share = self.request(gpus, [node_id])
        if not self._wait_for(share.ready, _FREE_SECONDS):
            self.release([share])
            return None
        return self.locate(share)

    def has_any(self) -> bool:
        """Return whether Ray has given any of those that are held."""
        return any(result.is_done for result in list(self._held))

    def withdraw(self, shares: list[Share]) -> None:
        """Release shares that Ray may still be placing. One that is removed midway can stay counted as used."""
        deadline = time.monotonic() + _FREE_SECONDS
        for share in shares:
            self._wait_for(share.ready, deadline - time.monotonic())
        self.release(shares)

    def release(self, shares: Iterable[Share]) -> None:
        """Give these back to Ray, unless that has been done."""
        with self._lock:
            for share in list(shares):
                was_held = self._held.pop(share.ready, None) is not None
                if was_held and connection.identity() == self._connection:
                    ray.util.remove_placement_group(share.group)

    def close(self) -> None:
        """Release every share, and end the waits for more."""
        with self._lock:
            self._is_closed = True
            self.release(self._held.values())

    def _check_open(self) -> None:
        if self._is_closed or connection.identity() != self._connection:
            raise WorkerDied("The work on this Ray node has ended.")

    def _wait_for(self, result: AsyncResult, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not result.wait() and time.monotonic() < deadline:
            self._check_open()
        return result.is_done


def locate_here() -> tuple[str, list[str]]:
    """In a task or an actor, return its node's id, and its GPUs' UUIDs or, where none shows, Ray's ids for them."""
    ids = list(map(str, ray.get_gpu_ids()))
    uuids = [gpu.uuid for gpu in devices.inventory().gpus] if ids else []
    return ray.get_runtime_context().get_node_id(), uuids if len(uuids) == len(ids) else ids


@functools.cache
def _locating_task() -> Any:
    def coexist_locate() -> Any:  # Ray shows the task under this name.
        return *locate_here(), os.environ.get("CUDA_VISIBLE_DEVICES")

    return ray.remote(num_cpus=0, max_retries=0, max_calls=0)(coexist_locate)
