"""Large values, many classes, and arenas with many holes."""

import gc
import itertools
import tracemalloc
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import coexist
from coexist.ipc.free_list import FreeList
from testkit.support import MiB

SIZE = 16 * MiB
LARGE = {
    "bytes": lambda: bytes(range(256)) * (SIZE // 256),
    "bytearray": lambda: bytearray(range(256)) * (SIZE // 256),
    "nested": lambda: {"parts": [bytes([n]) * (SIZE // 4) for n in range(4)]},
    "masked": lambda: np.ma.masked_array(np.arange(SIZE // 8), np.arange(SIZE // 8) % 2),
}


def peak_of(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", LARGE)
def test_a_large_value_is_copied_only_into_shared_memory_and_out_of_it(worker, kind):
    value = LARGE[kind]()
    worker.call(len, b"")  # A first call allocates for each imported module, which must not count.
    assert peak_of(lambda: worker.call(len, value))[1] < SIZE / 4
    returned, peak = peak_of(lambda: worker.call(lambda same: same, value))
    assert peak < SIZE * 1.25 and np.all(returned == value) and type(returned) is type(value)
    channel = coexist.Channel()
    assert peak_of(lambda: channel.put(value))[1] < SIZE / 4 and np.all(channel.get() == value)


@pytest.mark.parametrize("value", ["bytes(300 << 20)", "'x' * (300 << 20)", "np.ma.ones(300 << 20, 'u1')"])
def test_under_a_memory_cap_it_is_refused_with_the_way_round(script, value):
    script(f"""
        import resource, numpy as np, psutil, pytest, coexist
        with coexist.Worker("numpy") as worker:
            kept, value = worker.create(list, "ab"), {value}
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (150 << 20), -1))
            with pytest.raises(coexist.TransferError, match="Send it in parts"):
                worker.call(len, value)
            assert kept[1] == "b"
    """)


def test_a_function_that_reads_large_bytes_is_still_cached(worker):
    data = LARGE["bytes"]()

    def read(index):
        return data[index]

    assert [worker.call(read, n) for n in range(4)] == list(range(4)) and worker._client.packer._cache.calls


def define(source):
    """Return a new top-level class of the script's, as running a cell again makes."""
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace["Trial"]


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_class_that_has_been_defined_again_is_freed(worker, is_warm):
    classes = weakref.WeakSet()
    for n in range(40):
        cls = define(f"class Trial:\n    data = [{n}]\n    def get(self): return self.data[0]")
        classes.add(cls)
        assert (worker.call(cls().get) if is_warm else coexist.task(cls().get)()) == n
    del cls
    gc.collect()
    assert len(classes) <= (2 if is_warm else 0)


def test_a_large_one_is_freed_without_waiting_for_a_collection():
    classes = weakref.WeakSet()
    for _ in range(6):
        cls = define("import numpy\nclass Trial: data = numpy.ones(1 << 18)")
        classes.add(cls)
        coexist.task(id)(cls)
        assert len(classes) == 1


def test_but_not_while_a_worker_may_still_return_an_instance(worker):
    old = define("class Trial: number = 0")
    kept, reference = worker.create(list, [old()]), weakref.ref(old)
    del old
    for n in range(1, 40):
        worker.call(id, define(f"class Trial: number = {n}"))
    gc.collect()
    assert type(kept[0]) is reference() and kept[0].number == 0


@given(st.lists(st.integers(-20, 9).filter(bool), max_size=80))
def test_the_free_list_gives_the_lowest_range_that_fits(steps):
    free, pages, taken = FreeList(64), "." * 64, []
    for step in steps:
        if step > 0:
            start = free.take(step)
            assert start == (pages.find("." * step) if "." * step in pages else None)
            if start is not None:
                taken.append((start, start + step))
                pages = pages[:start] + "#" * step + pages[start + step :]
        elif taken:
            start, stop = taken.pop(step % len(taken))
            free.put(start, stop)
            pages = pages[:start] + "." * (stop - start) + pages[stop:]
        lengths = [len(list(run)) for mark, run in itertools.groupby(pages) if mark == "."]
        assert [stop - start for start, stop in free.ranges()] == lengths


@pytest.mark.parametrize(
    "text", [b"\0\xff" * MiB, "plain" * MiB, "\u00e9\U0001f600\ud800" * MiB], ids=["bytes", "ascii", "wide"]
)
def test_long_text_arrives_exactly_in_a_cached_call(worker, text):
    for _ in range(3):
        assert worker.call(lambda *parts: parts, text, 1, "", b"short") == (text, 1, "", b"short")
    assert worker._client.packer._cache.calls


def test_a_class_that_came_through_a_channel_can_be_returned_once_the_caller_has_dropped_it(worker):
    channel = coexist.Channel()
    channel.put(define("class Trial: number = 7")())
    gc.collect()
    assert worker.call(channel.get).number == 7
