"""The host transport: what is copied, what is shared, and when memory goes back."""

import gc
import itertools
import mmap
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import coexist
from coexist.ipc.pool import Pool
from testkit import support
from testkit.support import MiB


def address(array):
    return array.ctypes.data


def test_a_value_is_a_private_writable_copy(worker):
    def overwrite(array):
        array[:] = 7
        return array

    for size in (4, MiB):
        sent = np.zeros(size)
        sent.flags.writeable = False
        back = worker.call(overwrite, sent)
        back += 1
        assert not sent.any() and (back == 8).all()


def test_results_outlive_their_worker_and_later_calls(worker):
    kept = [worker.call(np.full, 100_000, n)[::2] for n in range(20)]
    for n in range(20):
        worker.call(np.full, 100_000, -n)
    worker.shutdown()
    del kept[::2]
    assert [(part.min(), part.max()) for part in kept] == [(n, n) for n in range(1, 20, 2)]


def test_an_argument_that_the_worker_keeps_is_never_overwritten(worker):
    kept = worker.create(list)
    for n in range(10):
        kept.append(np.full(100_000, n))
    assert worker.call(lambda arrays: [set(a.tolist()) for a in arrays], kept) == [{n} for n in range(10)]


def test_memory_is_mapped_once_and_reused(worker):
    array = np.ones(MiB)
    seen = {worker.call(address, array) for _ in range(20)} | {address(worker.call(np.ones, MiB)) for _ in range(20)}
    assert len(seen) == 2


def test_an_array_is_copied_once_and_read_in_place(worker):
    import tracemalloc

    def peak_of(work):
        tracemalloc.start()
        work()
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    strided = np.ones((4 * MiB, 2))[:, 0]
    worker.call(tracemalloc.start)
    assert peak_of(lambda: worker.call(lambda array: array, strided))[0] < MiB
    assert worker.call(tracemalloc.get_traced_memory)[1] < 4 * MiB


def test_small_values_need_no_shared_memory(worker):
    assert worker.call(np.negative, np.ones(100)).sum() == -100
    assert support.arena_mappings(worker.pid) == []


def test_a_view_carries_only_its_own_bytes(worker):
    whole = np.ones(8 * MiB)
    assert worker.call(lambda part: (part.sum(), support.resident_shared_bytes()), whole[::1024])[1] < MiB


def test_thousands_of_live_arrays_need_few_descriptors(worker):
    before = len(support.descriptors()), len(support.descriptors(worker.pid))
    results = worker.call(lambda arrays: arrays, [np.full(5000, n) for n in range(3000)])
    shared = [coexist.empty(10) for _ in range(3000)]
    assert worker.call(len, shared) == 3000
    assert all(result[-1] == n for n, result in enumerate(results))
    assert len(support.descriptors()) - before[0] < 8 and len(support.descriptors(worker.pid)) - before[1] < 8


def test_idle_memory_goes_back_to_the_system(worker):
    def held():
        return support.resident_shared_bytes() + support.resident_shared_bytes(worker.pid)

    before = held()
    kept, dropped = worker.call(lambda array: (array[:10_000], array), np.ones(8 * MiB))
    assert held() > before + 100 * MiB
    del dropped
    assert support.eventually(lambda: held() < before + MiB)
    assert kept.all() and worker.call(lambda array: array, np.ones(8 * MiB)).all()


def test_a_burst_is_freed_while_small_calls_go_on(worker):
    before = support.resident_shared_bytes()
    worker.call(len, np.ones(4 * MiB))
    small = np.ones(10_000)
    assert support.eventually(lambda: worker.call(len, small) and support.resident_shared_bytes() < before + MiB)


def test_a_dead_workers_results_are_freed_one_by_one():
    [(small, large)] = coexist.launch(lambda: (np.ones(10_000), np.ones(4 * MiB)))
    assert large.all()
    before = support.resident_shared_bytes()
    del large
    assert before - support.resident_shared_bytes() >= 30 * MiB
    assert small.all()


