"""What a client gives each new process, and what it learns from replies."""

import dataclasses
import os
import random
import signal
import sys

import pytest

import coexist
from coexist.config import Config
from coexist.config.options import Options
from coexist.engine.spec import resolve_spec, with_frameworks
from testkit import support


def test_a_spec_is_frozen_and_resolving_again_makes_another():
    config = Config(tables={"toyflow": Options(timeout=9)})
    undecided = resolve_spec("work", Options(), config)
    decided = with_frameworks(undecided, ("toyflow",))
    assert (undecided.frameworks, undecided.request.timeout) == ((), None)
    assert (decided.frameworks, decided.request.timeout) == (("toyflow",), 9)
    with pytest.raises(dataclasses.FrozenInstanceError):
        decided.frameworks = ()


def test_a_call_that_finds_its_process_dead_runs_once_after_a_fresh_setup(tmp_path):
    events = tmp_path / "events"
    greeting = ["hello"]

    def record(word):
        with open(events, "a") as file:
            print(word, file=file)

    with coexist.Worker("numpy", setup=lambda: record(greeting[0])) as worker:
        worker.call(record, "first")
        os.kill(pid := worker.pid, signal.SIGKILL)
        support.wait_for(lambda: support.is_gone(pid))
        greeting[0] = "again"
        worker.call(record, "second")
    assert events.read_text().split() == ["hello", "first", "again", "second"]


def test_a_framework_that_no_code_shows_is_learnt_from_the_reply():
    with coexist.Worker() as worker:
        worker.call(lambda: __import__("toy" + "flow") and None)
        assert repr(worker).startswith("<coexist.Worker toyflow,")


def test_a_process_that_never_started_uses_up_no_seeds():
    def first_draw(fails_once):
        random.seed(1)
        with coexist.Worker(setup=int) as worker:
            if fails_once:
                with pytest.MonkeyPatch.context() as patch, pytest.raises(coexist.ConfigError, match="needs Linux"):
                    patch.setattr(sys, "platform", "darwin")
                    worker.call(int)
            return worker.call(lambda: random.random())

    assert first_draw(fails_once=True) == first_draw(fails_once=False)
