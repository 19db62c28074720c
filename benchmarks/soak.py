"""Many calls and launches, with workers killed at random. Fails on a hang, a wrong value, or growth in the caller."""

import argparse
import collections
import contextlib
import faulthandler
import functools
import gc
import random
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil

import coexist

HANG_SECONDS = 60
MAX_GROWTH = 8 << 20

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--calls", type=int, default=100_000)
parser.add_argument("--launches", type=int, default=1_000)
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
chance, counts, finished = random.Random(options.seed), collections.Counter[str](), threading.Event()


def kill_at_random() -> None:
    """Workers are this process's grandchildren."""
    own = random.Random(options.seed + 1)
    while not finished.wait(own.expovariate(5)):
        with contextlib.suppress(psutil.Error, IndexError):
            own.choice([each for server in psutil.Process().children() for each in server.children()]).kill()
            counts["kills"] += 1


def check(work: Callable[[], Any], expected: Any, kind: str) -> None:
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
    try:
        counts["right" if np.array_equal(work(), expected) else "wrong"] += 1
    except coexist.WorkerDied:
        counts["died"] += 1
    counts[kind] += 1


def one_call(worker: coexist.Worker, n: int) -> None:
    array = np.arange(n, n + chance.choice([1, 1, 100, 5_000, 100_000]))
    ways: list[Callable[[], Any]] = [
        lambda: worker.call(np.negative, array),
        lambda: worker.submit(np.negative, array).result(),
    ]
    check(chance.choice(ways), -array, "calls")


def one_launch(n: int) -> None:
    array, channel = np.arange(n, n + 50_000), coexist.Channel()

    def write() -> None:
        for part in np.split(array, 5):
            channel.put(part)

    ways: list[Callable[[], Any]] = [
        lambda: sum(coexist.launch(lambda: array, lambda: -2 * array)),
        lambda: coexist.launch(write, lambda: -np.concatenate(list(channel)))[1],
        lambda: np.concatenate(list(coexist.pipeline(functools.partial(np.split, array, 5), np.negative))),
    ]
    check(chance.choice(ways), -array, "launches")


def footprint() -> tuple[int, int, int]:
    """Private memory, descriptors and threads."""
    gc.collect()
    caller = psutil.Process()
    descriptors = min(caller.num_fds() for _ in range(200))  # The killer opens a file now and then.
    return caller.memory_info().rss - caller.memory_info().shared, descriptors, caller.num_threads()


def run_tenth(tenth: int) -> tuple[int, int, int]:
    with coexist.Worker("numpy") as worker:
        for n in range(options.calls * tenth // 10, options.calls * (tenth + 1) // 10):
            one_call(worker, n)
    for n in range(options.launches * tenth // 10, options.launches * (tenth + 1) // 10):
        one_launch(n)
    finished.wait(0.5)  # Dropped channels are closed in the background.
    memory, descriptors, threads = now = footprint()
    done = f"{counts['calls']:7,} calls {counts['launches']:5,} launches"
    print(f"{done}: {memory / 2**20:5.1f} MiB, {descriptors} descriptors, {threads} threads")
    return now


coexist.launch(int)
threading.Thread(target=kill_at_random, daemon=True).start()
footprints = [run_tenth(tenth) for tenth in range(10)]
settled, last = footprints[1], footprints[-1]
finished.set()
faulthandler.cancel_dump_traceback_later()
is_flat = last[0] - settled[0] < MAX_GROWTH and last[1] <= settled[1] and last[2] <= settled[2]
passed = is_flat and not counts["wrong"] and counts["died"] <= counts["kills"]
print(", ".join(f"{counts[name]:,} {name}" for name in ("kills", "died", "right", "wrong")), "and no hang")
print("PASSED" if passed else "FAILED")
sys.exit(not passed)
