"""Generators, which give streams."""

import asyncio
import contextlib
import contextvars
import decimal
import functools
import itertools
import os
import signal
import threading
import time

import numpy as np
import pytest

import coexist
from testkit import support
from testkit.loops import in_a_loop, until


def counting(gates, stop=None, fail_at=None, hang_at=None):
    try:
        for n in itertools.islice(itertools.count(), stop):
            gates.note(n)
            if n == hang_at:
                time.sleep(600)
            yield 1 // (n != fail_at) * n
    finally:
        gates.note("finally")


async def counting_async(*args, **kwargs):
    with contextlib.closing(counting(*args, **kwargs)) as items:
        for n in items:
            await asyncio.sleep(0)
            yield n


class Model:
    def stream(self, *args, **kwargs):
        yield from counting(*args, **kwargs)

    async def stream_async(self, *args, **kwargs):
        async with contextlib.aclosing(counting_async(*args, **kwargs)) as items:
            async for n in items:
                yield n


@pytest.fixture(params=["call", "call async", "method", "method async", "task", "task async", "wrapped", "inline"])
def open_stream(request):
    kind, is_async = request.param.split()[0], "async" in request.param
    function = counting_async if is_async else counting
    if kind in ("task", "wrapped"):
        yield coexist.task(function if kind == "task" else lambda *args, **kwargs: function(*args, **kwargs))
        return
    with coexist.Worker("numpy", mode="inline" if kind == "inline" else None) as worker:
        if kind == "method":
            yield getattr(worker.create(Model), "stream_async" if is_async else "stream")
        else:
            yield functools.partial(worker.call, function)


def test_items_are_made_as_they_are_asked_for_and_an_exception_comes_in_its_place(open_stream, gates):
    stream = open_stream(gates, fail_at=2)
    assert gates.begun() == []
    assert [next(stream), gates.begun(), next(stream)] == [0, ["0"], 1]
    with pytest.raises(ZeroDivisionError):
        next(stream)
    assert list(stream) == []
    assert list(open_stream(gates, stop=3)) == [0, 1, 2]


def test_closing_or_dropping_an_endless_stream_runs_its_finally(open_stream, gates):
    with open_stream(gates) as stream:
        next(stream)
    assert gates.begun() == ["0", "finally"]
    assert list(stream) == []
    for _ in open_stream(gates):
        break
    assert gates.begun() == ["0", "finally"] * 2


@in_a_loop
async def test_async_for(open_stream, gates):
    assert [n async for n in open_stream(gates, stop=3)] == [0, 1, 2]
    with pytest.raises(ZeroDivisionError):
        [n async for n in open_stream(gates, fail_at=1)]
    async with open_stream(gates) as stream:
        await anext(stream)
    assert gates.begun().count("finally") == 3
    async for _ in open_stream(gates):
        break
    await until(lambda: gates.begun().count("finally") == 4)


@pytest.mark.parametrize("open_stream", ["call", "method async", "task"], indirect=True)
@in_a_loop
async def test_cancelling_the_wait_for_an_item_ends_the_stream(open_stream, gates):
    async def read():
        return [n async for n in open_stream(gates, hang_at=1)]

    reading = asyncio.create_task(read())
    await until(lambda: "1" in gates.begun())
    reading.cancel()
    await until(lambda: "finally" in gates.begun())
    assert [n async for n in open_stream(gates, stop=1)] == [0]


def test_other_calls_and_streams_run_between_its_items(worker, gates):
    first, second = (worker.call(counting, gates, 3) for _ in range(2))
    rows = [(a, b, worker.call(abs, -a), worker.submit(abs, -b).result()) for a, b in zip(first, second, strict=True)]
    assert rows == [(n,) * 4 for n in range(3)]


def test_timeout_is_for_each_item(gates):
    def slow():
        for n in range(5):
            time.sleep(0.5)
            yield n
        yield from counting(gates, hang_at=0)

    with coexist.Worker("numpy", timeout=2) as worker:
        pid, stream = worker.pid, worker.call(slow)
        assert list(itertools.islice(stream, 5)) == [0, 1, 2, 3, 4]
        with pytest.raises(TimeoutError, match="slow"):
            next(stream)
        assert (gates.begun(), worker.pid) == (["0", "finally"], pid)


def test_a_death_ends_the_stream_with_an_error(worker, gates):
    stream = worker.call(counting, gates)
    next(stream)
    os.kill(worker.pid, signal.SIGKILL)
    with pytest.raises(coexist.WorkerDied):
        next(stream)
    assert list(worker.call(counting, gates, 1)) == [0]


