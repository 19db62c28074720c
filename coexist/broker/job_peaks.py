"""Works out what a process has needed of each GPU, from the best source that there is.

1. Its frameworks' own figures, which leave out what their pools have merely cached or preallocated.
2. The driver cap's count, which has every allocation of any library.
3. NVML's samples, less a context. They can miss a peak that is brief.
"""

from collections.abc import Sequence

from coexist import registry
from coexist.broker import measuring
from coexist.broker.devices import Gpu
from coexist.broker.own_entries import Reservation
from coexist.broker.watchdog import WatchedProcess
from coexist.limits.cap_reports import PoolUse

# Pools that hold this part of a command's peak account for it.
_POOLS_PART = 0.9


def peaks_of(
    reservation: Reservation, reported: Sequence[int | None], watched: WatchedProcess | None
) -> dict[str, int]:
    """Return the peaks of a worker that is still running, by `Gpu.card`. `reported` is its own figure for each GPU."""
    placement = reservation.placement
    is_report_whole = all(map(registry.reports_peak, placement.request.budgets))
    peaks: dict[str, int] = {}
    for gpu, size in zip(placement.gpus, reported, strict=True):
        if not size and (size is None or not is_report_whole):
            size = _counted(reservation, gpu)
        if size is None and placement.request.auto:
            now = measuring.sample_use(reservation.entry.pid, gpu)
            sampled = watched.peaks.get(gpu.uuid, 0) if watched else 0
            size = None if now is None else measuring.less_context(max(now, sampled), gpu)
        if size is not None:
            peaks[gpu.card] = max(size, peaks.get(gpu.card, 0))
    return peaks


def peaks_of_command(reservation: Reservation, sampled: int | None, pools: Sequence[PoolUse]) -> dict[str, int]:
    """Return a command's peaks. Its further processes' contexts come out of its budget, and only NVML shows those.

    A command is never run again, so a cache is left out only where one process's pools account for the peak.
    """
    held, needed = (max(sizes) for sizes in zip(PoolUse(0, 0), *pools, strict=True))
    peaks: dict[str, int] = {}
    for gpu in reservation.placement.gpus:
        sizes = [_counted(reservation, gpu), None if sampled is None else measuring.less_context(sampled, gpu)]
        if known := [size for size in sizes if size is not None]:
            cached = max(0, held - needed) if _POOLS_PART * known[0] <= held <= max(known) else 0
            peaks[gpu.card] = max(max(known) - cached, peaks.get(gpu.card, 0))
    return peaks


def _counted(reservation: Reservation, gpu: Gpu) -> int | None:
    return reservation.driver_cap.counters.peaks()[gpu.uuid] if reservation.driver_cap else None
