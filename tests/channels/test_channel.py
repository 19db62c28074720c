"""`Channel`: order and capacity, how each end learns that the other has gone, and what its items arrive as."""

import contextlib
import dataclasses
import functools
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import coexist
from testkit import support
from testkit.support import MiB

both_modes = pytest.mark.parametrize("mode", ["isolate", "partition"])


def write(channel, items):
    for item in items:
        channel.put(item)


def count_up(channel):
    write(channel, range(10**9))


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@both_modes
def test_items_arrive_in_order_and_the_writers_return_ends_them(mode):
    channel = coexist.Channel()
    sizes = [0, 3, 100_000, 5, 2 * MiB] * 20

    def read():
        kept = list(channel)
        return [(len(array), set(np.unique(array).tolist())) for array in kept]

    _, seen = coexist.launch(
        lambda: write(channel, (np.full(n, i, "u1") for i, n in enumerate(sizes))), read, mode=mode
    )
    assert seen == [(n, {i} if n else set()) for i, n in enumerate(sizes)]


def test_items_do_not_pass_through_the_caller(script):
    printed = script("""
        import os, signal, numpy as np, coexist
        channel, caller = coexist.Channel(), os.getpid()

        def write():
            channel.put(None)
            for n in range(50):
                channel.put(np.full(100_000, n))

        def read():
            channel.get()
            os.kill(caller, signal.SIGSTOP)
            try:
                return sum(int(channel.get(timeout=20)[0]) for _ in range(50))
            finally:
                os.kill(caller, signal.SIGCONT)

        print(coexist.launch(write, read)[1])
    """)
    assert printed == "1225\n"


@pytest.mark.parametrize("capacity", [1, 3, 5000])
def test_it_holds_exactly_its_capacity(capacity):
    channel = coexist.Channel(capacity)
    write(channel, [bytes(1000)] * capacity)
    with pytest.raises(TimeoutError, match=r"stayed full for timeout=0\.05"):
        channel.put("refused", timeout=0.05)
    channel.get()
    channel.put("last", timeout=0)
    channel.close()
    assert list(channel) == [bytes(1000)] * (capacity - 1) + ["last"]


def test_a_timeout_loses_nothing(worker):
    channel = coexist.Channel()
    for timeout in (0, 0.05):
        with pytest.raises(TimeoutError, match="stayed empty"):
            channel.get(timeout=timeout)
    worker.submit(channel.put, 1)
    assert channel.get(timeout=60) == 1
    for _ in range(2):
        with pytest.raises(EOFError, match="put has returned"):
            channel.get()


def test_items_outlive_their_writer():
    channel = coexist.Channel(3)
    coexist.launch(lambda: write(channel, [np.full(MiB, 7), bytes(20 * MiB), coexist.empty(3, "u1").fill(1)]))
    [(array, blob, nothing)] = coexist.launch(lambda: list(channel))
    assert set(array.tolist()) == {7} and blob == bytes(20 * MiB) and nothing is None


def test_an_item_is_a_private_copy_unless_it_is_from_empty(worker):
    channel, private, shared = coexist.Channel(), np.zeros(MiB), coexist.empty(4)
    shared[:] = 0
    channel.put((private, shared[1:]))
    private[:] = 5

    def overwrite():
        first, second = channel.get()
        second[:] = 1
        return first.sum()

    assert worker.call(overwrite) == 0 and shared.tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize("killed", [False, True])
def test_a_shared_array_that_was_passed_on_is_not_reused_under_its_reader(worker, killed):
    channel, shared = coexist.Channel(), coexist.empty(MiB, "u1")
    shared[:] = 1
    kept = worker.create(list)
    reading = worker.submit(lambda into: into.append(channel.get()), kept)
    with contextlib.suppress(coexist.WorkerDied):
        coexist.launch(functools.partial(lambda array: (channel.put(array), killed and die()), shared))
    reading.result()
    del shared
    for other in [coexist.empty(MiB, "u1") for _ in range(4)]:
        other[:] = 2
    assert worker.call(lambda arrays: set(arrays[0].tolist()), kept) == {1}


