"""This program's connection to Ray, and waiting on it."""

import collections
import itertools
import os
import random
from concurrent.futures import Future
from typing import Any, NamedTuple

import ray

from coexist.base import lifecycle, locks, signals, waits
from coexist.base.lifecycle import Phase
from coexist.broker.lifetimes import Lifetime
from coexist.errors import ConfigError

# No thread can wait on several locks at once, so `wait_for_any` cuts its time into this many turns.
_TURNS = 10


class HeldShares(NamedTuple):
    """The shares that one task call, launch or `Worker` of this program has on one node."""

    lifetime: Lifetime
    #: By each GPU's id.
    shares: dict[str, float]


#: By a node's id, and then by the `id` of their holder.
held_shares: collections.defaultdict[str, dict[int, HeldShares]] = collections.defaultdict(dict)

_lock = locks.lock()
_is_inherited = False

lifecycle.exit_before_ray()


class AsyncResult:
    """The value of one of Ray's references, once it comes. Unlike a `Future`, Ctrl-C cannot leave it locked."""

    def __init__(self, reference: Any) -> None:
        self.value: Any = None
        self.error: BaseException | None = None
        self._done = waits.Latch()
        reference.future().add_done_callback(self._set)

    @property
    def is_done(self) -> bool:
        return self._done.is_set

    def wait(self, seconds: float = signals.SLICE_SECONDS) -> bool:
        """Wait a moment, and return whether it is done."""
        return self._done.wait(seconds)

    def _set(self, future: Future[Any]) -> None:
        self.error = future.exception()
        self.value = None if self.error else future.result()
        self._done.set()


def connect() -> None:
    """Connect to an existing cluster, unless the script has done so. This never starts one."""
    if _is_inherited:
        raise ConfigError("Ray cannot be used in a fork of a process that has used it. Start children by `spawn`.")
    with _lock:
        if not ray.is_initialized():
            state = random.getstate()  # Ray draws from it, and a seeded script must not notice.
            try:
                signals.allow(_init)
            except ConnectionError as error:
                raise ConfigError(
                    "engine='ray' finds no Ray cluster. Start one with `ray start --head`, name one in RAY_ADDRESS, "
                    "or call `ray.init` first."
                ) from error
            finally:
                random.setstate(state)


def _init() -> None:
    ray.init(address=os.environ.get("RAY_ADDRESS") or "auto")


def identity() -> object:
    """Return a value that changes when the connection ends. A call of Ray's after that would start a cluster."""
    if _is_inherited or not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_job_id(), context.get_node_id()


def living_nodes() -> dict[str, dict[str, Any]]:
    """Return Ray's record of each node that is alive, by its id."""
    return {node["NodeID"]: node for node in signals.allow(ray.nodes) if node["Alive"]}


def count(resource: str) -> int:
    """Return how much of a resource, such as "CPU", the cluster has in all."""
    connect()
    return int(sum(node["Resources"].get(resource, 0) for node in living_nodes().values()))


def label_selector(node_ids: list[str]) -> dict[str, str]:
    """Return the selector that confines a task, an actor or a placement group to these nodes."""
    return {"ray.io/node-id": f"in({','.join(node_ids)})"}


def wait_for_any(*results: AsyncResult) -> bool:
    """Wait a moment for any of them, and return whether one is done."""
    turns = itertools.islice(itertools.cycle(results), max(len(results), _TURNS))
    return any(result.wait(signals.SLICE_SECONDS / _TURNS) for result in turns)


def last_line(error: BaseException) -> str:
    """Return the last line of one of Ray's errors, which begin with its own tracebacks."""
    lines = str(error).strip().splitlines()
    return lines[-1].strip() if lines else type(error).__name__


@lifecycle.hook(Phase.FORGET_PARENT)
def _disown_connection() -> None:
    global _is_inherited
    _is_inherited = _is_inherited or ray.is_initialized()
