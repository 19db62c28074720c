import collections
import contextlib
import copy
import dataclasses
import functools
import gc
import inspect
import io
import json
import os
import pickle
import queue
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tqdm import tqdm

import coexist
from coexist import by_reference

pytestmark = pytest.mark.filterwarnings("error::coexist.IsolationWarning")


class Refused(Exception):
    pass


@dataclasses.dataclass
class Summary:
    losses: list


class Tracker:
    def __init__(self):
        self.history = []
        self.groups = {"a": [], "pair": ([], 1)}
        self.count = 0
        self.lock = threading.Lock()
        self.pid = os.getpid

    def add(self, value, *, times=1):
        self.history += [value] * times
        return self

    def refuse(self):
        raise Refused("no", 3)

    def summarise(self):
        return {"last": Summary(list(self.history)), "all": self.history}

    def view(self):
        return Summary(self.history)

    def countdown(self):
        for self.count in (2, 1):
            yield self.count

    @contextlib.contextmanager
    def section(self):
        try:
            yield self.history
        except Exception as error:
            self.history.append(str(error))


def use_everything(tracker):
    seen = [tracker.add(1, times=2) == tracker, tracker.pid(), isinstance(tracker, Tracker), callable(tracker)]
    tracker.history.append(2)
    tracker.history += [3]
    tracker.groups["a"].append(4)
    tracker.groups["pair"][0].append(5)
    tracker.groups.setdefault("b", []).append(6)
    for group in tracker.groups.values():
        if isinstance(group, list):
            group.append(7)
    tracker.view().losses.append(8)
    tracker.summarise()["all"].append(9)
    tracker.extra = 1
    del tracker.extra, tracker.history[0]
    with tracker.lock, tracker.section() as history:
        history[0] = 0
        raise ValueError("handled there")
    with tracker.section():
        raise ValueError(type("Local", (), {"__reduce__": None, "__str__": lambda _: "cannot travel"})())
    seen.append(tracker.history.pop().endswith("cannot travel"))
    try:
        tracker.refuse()
    except Refused as error:
        seen.append(error.args)
    history = tracker.history
    copy.deepcopy(history).clear()
    seen += [hasattr(tracker, "extra"), len(history), 2 in history, history == [], history * 2, f"{history}"]
    seen += [list(reversed(history)), [(n, tracker.count) for n in tracker.countdown()], sorted(vars(tracker))]
    seen += [json.dumps(dataclasses.asdict(tracker.summarise()["last"])), pickle.loads(pickle.dumps(history))]
    return seen


def test_it_behaves_as_the_object_in_a_worker_and_in_the_caller(worker):
    direct, wrapped, sent = Tracker(), Tracker(), Tracker()
    expected = use_everything(direct)
    assert use_everything(by_reference(wrapped)) == expected
    assert worker.call(use_everything, by_reference(sent)) == expected
    assert (sent.history, sent.groups) == (wrapped.history, wrapped.groups) == (direct.history, direct.groups)


def test_it_comes_back_as_the_original(worker):
    tracker = Tracker()
    same, [history], add = worker.call(lambda ref: (ref, [ref.history], ref.add), by_reference(tracker))
    assert same is tracker
    assert history is tracker.history
    assert add(1) is tracker
    assert worker.call(lambda ref: ref(ref), by_reference(callable)) is True
    assert type(worker.call(lambda: by_reference([1]))) is list


def test_a_callback_has_its_name_and_its_signature(worker):
    def report(epoch, loss=0.5):
        pass

    described = worker.call(lambda ref: f"{ref.__name__}{inspect.signature(ref)}", by_reference(report))
    assert described == "report(epoch, loss=0.5)"