@both_modes
def test_two_channels_make_a_loop(mode):
    experience, weights = coexist.Channel(), coexist.Channel()

    def actor():
        for weight in weights:
            experience.put(weight + 1)

    def learner():
        weight = np.zeros(10_000)
        for _ in range(200):
            weights.put(weight)
            weight = experience.get() + 1
        return weight[0]

    assert coexist.launch(actor, learner, mode=mode) == (None, 400)


def test_the_caller_writes_and_reads_beside_submit(worker):
    questions, answers = coexist.Channel(), coexist.Channel()
    done = worker.submit(lambda: write(answers, (n * n for n in questions)))
    for n in range(5):
        questions.put(n)
        assert answers.get() == n * n
    questions.close()
    assert list(answers) == [] and done.result() is None
    with pytest.raises(BrokenPipeError, match="the caller has closed it"):
        questions.put(5)


def test_the_caller_reads_on_another_thread():
    channel = coexist.Channel()
    with ThreadPoolExecutor() as threads:
        reading = threads.submit(list, channel)
        coexist.launch(lambda: write(channel, range(50)))
        assert reading.result() == list(range(50))


@pytest.mark.parametrize("items", [0, 2])
@pytest.mark.parametrize(
    "end, kind, text",
    [
        (die, coexist.WorkerDied, "lost its writer: .*writer died"),
        (lambda: {}["key"], coexist.RemoteError, "cut short: .*writer raised KeyError: 'key'"),
    ],
)
def test_a_reader_gets_the_items_and_then_the_writers_failure(worker, items, end, kind, text):
    channel, seen = coexist.Channel(), []

    def writer():
        write(channel, range(items))
        end()

    worker.submit(writer)
    with pytest.raises(kind, match=text):
        seen.extend(channel)
    assert seen == list(range(items))


@pytest.mark.parametrize("items", [0, 1])
@pytest.mark.parametrize(
    "end, kind, text",
    [
        (int, BrokenPipeError, "reader has returned"),
        (die, coexist.WorkerDied, "lost its reader"),
        (lambda: {}["key"], BrokenPipeError, "reader raised KeyError"),
    ],
)
def test_a_writer_learns_that_its_reader_has_left(worker, items, end, kind, text):
    channel = coexist.Channel()

    def reader():
        for _ in range(items):
            channel.get()
        end()

    worker.submit(reader)
    with pytest.raises(kind, match=text):
        count_up(channel)


def test_a_put_after_the_reader_left_fails_though_there_is_room(worker):
    channel = coexist.Channel(10)
    channel.put(1)
    worker.call(channel.get)
    with pytest.raises(BrokenPipeError):
        channel.put(2)


@both_modes
@pytest.mark.parametrize("first", [True, False])
def test_launch_raises_the_original_error_and_not_the_secondary_one(mode, first, tmp_path):
    channel = coexist.Channel()

    class SlowToArrive(Exception):
        def __reduce__(self):
            support.wait_for(lambda: support.has_finished(tmp_path / "other end"))
            return SlowToArrive, ()

    def fail():
        channel.put(0) if first else channel.get()
        raise SlowToArrive

    def other_end():
        try:
            list(channel) if first else count_up(channel)
        finally:
            support.record_thread(tmp_path / "other end")

    with pytest.raises(SlowToArrive):
        coexist.launch(other_end, fail, mode=mode)


@both_modes
def test_it_closes_when_every_other_function_has_returned(mode):
    channel = coexist.Channel()
    assert coexist.launch(lambda: list(channel), lambda: channel.capacity, mode=mode) == ([], 2)


def test_the_return_of_a_function_with_no_end_closes_nothing(tmp_path):
    channel = coexist.Channel()

    def uses_no_end():
        support.record_thread(tmp_path / "no end")
        return channel.capacity

    def late_writer():
        support.wait_for(lambda: support.has_finished(tmp_path / "no end"))
        write(channel, "abc")

    assert coexist.launch(lambda: "".join(channel), uses_no_end, late_writer)[0] == "abc"


