"""A framework below its adapter's `oldest_version`. too_old.py tries the same with real ones."""

import sys

import pytest

from testkit import support

ADAPTER = """
    import sys
    from coexist.adapter import Adapter

    class OldFlow(Adapter):
        name = "oldflow"
        modules = ("oldflow",)
        oldest_version = "1.10"

        def limit(self, grant):
            sys.modules["oldflow"].cap = grant and grant.caps

        def read_settings(self):
            return {"precision": sys.modules["oldflow"].added_in_1_10}

        def draw_seed(self):
            return sys.modules["oldflow"].added_in_1_10

        def seed(self, seed):
            sys.modules["oldflow"].added_in_1_10
"""
PRELUDE = """
        import sys, warnings, pytest, coexist

        def use():
            import oldflow
            return getattr(oldflow, "cap", "no cap")

        FOUND = "has oldflow 1.9.0, and coexist needs 1.10 or later"

        def refused():
            return pytest.raises(coexist.BudgetError, match=FOUND + ". Upgrade oldflow there, or drop its budget")
"""


@pytest.fixture
def oldflow(simgpu, site):
    simgpu()
    site("oldflow_adapter.py", ADAPTER)
    site("oldflow-1.dist-info/METADATA", "Name: oldflow\nVersion: 1")
    site("oldflow-1.dist-info/entry_points.txt", "[coexist.adapters]\noldflow = oldflow_adapter:OldFlow")
    return site("oldflow.py", "__version__ = '1.9.0'")


def run(*arguments):
    return support.python("-m", "coexist", "run", *arguments, sys.executable, "-c", "import oldflow", check=False)


def test_its_presence_in_the_caller_affects_no_other_launch(oldflow, script):
    script(f"""{PRELUDE}
        import oldflow
        warnings.simplefilter("error")
        coexist.partition(toyflow="64MiB")
        assert coexist.launch(lambda: 1, coexist.task(lambda: 2, framework="toyflow", memory="64MiB")) == (1, 2)
    """)


def test_a_budget_in_a_worker_is_refused(oldflow, script):
    script(f"""{PRELUDE}
        warnings.simplefilter("error")
        for options in ({{}}, {{"python": sys.prefix}}):
            with refused():
                coexist.task(use, memory="64MiB", **options)()
        with coexist.Worker(memory="64MiB") as undecided:
            for _ in range(2):
                with refused():
                    undecided.call(lambda: __import__("old" + "flow").__name__)
    """)


def test_a_budget_under_partition_is_refused_before_and_after_the_import(oldflow, script):
    # Like torch's, its import does not work a second time.
    oldflow.write_text("import sys; assert not hasattr(sys, 'loaded'); __version__ = sys.loaded = '1.9.0'")
    script(f"""{PRELUDE}
        coexist.partition(oldflow="64MiB")
        for _ in range(2):
            with refused():
                import oldflow
    """)
    script(f"""{PRELUDE}
        import oldflow
        with refused():
            coexist.partition(oldflow="64MiB")
        assert not coexist.ledger.ledger_files.scan()
        with pytest.warns(UserWarning, match=FOUND) as seen:
            coexist.partition(oldflow="cpu")
        assert [warning.filename for warning in seen] == [__file__]
    """)


def test_under_run_a_budget_is_refused_and_no_budget_is_one_line(oldflow):
    done = run("--memory", "64MiB")
    assert done.returncode == 1
    assert "coexist.BudgetError" in done.stderr
    done = run()
    assert done.returncode == 0
    assert done.stderr.count("has oldflow 1.9.0, and coexist needs 1.10 or later. It runs, but") == 1


def test_one_that_another_framework_imports_is_a_warning(oldflow, site):
    site("newflow.py", "import oldflow")
    site(
        "newflow_adapter.py",
        "import coexist.adapter\nclass New(coexist.adapter.Adapter): name, modules = 'newflow', ('newflow',)",
    )
    site("newflow-1.dist-info/METADATA", "Name: newflow\nVersion: 1")
    site("newflow-1.dist-info/entry_points.txt", "[coexist.adapters]\nnewflow = newflow_adapter:New")
    done = support.python("-m", "coexist", "run", "--memory", "64MiB", sys.executable, "-c", "import newflow")
    assert done.stderr.count("has oldflow 1.9.0") == 1


@pytest.mark.parametrize("version", ["1.10.0a0+git123", "1.10", "10.0.1", "unknown"])
def test_other_versions_get_their_budget(oldflow, script, version):
    oldflow.write_text(f"__version__, added_in_1_10 = {version!r}, 1")
    script(f"""{PRELUDE}
        warnings.simplefilter("error")
        assert coexist.task(use, memory="64MiB")() == (64 << 20,)
    """)
