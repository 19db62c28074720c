"""The caller's handle on a Ray actor, with coexist's errors in place of Ray's."""

from collections.abc import Callable
from typing import Any

import ray

from coexist.base.log import logger
from coexist.engine.ray import connection
from coexist.engine.ray.connection import AsyncResult
from coexist.errors import Error, WorkerDied

#: Each slot keeps two of the actor's threads waiting, and each bridge one.
THREADS_PER_WORKER = 5


class ActorHandle:
    """Calls a `NodeActor`. Any thread may use it. Once it is closed or lost, every call raises `WorkerDied`."""

    def __init__(self, actor: Any, on_close: Callable[[], None]) -> None:
        self.is_closed = False
        self._actor = actor
        self._on_close = on_close
        self._connection = connection.identity()
        self._node_id = ""
        self._node_name = "The Ray node"
        self._close_reason = "had been given up."
        self._busy_slots: set[int] = set()

    def set_node(self, node_id: str, address: str) -> None:
        """Record where Ray has started the actor."""
        self._node_id = node_id
        self._node_name = f"The Ray node {address}"

    def is_node_alive(self) -> bool:
        """Ask Ray whether the actor's node is still there."""
        return connection.identity() == self._connection and self._node_id in connection.living_nodes()

    def call(self, method: str, *arguments: Any) -> Any:
        """Call the method, and return its result."""
        return self.wait_for(self.call_async(method, *arguments))

    def call_async(self, method: str, *arguments: Any) -> AsyncResult:
        """Call the method, and do not wait for its result."""
        return AsyncResult(self.submit(method, *arguments))

    def submit(self, method: str, *arguments: Any, returns: int = 1) -> Any:
        """Call the method, and return Ray's reference to its result, or a list of that many."""
        self._check_open()
        remote_method = getattr(self._actor, method)
        if returns != 1:
            remote_method = remote_method.options(num_returns=returns)
        return remote_method.remote(*arguments)

    def wait_for(self, result: AsyncResult) -> Any:
        """Wait for the result, and return its value."""
        while not self.poll(result):
            pass
        return self.value_of(result)

    def poll(self, result: AsyncResult) -> bool:
        """Wait a moment for the result, and return whether it is done."""
        if not result.wait():
            self._check_open()
        return result.is_done

    def value_of(self, result: AsyncResult) -> Any:
        """Return the value of a result that is done. Any error but coexist's own means that the actor is lost."""
        if (error := result.error) is None:
            return result.value
        if isinstance(error, ray.exceptions.RayTaskError) and isinstance(cause := error.cause, Error):
            raise type(cause)(*cause.args)
        self.close(f"was lost, or Ray ended the work there. Ray says: {connection.last_line(error)}")
        raise self.closed_error()

    def mark_busy(self, slot: int) -> None:
        """Record that a remote call begins in the slot."""
        if slot in self._busy_slots:  # Even the clean-up after its last call was cut short.
            self.close()
        self._busy_slots.add(slot)

    def mark_idle(self, slot: int) -> None:
        """Record that the slot's remote call has ended."""
        self._busy_slots.discard(slot)

    def close(self, reason: str = "") -> None:
        """Kill the actor, and with it its workers and reservations. `reason` follows the node's name in errors."""
        if not self.is_closed:
            self.is_closed = True
            self._close_reason = reason or self._close_reason
            logger.debug("Ending the actor. %s %s", self._node_name, reason or "is no longer needed.")
            if connection.identity() == self._connection:
                self._end()
            self._on_close()

    def closed_error(self) -> WorkerDied:
        """Make the error that says why the actor is gone."""
        return WorkerDied(f"{self._node_name} {self._close_reason}")

    def _end(self) -> None:
        ray.kill(self._actor)

    def _check_open(self) -> None:
        if not self.is_closed and connection.identity() != self._connection:
            self.close("cannot be reached, because `ray.shutdown` was called.")
        if self.is_closed:
            raise self.closed_error()