def test_a_call_that_is_cancelled_or_never_starts_ends_the_channel(worker):
    channel, gate = coexist.Channel(), coexist.Channel()
    worker.submit(gate.get)
    assert worker.submit(count_up, channel).cancel()
    with pytest.raises(coexist.WorkerDied, match="count_up"):
        channel.get()
    gate.put(None)

    channel = coexist.Channel()
    with coexist.Worker("toyflow", env={"TOYFLOW_FLAVOUR": "broken"}) as broken:
        broken.submit(count_up, channel)
        with pytest.raises(coexist.WorkerDied):
            channel.get()


@pytest.mark.parametrize("first, second", [(count_up, list), (list, count_up)])
def test_both_ends_in_one_worker_is_an_error_and_no_hang(worker, first, second):
    channel, gate = coexist.Channel(), coexist.Channel()
    worker.submit(gate.get)
    blocked = worker.submit(first, channel)
    worker.submit(second, channel)
    gate.put(None)
    with pytest.raises((BrokenPipeError, RuntimeError), match=r"waits behind .* in one Worker"):
        blocked.result()


def test_leaving_a_worker_does_not_wait_for_a_function_that_waits_for_the_caller():
    channel = coexist.Channel()
    with coexist.Worker("numpy") as worker:
        writing = worker.submit(count_up, channel)
        assert channel.get() == 0
    assert isinstance(writing.exception(), BrokenPipeError)
    assert [channel.get(), channel.get()] == [1, 2]

    channel = coexist.Channel()
    with coexist.Worker("numpy") as worker:
        reading = worker.submit(list, channel)
        channel.put(1)
    assert reading.result() == [1]

    channel = coexist.Channel()
    with pytest.raises(ZeroDivisionError), coexist.Worker("numpy") as worker:
        reading = worker.submit(list, channel)
        channel.put(1 / 0)
    assert "the caller raised ZeroDivisionError" in str(reading.exception())


def test_closing_wakes_both_ends(worker, tmp_path):
    def report_and_block(blocked, channel, path):
        support.when(functools.partial(support.is_waiting, threading.current_thread()), path.touch)
        blocked(channel)

    for blocked, kind in ((count_up, BrokenPipeError), (coexist.Channel.get, EOFError)):
        here, there = coexist.Channel(), coexist.Channel()
        with ThreadPoolExecutor() as threads:
            paths = [tmp_path / f"{place} {kind.__name__}" for place in ("here", "there")]
            waiting = [
                threads.submit(report_and_block, blocked, here, paths[0]),
                worker.submit(report_and_block, blocked, there, paths[1]),
            ]
            for path in paths:
                support.wait_for(path.exists)
            here.close()
            there.close()
            assert [type(each.exception()) for each in waiting] == [kind, kind]


def test_a_second_writer_or_reader_is_refused(worker):
    channel = coexist.Channel()
    channel.put(1)
    channel.get()
    with pytest.raises(RuntimeError, match="one writer, and this one's is the caller"):
        worker.call(channel.put, 2)
    with pytest.raises(RuntimeError, match="one reader"):
        worker.call(channel.get)


def test_threads_may_share_an_end():
    channel = coexist.Channel()
    with ThreadPoolExecutor(8) as threads:
        writers = [threads.submit(write, channel, range(start, 900, 3)) for start in range(3)]
        readers = [threads.submit(list, channel) for _ in range(3)]
        for each in writers:
            each.result()
        channel.close()
        assert sorted(n for each in readers for n in each.result()) == list(range(900))


def test_a_created_object_keeps_its_channel_between_calls(worker):
    class Actor:
        def __init__(self, out):
            self.out = out

        def act(self, n):
            self.out.put(n)

    channel = coexist.Channel()
    actor = worker.create(Actor, channel)
    actor.act(1)
    worker.call(lambda: channel.put(2))
    assert [channel.get(), channel.get()] == [1, 2]
    actor.act(3)
    worker.shutdown()
    assert list(channel) == [3]


