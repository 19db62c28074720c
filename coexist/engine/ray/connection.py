"""This program's connection to Ray, and waiting on it."""

import collections
import itertools
import os
import random
import threading
from concurrent.futures import Future
from typing import Any

import ray

from coexist.base import lifecycle, locks, signals
from coexist.base.lifecycle import Phase
from coexist.errors import ConfigError

# A nap is cut into these, since no thread can wait on several locks at once.
_TURNS = 10

#: By a node's id, and then by holder: the share of each GPU there that this program holds.
held: collections.defaultdict[str, dict[int, dict[str, float]]] = collections.defaultdict(dict)

_lock = locks.lock()
_is_inherited = False


class Answer:
    """The value of one of Ray's references, once it comes. Unlike a `Future`, it has no lock for Ctrl-C to strand."""

    def __init__(self, reference: Any) -> None:
        self.is_done = False
        self.value: Any = None
        self.error: BaseException | None = None
        self._latch = threading.Lock()
        self._latch.acquire()
        with signals.defer_sigint():
            reference.future().add_done_callback(self._take)

    def wait(self, seconds: float = signals.SLICE_SECONDS) -> bool:
        if not self.is_done:
            signals.allow_sigint(lambda limit: self._latch.acquire(True, limit), seconds)
        return self.is_done

    def _take(self, future: Future[Any]) -> None:
        self.error = future.exception()
        self.value = None if self.error else future.result()
        self.is_done = True
        self._latch.release()


def connect() -> None:
    """To an existing cluster, unless the script has done so. It never starts one."""
    if _is_inherited:
        raise ConfigError("Ray cannot be used in a fork of a process that has used it. Start children by `spawn`.")
    with _lock:
        if not ray.is_initialized():
            state = random.getstate()  # Ray draws from it, and a seeded script must not notice.
            try:
                ray.init(address=os.environ.get("RAY_ADDRESS") or "auto")
            except ConnectionError as error:
                raise ConfigError(
                    "engine='ray' finds no Ray cluster. Start one with `ray start --head`, name one in RAY_ADDRESS, "
                    "or call `ray.init` first."
                ) from error
            finally:
                random.setstate(state)


def identity() -> object:
    """It changes when the connection ends. A call of Ray's after that would start a cluster."""
    if _is_inherited or not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_job_id(), context.get_node_id()


def living_nodes() -> dict[str, dict[str, Any]]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def among(node_ids: list[str]) -> dict[str, str]:
    """A label selector."""
    return {"ray.io/node-id": f"in({','.join(node_ids)})"}


def nap(*answers: Answer) -> bool:
    """Wait a moment for any of them, and say whether one has come."""
    turns = itertools.islice(itertools.cycle(answers), max(len(answers), _TURNS))
    return any(answer.wait(signals.SLICE_SECONDS / _TURNS) for answer in turns)


def last_line(error: BaseException) -> str:
    """Ray's errors begin with its own tracebacks."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].strip()


@lifecycle.hook(Phase.FORGET_PARENT)
def _after_fork() -> None:
    global _is_inherited
    _is_inherited = _is_inherited or ray.is_initialized()


lifecycle.exit_before_ray()
