"""Futures that are awaited, and `async def` functions."""

import asyncio
import concurrent.futures
import contextvars
import functools
import os
import threading
import time
import traceback

import numpy as np
import pytest

import coexist
from testkit import support
from testkit.loops import in_a_loop, until


async def doubled(n):
    await asyncio.sleep(0)
    return 2 * n


class Model:
    def plain(self, n):
        return n + 1

    def itself(self):
        return self

    async def answer(self, n):
        return await doubled(n)

    async def fluent(self):
        return self

    async def loop_id(self):
        return id(asyncio.get_running_loop())

    async def tick_in_background(self, path):
        async def tick():
            await asyncio.sleep(0.05)
            path.touch()
            try:
                await asyncio.Event().wait()
            finally:
                path.unlink()

        self.task = asyncio.create_task(tick())


@in_a_loop
async def test_a_future_is_awaited_and_stays_a_standard_one(worker):
    future = worker.submit(pow, 2, 5)
    assert isinstance(future, concurrent.futures.Future)
    assert [await future, await future, future.result()] == [32, 32, 32]
    assert await asyncio.gather(*(worker.submit(abs, -n) for n in range(20))) == list(range(20))
    assert await asyncio.get_running_loop().run_in_executor(worker, abs, -1) == 1
    assert await coexist.task(pow).submit(2, 3) == 8
    with pytest.raises(ZeroDivisionError) as caught:
        await worker.submit(lambda: 1 / 0)
    assert "1 / 0" in "".join(traceback.format_exception(caught.value))
    with pytest.raises(RuntimeError, match="StopIteration"):
        await worker.submit(lambda: next(iter(())))
    with pytest.raises(coexist.TransferError):
        await worker.submit(id, threading.Lock())


@in_a_loop
async def test_an_argument_is_still_packed_at_once_unless_the_future_is_awaited_at_once(worker):
    array = np.zeros(1_000_000)
    future = worker.submit(np.sum, array)
    array += 1
    assert await future == 0


class PackedSlowly:
    """Can be pickled only while the loop runs."""

    def __init__(self):
        self.has_begun, self.may_end = threading.Event(), threading.Event()

    def __reduce__(self):
        self.has_begun.set()
        assert self.may_end.wait(30)
        return int, (7,)


@pytest.mark.parametrize("kind", ["worker", "task"])
@in_a_loop
async def test_the_loop_runs_while_an_argument_is_packed(worker, kind):
    slow = PackedSlowly()

    async def call():
        return await (worker.submit(abs, slow) if kind == "worker" else coexist.task(abs).submit(slow))

    calling = asyncio.create_task(call())
    await until(slow.has_begun.is_set)
    slow.may_end.set()
    assert await calling == 7


@in_a_loop
async def test_a_call_that_is_packed_on_a_thread_has_this_ones_settings_and_line(worker):
    with np.errstate(divide="raise"):
        assert (await worker.submit(lambda _: np.geterr(), {}))["divide"] == "raise"
    with pytest.warns(coexist.IsolationWarning) as caught:
        await worker.submit(lambda rows: rows.append(1), [])
    assert caught[0].filename == __file__


@in_a_loop
async def test_the_loop_runs_while_a_worker_starts(gates):
    async with coexist.Worker("numpy", setup=lambda: gates.enter("setup")) as worker:
        calling = asyncio.ensure_future(worker.submit(abs, -1))
        await until(gates.begun)
        gates.open()
        assert await calling == 1


async def suspended(gates):
    try:
        gates.note("running")
        await asyncio.Event().wait()
    finally:
        gates.note("finally")


def blocked(gates):
    try:
        gates.note("running")
        time.sleep(600)
    finally:
        gates.note("finally")


async def blocked_in_a_coroutine(gates):
    blocked(gates)


@pytest.mark.parametrize("function", [suspended, blocked, blocked_in_a_coroutine])
@in_a_loop
async def test_cancelling_the_await_stops_the_call_and_keeps_the_worker(worker, gates, function):
    model, pid = worker.create(Model), worker.pid
    running = asyncio.ensure_future(worker.submit(function, gates))
    queued = asyncio.ensure_future(worker.submit(gates.note, "queued"))
    await until(gates.begun)
    for each in (queued, running):
        each.cancel()
        with pytest.raises(asyncio.CancelledError):
            await each
    assert await model.answer(2) == 4
    assert (worker.pid, gates.begun()) == (pid, ["running", "finally"])


@in_a_loop
async def test_a_call_that_ignores_the_cancellation_is_not_killed(config_file, gates):
    def stubborn():
        try:
            gates.enter("first")
        except KeyboardInterrupt:
            gates.enter("second")

    config_file("grace = 0")
    async with coexist.Worker("numpy") as worker:
        calling = asyncio.ensure_future(worker.submit(stubborn))
        await until(gates.begun)
        calling.cancel()
        await until(lambda: len(gates.begun()) == 2)
        gates.open()
        assert await worker.submit(os.getpid) == gates.pids()[0]


