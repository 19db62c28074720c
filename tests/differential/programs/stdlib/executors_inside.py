"""The function spreads its own work over threads, processes and coroutines."""

import asyncio
import concurrent.futures

import coexist

SCALE = 3


def scaled(x):
    return x * SCALE


async def gather(values):
    return await asyncio.gather(*(asyncio.to_thread(scaled, value) for value in values))


@coexist.task
def preprocess(values):
    with concurrent.futures.ProcessPoolExecutor(1) as processes:
        first = list(processes.map(scaled, values))
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        second = list(threads.map(scaled, first))
    return asyncio.run(gather(second))


def main():
    preprocess([1, 2])


if __name__ == "__main__":
    main()
