"""Measures awaited calls, streams and replicas, as ratios in one run, and the memory over many requests.

It fails if an aim is missed.
"""

import argparse
import asyncio
import collections
import itertools
import os
import statistics
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import loky
import peers
import psutil
from bench import leave_the_network

import coexist

MiB = 1 << 20
MOST_AWAIT_RATIO = 3.0
MOST_ITEM_RATIO = 1.0
LEAST_SPEEDUP = 1.7
MOST_GROWTH = 4 * MiB

#: A line of the report, and whether its aim is met.
Finding = tuple[str, bool]


def nothing() -> None:
    pass


def endless() -> Iterator[None]:
    while True:
        yield None


def compute(steps: int) -> int:
    return sum(n * n for n in range(steps))


class Actor:
    def nothing(self) -> None:
        pass


def median_ratio(times: list[float], others: list[float]) -> float:
    return statistics.median(one / other for one, other in zip(times, others, strict=True))


def time_calls(function: Callable[[], object], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        function()
    return (time.perf_counter() - start) / count


async def time_awaits(start_one: Callable[[], Awaitable[Any]], count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        await start_one()
    return (time.perf_counter() - start) / count


def calls(rounds: int, count: int, with_ray: bool) -> Iterator[Finding]:
    """Each kind takes its turn in every round, since the machine's speed drifts."""
    with coexist.Worker("numpy") as worker, loky.ProcessPoolExecutor(1) as executor, asyncio.Runner() as runner:
        worker.call(nothing)
        stream = worker.call(endless)
        plain = {"a call": lambda: worker.call(nothing), "a streamed item": lambda: next(stream)}
        awaited: dict[str, Callable[[], Awaitable[Any]]] = {
            "an awaited call": lambda: worker.submit(nothing),
            "loky": lambda: runner.get_loop().run_in_executor(executor, nothing),
        }
        if with_ray:
            awaited["a Ray actor"] = peers._ray().remote(Actor).remote().nothing.remote
        times = collections.defaultdict[str, list[float]](list)
        for _ in range(rounds + 1):
            for name, function in plain.items():
                times[name].append(time_calls(function, count))
            for name, start_one in awaited.items():
                times[name].append(runner.run(time_awaits(start_one, count)))

    def compare(name: str, other: str, most: float) -> Finding:
        ratio = median_ratio(times[name][1:], times[other][1:])  # The first round starts the processes.
        own, others = (statistics.median(times[each]) * 1e6 for each in (name, other))
        return f"{name}: {own:.1f} us, {ratio:.2f} times {other}, {others:.1f} us", ratio <= most

    yield compare("a streamed item", "a call", MOST_ITEM_RATIO)
    yield compare("an awaited call", "a call", MOST_AWAIT_RATIO)
    yield from (compare("an awaited call", peer, 1) for peer in list(awaited)[1:])


def replicas(rounds: int, count: int) -> Iterator[Finding]:
    def seconds(replicas: int) -> float:
        results = coexist.pipeline([300_000] * count, coexist.stage(compute, replicas=replicas))
        start = time.perf_counter()
        collections.deque(results, 0)
        return time.perf_counter() - start

    one, two = zip(*((seconds(1), seconds(2)) for _ in range(rounds)), strict=True)
    speedup = median_ratio(list(one), list(two))
    each = statistics.median(one) / count * 1e3
    yield f"two replicas of a stage that computes for {each:.0f} ms: {speedup:.2f} times one", speedup >= LEAST_SPEEDUP


def growth(name: str, take: Callable[[int], object], count: int) -> Finding:
    """Compare the private memory of the caller and its workers after a tenth of the work, and after all."""

    def private_memory() -> int:
        return sum(each.memory_full_info().uss for each in [psutil.Process(), *psutil.Process().children(True)])

    take(count // 10)
    before, start = private_memory(), time.perf_counter()
    take(count)
    each, grown = (time.perf_counter() - start) / count * 1e6, private_memory() - before
    return f"{count:,} {name}, at {each:.0f} us each: {grown / MiB:+.1f} MiB", grown <= MOST_GROWTH


def memory(count: int) -> Iterator[Finding]:
    def skip(items: Iterator[Any]) -> Callable[[int], object]:
        return lambda number: collections.deque(itertools.islice(items, number), 0)

    with coexist.Worker("numpy", restart=True) as worker, asyncio.Runner() as runner:
        yield growth("awaited calls", lambda n: runner.run(time_awaits(lambda: worker.submit(nothing), n)), count)
        yield growth("streamed items", skip(worker.call(endless)), count)
    with coexist.pipeline(itertools.count(), coexist.stage(abs, replicas=2)) as results:
        yield growth("items through two replicas", skip(results), count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only to see that it works, and with no Ray")
    tiny = parser.parse_args().tiny
    if not tiny:
        leave_the_network()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    findings = itertools.chain(
        memory(100 if tiny else 100_000),  # First, since Ray's processes would count.
        replicas(*(1, 4) if tiny else (7, 100)),
        calls(*(2, 10) if tiny else (25, 300), with_ray=not tiny),
    )
    are_met = []
    for text, is_met in findings:
        print(f"{'met' if is_met else 'MISSED':6} {text}")
        are_met.append(is_met)
    sys.exit(not all(are_met))


if __name__ == "__main__":
    main()