@in_a_loop
async def test_cancelling_a_tasks_await_ends_its_process(gates):
    calling = asyncio.ensure_future(coexist.task(blocked).submit(gates))
    await until(gates.begun)
    calling.cancel()
    await until(lambda: support.is_gone(gates.pids()[0]))
    assert gates.begun() == ["running", "finally"]


def test_without_a_loop_an_async_function_gives_its_result(worker):
    assert worker.call(doubled, 1) == worker.submit(doubled, 1).result() == coexist.task(doubled)(1) == 2
    assert [worker.call(doubled, n) for n in range(30)] == list(range(0, 60, 2))
    assert coexist.launch(lambda: doubled(1), lambda: doubled(2), mode="partition") == (2, 4)
    assert list(coexist.pipeline(range(3), doubled)) == [0, 2, 4]
    assert worker.create(Model).answer(2) == 4
    assert worker.call(lambda: asyncio.run(doubled(3))) == 6


@pytest.mark.parametrize("mode", ["isolate", "inline"])
@in_a_loop
async def test_a_proxys_methods_in_a_coroutine(mode):
    async with coexist.Worker("numpy", mode=mode) as worker:
        model = worker.create(Model)
        assert model.plain(1) == await worker.submit(model.plain, 1) == await model.answer(1) == 2
        assert await asyncio.gather(*[model.answer(n) for n in range(3)]) == [0, 2, 4]
        assert await model.fluent() is model
        assert type(await worker.submit(model.itself)) is Model
        # A plain function has no way to await, as in a notebook's cell.
        assert (lambda: model.loop_id())() == await model.loop_id()


def test_the_loop_lasts_and_runs_while_the_worker_is_idle(tmp_path):
    with coexist.Worker("numpy") as worker:
        model = worker.create(Model)
        first = model.loop_id()
        model.tick_in_background(tmp_path / "alive")
        support.wait_for((tmp_path / "alive").exists)
        assert model.loop_id() == first
    assert not (tmp_path / "alive").exists()


def test_a_timeout_cancels_a_coroutine_and_keeps_its_loop(gates):
    with coexist.Worker("numpy", timeout=2) as worker:
        model = worker.create(Model)
        first = model.loop_id()
        with pytest.raises(TimeoutError):
            worker.call(suspended, gates)
        assert (model.loop_id(), gates.begun()) == (first, ["running", "finally"])


def test_a_coroutine_warns_of_lost_writes_and_can_call_back(worker):
    async def append(rows):
        await asyncio.sleep(0)
        rows.append(1)

    with pytest.warns(coexist.IsolationWarning, match="rows"):
        worker.call(append, [])
    rows = []
    worker.call(append, coexist.by_reference(rows))
    assert rows == [1]


@in_a_loop
async def test_a_callback_of_an_awaited_call_sees_the_tasks_context(worker):
    name = contextvars.ContextVar("name")
    name.set("request")
    assert await worker.submit(lambda read: read(), coexist.by_reference(lambda: name.get())) == "request"


def test_a_script_without_asyncio_does_not_import_it(script):
    source = """
        import sys, coexist
        with coexist.Worker("numpy") as worker:
            print(worker.submit(lambda: "asyncio" in sys.modules).result(), "asyncio" in sys.modules)
    """
    assert script(source) == "False False\n"


def test_run_in_executor_under_uvloop(script):
    source = """
        import asyncio, coexist, uvloop

        async def main():
            with coexist.Worker("numpy") as worker:
                print(await asyncio.get_running_loop().run_in_executor(worker, sum, [1, 2]))

        uvloop.run(main())
    """
    assert script(source) == "3\n"


@in_a_loop
async def test_asyncio_wait(worker, gates):
    quick, slow = worker.submit(time.sleep, 0.05), coexist.task(gates.enter).submit(1)
    assert await asyncio.wait([quick, slow], return_when=asyncio.FIRST_COMPLETED) == ({quick}, {slow})
    gates.open()
    assert await asyncio.wait([slow]) == ({slow}, set())


@in_a_loop
async def test_a_cancelled_call_does_not_stop_the_setup(gates):
    async with coexist.Worker("numpy", setup=lambda: gates.enter("setup")) as worker:
        calling = asyncio.ensure_future(worker.submit(time.sleep, 600))
        await until(gates.begun)
        calling.cancel()
        await until(lambda: any(each.name == "coexist-stop" for each in threading.enumerate()))
        gates.open()
        assert [await worker.submit(os.getpid)] == gates.pids()


@in_a_loop
async def test_static_cached_and_decorated_methods_do_not_wait_for_a_busy_worker(worker, gates):
    def passing_on(function):
        return functools.wraps(function)(lambda *args: function(*args))

    class Methods:
        static = staticmethod(doubled)
        cached = functools.cache(abs.__call__)
        decorated = passing_on(Model.answer)

    methods = worker.create(Methods)
    busy = worker.submit(gates.enter, 0)
    static, _, decorated = methods.static, methods.cached, methods.decorated
    gates.open()
    assert [await busy, await static(1), await decorated(2)] == [0, 2, 4]
