"""A cached call reuses its function's pickle. That must never change its result."""

import contextlib
import io
import logging
import os

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import coexist
from coexist.pickling import payloads

SOURCE = """
import math
RATE, NAMES = 1, ("a",)
def helper(scale=2, *, shift=0): return RATE * scale + shift
def outer(): return helper(), NAMES, math.floor(RATE)
def only_rate(): return RATE
def optional():
    try: return LATER
    except NameError: return "absent"
def make():
    count = 0
    def read(): return count
    def bump():
        nonlocal count
        count += 1
        return count
    return read, bump
read, bump = make()
def marks_itself():
    marks_itself.seen = getattr(marks_itself, "seen", 0) + 1
    return marks_itself.seen
class Model:
    factor = 1
    def predict(self): return RATE * self.factor
"""

CHANGES = [
    "RATE += 1",
    "RATE = 1",
    "RATE = 1.0",
    "NAMES += ('b',)",
    "NAMES = [*NAMES]",
    "isinstance(NAMES, list) and NAMES.append('c')",
    "LATER = RATE",
    "globals().pop('LATER', None)",
    "helper.__defaults__ = (helper.__defaults__[0] + 1,)",
    "helper.__kwdefaults__['shift'] += 1",
    "def helper(scale=3, *, shift=1): return -RATE * scale + shift",
    "only_rate.__code__ = (lambda: -RATE).__code__",
    "bump()",
    "Model.factor += 1",
    "Model.predict = lambda self: RATE - self.factor",
]


@settings(max_examples=60)
@given(
    st.lists(
        st.sampled_from([*CHANGES, *["outer", "only_rate", "optional", "read", "model"] * 3]), min_size=10, max_size=40
    )
)
def test_a_warm_worker_gives_what_a_direct_call_gives(worker, steps):
    names = {"__name__": "script"}
    exec(SOURCE, names)
    model = worker.create(names["Model"])
    for step in steps:
        if step in CHANGES:
            exec(step, names)
        elif step == "model":
            assert repr(model.predict()) == repr(names["Model"]().predict())
        else:
            assert repr(worker.call(names[step])) == repr(names[step]())


def test_a_call_starts_from_the_callers_closure_and_attributes_each_time(worker):
    names = {}
    exec(SOURCE, names)
    assert [worker.call(names[name]) for name in ("bump", "marks_itself") for _ in range(4)] == [1] * 8


def test_queued_calls_use_the_values_from_when_they_were_submitted_even_in_a_new_process():
    names = {}
    exec(SOURCE, names)
    with coexist.Worker("numpy", max_calls=3) as worker:
        futures = []
        for names["RATE"] in (1, 1, 1, 2, 2, 1, 1, 1):
            futures += [worker.submit(names["only_rate"]), worker.submit(names["helper"])]
        assert [each.result() for each in futures] == [n * k for n in (1, 1, 1, 2, 2, 1, 1, 1) for k in (1, 2)]


def test_an_unchanged_function_is_not_pickled_again(worker, monkeypatch):
    names = {}
    exec(SOURCE, names)
    model = worker.create(names["Model"])

    def calls():
        array = worker.call(np.negative, np.ones(100_000))
        return worker.call(names["outer"]), model.predict(), worker.call(lambda a, b=1: a, a=2), array.sum()

    expected = calls()
    assert calls() == expected
    packed = []
    pack = payloads.pack

    def recording_pack(value, *args, **kwargs):
        packed.append(value)
        return pack(value, *args, **kwargs)

    monkeypatch.setattr(payloads, "pack", recording_pack)
    assert calls() == expected
    assert [function.__name__ for function, *_ in packed] == ["<lambda>"]


def test_cached_calls_keep_the_identity_order_and_strides_of_arguments(worker):
    def look(*args, **kwargs):
        return repr((args, kwargs)), len(set(map(id, args))), getattr(args[-1], "strides", None)

    small = np.arange(6).reshape(2, 3)
    large = np.arange(60_000.0).reshape(200, 300)
    calls = [
        *(((each, each), {}) for each in (small, large)),
        *(((1, each), {}) for each in (small, small.T, large, large.T, np.float32(1), bytearray(b"a"), (small,))),
        *(((1,), names) for names in ({"a": small, "b": 2}, {"b": small, "a": 2}, {"a": large}, {})),
    ]
    for args, kwargs in calls * 3:
        assert worker.call(look, *args, **kwargs) == look(*args, **kwargs)


def test_a_cached_call_follows_its_callers_stdout(worker):
    def say(word):
        print(word)

    for word in "abc":
        worker.call(say, "before")
        worker.call(say, "before")
        with contextlib.redirect_stdout(io.StringIO()) as caught:
            worker.call(say, word)
        assert caught.getvalue() == f"{word}\n"


def test_settings_still_reach_a_cached_call(worker, monkeypatch, tmp_path):
    def look():
        return os.getenv("COLOUR"), os.getcwd(), logging.getLogger("own").level

    for level in (10, 20, 30, 0):
        for change in (
            lambda n=level: logging.getLogger("own").setLevel(n),
            lambda n=level: monkeypatch.setenv("COLOUR", str(n)),
            lambda n=level: monkeypatch.chdir(tmp_path if n % 20 else "/"),
        ):
            change()
            assert worker.call(look) == look()
