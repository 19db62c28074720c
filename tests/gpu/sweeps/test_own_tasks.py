"""A program waits for its own tasks, unless that could never end."""

import functools
import itertools
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import coexist
from coexist.broker import queueing
from coexist.broker.queueing import QueuePlace
from testkit import support

# With its context, two of 3 GiB fit a GPU of 8 GiB, and one fits a GPU of 4.
budgeted = functools.partial(coexist.task, framework="toyflow", memory="3GiB")


@pytest.fixture
def no_wait(config_file):
    config_file("wait = 0")


@pytest.fixture
def looks(monkeypatch):
    """The name of a request, for each time that it has been told to wait."""
    seen, wait = [], QueuePlace.wait

    def wait_and_count(self, *arguments):
        wait(self, *arguments)
        seen.append(self._name)

    monkeypatch.setattr(QueuePlace, "wait", wait_and_count)
    return seen


def waiting():
    return [request["name"] for request in coexist.status()["queue"]]


def test_tasks_from_threads_wait_for_each_other_however_short_wait_is(
    simgpu, gates, no_wait, looks, caplog, monkeypatch
):
    simgpu(8192, 4096)
    monkeypatch.setattr(queueing, "_OWN_TURN_SECONDS", 0)
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(budgeted(gates.enter, name="trial"), range(8))
        gates.wait_for(3)
        support.wait_for(lambda: len(waiting()) == 5 and len(looks) > 5 * 15)  # That takes more than a second.
        assert gates.cards() == ["0", "0", "1"]
        with pytest.raises(coexist.BudgetError, match="would wait for this program's own tasks"):
            coexist.plan(budgeted(int))
        gates.open()
        assert list(results) == list(range(8))
    assert not caplog.text


@pytest.mark.parametrize("nvml", ["", "denied"])
def test_a_map_fills_unequal_cards_and_keeps_one_place_in_the_queue(simgpu, gates, no_wait, nvml):
    simgpu(8192, 4096, nvml=nvml)
    seen = []

    def look_and_open():
        seen.extend([gates.cards(), waiting()])
        gates.open()

    support.when(lambda: len(gates.begun()) == 7 and waiting(), look_and_open)
    assert list(budgeted(gates.enter, memory="1GiB", name="trial").map(range(20))) == list(range(20))
    assert [len(seen[0]), len(set(seen[0])), seen[1]] == [7, 2, ["trial"]]


def test_a_few_tasks_spread_over_the_cards(simgpu, gates):
    simgpu(8192, 8192)
    futures = [budgeted(gates.enter, memory="256MiB").submit(n) for n in range(4)]
    gates.wait_for(4)
    gates.open()
    assert gates.cards() == ["0", "0", "1", "1"]
    assert [future.result() for future in futures] == [0, 1, 2, 3]


def test_time_behind_another_program_still_counts(simgpu, gates, no_wait, program):
    simgpu()
    other = program("import coexist; w = coexist.Worker('toyflow', memory='6GiB'); print(flush=True); input()")
    other.stdout.readline()
    small = budgeted(gates.enter, memory="256MiB").submit(0)
    gates.wait_for(1)
    with pytest.raises(coexist.BudgetError, match="which is `wait`"):
        budgeted(int)()
    gates.open()
    small.result()


def test_another_program_gets_its_turn_in_a_long_sweep(simgpu, gates, program):
    simgpu()
    futures = [budgeted(gates.enter, name="trial").submit(n) for n in range(8)]
    support.wait_for(lambda: len(gates.begun()) == 2 and waiting())
    other = program("", "-m", "coexist", "run", "--memory", "7GiB", "--name", "other", "sh", "-c", "echo; read line")
    support.wait_for(lambda: waiting() == ["trial", "other"])
    for name in range(3):
        gates.open(name)
    other.stdout.readline()
    assert len(gates.begun()) == 3
    gates.open()
    other.communicate("\n")
    assert [future.result() for future in futures] == list(range(8))


def test_a_call_that_waits_for_memory_can_be_cancelled_and_leaves_the_queue(simgpu, gates):
    simgpu()
    first, second, third = (budgeted(gates.enter, memory="5GiB").submit(n) for n in range(3))
    support.wait_for(lambda: gates.begun() and waiting())
    assert second.cancel()
    gates.open()
    assert [first.result(), third.result(), gates.begun()] == [0, 2, ["0", "2"]]


