"""The worker's side of a batch of calls. protocol/permits.py describes it."""

import time
from collections import deque

from coexist.ipc.connection import Message, Payload
from coexist.protocol.permits import Permits

# After this long the caller has its turn, to release objects or to run another thread's call.
_LONGEST_SECONDS = 0.01


class Batch:
    """Holds the calls that have come in one message, as messages of their own."""

    def __init__(self, permits: Permits) -> None:
        #: Those that have yet to run.
        self.rest: deque[Message] = deque()
        self._permits = permits
        self._deadline = 0.0

    def begin(self, labels: list[str], payloads: list[Payload]) -> Message:
        """Take a new batch, and return its first call."""
        self.rest.extend((label, [payload], []) for label, payload in zip(labels, payloads, strict=True))
        self._deadline = time.monotonic() + _LONGEST_SECONDS
        return self.rest.popleft()

    def goes_on(self, *, has_news: bool) -> bool:
        """Decide, before a reply, whether the next call follows at once. The caller must act on any news first."""
        if has_news or time.monotonic() > self._deadline or not self._permits.take():
            self.rest.clear()
        return bool(self.rest)