def test_arrays_and_new_objects_arrive_as_values(worker):
    def kinds(make):
        return [type(each) for each in make({"returned": 1})]

    large = np.ones(100_000)
    made = by_reference(lambda given: (large, large[:2], given, collections.Counter("ab"), np.float32(1), Summary))
    assert worker.call(kinds, made) == [np.ndarray, np.ndarray, dict, collections.Counter, np.float32, type]

    def double(array):
        array *= 2
        array[0] = 5
        return np.asarray(array)[:2].tolist()

    assert worker.call(double, by_reference(large)) == large[:2].tolist() == [5, 2]


def test_it_works_wherever_it_is_in_a_call(script):
    printed = script("""
        import functools, coexist

        seen = []
        shared = coexist.by_reference(seen)

        def from_global():
            shared.append(len(shared))

        def closure(ref):
            return lambda: ref.append("cell")

        with coexist.Worker("numpy", setup=from_global) as worker:
            for _ in range(3):
                seen.clear()
                worker.call(from_global)
            worker.call(closure(shared))
            worker.call(lambda nested: nested["in"][0]("nested"), {"in": [coexist.by_reference(seen.append)]})
            worker.submit(functools.partial(lambda ref: ref.append("partial"), shared)).result()
            for _ in range(2):
                worker.call(coexist.by_reference(seen.append), "called")
        print(seen)
    """)
    assert printed == "[0, 'cell', 'nested', 'partial', 'called', 'called']\n"


@pytest.mark.parametrize("mode", ["isolate", "partition"])
def test_the_functions_of_a_launch_and_the_stages_of_a_pipeline_get_it(mode):
    seen = []
    ref = by_reference(seen)

    def stage(item):
        ref.append(item)
        return item

    first, _ = coexist.launch(lambda: (stage(1), ref)[1], lambda: stage(2), mode=mode)
    assert first is seen
    assert list(coexist.pipeline([3, 4], stage, stage, mode=mode)) == [3, 4]
    assert sorted(seen) == [1, 2, 3, 3, 4, 4]


def test_threads_and_nested_workers_reach_the_caller():
    def inner(tracker):
        tracker.history.append("inner")
        with pytest.raises(Refused):
            tracker.refuse()
        return tracker.history, isinstance(tracker, Tracker)

    @coexist.task(framework="numpy")
    def outer(tracker):
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda n: tracker.history.append(n), range(40)))
        return coexist.task(inner, framework="numpy")(tracker)

    tracker = Tracker()
    history, is_tracker = outer(by_reference(tracker))
    assert history is tracker.history
    assert is_tracker
    assert (sorted(history[:-1]), history[-1]) == (list(range(40)), "inner")


def test_it_expires_with_its_call(worker):
    def keep(ref):
        os.kept = ref, ref.history

    tracker = Tracker()
    ref = by_reference(tracker)
    worker.call(keep, ref)
    for index in (0, 1):
        with pytest.raises(ReferenceError, match=r"has expired.*by_reference"):
            worker.call(lambda index=index: os.kept[index].count)
    assert worker.call(lambda: repr(os.kept[0])) == "<coexist reference to Tracker, out of reach>"
    is_alive = weakref.ref(tracker)
    del tracker, ref
    gc.collect()
    assert is_alive() is None


class Model:
    def __init__(self, tracker):
        self.tracker = tracker

    def attach(self, tracker):
        self.tracker = tracker

    def step(self, value, _unused=None):
        self.tracker.history.append(value)


def test_a_created_object_keeps_it_for_as_long_as_it_needs_it(worker):
    trackers = [Tracker() for _ in range(3)]
    first, second, unused = map(weakref.ref, trackers)
    model = worker.create(Model, by_reference(trackers.pop(0)))
    model.step(1)
    model.step(2, by_reference(trackers.pop()))
    assert unused() is None
    assert first().history == [1, 2]
    model.attach(by_reference(trackers.pop()))
    model.step(3)
    assert first() is None
    assert second().history == [3]
    del model
    assert second() is None


def test_setup_keeps_it_until_the_worker_ends():
    seen = []
    with coexist.Worker("numpy", setup=functools.partial(setattr, os, "kept", by_reference(seen))) as worker:
        worker.call(lambda: os.kept.append(1))
        with pytest.raises(coexist.WorkerDied):
            worker.call(os._exit, 1)
        worker.call(lambda: os.kept.append(2))
    assert seen == [1, 2]


