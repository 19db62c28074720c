"""A signal at one of the steps where its handler's exception could be lost, keep a lock held or skip a clean-up.

`make soak-steps` tries every step.
"""

import _imp
import contextlib
import functools
import gc
import importlib
import itertools
import os
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import coexist
from coexist.base import stoppable, waits
from coexist.base.finalisers import Finaliser
from coexist.channels import transfers
from coexist.engine import task_calls
from testkit import support

pytestmark = pytest.mark.timeout(120, method="thread")


class Deadline(TimeoutError):
    pass


@pytest.fixture(autouse=True)
def _handler():
    def raise_deadline(*_):
        raise Deadline

    before = signal.signal(signal.SIGUSR1, raise_deadline)
    yield
    signal.signal(signal.SIGUSR1, before)


@contextlib.contextmanager
def signal_at(is_step):
    """Run the handler as Python would, at the first step of which this is true. Yield a list that gets that step."""
    struck = []

    def profile(frame, event, native):
        if event in ("call", "c_return") and is_step(frame, event, native):
            sys.setprofile(None)
            struck.append(frame.f_code.co_qualname)
            signal.getsignal(signal.SIGUSR1)(signal.SIGUSR1, frame)

    sys.setprofile(profile)
    try:
        yield struck
    finally:
        sys.setprofile(None)


def entering(name):
    return lambda frame, event, _: event == "call" and frame.f_code.co_qualname == name


def nth_step(n):
    steps = itertools.count()
    return lambda frame, *_: frame.f_code.co_filename not in (__file__, contextlib.__file__) and next(steps) == n


def mappings():
    gc.collect()
    return Path("/proc/self/maps").read_text().count("memfd:coexist")


def test_dropping_a_received_array_runs_no_code_in_which_a_signal_is_lost():
    before = mappings()
    held = list(coexist.launch(lambda: np.arange(100_000)))
    support.wait_for(lambda: mappings() > before)
    with signal_at(nth_step(0)) as struck:
        held.clear()
    assert not struck
    support.wait_for(lambda: mappings() <= before)


@pytest.mark.parametrize("step", range(3))
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_dropped_worker_ends_although_its_finaliser_is_cut_short(step):
    held = [coexist.Worker("numpy")]
    process = psutil.Process(held[0].call(lambda: psutil.Process().pid))
    in_finaliser = nth_step(step)
    with signal_at(lambda frame, *rest: "weakrefset" not in frame.f_code.co_filename and in_finaliser(frame)) as struck:
        held.clear()
    assert struck
    support.wait_for(lambda: not process.is_running())


def test_a_finaliser_runs_once_and_not_at_all_once_it_is_detached():
    calls = []
    owners = [set(), set()]
    Finaliser(owners[0], calls.append, "kept")
    Finaliser(owners[1], calls.append, "detached").detach()
    owners.clear()
    assert calls == ["kept"]


@pytest.mark.parametrize("use", [lambda future: future.add_done_callback(id), lambda future: future.done()])
def test_no_step_of_a_futures_method_keeps_its_lock_or_loses_the_exception(worker, use):
    future = worker.submit(int)
    future.result()
    for step in itertools.count():
        use(future)  # A run that follows an interrupted one has fewer steps.
        has_raised = False
        try:
            with signal_at(nth_step(step)) as struck:
                use(future)
        except Deadline:
            has_raised = True
        if not struck:
            break
        assert has_raised, struck
        assert waits.run_in_thread(future.done, "reader").result(30), struck
    assert step > 0


def test_no_step_of_a_wait_for_a_pools_result_blocks_the_pool():
    with coexist.Pool(1) as pool:
        channel = coexist.Channel()
        result = pool.apply_async(channel.get)
        for step in itertools.count():
            result.wait(0.001)
            with contextlib.suppress(Deadline), signal_at(nth_step(step)) as struck:
                result.wait(0.001)
            if not struck:
                break
        channel.put(7)
        assert step > 0
        assert waits.run_in_thread(result.get, "reader").result(30) == 7


@pytest.mark.parametrize("way", ["task", "stage", "packing"])
def test_the_import_lock_is_not_kept(worker, way):
    class Imports:
        def __reduce__(self):
            with contextlib.suppress(ImportError):
                __import__("not_installed_anywhere")
            return int, ()

    run = {
        "task": functools.partial(coexist.task, int, framework="this"),
        "stage": functools.partial(coexist.stage, int, framework="this"),
        "packing": lambda: worker.call(id, Imports()),
    }[way]
    with pytest.raises(Deadline), signal_at(lambda _frame, _event, native: native is _imp.acquire_lock):
        run()
    with pytest.raises(RuntimeError, match="not holding"):
        _imp.release_lock()


