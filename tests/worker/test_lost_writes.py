"""A call that changes its copy of something says so, and an ordinary call says nothing."""

import argparse
import array
import collections
import dataclasses
import functools
import io
import itertools
import random
import warnings
import weakref

import numpy as np
import pytest

import coexist
from testkit.isolation import isolation_warnings


@pytest.fixture
def lost(worker):
    """Makes a call in a warm worker, and returns the text of its warnings."""

    def call(function, /, *args, **kwargs):
        with isolation_warnings() as messages:
            worker.call(function, *args, **kwargs)
        return " ".join(messages)

    return call


@dataclasses.dataclass
class Tally:
    count: int = 0
    rows: list = dataclasses.field(default_factory=list)

    def add(self):
        self.count += 1
        return self.count


class Slotted:
    __slots__ = ("_total",)

    def __init__(self):
        self._total = 0

    def __call__(self, amount):
        self._total += amount


class Lazy:
    def __init__(self):
        self._table = None
        self.cache = {}

    @functools.cached_property
    def size(self):
        return 3

    def look_up(self, key):
        if self._table is None:
            self._table = {"a": 1}
        self.cache[key] = self._table[key] + self.size
        return self.cache[key]


def test_changed_arguments_are_named(lost):
    message = lost(lambda on_epoch: on_epoch(1), [].append)
    assert "the list `on_epoch.__self__`" in message
    assert "`coexist.by_reference`" in message
    assert "`Worker.create`" in message
    assert "`self.count`" in lost(Tally().add)
    assert "`callback._total`" in lost(lambda callback: callback(2), Slotted())
    assert "the list `runs['a'][0].rows`" in lost(lambda runs: runs["a"][0].rows.append(1), {"a": [Tally()]})
    assert "the dict `options`" in lost(lambda options: options.update(rate=2), options={"rate": 1})
    assert "the set `seen`" in lost(lambda seen: seen.add(1), set())
    assert "the deque `last`" in lost(lambda last: last.append(2), collections.deque([1], maxlen=1))
    assert "the Counter `words`" in lost(lambda words: words.update("a"), collections.Counter("a"))
    assert "the list `order`" in lost(lambda order: order.reverse(), list(range(100_000)))
    assert "`args.rate`" in lost(lambda args: setattr(args, "rate", 2), argparse.Namespace(rate=1))
    assert "the StringIO `log`" in lost(lambda log: print(1, file=log), io.StringIO())
    assert "the BytesIO `log`" in lost(lambda log: log.write(b"b"), io.BytesIO(b"a"))
    assert "the bytearray `data`" in lost(lambda data: data.reverse(), bytearray(b"ab"))
    assert "the array `data`" in lost(lambda data: data.reverse(), array.array("i", [1, 2]))
    assert "`order`" in lost(lambda order: order.move_to_end(1), collections.OrderedDict({1: 1, 2: 2}))
    assert "`groups`" in lost(lambda groups: groups["a"].append(1), collections.defaultdict(list))
    assert "the list `cells[0]`" in lost(lambda cells: cells[0].append(1), np.array([[], None], object))
    assert "`values`" in lost(lambda values: values.mask.fill(True), np.ma.array([1], mask=[False]))
    assert "`history`" in lost(functools.partial(lambda history, n: history.append(n), []), 1)


def test_generators_and_iterators_that_advance(lost):
    assert "`seeds" in lost(lambda seeds: seeds.spawn(2), np.random.SeedSequence(0))
    assert "the Generator `rng`" in lost(lambda rng: rng.random(), np.random.default_rng(0))
    assert "`rng`" in lost(lambda rng: rng.rand(), np.random.RandomState(0))
    assert "`rng`" in lost(lambda rng: rng.randrange(9), random.Random(0))
    assert "`rows`" in lost(lambda rows: next(rows), iter([1, 2]))
    assert "`rows" in lost(lambda rows: next(rows)[0], zip([1, 2], [3, 4], strict=True))
    assert not lost(lambda *_: None, np.random.default_rng(0), np.random.RandomState(0), random.Random(), iter([1]))


