"""The meter that each stage of a pipeline keeps in shared memory, and the timeout that goes by it."""

import ctypes
import time
from typing import NamedTuple

from coexist.adapter import Array
from coexist.base.waits import timed_out
from coexist.ipc.pool import Pool


class Meter(ctypes.Structure):
    """The caller reads it while the stage runs, and after the stage has died."""

    _fields_ = [
        *((name, ctypes.c_int64) for name in ("items", "host_bytes", "gpu_bytes")),
        *((name, ctypes.c_double) for name in ("busy", "starved", "blocked")),
        ("call_began", ctypes.c_double),  # By `time.monotonic`, and 0 between calls.
        *((name, ctypes.c_bool) for name in ("is_set_up", "has_failed")),
        ("detour", ctypes.c_char * 300),
    ]


class Timer(NamedTuple):
    """A stage's `timeout` is for each item."""

    label: str
    row: int
    timeout: float

    def left(self, meters: Array) -> float:
        meter = Meter.from_buffer(meters[self.row].data)
        began = meter.call_began
        if began and time.monotonic() - began > self.timeout:
            meter.has_failed = True
            raise timed_out(self.label, self.timeout)
        return float(began + self.timeout - time.monotonic() if began else self.timeout)


def allocate(count: int) -> Array:
    """A row of bytes for each."""
    pool, shape = Pool(shared=True), (count, ctypes.sizeof(Meter))
    block = pool.allocate(shape[0] * shape[1])
    pool.abandon()
    return block.view(shape, "u1")


def stopped(meter: Meter) -> Meter:
    """A copy that needs no shared memory, and on which no more time passes."""
    copy = Meter.from_buffer_copy(meter)
    if copy.call_began:
        copy.busy, copy.call_began = copy.busy + time.monotonic() - copy.call_began, 0
    return copy
