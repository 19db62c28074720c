"""Helps tests that are coroutines."""

import asyncio
import functools


def in_a_loop(test):
    """Make a plain test of a coroutine function."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        return asyncio.run(test(*args, **kwargs))

    return run


async def until(condition, seconds=60):
    await asyncio.sleep(0)  # So that new tasks have begun, even if the condition holds already.
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)
