"""The fast path for containers, records and tensors. It must give what the full pickler gives."""

import collections
import copy
import dataclasses
import pickle
import re
import typing
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import coexist
from coexist.pickling import nested, payloads
from testkit.support import MiB

SOURCE = """
import dataclasses, typing
SCALE = 2
@dataclasses.dataclass
class Batch:
    x: object
    tags: list = dataclasses.field(default_factory=list)
    def scaled(self): return self.x * SCALE
@dataclasses.dataclass(frozen=True, slots=True)
class Size:
    x: object
class Pair(typing.NamedTuple):
    x: object
    y: object = 0
def same(value): return value
def scaled(batch): return batch.scaled()
CONFIG = {"rate": 1, "layers": [4, 2], "names": {0}}
def read(): return repr(CONFIG)
def write():
    CONFIG["layers"].append(1)
    return repr(CONFIG)
def write_and_fail():
    CONFIG["rate"] = -1
    raise KeyError
"""


@pytest.fixture
def names():
    found = {"__name__": "script"}
    exec(SOURCE, found)
    return found


@pytest.fixture
def full_pickles(monkeypatch):
    """What this process has given to the full pickler."""
    packed, pack = [], payloads.pack
    monkeypatch.setattr(payloads, "pack", lambda value, *args, **kw: packed.append(value) or pack(value, *args, **kw))
    return packed


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


def warm(worker, function, *args):
    """The results of enough calls for the last to be cached."""
    return [worker.call(function, *args) for _ in range(3)]


LEAVES = st.one_of(
    st.none(),
    st.integers(),
    st.text(max_size=3),
    st.complex_numbers(),
    st.builds(np.float32, st.integers(0, 9)),
    st.sampled_from([b"x" * 200_000, b"x" * 2 * MiB, bytearray(b"a"), range(2), np.ones((3, 2)).T, np.arange(50_000)]),
)


@settings(max_examples=100)
@given(data=st.data())
def test_any_nesting_comes_back_as_it_went(worker, names, data):
    def containers(parts):
        lists = st.lists(parts, max_size=3)
        records = [st.builds(names[name], parts) for name in ("Batch", "Size", "Pair")]
        return st.one_of(lists, lists.map(tuple), st.dictionaries(st.integers(0, 3), parts), *records)

    value = data.draw(st.recursive(LEAVES, containers, max_leaves=8))
    for result in warm(worker, names["same"], value):
        assert (type(result), repr(result)) == (type(value), repr(value))


def test_such_calls_need_no_full_pickler_on_either_side(worker, names, full_pickles):
    def count_full_pickles():
        counts, pack = [], payloads.pack
        payloads.pack = lambda *args, **kwargs: counts.append(1) or pack(*args, **kwargs)
        return counts

    counts = worker.create(count_full_pickles)
    values = [{"a": [np.ones(2), (1, "b")]}, *(names[name](np.ones(2)) for name in ("Batch", "Size", "Pair"))]
    calls = [*((names["same"], value) for value in values), (names["read"],)]
    for call in calls:
        warm(worker, *call)
        before = len(counts)
        full_pickles.clear()
        assert type(worker.call(*call)) is type(call[0](*call[1:]))
        assert not full_pickles
        assert len(counts) == before


def test_shared_parts_cycles_and_shared_memory_are_kept(worker):
    array, shared = np.ones(3), coexist.empty(1)
    value = {"a": array, "b": [array], "shared": shared}
    value["b"].append(value)

    def look(value):
        value["shared"][0] += 1
        return value["a"] is value["b"][0], value["b"][1] is value, value

    shared[0] = 0
    for is_same, is_cycle, result in warm(worker, look, value):
        assert is_same and is_cycle and result["b"][1] is result and result["b"][0] is result["a"]
    assert shared[0] == 3


