"""This program's connection to Ray, and waiting on it."""

import collections
import os
import random
import threading
from concurrent.futures import Future, wait
from typing import Any

import ray

from coexist import shield
from coexist.errors import ConfigError

#: The GPUs that this program holds on each node, by the node's id and by holder.
held: collections.defaultdict[str, dict[int, float]] = collections.defaultdict(dict)

_lock = threading.Lock()


def connect() -> None:
    """To an existing cluster, unless the script has done so. It never starts one."""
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
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return os.getpid(), context.get_job_id(), context.get_node_id()


def living_nodes() -> dict[str, dict[str, Any]]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def among(node_ids: list[str]) -> dict[str, str]:
    """A label selector."""
    return {"ray.io/node-id": f"in({','.join(node_ids)})"}


def nap(*futures: Future[Any]) -> bool:
    """Wait a moment for any of them, and say whether one is done. Ctrl-C gets through."""
    return bool(shield.down(lambda seconds: wait(futures, seconds, "FIRST_COMPLETED").done, shield.NAP_SECONDS))


def last_line(error: BaseException) -> str:
    """Ray's errors begin with its own tracebacks."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].strip()