def test_packing_leaves_no_context_entered(worker):
    def has_entered(frame, event, _):
        return event == "c_return" and frame.f_code is transfers.collecting.__wrapped__.__code__

    with pytest.raises(Deadline), signal_at(has_entered):
        worker.call(id, threading.Thread)
    assert transfers.found_in_call.get(None) is None


def stops_watching(frame, event, _):
    return (
        event == "call"
        and frame.f_back.f_code.co_qualname == "_Watched.run"
        and frame.f_back.f_locals["self"]._has_ended
    )


@pytest.mark.parametrize("is_step", [entering("_StatePickler.persistent_id"), stops_watching])
def test_one_that_comes_around_a_callback_is_raised_and_leaves_no_watcher(worker, is_step):
    def is_watching():
        return any(thread.name == "coexist-watcher" for thread in threading.enumerate())

    with pytest.raises(Deadline), signal_at(is_step):
        worker.call(lambda log: log.append([1]), coexist.by_reference([]))
    assert not stoppable._watched
    support.wait_for(lambda: not is_watching())


def test_a_map_that_fails_between_packing_and_submitting_keeps_no_packed_call():
    """A handler that is not deferred, such as a second Ctrl-C, can raise there."""

    def fail(frame, event, _):
        if event == "call" and frame.f_code.co_name == "count_slots":
            raise KeyboardInterrupt

    sys.setprofile(fail)
    try:
        with pytest.raises(KeyboardInterrupt):
            coexist.task(np.sum).map([np.arange(100_000)])
    finally:
        sys.setprofile(None)
    assert not task_calls._staged


def test_one_that_comes_while_a_map_reads_its_input_is_raised_at_once():
    def numbers():
        yield 1
        signal.raise_signal(signal.SIGUSR1)

    with pytest.raises(Deadline):
        coexist.task(abs).map(numbers())


def test_a_maps_input_has_the_users_own_handlers():
    def handlers():
        yield signal.getsignal(signal.SIGUSR1) is handler

    handler = signal.getsignal(signal.SIGUSR1)
    assert list(coexist.task(bool).map(handlers())) == [True]


def test_a_callback_of_a_finished_future_may_catch_it_and_its_other_errors_are_logged(worker, caplog):
    def catch(_):
        with contextlib.suppress(Deadline):
            signal.raise_signal(signal.SIGUSR1)
        raise KeyError("after the signal")

    future = worker.submit(int)
    future.result()
    future.add_done_callback(catch)
    assert "after the signal" in caplog.text


def test_one_that_has_been_put_off_runs_before_a_callback(worker):
    def is_step(frame, *_):
        return frame.f_code.co_name == "_find_and_load" and frame.f_locals["name"] == "tabnanny"

    class Imports:
        def __reduce__(self):
            return importlib.import_module, ("tabnanny",)

    calls = []
    sys.modules.pop("tabnanny", None)
    with pytest.raises(Deadline), signal_at(is_step):
        worker.call(lambda log: log.append(Imports()), coexist.by_reference(calls))
    assert not calls


def test_one_that_comes_while_a_name_is_first_imported_is_raised(script):
    script("""
        import signal, sys, coexist, pytest

        def raise_timeout(*_):
            raise TimeoutError

        def profile(frame, event, _):
            if frame.f_code.co_name == "get_data" and "pool_jobs" in frame.f_locals["path"]:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGUSR1)

        signal.signal(signal.SIGUSR1, raise_timeout)
        with pytest.raises(TimeoutError):
            sys.setprofile(profile)
            coexist.Pool
    """)


def test_interrupts_never_crash_a_worker_that_is_entering_python_functions(worker):
    """A stack dump from a native signal handler crashes about one such call in a hundred."""

    def call_from_native_code(caller):
        os.kill(caller, signal.SIGUSR1)
        sum(map(lambda n: n, itertools.count()))  # noqa: C417

    pid = worker.call(os.getpid)
    for _ in range(2_000):
        with pytest.raises(Deadline):
            worker.call(call_from_native_code, os.getpid())
    assert worker.call(os.getpid) == pid