def test_what_it_cannot_carry_goes_to_the_full_pickler():
    @dataclasses.dataclass
    class Trimmed:
        x: int

        def __getstate__(self):
            return {}

    class Plain:
        pass

    class Tagged(typing.NamedTuple):
        x: object

    deep = []
    for _ in range(100_000):
        deep = [deep]
    others = [
        Trimmed(1),
        Plain(),
        Tagged(len),
        collections.OrderedDict(),
        np.array(["a"]),
        pickle.PickleBuffer(b""),
        deep,
    ]
    assert [nested.split([each], nested.Destination(("numpy",))) for each in others] == [None] * len(others)


def test_a_records_methods_follow_the_script(worker, names):
    batch = names["Batch"](3)
    assert warm(worker, names["scaled"], batch) == [6] * 3
    names["SCALE"] = 5
    assert warm(worker, names["scaled"], batch) == [15] * 3
    names["Batch"].scaled = lambda self: -self.x
    assert warm(worker, names["scaled"], batch) == [-3] * 3


@pytest.mark.parametrize(
    "statement", ["value['a'].append(1)", "value['b'][0] = 2", "value['c'].x = 2", "value.clear()"]
)
def test_a_write_to_an_argument_is_noticed_in_any_call(worker, names, statement):
    exec(f"def change(value, is_due):\n    if is_due: {statement}", names)
    value = {"a": [], "b": np.ones(2), "c": names["Batch"](1)}
    for _ in range(20):
        worker.call(names["change"], value, False)
    with pytest.warns(coexist.IsolationWarning, match="change changed .*`value"):
        worker.call(names["change"], value, True)


def test_a_global_dict_follows_the_script_and_never_keeps_the_workers_changes(worker, names):
    def call(name):
        with warnings.catch_warnings(action="ignore"):
            return worker.submit(names[name]).exception() if name == "write_and_fail" else worker.call(names[name])

    changes = ["CONFIG['rate'] = 1.0", "CONFIG['layers'].reverse()", "CONFIG['names'].add(1)", "CONFIG['new'] = len"]
    for change in changes:
        for name in ["read"] * 3 + ["write"] * 3 + ["read", "write", "write_and_fail", "write_and_fail", "read"]:
            result = call(name)
            if name == "read":
                assert result == names["read"]()
            elif name == "write":
                assert re.search(r"\[\d, \d, 1\]", result)
        exec(change, names)


def test_a_write_to_a_global_dict_is_noticed_in_any_call(worker, names):
    exec("def sometimes(is_due): is_due and CONFIG.update(rate=2)", names)
    for _ in range(20):
        worker.call(names["sometimes"], False)
    with pytest.warns(coexist.IsolationWarning, match="CONFIG"):
        worker.call(names["sometimes"], True)


@pytest.mark.parametrize(
    ("definition", "argument"),
    [
        ("def is_own(x): return x is CONFIG", "CONFIG"),
        ("def is_own(x): return x is CONFIG['layers']", "CONFIG['layers']"),
        ("def is_own(x): return x['a'][0] is CONFIG['names']", "{'a': [CONFIG['names']]}"),
        ("def is_own(batch): return batch.x is CONFIG", "Batch(CONFIG)"),
        ("SHAPE = (3, 3)\ndef is_own(x, default=SHAPE): return x is default", "SHAPE"),
        ("KINDS = frozenset('ab')\ndef is_own(x): return x is KINDS", "KINDS"),
        ("Size.USUAL = (3, 3)\ndef is_own(size): return size.x is size.USUAL", "Size(Size.USUAL)"),
    ],
)
def test_an_argument_that_the_function_also_reaches_is_one_object(worker, names, full_pickles, definition, argument):
    exec(definition, names)
    is_own, own = names["is_own"], eval(argument, names)
    equal = eval(argument, names | {"CONFIG": copy.deepcopy(names["CONFIG"])}) if "CONFIG" in argument else None
    assert warm(worker, is_own, own) == [True] * 3
    if equal:
        assert warm(worker, is_own, equal) == [False] * 3
        full_pickles.clear()
        assert list(worker.map(is_own, [equal, equal, own, equal])) == [False, False, True, False]
        assert full_pickles[0][1] == (own,)