def test_the_parts_that_a_long_call_has_dropped_are_released(worker):
    alive = weakref.WeakSet()

    class Handle:
        def __call__(self):
            return len(alive)

    def make():
        alive.add(handle := Handle())
        return handle

    assert worker.call(lambda make: max(make()() for _ in range(20)), by_reference(make)) == 1


def test_a_channel_refuses_it():
    with pytest.raises(coexist.TransferError, match="only a call can carry it"):
        list(coexist.pipeline([by_reference([])], len))


def test_a_write_to_a_fetched_array_is_reported_unless_it_is_assigned_back(worker):
    def harmless(ref):
        ref.weights += 1
        ref.make()[0] = ref.weights.sum()

    def element(ref):
        ref.weights[0] = 5
        ref.make()

    def row(matrix):
        matrix[0][1] = 5

    holder = types.SimpleNamespace(weights=np.zeros(3), make=lambda: np.arange(6).reshape(2, 3))
    worker.call(harmless, by_reference(holder))
    assert holder.weights.tolist() == [1, 1, 1]
    with pytest.raises(coexist.IsolationWarning, match=r"caller's SimpleNamespace.*Assign it back"):
        worker.call(element, by_reference(holder))
    with pytest.raises(coexist.IsolationWarning, match="caller's ndarray"):
        worker.call(row, by_reference(np.zeros((2, 2))))


def test_queues_events_and_progress_bars_stay_in_the_caller(worker):
    def function(done, bar):
        results.put(jobs.get() * 2)
        with pytest.raises(queue.Empty):
            jobs.get_nowait()
        bar.update(2)
        done.set()

    jobs, results, done = queue.SimpleQueue(), queue.Queue(), threading.Event()
    with tqdm(total=3, file=io.StringIO()) as bar:
        future = worker.submit(function, done, bar)
        jobs.put(21)
        future.result()
        assert (results.get_nowait(), done.is_set(), bar.n) == (42, True, 2)


def test_a_summary_writer_stays_in_the_caller(script, tmp_path):
    printed = script(f"""
        import sys, types
        sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")  # TensorBoard's own switch.
        import coexist, torch
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
        from torch.utils.tensorboard import SummaryWriter

        with SummaryWriter("{tmp_path}/events") as writer:
            coexist.task(lambda: writer.add_scalar("loss", torch.tensor(0.5), 3))()
        print([(each.step, each.value) for each in EventAccumulator("{tmp_path}/events").Reload().Scalars("loss")])
    """)
    assert printed == "[(3, 0.5)]\n"


def test_items_and_attributes_of_a_created_object_can_be_deleted(worker):
    table, tracker = worker.create(dict, a=1, b=2), worker.create(Tracker)
    del table["a"], tracker.count
    assert (table.copy(), hasattr(tracker, "count")) == ({"b": 2}, False)
    with pytest.raises(KeyError):
        del table["a"]


def test_a_callback_that_changes_a_copy_of_its_argument_is_reported(worker):
    def stop(logs):
        logs["inner"].losses.append(1)

    def harmless(tracker, extend):
        tracker.add({"loss": np.ones(2), "more": collections.OrderedDict(a=Summary([]))})
        extend(tracker.history, [2])

    tracker = Tracker()
    worker.call(harmless, by_reference(tracker), by_reference(list.extend))
    assert tracker.history[1] == 2
    with pytest.raises(coexist.IsolationWarning, match="stop, which ran in the caller, changed one of its arguments"):
        worker.call(lambda callback: callback(logs={"inner": Summary([])}), by_reference(stop))
    with pytest.raises(coexist.IsolationWarning, match=r"BytesIO\.readinto"):
        worker.call(lambda file: file.readinto(bytearray(2)), by_reference(io.BytesIO(b"ab")))
