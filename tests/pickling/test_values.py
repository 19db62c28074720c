"""Arrays and tensors keep their exact values, between every sender and every receiver."""

import collections
import contextlib
import dataclasses
import functools
import threading
import types

import jax
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import coexist
from testkit import support

KINDS = ["numpy", "torch", "tensorflow", "jax"]
DTYPES = [
    *map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]),
    *map(np.dtype, [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]),
]
NARROWED = {"int64": "int32", "uint64": "uint32", "float64": "float32", "complex128": "complex64"}
LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.permute(*reversed(range(x.ndim))) if hasattr(x, "permute") else x.T,
    "stepped": lambda x: x[::2] if x.ndim else x,
    "offset": lambda x: x[..., 1:] if x.ndim else x,
    "one": lambda x: x[..., ::1000] if x.ndim else x,
}
NUMPY_LAYOUTS = {
    "reversed": lambda x: x[::-1] if x.ndim else x,
    "broadcast": lambda x: np.broadcast_to(x, (2, *x.shape)),
    "unaligned": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, x.size, 1).reshape(x.shape),
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")) if x.dtype.isbuiltin == 1 else x,
}


def kind_of(value):
    packages = {cls.__module__.partition(".")[0].removesuffix("lib") for cls in type(value).__mro__}
    return next(kind for kind in KINDS if kind in packages)


def describe(value):
    """Return the kind, dtype, shape and bytes, read by each framework's own means."""
    kind = kind_of(value)
    if kind == "torch":
        copy = value.detach().resolve_conj().resolve_neg().flatten().clone(memory_format=torch.contiguous_format)
        raw = copy.as_strided((copy.numel(),), (1,)).view(torch.uint8).numpy().tobytes()
        return kind, str(value.dtype).removeprefix("torch."), tuple(value.shape), raw
    # The reshape runs a kernel, and that is when TensorFlow aborts on a badly aligned buffer.
    array = np.asarray(tf.reshape(value, value.shape).numpy() if kind == "tensorflow" else value)
    array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    return kind, array.dtype.name, array.shape, array.tobytes()


def make(kind, array, layout):
    """Return a tensor of that kind and layout, built without coexist."""
    if kind == "torch":
        flat = torch.tensor(np.frombuffer(array.tobytes() + bytes(16), np.uint8))
        typed = flat.view(getattr(torch, array.dtype.name))[: array.size].reshape(array.shape)
        return LAYOUTS[layout](typed)
    array = np.asarray((LAYOUTS | NUMPY_LAYOUTS)[layout](array))
    return {
        "numpy": np.asarray,
        "tensorflow": lambda a: tf.constant(a.copy()),
        "jax": lambda a: jax.numpy.array(a),
    }[kind](array)


@st.composite
def cases(draw, kind, dtype):
    shape = draw(st.lists(st.integers(0, 5), max_size=4) | st.sampled_from([[40_000], [190, 3, 70]]))
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    if dtype.kind == "b" or draw(st.booleans()):  # Small whole numbers survive JAX's narrowing.
        array = np.asarray(random.integers(0, 2 if dtype.kind == "b" else 9, shape)).astype(dtype)
    else:
        size = int(np.prod(shape)) * dtype.itemsize
        array = np.frombuffer(random.bytes(size), dtype).reshape(shape).copy()
    return array, draw(st.sampled_from([*LAYOUTS, *(NUMPY_LAYOUTS if kind == "numpy" else ())]))


def expected(sent, receiver):
    """Return what the receiver must hold, or None if it cannot."""
    _, dtype, shape, raw = describe(sent)
    if receiver == "jax" and dtype in NARROWED:
        wide = np.frombuffer(raw, dtype)
        with np.errstate(all="ignore"):
            narrow = wide.astype(NARROWED[dtype])
            if not np.array_equal(narrow.astype(dtype), wide, equal_nan=True):
                return None
        dtype, raw = NARROWED[dtype], narrow.tobytes()
    return receiver, dtype, shape, raw


def for_all_cases(sender, check):
    for dtype in DTYPES:
        if sender != "jax" or dtype.name not in NARROWED:
            settings(max_examples=12)(given(cases(sender, dtype))(lambda case: check(*case)))()


