"""The warnings that the caller gets when a worker's framework is too old, or lacks a name."""

import json

import pytest
from versions.test_too_old import PRELUDE, oldflow  # noqa: F401

from coexist import registry
from testkit import support

pytestmark = pytest.mark.usefixtures("oldflow")


@pytest.mark.parametrize("visible", ["0", ""])
def test_without_a_budget_it_runs_with_one_warning(script, visible):
    source = f"""{PRELUDE}
        hidden = lambda: __import__("old" + "flow").__name__
        with coexist.Worker("toyflow", memory="64MiB") as neighbour:
            neighbour.call(int)  # With this reservation on the GPU, the others get a cap that is no budget.
            for function, options in [(use, {{}}), (use, {{"python": sys.prefix}}), (hidden, {{}})]:
                with warnings.catch_warnings(record=True, action="always") as seen, coexist.Worker(**options) as worker:
                    assert worker.call(function) == worker.call(function)
                assert [FOUND in str(each.message) for each in seen if "oldflow" in str(each.message)] == [True], seen
    """
    script(source, env={"CUDA_VISIBLE_DEVICES": visible})


def test_a_name_that_both_sides_lack_is_one_warning(script, site):
    site("oldflow.py", "__version__ = '2.0'")
    script(f"""{PRELUDE}
        with pytest.warns(UserWarning, match="oldflow 2.0 lacks .*added_in_1_10.*cannot seed it in a worker") as seen:
            coexist.launch(use)
        assert len(seen) == 1 and seen[0].filename == __file__
    """)
    script(f"""{PRELUDE}
        import oldflow
        with warnings.catch_warnings(record=True, action="always") as seen:
            coexist.launch(use), coexist.launch(use)
        assert sum("carry its settings" in str(warning.message) for warning in seen) == 1, seen
    """)


def test_doctor_reports_it(site):
    for name, adapter in registry.adapters().items():  # Or it would start each real one.
        if name != "toyflow":
            site(f"{adapter.modules[0]}.py", "raise ImportError")
    report = json.loads(support.python("-m", "coexist", "doctor", "--json", check=False).stdout)
    [problem] = [each for each in report["problems"] if "oldflow" in each["problem"]]
    assert "has oldflow 1.9.0, and coexist needs 1.10 or later" in problem["problem"]
    assert problem["fix"] == "Upgrade oldflow there."
