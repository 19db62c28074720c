"""The script's folder, paths, variables, warning filters, logging and seeds in a worker."""

import logging
import os
import sys
import warnings

import pytest

import coexist
import toyflow


def test_folder_path_and_environment_follow_the_script(worker, monkeypatch, tmp_path):
    def state():
        return os.getcwd(), sys.path, sys.argv, os.environ.get("ADDED"), os.environ.get("HOME")

    assert worker.call(state) == state()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "later")
    monkeypatch.setenv("ADDED", "caf\u00e9 $(not a command)")
    monkeypatch.delenv("HOME", raising=False)
    assert worker.call(state) == coexist.launch(state)[0] == state()


def test_what_setup_sets_stays_until_the_script_changes_it(monkeypatch):
    def setup():
        toyflow.precision = "from setup"

    with coexist.Worker(setup=setup) as worker:
        assert [worker.call(lambda: toyflow.precision) for _ in range(2)] == ["from setup"] * 2
        monkeypatch.setattr(toyflow, "precision", "double")
        assert worker.call(lambda: toyflow.precision) == "double"


def test_a_guest_gets_its_settings_when_it_is_imported(worker, monkeypatch):
    monkeypatch.setattr(toyflow, "precision", "half")
    assert worker.call(lambda: __import__("toy" + "flow").precision) == "half"


def test_warning_filters_reach_the_worker(worker):
    class Special(UserWarning):
        pass

    warnings.simplefilter("error", Special)
    warnings.filterwarnings("ignore", "harmless")
    worker.call(warnings.warn, "other")
    worker.call(warnings.warn, "harmless", Special)
    with pytest.raises(Special):
        worker.call(warnings.warn, "serious", Special)


def test_logging_goes_where_the_script_sent_it(script, tmp_path):
    (tmp_path / "noisy.py").write_text("import logging\nlog = logging.getLogger('noisy')\nlog.setLevel('DEBUG')")
    printed = script(
        """
        import logging, sys, coexist, noisy
        handlers = [logging.StreamHandler(sys.stdout), logging.FileHandler("log.txt")]
        logging.basicConfig(level="INFO", format="{levelname} {message}", style="{", handlers=handlers)
        noisy.log.setLevel("ERROR")
        logging.getLogger("coexist").setLevel("INFO")

        def speak():
            logging.debug("detail")
            logging.info("news")
            noisy.log.warning("chatter")

        with coexist.Worker() as worker:
            worker.call(speak)
            logging.root.setLevel("DEBUG")
            worker.call(speak)
        """,
        cwd=tmp_path,
    )
    assert printed == (tmp_path / "log.txt").read_text() == "INFO news\nDEBUG detail\nINFO news\n"


def test_a_seeded_script_repeats_itself_and_no_worker_repeats_another():
    import random

    import numpy as np

    def draw(_=None):
        return random.random(), np.random.rand()

    def run():
        random.seed(1)
        np.random.seed(1)
        with coexist.Worker(max_calls=1) as worker:
            return [*coexist.launch(draw, draw), *coexist.launch(draw), *worker.map(draw, range(2)), draw()]

    first = run()
    assert run() == first
    assert len({number for pair in first for number in pair}) == 12


def test_a_handler_that_is_swapped_between_calls(worker, tmp_path):
    log = logging.getLogger("trials")
    for name in "ab":
        log.addHandler(handler := logging.FileHandler(tmp_path / name))
        worker.call(log.error, name)
        log.removeHandler(handler)
        handler.close()
    assert [(tmp_path / name).read_text() for name in "ab"] == ["a\n", "b\n"]


def test_pythonpath_in_env_is_searched(tmp_path):
    (tmp_path / "elsewhere.py").write_text("FOUND = True")
    assert coexist.task(lambda: __import__("elsewhere").FOUND, env={"PYTHONPATH": tmp_path})()


def test_workers_divide_the_cores_unless_the_user_set_a_thread_count(script):
    script("""
        import os, threadpoolctl, coexist
        cores = len(os.sched_getaffinity(0))

        def by_torch():
            import torch
            return torch.get_num_threads()

        def by_blas():
            return max(each["num_threads"] for each in threadpoolctl.threadpool_info())

        def beside_others(*functions):
            return coexist.launch(*functions, *[int] * cores)[: len(functions)]

        [alone] = coexist.launch(by_blas)
        assert beside_others(by_torch, by_blas) == (1, 1) and (alone > 1) == (cores > 1)
        assert beside_others(coexist.task(by_blas, env={"OPENBLAS_NUM_THREADS": str(alone)})) == (alone,)
        with coexist.Worker("numpy") as worker, coexist.Worker("toyflow"):
            assert worker.call(by_blas) == alone
        pool = [coexist.Worker("numpy") for _ in range(cores)]
        assert {worker.call(by_blas) for worker in pool} == {1}
        kinds = ["toyflow", *["numpy"] * cores]
        stages = [coexist.task(lambda seen: [*seen, by_blas()], framework=kind) for kind in kinds]
        assert list(coexist.pipeline([[]], *stages)) == [[alone, *[1] * cores]]
        import torch
        assert beside_others(by_torch) == (1,)
        torch.set_num_threads(cores + 1)
        assert beside_others(by_torch) == (cores + 1,)
    """)