def assert_arrives(sent, receiver, deliver):
    wanted = expected(sent, receiver)
    with pytest.raises(coexist.TransferError, match="exactly") if wanted is None else contextlib.nullcontext():
        assert deliver(sent) == wanted


@pytest.mark.parametrize("receiver", KINDS)
@pytest.mark.parametrize("sender", KINDS)
def test_to_a_worker(sender, receiver):
    with coexist.Worker(receiver) as worker:
        arrives_as = "numpy" if sender == "numpy" else receiver
        deliver = functools.partial(worker.call, describe)
        for_all_cases(sender, lambda *case: assert_arrives(make(sender, *case), arrives_as, deliver))


@pytest.mark.parametrize("sender", KINDS)
def test_to_the_caller(sender):
    def check(array, layout):
        result = worker.call(make, sender, array, layout)
        assert describe(result) == expected(make(sender, array, layout), "numpy")
        assert result.flags.writeable

    with coexist.Worker(sender) as worker:
        for_all_cases(sender, check)


@pytest.mark.parametrize("receiver", KINDS)
@pytest.mark.parametrize("sender", KINDS)
def test_convert(sender, receiver):
    def deliver(sent):
        return describe(coexist.convert(sent, receiver))

    for_all_cases(sender, lambda *case: assert_arrives(make(sender, *case), receiver, deliver))


@pytest.mark.parametrize("receiver", KINDS)
def test_conjugated_negated_and_tracked_tensors(receiver):
    z = torch.tensor([1 + 2j, 3 - 4j])
    sent = [z.conj(), z.conj().imag, torch.ones(2, requires_grad=True) * 2, tf.Variable([5.0])]
    with coexist.Worker(receiver) as worker:
        for arrived in (worker.call(list, sent), coexist.convert(coexist.convert(sent, receiver), "numpy")):
            assert [array.tolist() for array in arrived] == [[1 - 2j, 3 + 4j], [-2, 4], [2, 2], [5]]


def test_strings():
    words = [[b"nul\0\0", "caf\u00e9".encode()], [b"", b"\xff"]]
    with coexist.Worker("tensorflow") as worker:
        assert worker.call(tf.identity, tf.constant(words)).tolist() == words
        assert worker.call(tf.identity, tf.constant(b"one\0")).item() == b"one\0"
        assert worker.call(tf.identity, tf.zeros((0, 2), tf.string)).shape == (0, 2)
    assert coexist.convert(np.array(["caf\u00e9"]), "tf").numpy().tolist() == [words[0][1]]


@pytest.mark.parametrize(
    "array",
    [
        np.array(["a", "bc"] * 10_000),
        np.array(["a", "bc"], np.dtypes.StringDType()),
        np.array([(1, 2.5)] * 10_000, [("n", "i1"), ("x", ">f8")]),
        np.arange(10_000).astype("datetime64[ms]"),
        np.array(3, "timedelta64[s]"),
        np.array([None, {"a": 1}]),
        np.ma.masked_less(np.arange(5), 2),
        np.ones((300, 200), order="F"),
        np.ones(3, np.longdouble),
    ],
    ids=lambda array: str(array.dtype),
)
def test_other_numpy_arrays(worker, array):
    back = worker.call(lambda same: same, array)
    assert (type(back), back.dtype, back.strides, back.tolist()) == (
        type(array),
        array.dtype,
        array.strides,
        array.tolist(),
    )


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    pictures: object


Pair = collections.namedtuple("Pair", "left right")


def nested(tensor):
    """Return a cyclic structure that holds the tensor in four kinds of container."""
    objects = np.empty(1, object)
    objects[0] = tensor
    value = collections.OrderedDict(a=[Batch(tensor), Pair(types.SimpleNamespace(x=tensor), objects)])
    value["self"] = value
    value.note = collections.deque([tensor])
    return value


def kind_of_nested(value):
    assert value["self"] is value
    found = [value["a"][0].pictures, value["a"][1].left.x, value["a"][1].right[0], value.note[0]]
    assert all(tensor is found[0] for tensor in found)
    return kind_of(found[0])


