"""Cells, run in a real ipykernel."""

import os
import re

import psutil
import pytest

from testkit import support
from testkit.notebooks import Notebook, start_event_loop


@pytest.fixture(scope="module", autouse=True)
def _event_loop():
    start_event_loop()


@pytest.fixture
def notebook(tmp_path_factory):
    opened = Notebook(tmp_path_factory.mktemp("k"))  # A socket's path must be short.
    opened.run("import os, sys, time, coexist; from testkit import support; worker = coexist.Worker('numpy')")
    yield opened
    opened.close()


def test_definitions_can_be_changed_and_rerun(notebook):
    definitions = """
        import dataclasses
        RATE = {rate}
        @dataclasses.dataclass
        class Result:
            value: int
            def doubled(self): return self.value * {factor}
        def compute(): return Result(RATE + {offset})
    """
    use = """
        for result in (worker.call(compute), *coexist.launch(compute), *coexist.pipeline([0], lambda _: compute())):
            assert isinstance(result, Result) and worker.call(lambda r: isinstance(r, Result), result)
            print(result.value, worker.call(result.doubled))
    """
    notebook.run(definitions.format(rate=1, factor=2, offset=0))
    assert notebook.run(use).stdout == "1 2\n" * 3
    notebook.run(definitions.format(rate=10, factor=3, offset=5))
    assert notebook.run(use).stdout == "15 45\n" * 3
    notebook.run("RATE = 20")
    assert notebook.run(use).stdout == "25 75\n" * 3


def test_a_map_shows_its_progress_in_its_cell(notebook):
    shown = notebook.run("print(list(coexist.task(abs).map([-1, -2])))")
    assert shown.stdout == "[1, 2]\n"
    assert "abs: 100%" in shown.stderr


def test_every_kind_of_output_appears_live_in_the_calling_cell(notebook):
    notebook.run("""
        import ctypes, logging, warnings
        from tqdm.auto import tqdm
        logging.basicConfig(level=logging.INFO, format="log: %(message)s", force=True)

        def talk(gate):
            print("a print")
            ctypes.CDLL(None).puts(b"C stdout")
            os.write(2, b"C stderr\\n")
            logging.info("a record")
            warnings.warn(f"a warning {gate}")
            for _ in tqdm(range(1), desc="a bar"):
                assert support.eventually(lambda: os.path.exists(gate), 60)
            print("last words", end="")
    """)
    calls = ["worker.call(talk, {})", *["worker.submit(talk, {}).result()"] * 2, "coexist.launch(lambda: talk({}))"]
    for number, call in enumerate([*calls, "list(coexist.pipeline([{}], talk))"]):
        cell = notebook.run(
            call.format(repr(f"gate{number}")) + "; print('|after')",
            when=["a print", "C stdout", "C stderr", "log: a record", "UserWarning: a warning", "a bar:   0%"],
            then=(notebook.folder / f"gate{number}").touch,
        )
        assert cell.stdout == "a print\nC stdout\nlast words|after\n"
        assert "a bar: 100%" in cell.stderr and cell.stderr.count("C stderr") == 1


def test_rich_output_and_figures_appear_as_in_a_direct_call(notebook):
    notebook.run("""
        import matplotlib.pyplot as plt
        from IPython.display import HTML, clear_output

        def present():
            print("first")
            handle = display(HTML("<b>0%</b>"), display_id="bar")
            handle.update(HTML("<b>100%</b>"))
            clear_output(wait=True)
            plt.plot([1, 2])
            plt.show()
            print("between")
            plt.bar([1], [2])
    """)
    direct = notebook.run("present(); plt.title('later');").outputs
    assert ["image/png" in content.get("data", {}) for _, content in direct].count(True) == 2
    for call in ("worker.call(present)", "worker.call(present)", "coexist.launch(present)"):
        assert notebook.run(f"{call}; plt.title('later');").outputs == direct

    widget = {"text/plain": "a slider", "application/vnd.jupyter.widget-view+json": {}}
    cell = notebook.run(f"worker.call(lambda: display({widget}, raw=True))")
    assert cell.outputs[0][1]["data"] == {"text/plain": "a slider"}
    assert "IsolationWarning: A widget" in cell.stderr

    notebook.run("later = worker.submit(lambda: support.eventually(lambda: os.path.exists('gate')) and present())")
    assert notebook.run("open('gate', 'w').close(); later.result()").outputs == []


