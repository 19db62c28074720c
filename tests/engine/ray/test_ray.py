"""The engine "ray", on two nodes with no GPU. See clusters.py for how these run."""

import contextlib
import dataclasses
import functools
import importlib
import io
import itertools
import logging
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
import unittest.mock

import numpy as np
import psutil
import pytest

import coexist
from testkit import clusters, support


def node():
    return os.environ["NODE"]


def only_on(cluster, name, framework):
    """The other node's config file names an interpreter that it lacks."""
    cluster.configure({"a": "b", "b": "a"}[name], f'[{framework}]\npython = "/no/such/python"')


@dataclasses.dataclass
class Batch:
    values: np.ndarray


def test_a_launch_stays_on_one_node_and_gives_what_it_gives_here(cluster):
    large = np.arange(3 * support.MiB).reshape(3, -1).T

    def double():
        large[0, 0] = 7
        return Batch(large * 2), node()

    def draw():
        return random.random(), node()

    random.seed(1)
    (batch, first), (number, second) = coexist.launch(double, draw, engine="ray")
    assert first == second and large[0, 0] == 0 and type(batch) is Batch
    assert batch.values[0, 0] == 14 and (batch.values[1:] == large[1:] * 2).all()
    assert batch.values.flags.writeable and batch.values.ctypes.data % 64 == 0
    random.seed(1)
    assert coexist.launch(int, lambda: random.random())[1] == number

    assert len(set(coexist.launch(os.getpid, os.getpid, mode="partition", engine="ray"))) == 1
    here, there = coexist.launch(lambda: os.environ.get("NODE"), coexist.task(node, engine="ray"))
    assert here is None and there in "ab"
    assert "on Ray, which is asked for no GPU" in repr(coexist.plan(node, engine="ray"))
    with pytest.raises(coexist.ConfigError, match="differ in `engine`"):
        coexist.launch(node, coexist.task(node, engine="ray"), mode="partition")


def test_a_worker_keeps_its_objects_and_replaces_its_process(cluster):
    class Counter:
        def __init__(self):
            self.total = np.zeros(100_000)

        def add(self, values):
            self.total += values
            return self.total[0]

    def setup():
        os.environ["READY"] = str(os.getpid())

    def identity_of_code():
        return id(identity_of_code.__code__)

    with coexist.Worker("numpy", engine="ray", setup=setup) as worker:
        counter, pid = worker.create(Counter), worker.pid
        assert [counter.add(np.ones(100_000)) for _ in range(3)] == [1, 2, 3]
        assert list(worker.map(abs, range(-5, 0))) == [5, 4, 3, 2, 1]
        assert worker.call(os.getenv, "READY") == str(pid)
        assert worker.call(identity_of_code) == worker.call(identity_of_code)
        with pytest.raises(coexist.WorkerDied, match="SIGSEGV"):
            worker.call(signal.raise_signal, signal.SIGSEGV)
        with pytest.raises(coexist.WorkerDied, match="Create it again"):
            counter.add(1)
        assert worker.call(os.getenv, "READY") == str(last := worker.pid) != str(pid)
    assert support.is_gone(last)

    with coexist.Worker(engine="ray", max_calls=1) as worker:
        assert len({worker.call(lambda: (os.getpid(), random.random()))[1] for _ in range(3)}) == 3


def test_errors_output_and_timeouts_are_as_they_are_here(cluster):
    class Diverged(Exception):
        pass

    def fail():
        print("to stdout")
        logging.warning("to stderr")
        raise Diverged(np.ones(100_000)) from KeyError("why")

    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(Diverged) as caught:
        coexist.launch(functools.partial(time.sleep, 600), fail, engine="ray")
    assert out.getvalue() == "to stdout\n" and "to stderr" in err.getvalue()
    assert caught.value.args[0].sum() == 100_000 and type(caught.value.__cause__) is KeyError
    assert "raise Diverged" in "".join(traceback.format_exception(caught.value))

    with pytest.raises(TimeoutError, match=r"timeout=0\.2"):
        coexist.launch(functools.partial(time.sleep, 600), timeout=0.2, engine="ray")
    with pytest.raises(ZeroDivisionError):
        coexist.task(int, setup=lambda: 1 / 0, engine="ray")()


