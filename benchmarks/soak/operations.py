"""What the soak does. Each operation checks its own values. A new feature adds one to `WEIGHTS`."""

import contextlib
import ctypes
import functools
import importlib
import itertools
import operator
import os
import random
import subprocess
import time
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

import coexist
import coexist.driver

#: coexist has no adapter for this library, so a budget for it gives a reservation and a watchdog at little cost.
LIBRARY = "sqlite3"
#: The standing worker's share of the GPU. Another program must never be given more than the rest.
HELD_SHARE = 0.5
BLOCK_BYTES = 6 << 20
TABLE = np.arange(20_000)


class Block:
    """GPU memory with a checksum, in a sleeper."""

    def __init__(self) -> None:
        self._address = ctypes.c_uint64()
        self._checksum: int | None = None
        assert not self._driver().cuMemAlloc_v2(ctypes.byref(self._address), ctypes.c_size_t(BLOCK_BYTES))
        self.check_and_rewrite()

    def check_and_rewrite(self) -> None:
        driver, size = self._driver(), ctypes.c_size_t(BLOCK_BYTES)
        expected, self._checksum = self._checksum, None  # An interrupt may come at any step.
        found = ctypes.create_string_buffer(BLOCK_BYTES)
        assert not driver.cuMemcpyDtoH_v2(found, self._address, size)
        assert expected in (None, zlib.crc32(found)), "A sleeper's memory has changed."
        data = os.urandom(1021) * (BLOCK_BYTES // 1021 + 1)
        assert not driver.cuMemcpyHtoD_v2(self._address, data, size)
        self._checksum = zlib.crc32(data[:BLOCK_BYTES])

    def _driver(self) -> ctypes.CDLL:
        driver, context = coexist.driver.library(), ctypes.c_void_p()
        assert not (driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
        assert not driver.cuCtxSetCurrent(context)
        return driver


class Subject:
    """The workers that last from one operation to the next."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        #: The options of a short-lived worker that reserves memory.
        self.budget: Any = {"framework": LIBRARY, "memory": "256MiB", "timeout": timeout}
        self.worker = coexist.Worker(LIBRARY, memory=HELD_SHARE, timeout=timeout)
        self.state = self.worker.create(dict, {"kept": True})
        #: They do not both fit beside the standing worker.
        self.sleepers = [coexist.Worker(LIBRARY, memory="1536MiB", timeout=timeout, sleep=True) for _ in range(2)]
        self.blocks = [sleeper.create(Block) for sleeper in self.sleepers]

    def recover(self, *, may_have_lost_state: bool) -> None:
        """After a fault, check that the worker works and, unless the fault can cost that, still has its object."""
        if not may_have_lost_state:
            assert self.state["kept"]
            for block in self.blocks:
                block.check_and_rewrite()
            return
        for worker in (self.worker, *self.sleepers):
            for _ in range(2):  # The process may be dying, and may then have its fork server die too.
                with contextlib.suppress(coexist.WorkerDied):
                    worker.call(time.sleep, 0.005)
        self.state = self.worker.create(dict, {"kept": True})
        for index, sleeper in enumerate(self.sleepers):
            try:
                self.blocks[index].check_and_rewrite()
            except coexist.WorkerDied:
                self.blocks[index] = sleeper.create(Block)

    def settle(self) -> None:
        """End every worker, and leave a fork server for each kind, so that the footprint is always the same."""
        for worker in (self.worker, *self.sleepers):
            worker.shutdown()
        self.state = None
        self.blocks = []
        coexist.launch(int, coexist.task(int, **self.budget))
        with coexist.Worker(**self.budget, sleep=True) as sleeper:
            sleeper.call(int)


Operation = Callable[[Subject, random.Random], None]


def check(actual: Any, expected: Any) -> None:
    actual, expected = np.asarray(actual), np.asarray(expected)
    # `np.array_equal` would catch a signal handler's exception.
    is_equal = actual.shape == expected.shape and (actual == expected).all()
    assert is_equal, f"A wrong value: {actual!r:.200} in place of {expected!r:.200}."


def some_array(draw: random.Random) -> Any:
    """Return one that goes in the message, or in a block of any size."""
    start = draw.randrange(1 << 40)
    return np.arange(start, start + draw.choice([1, 1, 100, 5_000, draw.randrange(1, 100_000)]))


def call_with_number(subject: Subject, draw: random.Random) -> None:
    number = draw.random()
    assert subject.worker.call(abs, -number) == number


def call_with_array(subject: Subject, draw: random.Random) -> None:
    array = some_array(draw)
    check(subject.worker.call(np.negative, array), -array)


def call_with_bytes(subject: Subject, draw: random.Random) -> None:
    data = draw.randbytes(16) * draw.choice([1, 7_000, 60_000])
    assert subject.worker.call(lambda parts: parts[0][::-1], [data]) == data[::-1]


def call_that_raises(subject: Subject, draw: random.Random) -> None:
    key = draw.random()
    try:
        subject.worker.call(look_up, key)
    except KeyError as error:
        assert error.args == (key,)
    else:
        raise AssertionError("It did not raise.")


def call_back(subject: Subject, draw: random.Random) -> None:
    array = some_array(draw)
    seen: list[Any] = []
    check(subject.worker.call(append_and_read, coexist.by_reference(seen), array), array)
    check(seen, [array])


def use_proxy(subject: Subject, draw: random.Random) -> None:
    number = subject.state["number"] = draw.random()
    assert subject.state["number"] == number


def submit(subject: Subject, draw: random.Random) -> None:
    array = some_array(draw)
    future = subject.worker.submit(np.negative, array)
    future.add_done_callback(id)
    check(future.result(), -array)


def map_over_global(subject: Subject, draw: random.Random) -> None:
    indices = [draw.randrange(len(TABLE)) for _ in range(6)]
    check(list(subject.worker.map(lambda index, table=TABLE: table[index], indices)), indices)


def map_in_batches(subject: Subject, draw: random.Random) -> None:
    numbers = [draw.random() for _ in range(draw.randrange(2, 100))]
    check(list(subject.worker.map(operator.neg, numbers)), [-number for number in numbers])


def cancel_in_batch(subject: Subject, draw: random.Random) -> None:
    """A call must run exactly if it has not been cancelled."""
    log = subject.worker.create(list)
    futures = [subject.worker.submit(log.append, n) for n in range(30)]
    cancelled = {n for n in draw.sample(range(30), 5) if futures[n].cancel()}
    kept = [n for n in range(30) if n not in cancelled]
    for n in kept:
        futures[n].result()
    check(subject.worker.call(list, log), kept)


def call_with_nested(subject: Subject, draw: random.Random) -> None:
    array = some_array(draw)
    check(subject.worker.call(dict, {"parts": [array, array[:3]]})["parts"][0], array)


def run_preloaded_task(subject: Subject, draw: random.Random) -> None:
    number = draw.random()
    assert coexist.task(encode_slowly, timeout=subject.timeout)(number) == f"{number}"


def share_array(subject: Subject, draw: random.Random) -> None:
    shared, number = coexist.empty(2_000), draw.random()
    subject.worker.call(np.copyto, shared, number)
    check(shared, np.full(2_000, number))


def stream_from_worker(subject: Subject, draw: random.Random) -> None:
    array = some_array(draw)
    with coexist.Channel() as channel:
        future = subject.worker.submit(put_parts, channel, array)
        try:
            received = list(channel)
        except (coexist.RemoteError, coexist.WorkerDied):
            future.result()  # It has the writer's own error.
            raise
    future.result()
    check(np.concatenate(received), array)


def launch(subject: Subject, draw: random.Random) -> None:
    array = some_array(draw)
    with_budget = coexist.task(lambda: -2 * array, **subject.budget)
    check(sum(coexist.launch(lambda: array, with_budget, timeout=subject.timeout)), -array)


def launch_with_channel(subject: Subject, draw: random.Random) -> None:
    array, channel = some_array(draw), coexist.Channel()
    write = functools.partial(put_parts, channel, array)
    check(coexist.launch(write, lambda: np.concatenate(list(channel)), timeout=subject.timeout)[1], array)


def run_task_with_daemon(subject: Subject, draw: random.Random) -> None:
    assert coexist.task(start_daemon, timeout=subject.timeout)() != os.getpid()


def run_pipeline(subject: Subject, draw: random.Random) -> None:
    array = some_array(draw)
    stages: list[Any] = [coexist.task(np.negative, timeout=subject.timeout), coexist.task(np.flip, **subject.budget)]
    results = coexist.pipeline(np.array_split(array, 5), *stages)
    if draw.random() < 0.3:  # It is dropped while it runs.
        check(next(results)[::-1], -np.array_split(array, 5)[0])
    else:
        check(np.concatenate([part[::-1] for part in results]), -array)


def use_new_worker(subject: Subject, draw: random.Random) -> None:
    array = some_array(draw)
    with coexist.Worker(**subject.budget) as worker:
        futures = [worker.submit(np.add, array, n) for n in range(3)]
    check([future.result() for future in futures], [array + n for n in range(3)])


def sweep(subject: Subject, draw: random.Random) -> None:
    """Only one call fits at a time, so the others wait."""
    array = some_array(draw)
    task = coexist.task(np.add, **subject.budget | {"memory": "1GiB"})
    if draw.random() < 0.3:  # It is dropped while it runs.
        check(next(task.map(itertools.repeat(array), itertools.count())), array)
    else:
        with task.map([array] * 3, range(3)) as results:
            check(list(results), [array + n for n in range(3)])


def submit_task(subject: Subject, draw: random.Random) -> None:
    array = some_array(draw)
    future = coexist.task(np.negative, **subject.budget).submit(array)
    assert not future.cancelled()
    check(future.result(), -array)


def read_generator(subject: Subject, draw: random.Random) -> None:
    array, count = some_array(draw), draw.randrange(1, 5)
    stream: Any = subject.worker.call(lambda: (array + n for n in itertools.count()))
    with stream:
        check(list(itertools.islice(stream, count)), [array + n for n in range(count)])


def use_restarting_worker(subject: Subject, draw: random.Random) -> None:
    array = some_array(draw)
    with coexist.Worker(restart=True, max_calls=1, **subject.budget) as worker:
        check(worker.create(np.array, array).copy(), array)


def run_replicas(subject: Subject, draw: random.Random) -> None:
    array = some_array(draw)
    negate = coexist.stage(np.negative, replicas=2, batch=2, timeout=subject.timeout)
    with coexist.pipeline((array + n for n in range(5)), negate) as results:
        check(list(results), [-array - n for n in range(5)])


def use_pool(subject: Subject, draw: random.Random) -> None:
    array = some_array(draw)
    with coexist.Pool(2, timeout=subject.timeout) as pool:
        check(np.concatenate(pool.map(np.negative, np.array_split(array, 5))), -array)


def drain_pool(subject: Subject, draw: random.Random) -> None:
    numbers = [draw.random() for _ in range(3)]
    with coexist.Pool(1, timeout=subject.timeout) as pool:
        last = pool.apply_async(abs, [-numbers[0]])
        check(list(pool.imap(abs, numbers)), numbers)
        pool.close()
        pool.join()
        check(last.get(), numbers[0])


def take_turns(subject: Subject, draw: random.Random) -> None:
    for block in draw.sample(subject.blocks, 2):
        block.check_and_rewrite()


def sleep_and_wake(subject: Subject, draw: random.Random) -> None:
    index = draw.randrange(2)
    subject.sleepers[index].sleep()
    subject.blocks[index].check_and_rewrite()


def encode_slowly(number: float) -> str:
    """Use modules that take long enough to import for a fork server to preload them."""
    for name in ("email.policy", "http.server", "unittest.mock", "xml.dom.minidom"):
        importlib.import_module(name)
    return f"{number}"


def look_up(key: float) -> None:
    raise KeyError(key)


def append_and_read(log: list[Any], value: Any) -> Any:
    log.append(value)
    return log[0]


def put_parts(channel: coexist.Channel, array: Any) -> None:
    for part in np.array_split(array, 5):
        channel.put(part)


def start_daemon() -> int:
    """Leave a process behind, in a session of its own."""
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    return os.getpid()


#: How often each is drawn where there is no fault. A fault strikes each equally often.
WEIGHTS: dict[Operation, float] = {
    call_with_number: 500,
    call_with_array: 300,
    use_proxy: 100,
    submit: 60,
    call_with_nested: 30,
    map_in_batches: 8,
    cancel_in_batch: 3,
    call_that_raises: 8,
    share_array: 8,
    call_with_bytes: 8,
    call_back: 8,
    map_over_global: 3,
    stream_from_worker: 3,
    read_generator: 3,
    sleep_and_wake: 1,
    take_turns: 1,
    launch: 0.4,
    launch_with_channel: 0.4,
    run_task_with_daemon: 0.4,
    run_preloaded_task: 0.4,
    run_pipeline: 0.4,
    use_new_worker: 0.4,
    sweep: 0.2,
    submit_task: 0.2,
    use_pool: 0.2,
    drain_pool: 0.1,
    use_restarting_worker: 0.2,
    run_replicas: 0.2,
}