def test_a_function_can_pass_its_channel_on():
    channel = coexist.Channel()
    assert coexist.launch(lambda: list(channel), lambda: coexist.launch(lambda: write(channel, "ab")))[0] == ["a", "b"]


def test_an_item_that_cannot_be_sent_is_named_and_costs_no_room():
    channel = coexist.Channel(1)
    with pytest.raises(coexist.TransferError, match=r"the item\['lock'\]"):
        channel.put({"lock": threading.Lock()})
    channel.put(1, timeout=0)
    assert channel.get() == 1


def test_bad_use_is_refused(worker):
    for capacity in (0, -1, 1.5, "2", True, None):
        with pytest.raises(coexist.ConfigError, match="whole number"):
            coexist.Channel(capacity)
    for timeout in (-1, "1", float("nan")):
        with pytest.raises(coexist.ConfigError, match="`timeout`"):
            coexist.Channel().get(timeout)
    for send in (pickle.dumps, coexist.Channel().put, lambda _: worker.call(coexist.Channel)):
        with pytest.raises(coexist.TransferError, match="Make it in the caller"):
            send(coexist.Channel())


def test_a_forked_child_neither_uses_nor_closes_it():
    channel = coexist.Channel()
    channel.put(1)
    if not (pid := os.fork()):
        try:
            channel.close()
            channel.put(2)
        except RuntimeError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    channel.put(3)
    assert [channel.get(), channel.get()] == [1, 3]


@pytest.mark.parametrize("reader", ["toyflow", "numpy"])
def test_tensors_arrive_as_the_readers_kind(reader):
    channel = coexist.Channel()

    def write_tensor():
        import toyflow

        channel.put({"x": [toyflow.Tensor([1, 2])]})

    def read():
        return type(channel.get()["x"][0]).__name__, support.frameworks_here()

    _, seen = coexist.launch(write_tensor, coexist.task(read, framework=reader))
    assert seen == (("Tensor", {"toyflow"}) if reader == "toyflow" else ("ndarray", set()))


def test_an_instance_is_of_the_readers_own_class():
    @dataclasses.dataclass
    class Sample:
        value: int

    first, second = coexist.Channel(), coexist.Channel()

    def relay():
        write(second, ((isinstance(each, Sample), each) for each in first))

    coexist.launch(lambda: write(first, [Sample(1), Sample(2)]), relay)
    assert list(second) == [(True, Sample(1)), (True, Sample(2))]


def test_a_class_that_only_the_writer_names_works_in_the_reader(script):
    printed = script("""
        import sys, numpy as np, toyflow, coexist
        from testkit import support
        OFFSETS = np.arange(100_000)
        BIG = toyflow.Model(OFFSETS)

        class Batch:
            def to_tensor(self):
                return toyflow.Tensor(BIG.weight[-1] + OFFSETS[1])

        def read():
            return int(channel.get().to_tensor().values)

        main, channel = sys.modules["__main__"], coexist.Channel()
        write = coexist.task(lambda: channel.put(Batch()), framework="numpy")
        print(coexist.launch(write, coexist.task(read, framework="toyflow"))[1])

        channel = coexist.Channel()
        write()
        print(type(channel.get()) is Batch, sys.modules["__main__"] is main)
    """)
    assert printed == "100000\nTrue True\n"


def test_a_class_from_a_module_is_the_same_whoever_imported_it(user_module):
    models = user_module("models", "import toyflow\nclass Box: pass\ndef make(): return Box()")
    first, second = coexist.Channel(), coexist.Channel()

    def relay():
        box = first.get()
        second.put((isinstance(box, models.Box), box, support.frameworks_here()))

    coexist.launch(lambda: first.put(models.make()), coexist.task(relay, framework="numpy"))
    same, box, loaded = second.get()
    assert same and type(box) is models.Box and not loaded


