"""What `coexist run` prints on stderr once its command has ended."""

import contextlib
import json
import math
import os

from coexist.broker import peaks, watchdog
from coexist.broker.plans import describe_missing_driver_cap
from coexist.broker.reservations import Reservation
from coexist.cli import views
from coexist.cli.monitor import Monitor
from coexist.config.units import MiB, format_size

# The suggested value of --memory is a multiple of this.
_SUGGESTION_STEP = 64 * MiB
# With --memory auto, by whether a peak is stored.
_NEXT_RUN = {
    True: "Its next run reserves its largest peak so far, and a margin.",
    False: "Its next run is measured anew, with all that is free on a GPU.",
}


def print_json(monitor: Monitor, reservation: Reservation, exit_code: int) -> None:
    """Print the report as one line of JSON. Its keys are a released format."""
    counted = None
    if driver_cap := reservation.driver_cap:
        counted = {"peak": max(driver_cap.counters.peaks().values()), "refusals": driver_cap.counters.refusals}
    report = {
        "exit_code": exit_code,
        "peak": monitor.peak,
        "budget": max(reservation.entry.budget.values(), default=None),
        "stopped": monitor.stop_reason if monitor.was_killed else None,
        "driver_cap": counted,
    }
    _print_line(json.dumps(report))


def print_text(monitor: Monitor, reservation: Reservation, exit_code: int, *, was_capped: bool) -> None:
    """Print what the driver cap and the watchdog did, the peak use, and what that says about --memory."""
    shim = reservation.placement.request.shim
    if shim and shim.problem and reservation.placement.request.has_budget:
        print_message(describe_missing_driver_cap(shim))
    driver_cap = reservation.driver_cap
    refusals = driver_cap.counters.refusals if driver_cap else 0
    if driver_cap and refusals:
        count = f"That was the last of {refusals:,} refusals. " if refusals > 1 else ""
        print_message(f"out of GPU memory. {driver_cap.describe_refusal()} {count}{reservation.describe_others()}")
    if monitor.stop_reason:
        reason = monitor.stop_reason.replace("`memory`", "--memory").replace("`device`", "--device")
        if monitor.was_killed:
            others = reservation.describe_others()
            print_message(f"out of GPU memory. The command was stopped, because {reason} {others}")
        else:
            print_message(f"it had ended before it could be stopped, but {reason}")

    counted_peak = max(driver_cap.counters.peaks().values()) if driver_cap else 0
    peak = max(monitor.peak or 0, counted_peak)
    if not reservation.placement.gpus:
        print_message("it ran with no GPU.")
    elif peak:
        advice = _advise(peak, has_failed=bool(exit_code), was_refused=bool(refusals), was_capped=was_capped)
        if auto := reservation.placement.request.auto:
            advice = _NEXT_RUN[bool(peaks.load(auto.key))]
        context = "context included" if peak == monitor.peak else "context not included"
        print_message(f"its peak use was {format_size(peak)}, {context}. {advice}")
    elif monitor.peak is None:
        print_message("its peak use is unknown: NVML does not say which process holds what.")
    else:
        print_message(
            f"no sample found it on the GPU. Use that lasts less than {watchdog.PERIOD_SECONDS:g} s can be missed."
        )


def print_message(text: str) -> None:
    """Print a line of coexist's own."""
    _print_line(f"coexist: {views.printable_line(text)}")


def _advise(peak: int, *, has_failed: bool, was_refused: bool, was_capped: bool) -> str:
    """Say what budget covers the peak. An allocation that was refused is in no peak, so a failure shows nothing."""
    if was_refused:
        return "It asked for more. To give it more, raise --memory."
    if has_failed:
        return "It failed, so it may need more. If it ran out of GPU memory, give it more with --memory."
    enough = math.ceil(peak / _SUGGESTION_STEP) * _SUGGESTION_STEP
    proviso = ", unless it ran out of memory and carried on" if was_capped else ""
    return f"--memory {enough // MiB}MiB covers that{proviso}."


def _print_line(line: str) -> None:
    """Write a line to stderr, unbuffered. A closed pipe must not change the exit code."""
    with contextlib.suppress(OSError):  # The log would go to the same stderr.
        os.write(2, f"{line}\n".encode(errors="replace"))
