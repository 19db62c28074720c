"""The debug log, and the option `name`."""

import logging
import os
import sys
import time

import pytest

import coexist
from coexist.base import log


@pytest.fixture
def story(caplog):
    """Returns a check that the log holds these phrases, each in a later record than the one before."""
    caplog.set_level(logging.DEBUG, logger="coexist")

    def tells(*phrases):
        messages = iter(caplog.messages)
        for phrase in phrases:
            assert any(phrase in message for message in messages), (phrase, caplog.text)

    return tells


def test_the_log_follows_a_worker_from_its_options_to_its_end(story, config_file):
    path = config_file("[toyflow]\ntimeout = 60")
    with coexist.Worker("toyflow", name="counter", max_calls=2) as worker:
        first = worker.call(os.getpid)
        worker.call(abs, -1)
        second = worker.call(os.getpid)
    story(
        f"Resolved counter: framework toyflow; engine local; budget none; device any; python {sys.executable}; "
        f"timeout 60.0; read {path}: `toyflow.timeout`",
        "Starting a process for counter",
        f"Reusing process {first} of counter for abs",
        f"Ended process {first} of counter, with exit code 0: it has reached max_calls=2",
        "Starting a process for counter",
        f"Ended process {second} of counter, with exit code 0: its work is done",
    )


def test_the_log_says_what_was_detected_and_that_a_process_died(story):
    def crash():
        import toyflow

        os._exit(len(toyflow.__name__))

    with pytest.raises(coexist.WorkerDied):
        coexist.launch(coexist.task(crash, name="crasher"))
    story("The code of crasher shows toyflow", "with exit code 7: it died or was stopped")


def test_the_log_holds_no_value_of_a_variable(story, caplog):
    coexist.task(int, env={"TOKEN": "hunter2", "OMP_TOKEN": "hunter2"})()
    story("Resolved int", "Ended process")
    assert "hunter2" not in caplog.text


def test_an_error_that_is_ignored_is_logged_and_any_other_is_raised(story):
    with log.ignoring("looking for a key", KeyError):
        raise KeyError("gone")
    story("Ignored an error while looking for a key: KeyError: 'gone'")
    with pytest.raises(ValueError), log.ignoring("looking for a key", KeyError):
        raise ValueError


def test_nothing_is_logged_by_default(caplog):
    coexist.launch(int)
    assert caplog.records == []


def test_a_name_shows_in_plans_stats_and_reprs():
    assert coexist.plan(coexist.task(int, name="zero")).placements[0].request.name == "zero"
    with coexist.pipeline([1], coexist.task(str, name="spell")) as results:
        assert [stage.name for stage in results.stats()] == ["source", "spell"]
    with coexist.Worker(name="idle") as worker:
        assert repr(worker) == "<coexist.Worker 'idle' undecided, not started>"
        assert worker.call(coexist.task(abs, name="another"), -1) == 1


def test_a_name_shows_in_errors():
    with coexist.Worker("numpy", name="encoder", timeout=0.2) as worker:
        with pytest.raises(TimeoutError, match=r"^sleep in encoder took more than"):
            worker.call(time.sleep, 600)
        with pytest.raises(coexist.WorkerDied, match=r"while running _exit in encoder\."):
            worker.call(os._exit, 3)
    with pytest.raises(coexist.WorkerDied, match=r"while running trial 7\."):
        coexist.task(os._exit, name="trial 7")(3)


@pytest.mark.parametrize("name", ["", " ", "two\nlines", "\x1b[2J", "x" * 61, 7])
def test_a_name_is_one_short_line(name):
    with pytest.raises(coexist.ConfigError, match="`name`: It must be one line of text, of 1 to 60 characters"):
        coexist.task(int, name=name)