def test_any_depth_with_identity_and_cycles():
    with coexist.Worker("tensorflow") as worker:
        assert worker.call(kind_of_nested, nested(torch.ones(2))) == "tensorflow"
        assert kind_of_nested(worker.call(lambda: nested(tf.ones(2)))) == "numpy"


def test_convert_rebuilds_only_what_holds_a_tensor():
    model = torch.nn.Linear(1, 1)
    others = [threading.Lock()]
    value = nested(tf.ones(2))
    value["a"][1].right[0] = None
    value["a"][1] = value["a"][1]._replace(right=[value.note[0]])
    value.update(model=model, others=others)
    converted = coexist.convert(value, "torch")
    assert (kind_of_nested(converted), kind_of_nested(value)) == ("torch", "tensorflow")
    assert converted["model"] is model and converted["others"] is others


def test_convert_shares_only_where_no_write_can_reach_an_immutable_tensor():
    def address(value):
        return value.data_ptr() if kind_of(value) == "torch" else np.asarray(value).ctypes.data

    def shares(value, target):
        return address(coexist.convert(value, target)) == address(value)

    mutable = torch.ones(1000)
    frozen = tf.ones(1000)
    assert shares(mutable, "numpy") and shares(mutable.numpy(), "torch")
    # An early JAX aligns its own arrays too little for TensorFlow.
    of_jax = jax.device_put(coexist.adapter.aligned_copy(np.ones(1000, "float32")))
    assert shares(frozen, "jax") and shares(of_jax, "tf") and shares(frozen, "numpy")
    assert not coexist.convert(frozen, "numpy").flags.writeable
    assert not (shares(frozen, "torch") or shares(mutable, "tf") or shares(mutable, "jax"))


@pytest.mark.parametrize("receiver", ["torch", "tensorflow", "jax"])
def test_a_tensor_is_read_in_place_in_shared_memory(receiver):
    def mapping_of(tensor):
        address = tensor.data_ptr() if kind_of(tensor) == "torch" else np.asarray(tensor).ctypes.data
        with open("/proc/self/maps") as lines:
            return next(line for line in lines if int(line.split()[0].split("-")[1], 16) > address)

    with coexist.Worker(receiver) as worker:
        for dtype in (torch.float32, torch.bfloat16):
            assert "memfd:coexist" in worker.call(mapping_of, torch.ones(support.MiB, dtype=dtype))


@pytest.mark.parametrize(
    "make_value, receiver, message",
    [
        (lambda: tf.ragged.constant([[1], [2, 3]]), "torch", "ragged"),
        (lambda: tf.sparse.from_dense([0, 1]), "numpy", "sparse"),
        (lambda: tf.constant(["a"]), "torch", "no dtype"),
        (lambda: tf.constant(["a"]), "jax", "no dtype"),
        (lambda: tf.Variable(1).handle, "tensorflow", "runtime"),
        (lambda: torch.tensor([2**40]), "jax", "exactly"),
        (lambda: torch.tensor([0.1], dtype=torch.float64), "jax", "exactly"),
        (lambda: torch.eye(2).to_sparse(), "tensorflow", "to_dense"),
        (lambda: torch.empty(2, device="meta"), "numpy", "no values"),
        *[(lambda: torch.ones(2).to(torch.float8_e8m0fnu), "tensorflow", "no dtype")] * (torch.__version__ >= "2.7"),
        (lambda: jax.random.key(0), "torch", "key_data"),
    ],
)
def test_a_value_that_the_receiver_cannot_hold_raises(make_value, receiver, message):
    with coexist.Worker(receiver) as worker:
        pid = worker.pid
        with pytest.raises(coexist.TransferError, match=message):
            worker.call(id, [make_value()])
        assert worker.call(lambda: __import__("os").getpid()) == pid


@pytest.mark.parametrize("receiver", KINDS[1:])
@pytest.mark.parametrize(
    "array",
    [np.array([None]), np.zeros(1, "M8[s]"), np.zeros(1, "i1,f4"), np.ones(1, np.longdouble), np.ma.ones(1)],
    ids=lambda array: str(array.dtype),
)
def test_convert_names_what_it_cannot_convert(array, receiver):
    with pytest.raises(coexist.TransferError, match=r"x\['a'\]\[0\]"):
        coexist.convert({"a": [array]}, receiver)