def test_more_than_the_machine_has_is_refused(worker):
    with pytest.raises(coexist.TransferError, match=r"args\[0\].*available"):
        worker.call(len, np.broadcast_to(np.ones(1), 1 << 42))


def test_nesting_has_a_limit(worker):
    def nested(depth):
        value = np.ones(1)
        for _ in range(depth):
            value = {"in": [value]}
        return value

    assert repr(worker.call(lambda value: value, nested(100))) == repr(nested(100))
    with pytest.raises(coexist.TransferError, match="nested too deeply"):
        worker.call(id, nested(100_000))


@given(st.lists(st.integers(0, 40 * MiB) | st.none(), max_size=40), st.randoms())
def test_blocks_never_overlap_and_all_space_comes_back(steps, random):
    pool, live = Pool(), []
    for size in steps:
        if size is not None:
            live.append(pool.allocate(size))
            assert live[-1].size >= size and live[-1].address % mmap.PAGESIZE == 0
        elif live:
            del live[random.randrange(len(live))]
        spans = sorted((block.address, block.address + block.size) for block in live)
        assert all(left[1] <= right[0] for left, right in itertools.pairwise(spans))
    live.clear()
    pool._reclaim()
    assert all(space.is_unused() for space in pool._spaces.values())
    pool.abandon()


def test_empty_shares_writes_both_ways(worker):
    array = coexist.empty((4, 6), "int32")
    array[:] = 0
    kept = worker.create(list, [array[1::2, ::-2]])
    worker.call(lambda views: views[0].fill(5), kept)
    assert array.sum() == 30 and array[1, 5] == 5
    array[3, 1] = 9
    back = kept[0]
    assert back[1, 2] == 9 and np.shares_memory(back, array)
    coexist.launch(lambda: array.T[0].fill(1))
    assert array[:, 0].tolist() == [1] * 4


def test_empty_from_a_worker_can_be_passed_on(worker):
    [array] = coexist.launch(lambda: coexist.empty(3))
    worker.call(np.ndarray.fill, array, 2)
    assert array.tolist() == [2, 2, 2]


def test_empty_is_not_reused_while_a_worker_holds_it(worker):
    array = coexist.empty(1000)
    array[:] = 1
    kept = worker.create(list, [array])
    del array
    for other in [coexist.empty(1000) for _ in range(10)]:
        other[:] = 2
    assert worker.call(lambda arrays: arrays[0].sum(), kept) == 1000


def test_empty_is_freed(worker):
    before = support.resident_shared_bytes()
    array = coexist.empty(4 * MiB)
    worker.call(lambda shared: shared.fill(1) or shared, array)
    assert array.all()
    del array
    assert support.eventually(lambda: support.resident_shared_bytes() < before + MiB)


def test_empty_takes_what_numpy_takes():
    for shape, dtype in [((), "f4"), (0, "i1"), ([2, 0], bool), (np.int64(3), "U2"), (np.array([1, 2]), "S")]:
        ours, theirs = coexist.empty(shape, dtype), np.empty(shape, dtype)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    with pytest.raises(ValueError, match="negative"):
        coexist.empty(-1)
    with pytest.raises(coexist.TransferError, match="pointers"):
        coexist.empty(1, object)


def test_a_fork_keeps_received_arrays_private(worker):
    def fork_and_keep(state, array):
        go, state["go"] = os.pipe()
        written, done = os.pipe()
        state["child"] = os.fork()
        if state["child"] == 0:
            array[0] = -1
            os.write(done, b".")
            os.read(go, 1)
            os._exit(int((array[1:] != 1).any()))
        os.read(written, 1)
        return array[0]

    def child_exit_status(state):
        os.write(state["go"], b".")
        return os.waitpid(state["child"], 0)[1]

    state = worker.create(dict)
    assert worker.call(fork_and_keep, state, np.ones(100_000)) == 1
    worker.call(gc.collect)
    for n in range(5):
        assert worker.call(np.mean, np.full(100_000, n)) == n
    assert worker.call(child_exit_status, state) == 0
