"""A Manager's objects work, a task can go to a pool, and a spawned pool in a worker has the script's globals."""

import multiprocessing, coexist, multiprocess

RATE = 3


@coexist.task
def square(x):
    return x * x


def scaled(x):
    return x * RATE


def with_a_pool():
    with multiprocess.get_context("spawn").Pool(1) as pool:
        return pool.map(scaled, [1, 2])


with multiprocessing.get_context("fork").Manager() as manager:
    queue = manager.Queue()
    coexist.launch(lambda: queue.put(1))
    assert queue.get() == 1
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map(square, [2, 3]) == [4, 9]
assert coexist.launch(with_a_pool) == ([3, 6],)