def test_input_and_the_debugger_ask_the_notebook(notebook):
    notebook.run("""
        def work():
            number = int(input("number? "))
            breakpoint()
            return number * 2
    """)
    for call in ("worker.call(work)", "*coexist.launch(work)"):
        cell = notebook.run(f"print({call})", answers=["21", "p number + 100", "continue"])
        assert re.fullmatch(r"> .*work\(\)\n-> .*(breakpoint|return number).*\n121\n42\n", cell.stdout)


def test_a_submitted_call_writes_to_its_own_cell(notebook):
    notebook.run("later = worker.submit(lambda: support.eventually(lambda: os.path.exists('gate')) and print('late'))")
    assert notebook.run("open('gate', 'w').close(); later.result(); print('mine')").stdout == "mine\n"


def test_tracebacks_and_crashes_show_the_cells_source(notebook):
    notebook.run("""
        def fail(how):
            nothing = 0
            return os.abort() if how == "abort" else 1 / nothing
    """)
    for how, kind in (("raise", "ZeroDivisionError"), ("abort", "WorkerDied")):
        [error] = notebook.run(f"worker.call(fail, {how!r})", fails=True).errors
        assert 'return os.abort() if how == "abort" else 1 / nothing' in error and kind in error
    assert notebook.run("print(worker.call(abs, -1))").stdout == "1\n"


def test_interrupting_a_cell_keeps_loaded_models(notebook):
    notebook.run("""
        import numpy as np
        class Model:
            def __init__(self): self.weights = np.arange(4)
            def train(self):
                self.weights += 1
                print("training")
                time.sleep(600)
        model, idle = worker.create(Model), coexist.Worker("numpy")
        other = idle.create(Model)
    """)
    for source in ("model.train()", "worker.submit(Model.train, model).result()", "coexist.launch(Model().train)"):
        cell = notebook.run(source, when=["training"], then=notebook.interrupt, fails=True)
        assert [error.count("Traceback") for error in cell.errors] == [1] and not cell.stderr
    assert notebook.run("print(model.weights, other.weights)").stdout == "[2 3 4 5] [0 1 2 3]\n"


def test_restarting_the_kernel_ends_its_workers(notebook):
    pid = int(notebook.run("print(worker.pid); _ = worker.submit(time.sleep, 600)").stdout)
    fork_server = psutil.Process(pid).ppid()
    notebook.manager.restart_kernel(now=True)
    assert support.eventually(lambda: support.is_gone(pid) and support.is_gone(fork_server))


@pytest.mark.slow
def test_the_default_graph_grows_at_each_rerun_but_not_under_launch(notebook):
    notebook.run("""
        import tensorflow as tf
        tf.compat.v1.disable_eager_execution()

        def build():
            (tf.constant(1) + tf.constant(2)) * tf.constant(3)
            return len(tf.compat.v1.get_default_graph().get_operations())
    """)
    assert [notebook.run("print(build())").stdout for _ in range(3)] == ["5\n", "10\n", "15\n"]
    assert [notebook.run("print(*coexist.launch(build))").stdout for _ in range(3)] == ["5\n"] * 3


def test_a_traceback_shows_the_users_frames_and_none_of_coexists(notebook):
    notebook.run("""
        def explode(*_):
            return 1 / 0

        class Bomb:
            def tick(self):
                return explode()
    """)
    package = os.path.join(support.ROOT.name, "coexist", "")
    calls = ["worker.call(explode)", "worker.submit(explode).result()", "worker.create(Bomb).tick()"]
    for call in [*calls, "coexist.launch(explode)", "coexist.task(explode)()", "list(coexist.pipeline([0], explode))"]:
        [shown] = notebook.run(call, fails=True).errors
        assert call in shown
        assert "return 1 / 0" in shown
        assert package not in shown
    for call in ["coexist.Worker('numpy', devise=0)", "worker.call(print, (x for x in ''))"]:
        [shown] = notebook.run(call, fails=True).errors
        assert call in shown
        assert package not in shown

    notebook.run("import logging; logging.getLogger('coexist').setLevel('DEBUG')")
    assert package in notebook.run("worker.call(explode)", fails=True).errors[0]
