"""Makes queued calls share one `wait` for memory, so that the tenth in a queue does not wait ten times as long."""

import time

from coexist.engine.task_calls import TaskCall
from coexist.errors import BudgetError


class SharedWait:
    """The time for which the calls of one kind have been refused memory. They use it one at a time."""

    def __init__(self) -> None:
        self._refused_since: float | None = None

    def reserve(self, call: TaskCall, submitted_at: float) -> bool:
        """Reserve as `TaskCall.reserve` does, within what is left of the call's `wait`."""
        wait = call.spec.config.wait
        start = time.monotonic()
        spent = 0.0 if self._refused_since is None else start - max(submitted_at, self._refused_since)
        try:
            holds_memory = call.reserve(max(0.0, wait - spent))
        except BudgetError as error:
            if spent:
                error.add_note(
                    f"Before that, it was queued for {spent:.1f} seconds behind calls that were refused too."
                )
            elif time.monotonic() - start >= wait:
                self._refused_since = time.monotonic() - wait
            raise
        self._refused_since = None
        return holds_memory
