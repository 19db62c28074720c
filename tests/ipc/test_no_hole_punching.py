"""Shared memory where MADV_REMOVE and `fallocate` are refused, as under gVisor."""

import textwrap

import pytest

START = """
    from testkit import support
    support.refuse_hole_punching()
    import os, numpy as np, coexist
    from coexist.ipc import arenas
    from testkit.support import MiB, eventually, resident_shared_bytes
    assert not arenas.can_punch_holes()

    def file_bytes(name, pid="self"):
        fds = [fd for fd, target in support.descriptors(pid).items() if name in target]
        return sum(os.stat(f"/proc/{pid}/fd/{fd}").st_blocks * 512 for fd in fds)
"""


@pytest.fixture
def run_without_holes(script):
    """Run a script in which hole punching is refused."""
    return lambda source: script(textwrap.dedent(START) + textwrap.dedent(source))


def test_idle_memory_goes_back_on_both_sides_and_can_be_used_again(run_without_holes):
    run_without_holes("""
        with coexist.Worker("numpy") as worker:
            def held():
                return resident_shared_bytes() + resident_shared_bytes(worker.pid)

            before = held()
            for size in (8 * MiB, 8 * MiB, 6 * MiB):
                kept, dropped = worker.call(lambda array: (array[:10_000] + 1, array + 1), np.ones(size))
                assert held() > before + 12 * size and (dropped == 2).all()
                del dropped
                assert eventually(lambda: held() < before + MiB), held()
                assert (kept == 2).all()
    """)


def test_a_burst_of_small_arrays_is_freed(run_without_holes):
    run_without_holes("""
        with coexist.Worker("numpy") as worker:
            before = resident_shared_bytes()
            assert worker.call(len, [np.ones(10_000) for _ in range(1000)]) == 1000
            assert resident_shared_bytes() > before + 50 * MiB
            assert eventually(lambda: worker.call(np.sum, np.ones(10_000)) and resident_shared_bytes() < before + MiB)
    """)


def test_small_results_are_freed_while_their_worker_is_idle(run_without_holes):
    run_without_holes("""
        with coexist.Worker("numpy") as worker:
            for count in (400, 300):
                kept, *dropped = worker.call(lambda: [np.full(100_000, n + 1.0) for n in range(count)])
                assert resident_shared_bytes(worker.pid) > 200 * MiB and all(each.all() for each in dropped)
                del dropped
                assert eventually(lambda: resident_shared_bytes(worker.pid) < 4 * MiB) and (kept == 1).all()
                del kept
    """)


def test_a_dead_workers_results_are_freed_one_by_one_and_keep_no_descriptor(run_without_holes):
    run_without_holes("""
        coexist.launch(int)
        descriptors = len(support.descriptors())
        [(small, *large)] = coexist.launch(lambda: [np.ones(10_000), *(np.full(MiB, n) for n in range(50))])
        assert [array.sum() for array in large] == [n * MiB for n in range(50)]
        assert len(support.descriptors()) == descriptors
        before = resident_shared_bytes()
        del large[:8]
        assert before - resident_shared_bytes() >= 60 * MiB and small.all()
    """)


def test_empty_is_freed(run_without_holes):
    run_without_holes("""
        before, array = resident_shared_bytes(), coexist.empty(4 * MiB)
        array.fill(1)
        del array
        assert eventually(lambda: resident_shared_bytes() < before + MiB)
    """)


def test_a_writer_survives_a_reader_that_leaves_while_it_uses_a_block(run_without_holes):
    run_without_holes("""
        channel = coexist.Channel(8)

        def write():
            try:
                while True:
                    channel.put([np.ones(100_000) for _ in range(20)])
            except BrokenPipeError:
                return "told"

        assert coexist.launch(write, lambda: [channel.get()[0] for _ in range(20)][0].sum()) == ("told", 100_000)
    """)


def test_a_long_channel_and_a_long_stderr_take_little_memory(run_without_holes):
    run_without_holes("""
        channel = coexist.Channel()
        items = [bytes([n % 256]) * (5_000_000 if n == 2999 else 5000 + n) for n in range(3000)]
        with coexist.Worker("numpy") as worker:
            worker.submit(lambda: ([channel.put(item) for item in items], None)[1])
            assert [channel.get() for _ in items] == items
            assert 0 < file_bytes("coexist-mail") < 2 * MiB

            worker.call(lambda: [os.write(2, b"x" * 999 + b"\\n") for _ in range(5000)])
            assert 0 < file_bytes("coexist-stderr") < MiB
            try:
                worker.call(lambda: (os.write(2, b"last line\\n"), os.abort()))
            except coexist.WorkerDied as error:
                assert "last line" in str(error)
    """)


def test_an_arena_that_was_collected_in_a_cycle_leaves_the_next_file_with_its_descriptor_alone(run_without_holes):
    run_without_holes("""
        import gc, tempfile
        from coexist.ipc.pool import Pool
        pool = Pool()
        cycle = [pool, pool.allocate(4096)]
        cycle.append(cycle)
        fd = cycle[1].arena.fd
        del pool, cycle
        with arenas.lock:  # Which the trimmer needs.
            gc.collect()
            [pool] = [each for each in gc.get_objects() if type(each) is Pool and each._spaces]
            file = tempfile.TemporaryFile()
            assert file.fileno() == fd
            os.write(fd, b"x" * 1000)
            while pool.trim():
                pass
        assert os.fstat(fd).st_size == 1000
    """)
