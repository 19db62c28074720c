"""Keeps Ray's count of a GPU in step with workers that have no budget, so that it does not offer what they use."""

import math
import threading

from coexist.base import log
from coexist.engine.ray import connection
from coexist.engine.ray.actors import ActorHandle
from coexist.engine.ray.shares import Share, Shares
from coexist.errors import WorkerDied

_PERIOD_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 30.0
# Use is counted in this many parts of a GPU.
_STEPS = 20
_MAX_TRIES = 8


class UsageTracker:
    """A thread that takes further shares of an actor's GPU as its workers fill it, and gives them back."""

    def __init__(self, actor: ActorHandle, shares: Shares, node_id: str, first: connection.HeldShares) -> None:
        """`first` is the one share that the actor was placed with."""
        self._lifetime = first.lifetime
        self._actor = actor
        self._shares = shares
        self._node_id = node_id
        [(self._gpu_id, self._first_share)] = first.shares.items()
        self._extra: list[Share] = []
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="coexist-usage", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the thread. Close the actor and the shares first, which ends each of its waits."""
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        pause = _PERIOD_SECONDS
        try:
            with log.ignoring("following a worker's use of its GPU", WorkerDied):  # The actor's next caller is told.
                while not self._stopped.wait(pause):
                    used = math.ceil(self._actor.call("unbudgeted_share") * _STEPS) / _STEPS
                    has_room = self._resize(min(used, 1 - self._first_share))
                    pause = _PERIOD_SECONDS if has_room else min(2 * pause, _LONGEST_PAUSE_SECONDS)
                    held = connection.HeldShares(self._lifetime, {self._gpu_id: self._held()})
                    connection.held_shares[self._node_id][id(self)] = held
        finally:
            connection.held_shares[self._node_id].pop(id(self), None)

    def _held(self) -> float:
        return sum(share.gpus for share in self._extra)

    def _resize(self, wanted: float) -> bool:
        """Bring the further shares to `wanted`, or nearer to it. Return False if Ray has given the rest to others."""
        while self._extra and round(self._held() - self._extra[-1].gpus - wanted, 4) >= 0:
            self._shares.release([self._extra.pop()])
        missing = round(wanted - self._held(), 4)
        while missing > 0:
            first = self._shares.take_if_free(missing, self._node_id)
            gained = self._shares.gather(first, {self._gpu_id: missing}, _MAX_TRIES) if first else []
            if gained:
                self._extra += gained
                return True
            if missing <= 1 / _STEPS:
                return False
            missing = round(missing / 2, 4)
        return True
