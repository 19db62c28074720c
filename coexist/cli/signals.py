"""Passes signals on to the command of `coexist run`, but not those that it has had already.

A terminal, `killpg` and a batch system signal the whole group, and many trainers take a second signal to mean
"do not save". Nothing in a signal says how it was sent, so a witness in the same group shows whether it got one too.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time

_PASSED_ON = [getattr(signal, f"SIG{name}", signal.SIGINT) for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2")]


class Signals:
    def __init__(self) -> None:
        self._caught: list[int] = []
        self.witness = _new_witness()

    def catch(self) -> None:
        """Once the command has started, so that it inherits any that were being ignored."""
        for number in _PASSED_ON:
            signal.signal(number, lambda number, _: self._caught.append(number))

    def take(self) -> list[int]:
        """Those that came for this process alone."""
        if not self._caught:
            return []
        time.sleep(0.02)  # A sender may be going through the processes one by one.
        caught = [self._caught.pop(0) for _ in range(len(self._caught))]
        seen = 0
        with contextlib.suppress(OSError), open(f"/proc/{self.witness.pid}/status") as lines:
            seen = sum(int(line.split()[1], 16) for line in lines if line.startswith("ShdPnd"))
        if seen:
            self.close()
            self.witness = _new_witness()
        return [number for number in caught if not seen >> (number - 1) & 1]

    def close(self) -> None:
        with self.witness:
            self.witness.kill()


def _new_witness() -> subprocess.Popen[bytes]:
    """It blocks the signals, which therefore stay pending, and exits with this process."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)
    try:
        command = [sys.executable, "-I", "-S", "-c", "import os; os.read(0, 1)"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, cwd=os.sep)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
