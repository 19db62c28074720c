"""Catches the signals that `coexist run` should forward to its command, and drops those that the command got too.

    kill PID            ──> coexist run                              forward it
    Ctrl-C, kill -PGID  ──> coexist run, the command, the detector   do not forward it

A terminal, `killpg` and a batch system signal the whole process group, and many trainers take a second signal to mean
"do not save". Nothing in a signal says how it was sent. So an idle child in the same group, the detector, keeps these
signals blocked: one that is pending there was sent to the group.
"""

import os
import signal
import subprocess
import sys
import time

from coexist.base import linux
from coexist.base.log import logger

# Windows lacks most of these, and the command must get far enough there to say that it needs Linux.
_FORWARDED = [getattr(signal, f"SIG{name}", signal.SIGINT) for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2")]
# A sender may be going through the group's processes one by one.
_DELIVERY_SECONDS = 0.02


class SignalFilter:
    """Collects the signals that were sent to this process alone."""

    def __init__(self) -> None:
        self._caught: list[int] = []
        self._detector = _start_detector()

    @property
    def detector_pid(self) -> int:
        """The pid of the detector, which is a child of this process but no part of the command."""
        return self._detector.pid

    def install_handlers(self) -> None:
        """Start catching. Call this after starting the command, so that it inherits any signals that are ignored."""
        for number in _FORWARDED:
            signal.signal(number, lambda number, _: self._caught.append(number))

    def take(self) -> list[int]:
        """Return the signals caught since the last call, less those that went to the whole group."""
        if not self._caught:
            return []
        time.sleep(_DELIVERY_SECONDS)
        caught = [self._caught.pop(0) for _ in range(len(self._caught))]  # A handler may append at any moment.
        sent_to_group = linux.pending_signals(self._detector.pid)
        if sent_to_group:
            logger.debug("Not forwarding signals %s, which went to the whole group.", str(sorted(sent_to_group)))
            self.close()  # They would stay pending there for ever.
            self._detector = _start_detector()
        return [number for number in caught if number not in sent_to_group]

    def close(self) -> None:
        """Kill and reap the detector."""
        with self._detector:
            self._detector.kill()


def _start_detector() -> subprocess.Popen[bytes]:
    """Start a child that has the forwarded signals blocked, and that exits when this process does."""
    old_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    try:
        command = [sys.executable, "-I", "-S", "-c", "import os; os.read(0, 1)"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, cwd=os.sep)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, old_mask)
