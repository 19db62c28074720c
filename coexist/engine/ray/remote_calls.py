"""A long call in one slot of a node's actor. The caller polls it for output until it ends, and may ask it to stop."""

import functools
import time
from collections.abc import Callable
from typing import Any

from coexist.base import log, waits
from coexist.engine.base import Stop, StopCheck
from coexist.engine.ray.actors import ActorHandle
from coexist.engine.ray.connection import AsyncResult
from coexist.engine.ray.messages import PollResult
from coexist.errors import WorkerDied
from coexist.process import output

# How long a node has to confirm a kill.
_KILL_SECONDS = 10.0
# How much longer than a call's timeout its node may be silent. The node itself enforces the timeout.
_SILENCE_SECONDS = 10.0


class RemoteCall:
    """One call of a slot's method."""

    def __init__(self, actor: ActorHandle, slot: int, on_poll: Callable[[PollResult], None] = lambda _: None) -> None:
        self._actor = actor
        self._slot = slot
        self._on_poll = on_poll
        #: None while a poll is being sent or read. An exception then leaves the two sides out of step.
        self._awaited: AsyncResult | None = None
        self._final: PollResult | None = None
        self._last_answer = time.monotonic()

    def run(self, method: str, *arguments: Any, grace: float, stop: StopCheck, timeout: float | None = None) -> Any:
        """Call the method, and return its result.

        However this ends, either the call has ended or the actor has. So no outcome can go to a later call.
        """
        clock = waits.Clock()
        try:
            self._actor.mark_busy(self._slot)
            self._awaited = self._actor.call_async("begin", self._slot, method, *arguments)
            while not self._final and (wanted := stop()) != Stop.KILL:
                self._poll(wanted)
                if timeout and clock.since(self._last_answer) > timeout + _SILENCE_SECONDS:
                    raise waits.timed_out("A call whose Ray node gave no answer", timeout)
        except BaseException:
            with log.ignoring("stopping a call on a Ray node", WorkerDied):
                self._end(grace)
            raise
        self._end(grace=0)
        final = self._final
        self._final = None
        try:
            if final is None:
                raise self._actor.closed_error()
            if final.error is not None:
                raise final.error
            return final.value
        finally:
            del final  # The exception refers to this frame.

    def _end(self, grace: float) -> None:
        """Stop the call if it still runs. If the node does not confirm that, end the actor."""

        def poll(stop: Stop) -> None:
            try:
                self._poll(stop)
            except BaseException:  # Such as a second Ctrl-C, after which nothing more is waited for.
                self._awaited = None
                raise

        try:
            waits.interrupt_then_kill(
                functools.partial(poll, Stop.INTERRUPT),
                functools.partial(poll, Stop.KILL),
                lambda: self._awaited is None,
                grace=grace,
                kill_timeout=_KILL_SECONDS,
            )
        finally:
            if self._final:
                self._actor.mark_idle(self._slot)
            else:
                self._actor.close()

    def _poll(self, stop: Stop) -> None:
        """Wait a moment for the poll that is under way. If it has come, pass its news on and send the next."""
        awaited = self._awaited
        if awaited and self._actor.poll(awaited):
            self._awaited = None
            result: PollResult = self._actor.value_of(awaited)
            if result.is_done:
                self._final = result
            else:
                self._awaited = self._actor.call_async("poll", self._slot, stop)
            for stream, text in result.output:
                output.write(stream, text)
            self._on_poll(result)
            self._last_answer = time.monotonic()
