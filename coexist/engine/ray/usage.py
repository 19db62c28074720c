"""Keeps Ray's count of a GPU in step with workers that have no budget, so that it does not offer what they use."""

import math
import threading

from coexist.engine.ray import connection
from coexist.engine.ray.actors import Actor
from coexist.engine.ray.shares import Share, Shares
from coexist.errors import WorkerDied

_PERIOD_SECONDS, _LONGEST_PAUSE_SECONDS = 0.25, 30.0
# Use is counted in this many parts of a card.
_STEPS = 20
_MOST_TRIES = 8


class UsageTracker:
    """A thread that takes further shares of the agent's card as its workers fill it, and gives them back."""

    def __init__(self, agent: Actor, shares: Shares, node: str, card: str, first: float) -> None:
        """`first` is the share of the card that the agent was placed with."""
        self._agent, self._shares, self._node, self._card, self._first = agent, shares, node, card, first
        self._extra: list[Share] = []
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="coexist-growth", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Call this once the agent and the shares are closed, which ends every wait of the thread."""
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        pause = _PERIOD_SECONDS
        try:
            while not self._stopped.wait(pause):
                used = math.ceil(self._agent.call("unbudgeted_share") * _STEPS) / _STEPS
                has_room = self._hold(min(used, 1 - self._first))
                pause = _PERIOD_SECONDS if has_room else min(2 * pause, _LONGEST_PAUSE_SECONDS)
                connection.held[self._node][id(self)] = {self._card: self._held()}
        except WorkerDied:  # Whoever next calls the agent is told.
            pass
        finally:
            connection.held[self._node].pop(id(self), None)

    def _held(self) -> float:
        return sum(share.gpus for share in self._extra)

    def _hold(self, wanted: float) -> bool:
        """Bring the further shares to `wanted`, or nearer to it. False if Ray has given the rest to others."""
        while self._extra and round(self._held() - self._extra[-1].gpus - wanted, 4) >= 0:
            self._shares.release([self._extra.pop()])
        missing = round(wanted - self._held(), 4)
        while missing > 0:
            first = self._shares.take_if_free(missing, self._node)
            if gained := first and self._shares.gather(first, {self._card: missing}, _MOST_TRIES):
                self._extra += gained
                return True
            if missing <= 1 / _STEPS:
                return False
            missing = round(missing / 2, 4)
        return True
