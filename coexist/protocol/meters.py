"""The meter that each stage of a pipeline keeps in shared memory, and the timeout that goes by it."""

import ctypes
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from coexist.adapter import Array
from coexist.base.waits import Clock, Countdown, timed_out
from coexist.ipc.pool import Pool


class Meter(ctypes.Structure):
    """A stage's counters. The caller reads them while the stage runs, and after the stage has died."""

    _fields_ = [
        ("items", ctypes.c_int64),
        ("host_bytes", ctypes.c_int64),
        ("gpu_bytes", ctypes.c_int64),
        ("busy", ctypes.c_double),
        ("starved", ctypes.c_double),
        ("blocked", ctypes.c_double),
        # When the work on the present item began, by `time.monotonic`. It is 0 during a wait for a neighbour.
        ("call_began", ctypes.c_double),
        ("is_set_up", ctypes.c_bool),
        ("has_failed", ctypes.c_bool),
        ("fallback_reason", ctypes.c_char * 300),
    ]


class MeterRow(NamedTuple):
    """Where one function keeps its meter, and how long it may spend on each item."""

    #: From `allocate`.
    table: Array
    row: int
    label: str = ""
    timeout: float | None = None

    def seconds_left(self, clock: Clock) -> float:
        """Return the time until the present item passes the timeout, or raise `TimeoutError` if it has."""
        if self.timeout is None:
            return math.inf
        meter = Meter.from_buffer(self.table[self.row].data)
        began: float = meter.call_began
        if not began:
            return self.timeout
        if (left := self.timeout - clock.since(began)) < 0:
            meter.has_failed = True
            raise timed_out(self.label, self.timeout)
        return left


def countdown(rows: Sequence[MeterRow], is_stopped: Callable[[], bool]) -> Countdown:
    """Make the countdown for the stages of one process. All the time for which that is stopped counts, waits too."""
    timed = [(row.timeout, row.label) for row in rows if row.timeout]
    clock = Clock()
    last_seen_running = time.monotonic()

    def seconds_left() -> float:
        nonlocal last_seen_running
        if not (timed and is_stopped()):
            last_seen_running = time.monotonic()
        for timeout, label in timed:
            if clock.since(last_seen_running) > timeout:
                raise timed_out(label, timeout)
        return min(row.seconds_left(clock) for row in rows)

    return seconds_left


def allocate(count: int) -> Array:
    """Allocate a table in shared memory, with a row of bytes for each meter."""
    pool = Pool(shared=True)
    block = pool.allocate(count * ctypes.sizeof(Meter))
    pool.abandon()
    return block.view((count, ctypes.sizeof(Meter)), "u1")


def stopped(meter: Meter) -> Meter:
    """Return a copy that needs no shared memory, and on which no more time passes."""
    copy = Meter.from_buffer_copy(meter)
    if copy.call_began:
        copy.busy += time.monotonic() - copy.call_began
        copy.call_began = 0
    return copy