@pytest.mark.parametrize("shape", [3, (1000, 3), (3000, 999)])
def test_arrays_are_watched_in_every_call_of_a_cached_function(worker, shape):
    def scale(values, factor):
        column = values[..., 1:2]
        column *= factor

    with warnings.catch_warnings(action="error", category=coexist.IsolationWarning):
        for _ in range(20):
            worker.call(scale, np.ones(shape), 1)
        with pytest.raises(coexist.IsolationWarning, match="scale changed the ndarray `values`"):
            worker.call(scale, np.ones(shape), factor=2)


def test_one_item_of_a_large_array_is_noticed_if_the_function_assigns_it(lost):
    def put(out, value):
        out[123_457] = value

    assert not lost(put, np.zeros(1_000_000), 0)
    assert "the ndarray `out`" in lost(put, np.zeros(1_000_000), 1)

    def mark(out, index):
        out[index] = 1

    assert "the ndarray `out`" in lost(mark, np.zeros(1_000_000), 123_457)


def test_closures_and_defaults(lost):
    best, history = 0, []

    def keep(score):
        nonlocal best
        best = max(best, score)

    assert not lost(keep, 0)
    assert "`best`" in lost(keep, 1)
    assert "the list `history`" in lost(lambda run: run(), lambda: history.append(1))
    assert "the list `history`" in lost(functools.cache(lambda: history.append(1)))
    assert "the list `into`" in lost(lambda into=history: into.append(1))


def test_what_is_returned_or_left_equal_is_not_lost(lost):
    def normalise(values):
        values -= values.mean()
        return {"head": values[:2]}

    describe = functools.singledispatch(lambda value: str(value))

    def restore(options):
        options["sizes"] = list(options["sizes"])
        options["rate"] = float("0.5")
        options["nan"] = float("nan")

    assert not lost(lambda rows: rows.append(1) or (1, {"rows": rows}), [])
    assert not lost(lambda tally: tally.rows.append(1) or tally, Tally())
    assert not lost(normalise, np.arange(9.0))
    assert not lost(restore, {"sizes": [1, [2]], "rate": 0.5, "nan": float("nan")})
    assert not lost(lambda lazy: lazy.look_up("a"), Lazy())
    assert not lost(lambda groups: groups["a"], collections.defaultdict(list))
    assert not lost(lambda: describe(1))
    assert not lost(lambda data: data.read(1), io.BytesIO(b"ab"))
    assert not lost(lambda shared: shared[1:].fill(1), coexist.empty(3))
    assert not lost(lambda rows: rows.append(1), coexist.by_reference([]))


def test_a_created_object_may_change_but_its_methods_arguments_may_not(worker):
    class Filler:
        def __init__(self, rows):
            self.rows, self.step = rows, Slotted()
            rows.append(0)

        def fill(self, out):
            self.rows.append(1)
            out[0] = 1

    with isolation_warnings() as messages:
        filler = worker.create(Filler, [])
        worker.call(lambda filler: filler.rows.clear(), filler)
        worker.call(lambda step: step(1), filler.step)
        filler.rows = [1]
        assert not messages
        filler.fill(np.zeros(2))
    assert len(messages) == 1
    assert "Filler.fill changed the ndarray `out`" in messages[0]


@pytest.mark.parametrize("mode", ["isolate", "partition"])
def test_each_function_of_a_launch_is_watched(mode):
    first, second = [], {}
    functions = [lambda: first.append(mode), lambda: len(second)]
    if mode == "partition":
        functions = [lambda: first.extend(mode), lambda: len(second)]
    with isolation_warnings() as messages:
        coexist.launch(*functions, mode=mode)
    assert len(messages) == 1
    assert "the list `first`" in messages[0]


def test_a_stage_may_change_its_item_and_its_own_instance():
    seen = []

    class Numbered:
        def __init__(self):
            self.numbers = itertools.count()

        def __call__(self, item):
            item["n"] = next(self.numbers)
            return item

    def record(item):
        seen.append(item)
        return item

    with isolation_warnings() as messages:
        assert list(coexist.pipeline([{}, {}], Numbered, record)) == [{"n": 0}, {"n": 1}]
    assert len(messages) == 1
    assert "record changed the list `seen`" in messages[0]


