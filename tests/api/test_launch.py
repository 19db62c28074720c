import functools
import os
import signal
import subprocess
import sys
import threading
import time
import traceback

import psutil
import pytest

import coexist
from testkit import support


def hold(path):
    path.with_suffix(".new").write_text(str(os.getpid()))
    path.with_suffix(".new").rename(path)
    time.sleep(600)


def test_results_come_in_order_from_processes_that_are_gone():
    results = coexist.launch(*(functools.partial(lambda n: (n, os.getpid()), n) for n in range(4)))
    assert [n for n, _ in results] == [0, 1, 2, 3]
    assert len({pid for _, pid in results} - {os.getpid()}) == 4
    assert not any(psutil.pid_exists(pid) for _, pid in results)
    assert coexist.launch() == ()


def test_functions_run_at_the_same_time(tmp_path):
    def meet(mine, theirs):
        (tmp_path / mine).touch()
        return support.eventually((tmp_path / theirs).exists)

    assert coexist.launch(lambda: meet("a", "b"), lambda: meet("b", "a")) == (True, True)


def test_the_first_failure_stops_the_others(tmp_path):
    def fail():
        support.eventually((tmp_path / "pid").exists)
        raise KeyError("the cause")

    with pytest.raises(KeyError, match="the cause") as caught:
        coexist.launch(lambda: hold(tmp_path / "pid"), fail)
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
    assert 'raise KeyError("the cause")' in "".join(traceback.format_exception(caught.value))


def test_nothing_runs_if_one_function_cannot_travel(tmp_path):
    lock = threading.Lock()
    with pytest.raises(coexist.TransferError):
        coexist.launch((tmp_path / "ran").touch, lambda: lock)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("own, given", [(None, 0.3), (0.3, None), (0.3, 500), (500, 0.3)])
def test_the_shorter_timeout_stops_the_work(own, given):
    with pytest.raises(TimeoutError, match=r"sleep took more than timeout=0\.3"):
        coexist.launch(functools.partial(coexist.task(time.sleep, timeout=own), 600), timeout=given)


def test_ctrl_c_stops_the_workers(tmp_path):
    def interrupt():
        support.eventually((tmp_path / "pid").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        coexist.launch(lambda: hold(tmp_path / "pid"))
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_a_workers_own_children_end_with_it():
    [pid] = coexist.launch(lambda: subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
    assert support.eventually(lambda: support.is_gone(pid))


def test_a_worker_finishes_its_threads_and_exit_handlers(tmp_path):
    def leave_work():
        import atexit

        atexit.register((tmp_path / "handler").touch)
        threading.Thread(target=lambda: (threading.main_thread().join(), (tmp_path / "thread").touch())).start()

    coexist.launch(leave_work)
    assert {path.name for path in tmp_path.iterdir()} == {"handler", "thread"}


def test_a_launched_function_can_launch():
    assert coexist.launch(lambda: coexist.launch(lambda: 1, lambda: 2)) == ((1, 2),)


def test_output_arrives_once_and_in_order(script):
    printed = script("""
        import coexist
        print("before")
        coexist.launch(lambda: print("during", end=" "))
        print("after")
    """)
    assert printed == "before\nduring after\n"


@coexist.task(env={"GREETING": "hello"})
def greet(name, mark="!"):
    """Greets."""
    return f"{os.environ['GREETING']} {name}{mark}", os.getpid()


def test_each_call_of_a_task_is_a_fresh_process():
    (first, pid), (second, other_pid) = greet("a"), greet("b", mark="?")
    assert (first, second) == ("hello a!", "hello b?")
    assert pid != other_pid
    assert (greet.__name__, greet.__doc__) == ("greet", "Greets.")


def test_a_task_keeps_its_options_under_a_partial_and_as_a_method():
    class Greeter:
        @coexist.task(env={"GREETING": "hi"})
        def greet(self):
            return os.environ["GREETING"], os.getppid()

    [(text, _), (word, parent)] = coexist.launch(functools.partial(greet, "c"), Greeter().greet)
    assert (text, word) == ("hello c!", "hi")
    assert psutil.Process(parent).ppid() == os.getpid()
    assert coexist.task(greet, timeout=60)("d")[0] == "hello d!"


@pytest.mark.parametrize(
    "options, message",
    [
        ({"framwork": "torch"}, "Did you mean 'framework'"),
        ({"framework": "tensorflw"}, "Did you mean 'tensorflow'"),
        ({"framework": os}, "given by name"),
        ({"framework": ""}, "given by name"),
        ({"framework": ()}, "is empty"),
        ({"timeout": 0}, "above 0"),
        ({"timeout": "5"}, "above 0"),
        ({"timeout": float("nan")}, "above 0"),
        ({"env": {"A": 1}}, "must be a string"),
        ({"env": {"A=B": "1"}}, "cannot be the name"),
        ({"env": ["A"]}, "maps names"),
        ({"setup": "prepare"}, "must be a function"),
    ],
)
def test_bad_options_are_refused_at_once(options, message):
    for make in (coexist.task, coexist.Worker):
        with pytest.raises(coexist.ConfigError, match=message):
            make(**options)


def test_a_result_passed_for_a_function_is_refused():
    with pytest.raises(TypeError, match="without calling it"):
        coexist.launch(42)
    with pytest.raises(TypeError, match=r"task\(framework='torch'\)"):
        coexist.task("torch")