def test_ctrl_c_stops_a_call_and_keeps_the_worker(cluster):
    class Interrupting(io.StringIO):
        def write(self, text):
            if "asleep" in text:
                support.when(support.is_waiting, lambda: os.kill(os.getpid(), signal.SIGINT))

    def sleep(is_deaf=False):
        if is_deaf:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        print("asleep")
        time.sleep(600)

    with contextlib.redirect_stdout(Interrupting()), coexist.Worker("numpy", engine="ray") as worker:
        pid = worker.pid
        for wait in (lambda: worker.call(sleep), lambda: worker.submit(sleep).result()):
            with pytest.raises(KeyboardInterrupt):
                wait()
            assert worker.call(os.getpid) == pid
        with pytest.raises(KeyboardInterrupt):
            worker.call(sleep, True)
        assert support.is_gone(pid) and worker.call(abs, -1) == 1
        with pytest.raises(KeyboardInterrupt):
            coexist.launch(sleep, engine="ray")


@pytest.mark.slow
def test_no_call_gets_anothers_result_when_a_handler_raises_between_asking_and_awaiting(cluster, tmp_path):
    from coexist.engine.ray.connection import AsyncResult

    def raise_at(count):
        def hook(frame, event, _):
            if event == "call" and frame.f_code is AsyncResult.__init__.__code__ and next(answers) == count:
                raise TimeoutError

        answers = itertools.count()
        sys.setprofile(hook)

    with coexist.Worker("numpy", engine="ray") as worker:
        for count in (0, 1):  # The call itself, and the first poll.
            worker.call(int)
            raised = tmp_path / f"raised {count}"
            with pytest.raises(TimeoutError):
                raise_at(count)
                worker.call(lambda path: support.wait_for(path.exists) or "cut short", raised)
            raised.touch()
            assert [worker.call(str, text) for text in "ab"] == ["a", "b"]


@pytest.mark.slow
def test_output_waits_for_a_slow_reader(cluster, tmp_path):
    class Slow(io.StringIO):
        def write(self, text):
            support.wait_for((tmp_path / "printed").exists)
            return super().write(text)

    def count():
        for n in range(5000):
            print(n)
            time.sleep(0.0003)  # Spreads the output over many reports.
        (tmp_path / "printed").touch()

    with contextlib.redirect_stdout(Slow()) as out:
        coexist.launch(count, engine="ray")
    assert out.getvalue().split() == list(map(str, range(5000)))


def test_a_reloaded_module_reaches_the_next_process(cluster, tmp_path):
    sys.path.insert(0, str(tmp_path))
    support.write(tmp_path / "edited.py", "def answer(): return 1")
    edited = importlib.import_module("edited")
    with coexist.Worker("numpy", engine="ray", max_calls=1) as worker:
        assert [worker.call(edited.answer) for _ in range(2)] == [1, 1]
        support.write(tmp_path / "edited.py", "def answer(): return 222")
        assert worker.call(importlib.reload(edited).answer) == 222


