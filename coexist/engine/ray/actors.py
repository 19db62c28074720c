"""Calls of a Ray actor, with coexist's errors in place of Ray's."""

from collections.abc import Callable
from typing import Any

import ray

from coexist.engine.ray import connection
from coexist.engine.ray.connection import Answer
from coexist.errors import Error, WorkerDied


class Actor:
    """Any thread may use it. Once it is closed or lost, every call raises `WorkerDied`."""

    def __init__(self, handle: Any, on_close: Callable[[], None]) -> None:
        self.place = "The Ray node"
        self.is_closed = False
        self._handle, self._on_close, self._connection = handle, on_close, connection.identity()
        self._end = "had been given up."
        self._occupied: set[int] = set()

    def call(self, method: str, *arguments: Any) -> Any:
        return self.wait_for(self.ask(method, *arguments))

    def ask(self, method: str, *arguments: Any) -> Answer:
        return Answer(self.submit(method, *arguments))

    def submit(self, method: str, *arguments: Any, returns: int = 1) -> Any:
        """Gives Ray's reference, or a list of that many."""
        self._check()
        bound = getattr(self._handle, method)
        return (bound if returns == 1 else bound.options(num_returns=returns)).remote(*arguments)

    def wait_for(self, answer: Answer) -> Any:
        while not self.has_answered(answer):
            pass
        return self.value_of(answer)

    def has_answered(self, answer: Answer) -> bool:
        if not answer.wait():
            self._check()
        return answer.is_done

    def value_of(self, answer: Answer) -> Any:
        if (error := answer.error) is None:
            return answer.value
        if isinstance(error, ray.exceptions.RayTaskError) and isinstance(cause := error.cause, Error):
            raise type(cause)(*cause.args)
        self.close(f"was lost, or Ray ended the work there. Ray says: {connection.last_line(error)}")
        raise self.death()

    def occupy(self, desk: int) -> None:
        if desk in self._occupied:  # Even the clean-up after its last errand was cut short.
            self.close()
        self._occupied.add(desk)

    def vacate(self, desk: int) -> None:
        self._occupied.discard(desk)

    def close(self, why: str = "") -> None:
        if not self.is_closed:
            self.is_closed, self._end = True, why or self._end
            if connection.identity() == self._connection:
                ray.kill(self._handle)
            self._on_close()

    def death(self) -> WorkerDied:
        return WorkerDied(f"{self.place} {self._end}")

    def _check(self) -> None:
        if not self.is_closed and connection.identity() != self._connection:
            self.close("cannot be reached, because `ray.shutdown` was called.")
        if self.is_closed:
            raise self.death()