def test_what_only_torch_can_hold_reaches_only_torch():
    def write_sparse(channel):
        import torch

        write(channel, [torch.eye(2).to_sparse(), torch.nn.Linear(2, 2)])

    def read(channel):
        return channel.get().to_dense(), type(channel.get().weight).__name__

    channel = coexist.Channel()
    coexist.task(write_sparse)(channel)
    dense, weight = coexist.task(read, framework="torch")(channel)
    assert dense.tolist() == [[1, 0], [0, 1]] and weight == "Parameter"

    channel = coexist.Channel()
    coexist.task(write_sparse)(channel)
    with pytest.raises(coexist.TransferError, match="to_dense"):
        channel.get()


def test_functions_and_classes_are_sent_with_their_current_globals(script):
    printed = script("""
        import coexist

        class Sample:
            def limit(self): return LIMIT

        def policy(): return LIMIT

        with coexist.Worker("numpy") as worker:
            for LIMIT in (0, 5):
                channel = coexist.Channel(3)
                channel.put(Sample())
                channel.put(policy)
                LIMIT += 1
                channel.put(policy)
                print(*worker.call(lambda: (channel.get().limit(), channel.get()(), channel.get()())))
    """)
    assert printed == "0 0 1\n5 5 6\n"


def test_a_class_that_came_with_the_call_keeps_what_setup_assigned(script):
    script("""
        import coexist
        MODEL = None

        class Sample:
            def score(self): return MODEL

        def load():
            global MODEL
            MODEL = "loaded"

        stage = coexist.task(lambda sample: isinstance(sample, Sample) and sample.score(), setup=load)
        assert list(coexist.pipeline([Sample()], stage)) == ["loaded"]
    """)


@both_modes
@pytest.mark.parametrize("threaded", ["writer", "reader", "writer reader"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_function_may_use_its_channel_from_a_thread(mode, threaded, order):
    channel = coexist.Channel(4)

    def run(role, action):
        with ThreadPoolExecutor() as threads:
            return threads.submit(action).result() if role in threaded else action()

    def reader():
        return run("reader", lambda: [(time.sleep(0.02), n)[1] for n in channel])

    functions = [lambda: run("writer", lambda: write(channel, range(10))), reader]
    assert coexist.launch(*functions[::order], mode=mode)[::order] == (None, list(range(10)))


def test_a_reader_with_several_frameworks_keeps_a_tensors_own():
    def source():
        import toyflow

        yield toyflow.Tensor([1])

    kinds = coexist.pipeline(source, coexist.task(lambda t: type(t).__name__, framework=("sqlite3", "toyflow")))
    assert list(kinds) == ["Tensor"]


def test_shutting_down_frees_calls_that_wait_for_the_caller_in_other_ways():
    with coexist.Worker("numpy") as worker:
        never_written = coexist.Channel()
        nothing = worker.submit(list, never_written)
    assert nothing.result() == []

    first, second = coexist.Channel(), coexist.Channel()
    with coexist.Worker("numpy") as near, coexist.Worker("numpy") as far:
        near.submit(lambda: write(second, first))
        relayed = far.submit(list, second)
        write(first, "ab")
    assert relayed.result() == ["a", "b"]

    channel = coexist.Channel()
    with pytest.raises(ZeroDivisionError), coexist.Worker("numpy") as worker:
        reading = worker.submit(list, worker.create(iter, channel))
        channel.put(1)
        channel.put(1 / 0)
    assert type(reading.exception()) is coexist.RemoteError


def test_a_channel_that_its_creator_drops_unwritten_ends(worker):
    reading = worker.submit(list, coexist.Channel())
    assert reading.result() == []


def test_a_script_exits_though_a_call_waits_for_it(tmp_path):
    source = """
        import coexist
        channel, worker = coexist.Channel(), coexist.Worker()
        worker.submit(lambda: [channel.put(n) for n in range(100)])
        raise ValueError(channel.get())
    """
    assert "ValueError: 0" in support.python(support.write(tmp_path / "a.py", source), check=False).stderr
