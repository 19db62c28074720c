"""Runs each workload at a usual size and at ten times that, and fails if the cost of one unit has more than doubled.

The cost is the caller's own CPU time. Each figure is the best of three runs.
"""

import functools
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import coexist
from coexist.ipc.pool import Pool

MAX_RATIO = 2.0
TABLE = np.ones(1 << 20, "u1")


def queued_calls(worker: coexist.Worker, count: int) -> None:
    with coexist.Worker("numpy") as own:
        for _ in range(count):
            own.submit(time.sleep, 0.0001)


def cancelled_calls(worker: coexist.Worker, count: int) -> None:
    own = coexist.Worker("numpy")
    own.submit(time.sleep, 0.5)
    for _ in range(count):
        own.submit(int)
    own.shutdown(cancel_futures=True)


def items_mapped_over_a_global(worker: coexist.Worker, count: int) -> None:
    list(worker.map(lambda index: TABLE[index], range(count)))


def live_proxies(worker: coexist.Worker, count: int) -> None:
    proxies = [worker.create(list) for _ in range(count)]
    proxies.clear()
    worker.call(int)


def live_results(worker: coexist.Worker, count: int) -> None:
    results = [worker.call(np.ones, 5_000) for _ in range(count)]
    results.clear()


def classes_sent(worker: coexist.Worker, count: int) -> None:
    for number in range(count):
        worker.call(id, type("Trial", (), {"number": number}))


def blocks_in_a_fragmented_arena(worker: coexist.Worker, count: int) -> None:
    pool = Pool()
    kept = [pool.allocate(4096) for _ in range(2 * count)][::2]
    kept += [pool.allocate(8192) for _ in range(count)]
    pool.abandon()


def arrays_in_one_call(worker: coexist.Worker, count: int) -> None:
    worker.call(len, [np.ones(5_000) for _ in range(count)])


def mebibytes_of_bytes(worker: coexist.Worker, count: int) -> None:
    worker.call(len, bytes(count << 20))


def items_waiting_in_a_channel(worker: coexist.Worker, count: int) -> None:
    channel = coexist.Channel(count)
    with channel:
        for number in range(count):
            channel.put(number)
    list(channel)


def items_through_a_pipeline(worker: coexist.Worker, count: int) -> None:
    list(coexist.pipeline(range(count), abs))


def functions_in_one_launch(worker: coexist.Worker, count: int) -> None:
    coexist.launch(*[int] * count)


USUAL_SIZES: dict[Callable[[coexist.Worker, int], None], int] = {
    queued_calls: 1_000,
    cancelled_calls: 1_000,
    items_mapped_over_a_global: 100,
    live_proxies: 200,
    live_results: 500,
    classes_sent: 30,
    blocks_in_a_fragmented_arena: 3_000,
    arrays_in_one_call: 500,
    mebibytes_of_bytes: 64,
    items_waiting_in_a_channel: 2_000,
    items_through_a_pipeline: 2_000,
    functions_in_one_launch: 4,
}


def cpu_seconds(work: Callable[[], Any]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def main() -> None:
    ratios = []
    for workload, size in USUAL_SIZES.items():
        with coexist.Worker("numpy") as worker:
            usual, large = (
                min(cpu_seconds(functools.partial(workload, worker, count)) for _ in range(3)) / count
                for count in (size, 10 * size)
            )
        ratios.append(large / usual)
        name = workload.__name__.replace("_", " ")
        print(f"{name:30} {size:6,} to {10 * size:6,}: {usual * 1e6:7.1f} to {large * 1e6:7.1f} us, {ratios[-1]:.2f}")
    sys.exit(max(ratios) > MAX_RATIO)


if __name__ == "__main__":
    main()
