"""Waits for the command of `coexist run`. Meanwhile it samples its GPU use, forwards signals, and reaps orphans."""

import contextlib
import os
import signal
import subprocess
import time

from coexist.base import linux
from coexist.base.log import logger
from coexist.broker import devices, reservations, watchdog
from coexist.broker.claims import usage
from coexist.broker.reservations import Reservation
from coexist.cli.signals import SignalFilter
from coexist.config import Config


class Monitor:
    """Follows one command, and the orphans that this process adopts from it."""

    def __init__(self, reservation: Reservation, config: Config, signals: SignalFilter) -> None:
        self._reservation = reservation
        self._config = config
        self._signals = signals
        #: Why the watchdog has asked for the command to be killed, if it has.
        self.stop_reason: str | None = None
        #: Whether SIGKILL has ended any of the command's processes.
        self.was_killed = False
        self._peak = 0
        self._missed_a_sample = False
        # The signals that were sent on to the command's first process.
        self._forwarded: set[int] = set()

    @property
    def peak(self) -> int | None:
        """The most bytes that the command was seen to use on any one GPU, or None if that is unknown."""
        if self._missed_a_sample and not self._peak:
            return None
        return self._peak

    def stop(self, reason: str) -> None:
        """Have `wait` kill all of the command's processes. The watchdog calls this, on its own thread."""
        self.stop_reason = reason

    def wait(self, child: subprocess.Popen[bytes]) -> None:
        """Wait until the command has ended, along with any processes that it has left on the GPU."""
        while True:
            has_ended = child.poll() is not None
            used = self._sample()
            self._reap_orphans(child)
            if not has_ended:
                self._signal_child(child)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    child.wait(watchdog.PERIOD_SECONDS)
                continue

            orphans = linux.children() - {self._signals.detector_pid}
            if not orphans or not (used or self.stop_reason or self._has_counted_memory()):
                break
            self._signal_orphans(orphans, child.returncode)
            time.sleep(watchdog.PERIOD_SECONDS)

        if child.returncode == -signal.SIGKILL:
            self.was_killed = True

    def _sample(self) -> int | None:
        """Measure the command's use now, and count it towards the peak."""
        used = self._measure()
        if used is None:
            self._missed_a_sample = True
        else:
            self._peak = max(self._peak, used)
        return used

    def _measure(self) -> int | None:
        """Return the most bytes that the command uses on any one GPU, or None if NVML does not say."""
        if not self._reservation.placement.gpus:
            return None
        entry = self._reservation.entry
        host = reservations.snapshot(devices.whole_machine()).seen_by(entry, self._config)
        attributed = [gpu for gpu in host.inventory.gpus if gpu.is_attributed]
        if not any(gpu.uuid in entry.reserved for gpu in attributed):
            return None
        return max(usage(gpu, host.claims()).get(os.getpid(), 0) for gpu in attributed)

    def _has_counted_memory(self) -> bool:
        """Return whether the driver cap shows memory in use, as it does where NVML shows nothing."""
        driver_cap = self._reservation.driver_cap
        return driver_cap is not None and any(driver_cap.counters.used().values())

    def _reap_orphans(self, child: subprocess.Popen[bytes]) -> None:
        """Reap the adopted processes that have ended. The child itself is left for `Popen` to reap."""
        while True:
            pid = linux.dead_child()
            if pid is None or pid == child.pid:
                return
            _, status = os.waitpid(pid, 0)
            if os.waitstatus_to_exitcode(status) == -signal.SIGKILL:
                self.was_killed = True

    def _signal_child(self, child: subprocess.Popen[bytes]) -> None:
        numbers = self._signals_to_send()
        self._forwarded.update(numbers)
        _send(numbers, {child.pid})

    def _signal_orphans(self, orphans: set[int], exit_code: int) -> None:
        numbers = self._signals_to_send()
        if -exit_code in self._forwarded:  # A shell that dies of a signal does not pass it on, so do that once.
            numbers.append(-exit_code)
            self._forwarded.clear()
        _send(numbers, orphans)

    def _signals_to_send(self) -> list[int]:
        return [signal.SIGKILL] if self.stop_reason else self._signals.take()


def _send(numbers: list[int], pids: set[int]) -> None:
    for pid in pids:
        for number in numbers:
            os.kill(pid, number)
            logger.debug("Sent signal %d to the command's process %d.", number, pid)