def test_ctrl_c_and_another_threads_close_end_a_wait_for_an_item(worker, gates):
    stream = worker.call(counting, gates, hang_at=0)
    support.when(gates.begun, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        next(stream)
    stream = worker.call(counting, gates, hang_at=0)
    support.when(lambda: len(gates.begun()) == 3, stream.close)
    assert list(stream) == []
    assert gates.begun() == ["0", "finally"] * 2


@pytest.mark.parametrize("open_stream", ["call", "method async", "task"], indirect=True)
@in_a_loop
async def test_another_tasks_aclose_ends_a_wait_for_an_item(open_stream, gates):
    async def read():
        return [n async for n in stream]

    stream = open_stream(gates, hang_at=1)
    reading = asyncio.create_task(read())
    await until(lambda: "1" in gates.begun())
    await stream.aclose()
    assert (await reading, gates.begun()) == ([0], ["0", "1", "finally"])


def test_a_generators_context_variables_are_its_own(worker):
    def strict():
        with decimal.localcontext(prec=3):
            while True:
                yield decimal.getcontext().prec

    first, second = worker.call(strict), worker.call(strict)
    assert [next(first), next(second), worker.call(lambda: decimal.getcontext().prec)] == [3, 3, 28]
    del first
    assert next(second) == 3
    second.close()
    assert worker.call(lambda: decimal.getcontext().prec) == 28


def test_a_generators_gradient_mode_is_its_own():
    def has_gradients():
        import torch

        return torch.is_grad_enabled()

    def tokens():
        import torch

        with torch.no_grad():
            while True:
                yield has_gradients()

    with coexist.Worker("torch") as worker:
        first, second = worker.call(tokens), worker.call(tokens)
        assert [next(first), next(second), worker.call(has_gradients)] == [False, False, True]
        del first
        assert next(second) is False
        del second
        assert worker.call(has_gradients)


def test_a_tasks_process_lasts_exactly_as_long_as_its_stream(gates):
    for end in (list, lambda stream: stream.close()):
        stream = coexist.task(counting)(gates, 2)
        next(stream)
        assert not support.is_gone(gates.pids()[-1])
        end(stream)
        assert support.is_gone(gates.pids()[-1])
    coexist.task(counting)(gates)  # It is never read, and so never runs.
    assert [list(each) for each in coexist.task(counting).map([gates] * 3, range(3))] == [[], [0], [0, 1]]
    assert list(coexist.task(counting).submit(gates, 2).result()) == [0, 1]


def test_a_stream_keeps_its_worker_and_shutdown_closes_it(gates):
    assert list(coexist.Worker("numpy").call(counting, gates, 1)) == [0]
    with coexist.Worker("numpy") as worker:
        stream = worker.call(counting_async, gates)
        next(stream)
    assert gates.begun() == ["0", "finally"] * 2
    with pytest.raises(RuntimeError, match="shut down"):
        next(stream)


def test_max_calls_waits_for_an_open_stream(gates):
    with coexist.Worker("numpy", max_calls=1) as worker:
        assert list(worker.call(counting, gates, 3)) == [0, 1, 2]
        assert worker.call(os.getpid) not in gates.pids()
        with worker.call(counting, gates), pytest.warns(UserWarning, match="as long as any stream is open"):
            worker.call(int)


def test_arrays_references_and_settings_in_a_stream(worker):
    def rows(report):
        array = np.zeros(100_000)
        for _ in range(3):
            array += 1
            report(np.geterr()["divide"])
            yield array

    seen = []
    stream = worker.call(rows, coexist.by_reference(seen.append))
    first = next(stream)
    with np.errstate(divide="raise"):
        assert [each[0] for each in (first, *stream)] == [1, 2, 3]
    assert seen == ["warn", "raise", "raise"]


def test_a_generator_that_loses_a_write_warns(worker):
    def appending(rows):
        yield 1
        rows.append(1)

    with pytest.warns(coexist.IsolationWarning, match="appending changed the list `rows`"):
        list(worker.call(appending, []))


def test_an_async_generator_keeps_its_task_and_context_across_items(worker):
    async def scoped():
        name = contextvars.ContextVar("name")
        name.set("mine")
        task = asyncio.current_task()
        async with asyncio.timeout(600):
            for _ in range(2):
                yield name.get(), asyncio.current_task() is task

    assert list(worker.call(scoped)) == [("mine", True)] * 2


def test_errors_of_closing_and_of_sending(worker, gates):
    def bad_end():
        try:
            yield 1
        finally:
            raise KeyError("cleanup")

    def bad_item():
        try:
            yield threading.Lock()
        finally:
            gates.note("finally")

    stream = worker.call(bad_end)
    next(stream)
    with pytest.raises(KeyError):
        stream.close()
    with pytest.raises(coexist.TransferError, match="bad_item"):
        next(worker.call(bad_item))
    support.wait_for(gates.begun)
    with pytest.raises(coexist.TransferError, match=r"list\(stream\)"):
        worker.call(list, worker.call(bad_end))


def test_where_there_is_no_stream_the_error_says_so(worker, gates):
    channel = coexist.Channel()
    with pytest.raises(coexist.TransferError, match="Only a task or a Worker streams"):
        coexist.launch(lambda: counting(gates))
    with pytest.raises(coexist.TransferError, match="both yield and use a Channel"):
        worker.call(lambda: (channel.put(n) for n in range(2)))
