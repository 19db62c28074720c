"""Lets a caller send queued calls in a batch, and still cancel any that the worker has not begun.

    caller                                   worker
    grants a permit for each later call
    sends the batch  ------------------->    runs the first call
                                             takes a permit, if the call has left nothing to report
                     <-------------------    replies, and says whether it has begun the next
    to cancel one: revokes what is left      without a permit, drops the rest of the batch

The permits are the count of an `eventfd`, so the kernel gives each to exactly one side. Each call has its own reply,
which no later call can delay or lose.
"""

import os
from typing import Self

from coexist.base import lifecycle, locks

#: The header of a reply that has nothing to report, except that the worker has begun the batch's next call.
NEXT_HAS_BEGUN = True


class Permits:
    """One side's access to the permits of a worker. Any thread may use it."""

    def __init__(self, fd: int) -> None:
        """Take ownership of `fd`."""
        self.fd = fd
        self._not_revoked = 0
        self._lock = locks.rlock()
        lifecycle.close_in_children(self)

    @classmethod
    def create(cls) -> Self:
        """Create them for a worker that is about to start."""
        return cls(os.eventfd(0, os.EFD_SEMAPHORE | os.EFD_NONBLOCK | os.EFD_CLOEXEC))

    def grant(self, count: int) -> None:
        """Let the worker begin this many more calls. Those of the last batch must have been revoked."""
        with self._lock:
            self._not_revoked = count if self.fd >= 0 else 0
            if self._not_revoked:
                os.eventfd_write(self.fd, count)

    def revoke(self) -> int:
        """Take back those that are left, and return how many the worker has taken since `grant`."""
        with self._lock:
            while self._not_revoked and self.take():
                self._not_revoked -= 1
            return self._not_revoked

    def take(self) -> bool:
        """Take one, and return whether there was any."""
        try:
            return self.fd >= 0 and bool(os.eventfd_read(self.fd))
        except BlockingIOError:
            return False

    def close(self) -> None:
        """Close this side's descriptor."""
        with self._lock:
            fd, self.fd = self.fd, -1
            if fd >= 0:
                os.close(fd)