def test_many_small_arrays_go_in_a_block_that_queued_calls_can_share(worker):
    arrays = [np.full(3000, n) for n in range(200)]
    assert warm(worker, lambda given: [each[0] for each in given], arrays) == [list(range(200))] * 3
    assert nested.split(arrays[:2], nested.Destination(("numpy",))) is not None
    assert nested.split(arrays, nested.Destination(("numpy",))) is None


def test_tensors_take_it_only_if_their_values_are_all_that_there_is_to_them(torch, full_pickles):
    def describe(batch):
        x = batch["x"]
        return type(x).__name__, x.tolist(), x.requires_grad, x.grad is not None, vars(x), x.stride(), x.is_sparse

    plain, noted, with_gradient = torch.ones(2, 3), torch.ones(2), torch.ones(2)
    noted.unit = "m"
    with_gradient.grad = torch.ones(2)
    channels_last = torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
    others = [noted, with_gradient, channels_last, torch.ones(2, requires_grad=True), torch.nn.Parameter(plain, False)]
    with coexist.Worker("torch") as worker:
        for tensor in [plain, plain.T, *others, plain.bfloat16()]:
            assert warm(worker, describe, {"x": tensor}) == [describe({"x": tensor})] * 3

        model = worker.create(torch.nn.Linear, 3, 2)
        expected = [model(plain) for _ in range(3)].pop()
        full_pickles.clear()
        assert model(plain).tolist() == expected.tolist()
        assert not full_pickles

        def change(batch, is_due):
            batch["x"].add_(1) if is_due else None

        for _ in range(20):
            worker.call(change, {"x": plain}, False)
        with pytest.warns(coexist.IsolationWarning, match=r"batch\['x'\]"):
            worker.call(change, {"x": plain}, True)


def test_tensors_that_numpy_cannot_hold_are_still_refused_with_advice(torch, worker):
    with warnings.catch_warnings(action="ignore"):
        ragged = torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])
    warm(worker, len, [torch.ones(1)])
    for tensor, advice in [(ragged, "unbind"), (torch.ones(2).to_sparse(), "to_dense")]:
        with pytest.raises(coexist.TransferError, match=advice):
            worker.call(len, [tensor])


def test_a_function_that_is_given_tensors_gets_the_settings_of_every_library(torch):
    def text(tensor):
        return str(tensor)

    tensor = torch.tensor([1 / 3])
    with coexist.Worker("torch") as worker:
        warm(worker, text, 1)
        warm(worker, text, tensor)
        try:
            torch.set_printoptions(precision=2)
            assert worker.call(text, tensor) == text(tensor)
        finally:
            torch.set_printoptions(profile="default")


def test_a_weakly_typed_array_stays_so():
    import jax.numpy as jnp

    with coexist.Worker("jax") as worker:
        assert (
            warm(worker, lambda pair: [x.weak_type for x in pair], [jnp.ones(2), jnp.asarray(1.0)])
            == [[False, True]] * 3
        )
        assert warm(worker, lambda pair: [x.weak_type for x in pair], [jnp.ones(2)]) == [[False]] * 3


def test_a_large_global_model_gives_one_warning_and_a_large_argument_none(torch):
    model = torch.nn.Linear(2048, 2048).requires_grad_(False)

    def predict(x):
        return model(x).shape[0]

    with coexist.Worker("torch") as worker, warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(6):
            worker.call(predict, torch.ones(2048))
            worker.call(lambda given: given.in_features, model)
    [warning] = caught
    assert re.search(r"predict copies 16.* MiB to the worker, with `model`.*`Worker.create`", str(warning.message))
    assert warning.filename == __file__