def test_a_forked_child_is_refused(cluster):
    coexist.launch(int, engine="ray")
    if (child := os.fork()) == 0:
        try:
            coexist.launch(int, engine="ray")
        except coexist.ConfigError as error:
            os._exit(7 if "spawn" in str(error) else 1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


@pytest.mark.slow
def test_at_exit_a_pipeline_is_closed_and_after_ctrl_c_a_threads_call_is_stopped(two_nodes, tmp_path):
    source = f"""if True:
        import concurrent.futures, itertools, pathlib, time, coexist
        from testkit import support
        def mark(name): pathlib.Path("{tmp_path}", name).touch()
        def source():
            try: yield from itertools.count()
            finally: mark("closed")
        def sleep():
            try: mark("asleep"), time.sleep(3600)
            finally: mark("stopped")
        results = coexist.pipeline(source, engine="ray")
        next(results)
        concurrent.futures.ThreadPoolExecutor().submit(coexist.task(sleep, engine="ray"))
        support.wait_for(pathlib.Path("{tmp_path}", "asleep").exists, 300)
        raise KeyboardInterrupt
    """
    two_nodes.run(sys.executable, "-c", source, codes=(-signal.SIGINT, 1))  # An `eval` at exit makes it 1.
    assert sorted(os.listdir(tmp_path)) == ["asleep", "closed", "stopped"]


@pytest.mark.slow
def test_the_scripts_modules_and_variables_go_along_but_not_its_hosts(cluster, tmp_path):
    support.write(tmp_path / "code/spaced/mine/__init__.py", "from .parts import Part")
    support.write(tmp_path / "code/spaced/mine/parts.py", "import threading\nLOCK = threading.Lock()\nclass Part: ...")
    sys.path.insert(0, str(tmp_path / "code"))
    import spaced.mine

    logging.basicConfig(filename=tmp_path / "code/log")
    os.chdir(tmp_path / "code")
    os.environ.update(PATH_TO_DATA="yes", HOME="/the/callers")
    cluster.configure("a", '[numpy]\nenv = { FROM_NODE = "yes" }')
    cluster.configure("b", '[numpy]\nenv = { FROM_NODE = "yes" }')

    def look():
        logging.error("nowhere to write")
        with spaced.mine.parts.LOCK:
            return spaced.mine.Part(), os.getcwd(), dict(os.environ)

    with coexist.Worker("numpy", engine="ray", env={"GIVEN": "yes"}) as worker:
        assert worker.call(os.getcwd) == str(tmp_path / "code")
    with coexist.Worker("numpy", engine="ray", env={"GIVEN": "yes"}) as worker:
        worker.call(int)
        os.chdir(tmp_path)
        shutil.rmtree(tmp_path / "code")
        part, _, variables = worker.call(look)
    assert type(part) is spaced.mine.Part
    assert [variables[name] for name in ("PATH_TO_DATA", "GIVEN", "FROM_NODE")] == ["yes"] * 3
    assert variables["HOME"] != "/the/callers" and variables.get("PYTEST_CURRENT_TEST") != os.getenv(
        "PYTEST_CURRENT_TEST"
    )


def test_the_config_file_can_choose_the_engine(cluster, tmp_path):
    def where():
        return os.environ.get("NODE")

    def use_toyflow():
        import toyflow

        return toyflow and where()

    os.environ["COEXIST_CONFIG"] = str(support.write(tmp_path / "all.toml", 'engine = "ray"'))
    assert coexist.task(where)() in "ab" and coexist.task(where, engine="local")() is None
    support.write(tmp_path / "all.toml", '[toyflow]\nengine = "Ray"')
    assert coexist.task(use_toyflow)() in "ab" and coexist.task(where)() is None
    with coexist.Worker() as worker:
        calls = [worker.submit(where), worker.submit(use_toyflow)]
        assert [call.result() for call in calls] == [None, None]


def test_a_pipeline_runs_on_one_node_or_across_two(cluster):
    def source():
        for n in range(20):
            yield Batch(np.full(200_000, n)), [node()]

    def stage(item):
        return Batch(item[0].values + 1), [*item[1], node()]

    def summary(results):
        return [(int(batch.values.mean()), "".join(path)) for batch, path in results]

    results = coexist.pipeline(source, stage, stage, engine="ray")
    assert summary(results) in ([(n + 2, name * 3) for n in range(20)] for name in "ab")
    assert [each.items for each in results.stats()] == [20] * 3 and results.stats()[1].host_bytes > 20 * 1_600_000

    only_on(cluster, "a", "csv")
    only_on(cluster, "b", "json")
    on_a, on_b = (functools.partial(coexist.task, framework=name, engine="ray") for name in ("csv", "json"))
    here = coexist.task(lambda item: (item[0], [*item[1], "-"]))
    results = coexist.pipeline(
        ((Batch(np.full(200_000, n)), []) for n in range(20)), on_a(stage), on_b(stage), here, on_a(stage)
    )
    assert summary(results) == [(n + 3, "ab-a") for n in range(20)]

    def fail_at_three(n):
        return 1 // (3 - n) * 0 + n

    seen = []
    with pytest.raises(ZeroDivisionError) as caught:
        seen.extend(coexist.pipeline(itertools.count(), on_a(fail_at_three), on_b(abs)))
    assert seen == [0, 1, 2] and "stage 1" in caught.value.__notes__[-1] and "item 3" in caught.value.__notes__[-1]


@pytest.mark.slow
def test_a_pipeline_is_bounded_times_each_item_and_closes_early(cluster):
    taken = itertools.count()
    with coexist.pipeline(iter(taken.__next__, None), abs, buffer=1, engine="ray") as results:
        assert next(results) == 0
        # One result has been read, and four channels, two bridges, the stage and the source hold one item each.
        support.wait_for(lambda: int(re.search(r"\d+", repr(taken))[0]) >= 9)
        coexist.launch(int, engine="ray")  # Many round trips, in which an unbounded source would run on.
    assert next(taken) <= 10 and not [each for each in threading.enumerate() if "bridge" in each.name]

    results = coexist.pipeline(
        [0.3, 0.3, 0.3, 600], coexist.task(time.sleep, timeout=5), engine="ray", mode="partition"
    )
    assert list(itertools.islice(results, 3)) == [None] * 3
    with pytest.raises(TimeoutError, match="timeout=5"):
        next(results)


def test_a_channel_joins_the_functions_of_one_launch_and_says_what_it_cannot_do(cluster):
    def write(channel):
        for n in range(10):
            channel.put(np.full(100_000, n))

    def read(channel):
        return [int(item[0]) for item in channel]

    with coexist.Channel() as channel:
        pair = functools.partial(write, channel), functools.partial(read, channel)
        assert coexist.launch(*pair, engine="ray")[1] == list(range(10))
    for misuse in (channel.get, lambda: coexist.task(read, engine="ray")(coexist.Channel())):
        with pytest.raises(coexist.TransferError, match="one `launch`"):
            misuse()
    with pytest.raises(BrokenPipeError, match="caller cannot take part"):
        coexist.launch(functools.partial(write, coexist.Channel()), engine="ray")


def test_shared_arrays_are_refused_in_each_direction(cluster):
    refused = functools.partial(pytest.raises, coexist.TransferError, match=r"coexist\.empty.*no memory is shared")
    with coexist.Worker("numpy", engine="ray") as worker:
        with refused():
            worker.call(len, coexist.empty(3))
        with refused():
            worker.call(coexist.empty, 3)
        assert worker.call(len, coexist.empty(3).copy()) == 3
    seen = []
    with refused():
        seen.extend(coexist.pipeline(range(9), lambda n: coexist.empty(3) if n == 2 else n, engine="ray"))
    assert seen == [0, 1]


def test_what_no_node_has_is_refused_with_each_nodes_reason(cluster):
    cluster.configure("a", "wait = ")
    cluster.configure("b", '[json]\npython = "/no/such/python"')
    with pytest.raises(coexist.ConfigError, match="No node") as caught:
        coexist.task(node, framework="json", engine="ray")()
    assert "not valid TOML" in str(caught.value) and "no interpreter at" in str(caught.value)
    assert coexist.task(node, engine="ray")() == "b"


def test_after_ray_shutdown_a_worker_says_so_and_starts_no_cluster(cluster):
    import ray

    with coexist.Worker("numpy", engine="ray") as worker:
        worker.call(int)
        ray.shutdown()
        with pytest.raises(coexist.WorkerDied, match=r"ray\.shutdown"):
            worker.call(int)
        assert not ray.is_initialized()


@pytest.mark.slow
def test_a_killed_caller_leaves_nothing_on_the_nodes(cluster):
    source = "import coexist, os, time; coexist.launch(lambda: (print(os.getpid()), time.sleep(600)), engine='ray')"
    with subprocess.Popen([sys.executable, "-c", source], stdout=subprocess.PIPE) as caller:
        pid = int(caller.stdout.readline())
        caller.kill()
    assert support.eventually(lambda: support.is_gone(pid), 60)


@pytest.mark.slow
def test_the_example_runs_on_the_nodes_environments_from_a_caller_with_neither(two_nodes, apart):
    for name in "ab":
        two_nodes.view.configure(
            name, "\n".join(f'{each}.python = "{apart[each]}"' for each in ("tensorflow", "torch"))
        )
    printed = two_nodes.run(apart["caller"], support.ROOT / "examples/environments.py", "ray")
    assert re.findall(r"from (.*)", printed) == [str(apart[name].parents[1]) for name in ("tensorflow", "torch")]
    assert "Means: 49999.5 149999.5 249999.5" in printed


def test_the_manuals_examples_run(two_nodes, tmp_path):
    for name in "ab":
        two_nodes.view.configure(name, "")
    script = support.write(tmp_path / "script.py", "\n".join(support.examples("docs/ray.md")))
    assert "on Ray" in two_nodes.run(sys.executable, script)


def test_with_no_cluster_it_says_how_to_get_one(tmp_path):
    # Ray looks for one among the machine's processes.
    alone = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc"]
    support.needs("namespaces", subprocess.call([*alone, "true"]) == 0)
    variables = {name: text for name, text in os.environ.items() if name != "RAY_ADDRESS"} | {"RAY_TMPDIR": tmp_path}
    source = "import coexist; coexist.launch(int, engine='ray')"
    done = subprocess.run([*alone, sys.executable, "-c", source], env=variables, capture_output=True, text=True)
    assert re.search(r"coexist\.ConfigError: .*ray start --head", done.stderr), done.stderr


def test_the_leak_check_sees_an_actor_its_fork_server_and_its_worker(cluster):
    with coexist.Worker("numpy", engine="ray") as worker:
        pid = worker.call(os.getpid)
        found = clusters.coexists_processes(cluster)
        assert pid in found
        assert sorted(found.values()) == ["actor", "fork server", "fork server"]


def test_a_worker_reaches_objects_that_stay_in_the_caller(cluster):
    def use(state, scale, fail):
        print("before")
        state["seen"].append(scale(np.ones(100_000)).sum())
        thread = threading.Thread(target=lambda: state["seen"].append("thread"))
        thread.start()
        thread.join()
        with pytest.raises(ZeroDivisionError):
            fail()
        return state["seen"]

    def scale(values):
        print("callback")
        return values * 2

    class Later:
        def __init__(self, go, done):
            threading.Thread(target=lambda: (go.wait(), done.set())).start()

    def interrupted():
        signal.raise_signal(signal.SIGINT)

    state = {"seen": []}
    go, done, never = threading.Event(), threading.Event(), threading.Event()
    ref = coexist.by_reference
    with coexist.Worker("numpy", engine="ray", timeout=5) as worker:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            assert worker.call(use, ref(state), ref(scale), ref(lambda: 1 / 0)) is state["seen"]
        assert state["seen"] == [200_000, "thread"]
        assert printed.getvalue() == "before\ncallback\n"

        _later = worker.create(Later, ref(go), ref(done))
        go.set()
        assert done.wait(60)

        pid = worker.pid
        with pytest.raises(RuntimeError, match="cannot wait for the worker that called it"):
            worker.submit(ref(lambda: worker.call(int))).result()
        with pytest.raises(coexist.TransferError, match="no memory is shared"):
            worker.call(ref(coexist.empty), 3, "int8")
        with pytest.raises(KeyboardInterrupt):
            worker.call(ref(interrupted))
        with pytest.raises(TimeoutError):
            worker.call(ref(never.wait))
        assert worker.call(os.getpid) == pid
    assert support.eventually(lambda: "coexist-request" not in [thread.name for thread in threading.enumerate()])


def test_only_listed_variables_of_the_callers_shell_go_to_a_node(script):
    given = ["TF_CPP_MIN_LOG_LEVEL", "JAX_ENABLE_X64", "TOYFLOW_FLAVOUR"]
    kept = ["TF_VAR_password", "TF_TOKEN_app_terraform_io", "TF_HTTP_PASSWORD", "TORCHSERVE_TOKEN", "JAX_API_KEY"]
    source = """
        import os
        from coexist.engine.ray import node_settings
        os.environ.update(TF_VAR_from_dotenv="1", SET_BY_SCRIPT="1")
        print(*node_settings.read_portable({"TF_VAR_asked_for": "1"}, ())["environment"])
    """
    sent = set(script(source, env=dict.fromkeys(given + kept, "1")).split())
    assert sent >= {*given, "SET_BY_SCRIPT", "TF_VAR_asked_for"} and not sent & {*kept, "TF_VAR_from_dotenv"}


def test_a_timeout_ends_a_call_whose_node_does_not_answer(cluster):
    from coexist.engine.ray import remote_calls

    with coexist.Worker("numpy", engine="ray", timeout=1) as worker:
        actor = psutil.Process(worker.call(os.getppid)).parent()
        limits = {"_SILENCE_SECONDS": 0.5, "_KILL_SECONDS": 0.5}
        with unittest.mock.patch.dict(vars(remote_calls), limits), pytest.raises(TimeoutError, match="gave no answer"):
            support.stop(actor.pid)
            worker.call(int)
        with contextlib.suppress(psutil.NoSuchProcess):
            actor.resume()
        assert worker.call(abs, -1) == 1


def test_the_manual_lists_those_variables():
    from coexist import registry

    section = (support.ROOT / "docs/ray.md").read_text().partition("## Variables that go to a node")[2]
    listed = {name for adapter in registry.adapters().values() for name in adapter.portable_variables or ()}
    assert set(re.findall(r"`([A-Z][A-Z0-9_]+)`", section)) == listed