def test_ctrl_c_in_a_map_frees_the_card_and_the_queue(simgpu, gates):
    machine = simgpu()
    idle = machine.used()
    support.when(lambda: len(gates.begun()) == 2 and waiting(), lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        list(budgeted(gates.enter).map(itertools.count()))
    status = coexist.status()
    assert [status["queue"], status["gpus"][0]["holders"], machine.used()] == [[], [], idle]


def test_a_launch_and_a_worker_that_is_shutting_down_are_waited_for(simgpu, gates, no_wait):
    simgpu()
    worker = coexist.Worker("toyflow", memory="3GiB")
    worker.submit(gates.enter, "worker")
    with pytest.raises(coexist.BudgetError, match=r"(?s)Waiting cannot help.*shutdown"):
        budgeted(int, memory="7GiB")()
    worker.shutdown(wait=False)
    with ThreadPoolExecutor(1) as threads:
        launched = threads.submit(coexist.launch, functools.partial(budgeted(gates.enter), "launch"))
        gates.wait_for(2)
        support.when(waiting, gates.open)
        assert budgeted(int, memory="7GiB")() == 0
        assert launched.result() == ("launch",)


def test_a_task_with_a_channel_is_not_waited_for(simgpu):
    simgpu()
    channel = coexist.Channel(1)
    future = budgeted(lambda: [channel.put(n) for n in range(3)], memory="5GiB").submit()
    assert channel.get() == 0
    with pytest.raises(coexist.BudgetError, match="Waiting cannot help"):
        budgeted(int)()
    assert list(channel) == [1, 2]
    future.result()


@pytest.mark.parametrize("how", ["in its process", "callback", "submitted by a callback", "signal handler"])
def test_a_request_from_inside_the_task_that_holds_the_memory_is_refused(simgpu, how):
    simgpu()
    inner = budgeted(int, name="inner")
    outer = budgeted(lambda function: function(), memory="5GiB", name="outer")
    caller = os.getpid()
    function = {
        "in its process": inner,
        "callback": coexist.by_reference(inner),
        "submitted by a callback": coexist.by_reference(lambda: inner.submit().result()),
        "signal handler": lambda: (os.kill(caller, signal.SIGUSR1), threading.Event().wait()),
    }[how]
    previous = signal.signal(signal.SIGUSR1, lambda *_: inner())
    try:
        with pytest.raises(coexist.BudgetError, match=r"(?s)Waiting cannot help.*outer cannot end while a call from"):
            outer(function)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_callback_may_submit_a_call_that_fits_only_after_its_task(simgpu):
    simgpu()
    futures = []
    submit = coexist.by_reference(lambda: futures.append(budgeted(int).submit("7")))
    budgeted(lambda: submit(), memory="5GiB")()
    assert futures[0].result() == 7


@pytest.mark.parametrize("by_reference", [False, True])
def test_of_two_tasks_that_would_wait_for_each_other_one_is_refused(simgpu, gates, by_reference):
    simgpu()
    inner = coexist.by_reference(budgeted(int)) if by_reference else budgeted(int)

    def outer(n):
        gates.note(n)
        gates.wait_for(2)
        return inner()

    futures = [budgeted(outer).submit(n) for n in range(2)]
    errors = [str(future.exception(60)) for future in futures]
    assert sorted("one that is waiting for this one" in error for error in errors) == [False, True]
    assert "None" in errors


def test_a_wait_behind_tasks_that_are_all_in_callbacks_has_a_limit(simgpu, no_wait, monkeypatch):
    simgpu()
    monkeypatch.setattr(queueing, "_OWN_TURN_SECONDS", 0)

    def from_an_unrelated_thread():
        with ThreadPoolExecutor(1) as threads:
            return threads.submit(budgeted(int)).result()

    with pytest.raises(coexist.BudgetError, match="which is `wait`"):
        budgeted(lambda callback: callback(), memory="5GiB")(coexist.by_reference(from_an_unrelated_thread))


def test_a_sweep_inside_a_command_stays_within_its_reservation(simgpu, tmp_path):
    simgpu()
    source = """
        import time, coexist
        print(list(coexist.task(time.sleep, framework="toyflow", memory="1GiB").map([0.1] * 5)))
    """
    done = support.command("run", "--memory", "3GiB", sys.executable, support.write(tmp_path / "sweep.py", source))
    assert done.stdout == f"{[None] * 5}\n"
    assert "beside that" not in done.stderr


def test_calls_behind_another_program_spend_wait_together(simgpu, config_file, program):
    simgpu()
    config_file("wait = 1")
    other = program("import coexist; w = coexist.Worker('toyflow', memory='6GiB'); print(flush=True); input()")
    other.stdout.readline()
    first, *later = [future.exception() for future in [budgeted(int).submit() for _ in range(5)]]
    assert "It has waited for 1 seconds" in str(first)
    assert all("behind calls that were refused too" in error.__notes__[0] for error in later)
    assert not any("It has waited for 1 seconds" in str(error) for error in later)