def test_globals_class_attributes_and_the_workers_own_state(script, tmp_path):
    (tmp_path / "store.py").write_text(
        "from random import random\nROWS = []\ndef keep(n):\n    ROWS.append(n)\ndef draw():\n    return random()\n"
    )
    printed = script("""
        import functools, re, warnings, weakref, coexist, store

        results, scores, totals, models, loaded, calls, vocabulary = [], {}, {}, {}, {}, [], {}
        steps, model, log = 0, None, []

        class Model:
            made = 0

        def append(): results.append(1)
        def assign(): scores["a" + "b"] = 1.0
        def count():
            global steps
            steps += 1
        def create():
            global summary
            summary = "done"
        def count_in_class(): Model.made += 1
        def in_module(): store.ROWS.append(1)
        def number(word="a"):
            if word not in vocabulary:
                vocabulary[word] = len(vocabulary)

        def load(name="a"):
            if name not in models:
                models[name] = Model()
            return type(models[name]).__name__
        def load_once():
            global model
            if model is None:
                model = Model()
        @functools.cache
        def square(): return 4
        def own_count():
            calls.append(1)
            return len(calls)
        def set_up():
            global state, log
            log = []
            state = {"n": 0}
            loaded["n"] = 0
        def use_setup():
            state["n"] += 1
            log.append(1)
            loaded["n"] += 1

        def free():
            global model
            reference, model = weakref.ref(model), None
            assert reference() is None

        def report(run, *functions):
            with warnings.catch_warnings(record=True, action="always") as seen:
                for function in functions:
                    run(function)
            print(*[re.search("`(.*?)`", str(each.message))[1] for each in seen], end=";")

        with coexist.Worker("numpy", setup=set_up) as worker:
            report(worker.call, append, assign, count, count, create, count_in_class, in_module)
            report(lambda function: worker.call(function, 1), store.keep)
            report(worker.call, *[load, load_once, square, own_count, use_setup, store.draw] * 3, free)
        report(coexist.launch, own_count, number, lambda: (load(), load_once(), square()))
    """)
    assert printed.strip().split(";")[:-1] == [
        "results scores steps summary Model.made store.ROWS",
        "ROWS",
        "",
        "calls vocabulary",
    ]


def test_pandas_and_scikit_learn(lost):
    import pandas as pd
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    frame = pd.DataFrame({"x": [1.0, np.nan, 3], "name": ["a", None, "b"], "day": pd.date_range("2020", periods=3)})
    frame["kind"] = frame["name"].astype("category")

    def summarise(frame):
        return frame.groupby("name").x.mean().loc["a"], len(frame.values), frame.index.is_unique, str(frame.describe())

    def set_cell(frame):
        frame.loc[2, "name"] = "c"

    assert not lost(summarise, frame)
    assert "the DataFrame `frame`" in lost(set_cell, frame)
    assert "the DataFrame `frame`" in lost(lambda frame: frame.insert(0, "y", 1), frame)
    assert "the DataFrame `frame`" in lost(lambda frame: frame.fillna({"x": 0}, inplace=True) is None, frame)
    assert "the Series `column`" in lost(lambda column: column.dropna(inplace=True), frame.x)

    x, y = np.arange(6.0).reshape(3, 2), np.arange(3.0)
    fresh = make_pipeline(StandardScaler(), LinearRegression())
    assert "`model." in lost(lambda model: model.fit(x, y).score(x, y), fresh)
    assert not lost(lambda model: model.fit(x, y), fresh)
    assert not lost(lambda model: model.fit(x, y).coef_, LinearRegression())
    assert not lost(lambda model: model.predict(x), fresh.fit(x, y))


def test_figures_and_images(lost):
    from matplotlib.figure import Figure
    from PIL import Image

    figure, image = Figure(), Image.new("RGB", (8, 8))
    axes = figure.subplots()
    assert not lost(lambda figure: figure.savefig(io.BytesIO()), figure)
    assert "the Axes `axes`" in lost(lambda axes: len(axes.plot([1, 2])), axes)
    assert not lost(lambda image: image.rotate(90).size, image)
    assert "the Image `image`" in lost(lambda image: image.putpixel((1, 1), (1, 2, 3)), image)


held_tensors = []


def test_a_call_can_free_the_tensors_that_an_earlier_one_kept():
    def keep():
        import toyflow

        held_tensors.append(toyflow.Tensor([1.0]))

    def is_freed_at_once():
        tensor = weakref.ref(held_tensors[0])
        held_tensors.clear()
        return tensor() is None

    with coexist.Worker("toyflow") as worker:
        with pytest.warns(coexist.IsolationWarning, match="held_tensors"):
            worker.call(keep)
        assert worker.call(is_freed_at_once)
