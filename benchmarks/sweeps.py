"""Measures how full a sweep keeps two unequal GPUs, and how the caller's costs grow with the number of items.

It runs on the simulated GPU, since the trials only hold memory and wait. It fails if an aim is missed.
"""

import argparse
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import psutil

import coexist
from coexist.engine import selection
from coexist.ledger import entries

MiB = 1 << 20
SAMPLE_SECONDS = 0.05
LEAST_BUSY = 0.9
MOST_TIME_RATIO = 12.0
MOST_GROWTH = 4 * MiB


def hold_and_wait(seconds: float) -> float:
    import torch

    start = time.perf_counter()
    held = torch.empty(800 * MiB, dtype=torch.uint8, device="cuda")
    time.sleep(seconds)
    del held
    return time.perf_counter() - start


def busy_parts(memory: str, seconds: float, waves: int) -> tuple[int, float, float]:
    """Return the number of slots, and the parts of their time that were reserved, and spent inside the function."""
    task = coexist.task(hold_and_wait, memory=memory)
    list(task.map([seconds] * 2))  # The import, and each card's measurement.
    slots = selection.count_slots(task._resolve()[0])
    samples: list[int] = []
    has_ended = threading.Event()

    def sample() -> None:
        while not has_ended.wait(SAMPLE_SECONDS):
            samples.append(sum(not entry.is_waiting for entry in entries.read()))

    threading.Thread(target=sample, daemon=True).start()
    start = time.perf_counter()
    inside = sum(task.map([seconds] * slots * waves))
    elapsed = time.perf_counter() - start
    has_ended.set()
    return slots, statistics.fmean(samples or [0]) / slots, inside / (slots * elapsed)


def cost_of(results: Callable[[int], Iterable[Any]], count: int) -> tuple[float, int]:
    """Return the seconds for this many items, and the caller's largest private memory meanwhile."""
    most = 0
    start = time.perf_counter()
    for index, _ in enumerate(results(count)):
        if index % max(1, count // 10) == 0:
            most = max(most, psutil.Process().memory_full_info().uss)
    return time.perf_counter() - start, most


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="how long each trial waits")
    parser.add_argument("--waves", type=int, default=6, help="how many trials each slot gets")
    parser.add_argument("--calls", type=int, default=100, help="the smaller number of a task's calls")
    options = parser.parse_args()
    are_met = []
    for memory in ("1GiB", "auto"):
        slots, reserved, inside = busy_parts(memory, options.seconds, options.waves)
        are_met.append(reserved >= LEAST_BUSY)
        print(
            f"memory={memory}: {slots} slots, {reserved:.1%} of their time reserved, {inside:.1%} inside the function"
        )

    task = coexist.task(abs, framework="numpy")
    with coexist.Pool(2, framework="numpy") as pool:
        workloads: dict[str, tuple[Callable[[int], Iterable[Any]], int]] = {
            "task.map": (lambda count: task.map(range(count)), options.calls),
            "Pool.imap": (lambda count: pool.imap(abs, range(count)), 100 * options.calls),
        }
        for name, (results, count) in workloads.items():
            cost_of(results, count)
            (seconds, memory_before), (longer, memory_after) = cost_of(results, count), cost_of(results, 10 * count)
            growth = memory_after - memory_before
            are_met += [longer / seconds <= MOST_TIME_RATIO, growth <= MOST_GROWTH]
            print(
                f"{name}: {count:,} items in {seconds:.2f} s, and ten times as many in {longer / seconds:.1f} times "
                f"that, with {growth / MiB:+.1f} MiB in the caller"
            )
    sys.exit(not all(are_met))


if __name__ == "__main__":
    main()
