"""A user's program, for mypy alone. Each mistake has the error that it must give, and any other line must give none."""

from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, assert_type

import coexist


def train(rate: float, *, epochs: int = 1) -> float:
    return rate * epochs


def describe() -> str:
    return "a model"


@coexist.task
def plain(n: int) -> list[int]:
    return [n]


@coexist.task(framework="torch", memory="2GiB", device=[0, 1], python=Path("env"), name="scorer")
def score(text: str) -> int:
    return len(text)


class Model:
    def __init__(self, width: int) -> None:
        self.width = width

    @coexist.task(framework=("torch", "cupy"), memory={"torch": "1GiB", "cupy": 0.25})
    def fit(self, epochs: int) -> bytes:
        return bytes(epochs)


def results_keep_their_types(worker: coexist.Worker) -> None:
    assert_type(plain(1), list[int])
    assert_type(score("text"), int)
    assert_type(Model(1).fit(2), bytes)
    assert_type(coexist.task(train, timeout=5)(0.1, epochs=2), float)
    assert_type(worker.call(train, 0.1, epochs=2), float)
    future: Future[str] = worker.submit(describe)
    assert_type(worker.submit(describe).result(), str)
    assert_type(future.result(), str)
    assert_type(coexist.launch(describe), tuple[str])
    assert_type(coexist.launch(describe, partial(train, 0.1), mode="partition"), tuple[str, float])
    assert_type(coexist.launch(describe, partial(score, "text"), describe), tuple[str, int, str])
    assert_type(coexist.launch(*[describe] * 9), tuple[str, ...])
    with coexist.Worker("torch", memory=0.5, max_calls=2, name="chat") as entered:
        assert_type(entered, coexist.Worker)


async def fetch(n: int) -> bytes:
    return bytes(n)


async def futures_can_be_awaited(worker: coexist.Worker) -> None:
    assert_type(await worker.submit(describe), str)
    assert_type(await worker.submit(fetch, 1), bytes)
    assert_type(worker.call(fetch, 1), bytes)
    assert_type(await score.submit("text"), int)
    assert_type(await coexist.task(fetch).submit(1), bytes)
    assert_type(await coexist.task(fetch)(1), bytes)
    coexist.pipeline([1], coexist.stage(plain, replicas=2, on_error="skip", memory="1GiB"))
    coexist.stage(plain, on_error="ignore")  # type: ignore[arg-type]


def the_types_can_be_named(worker: coexist.Worker) -> None:
    scorer: coexist.Task[[str], int] = score
    model: coexist.Proxy = worker.create(Model, 3)
    results: coexist.Pipeline = coexist.pipeline(["text"], scorer, model)
    assert_type(results.plan, coexist.Plan)
    assert_type(next(results), Any)
    assert_type(coexist.plan(describe).mode, str)


def mistakes(worker: coexist.Worker) -> None:
    score(1)  # type: ignore[arg-type]
    plain()  # type: ignore[call-arg]
    Model(1).fit("two")  # type: ignore[arg-type]
    score("text").upper()  # type: ignore[attr-defined]
    worker.call(train, "fast")  # type: ignore[call-overload]
    worker.call(train, 0.1, epoch=2)  # type: ignore[call-arg, arg-type]
    worker.submit(describe).result() + 1  # type: ignore[operator]
    worker.create(Model, width="wide")  # type: ignore[arg-type]
    _first, _second = coexist.launch(describe)  # type: ignore[misc]
    coexist.launch(train)  # type: ignore[arg-type]
    coexist.launch(describe, timout=1)  # type: ignore[call-overload]
    coexist.task(train, memroy="2GiB")  # type: ignore[call-overload]
    coexist.task(timeout="soon")  # type: ignore[call-overload]
    coexist.Worker("torch", devise=0)  # type: ignore[call-arg]
    coexist.Worker("torch", allow_growth="yes")  # type: ignore[arg-type]
    coexist.lanch(describe)  # type: ignore[attr-defined]
