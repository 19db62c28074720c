import ast
import importlib.resources
import os
import re
import runpy
import shutil

import numpy as np
import pytest

import coexist
from testkit import support


def test_the_demo_gives_what_direct_calls_give(capsys, monkeypatch):
    import torch

    # A launch would share the cores out, and a sum's last digits depend on the number of threads.
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", str(len(os.sched_getaffinity(0))))
    demo = runpy.run_path(str(support.ROOT / "examples/digits.py"), run_name="digits")
    printed = capsys.readouterr().out
    keras_report, torch_report = demo["reports"]

    assert (keras_report.frameworks, torch_report.frameworks) == (["tensorflow"], ["torch"])
    assert len(set(re.findall(r"pid (\d+)", printed))) == 3
    assert [float(figure) > 95 for figure in re.findall(r"([\d.]+)%", printed)] == [True] * 3
    np.testing.assert_array_equal(keras_report.probabilities, demo["with_keras"]().probabilities.numpy())
    np.testing.assert_array_equal(torch_report.probabilities, demo["with_torch"]().probabilities.detach().numpy())


PAGES = ["README.md", *(f"docs/{path.name}" for path in sorted(support.ROOT.glob("docs/*.md")))]
TESTED_ELSEWHERE = ("docs/adapters.md", "docs/ray.md", "docs/tutorial.md")
PRINTED = {
    "docs/preloading.md": "(3.0,)",
    "README.md": "mode: isolate",
    "docs/differences.md": "The history is [0, 1, 2]",
    "docs/pipelines.md": "The busiest is",
    "docs/serving.md": "The reply is one two three",
    "docs/sweeps.md": "This one failed",
    "docs/troubleshooting.md": "The best rate is",
}


@pytest.mark.parametrize("page", [page for page in PAGES if support.examples(page) and page not in TESTED_ELSEWHERE])
def test_the_manuals_examples_run(script, page):
    assert PRINTED[page] in script("\n".join(support.examples(page)))


def anchors(path):
    """Return the anchors that GitHub gives to a page's headings."""
    prose = re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_the_manuals_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", (support.ROOT / page).read_text()):
        target = (support.ROOT / page).parent / path if path else support.ROOT / page
        assert target.exists(), path
        if anchor:
            # With two headings of one name, a link would lead to the first, whichever was meant.
            assert anchors(target).count(anchor) == 1, f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    _, table = (support.ROOT / "README.md").read_text().split("## Documentation")
    assert sorted(re.findall(r"\]\((docs/[^)#]*)\)", table)) == sorted(PAGES[1:])


def members(source):
    """Return the source of each member of the one class in a module."""
    [cls] = [node for node in ast.parse(source).body if isinstance(node, ast.ClassDef)]
    return [ast.unparse(node) for node in cls.body if not isinstance(node, ast.Expr)]


def test_the_documented_adapter_is_the_one_that_is_tested():
    core, rest = map(members, support.examples("docs/adapters.md"))
    assert len(core) == 7
    assert sorted(core + rest) == sorted(members((support.TESTS / "toyflow/toyflow_adapter.py").read_text()))


def test_the_seven_core_members_make_a_working_adapter(script, tmp_path):
    # Beside the script, it is found before the tests' own module of this name.
    support.write(tmp_path / "toyflow_adapter.py", support.examples("docs/adapters.md")[0])
    printed = script("""
        import sys, coexist, toyflow

        def double(tensor):
            assert "read_settings" not in vars(sys.modules["toyflow_adapter"].ToyFlow)
            return toyflow.Tensor(tensor.values * 2)

        print(repr(coexist.task(double)(toyflow.Tensor([1, 2]))))
    """)
    assert printed == "array([2, 4])\n"


def test_the_documented_config_file_is_valid(config_file):
    [example] = support.examples("docs/command.md", "toml")
    config_file(example)
    assert coexist.config.load_config().tables["tensorflow"].allow_growth


def test_the_picture_pipeline_names_a_users_pictures(tmp_path):
    samples = importlib.resources.files("skimage.data")
    (tmp_path / "more").mkdir()
    for name, copy in [("chelsea.png", "my cat.PNG"), ("coffee.png", "more/cup\x1b.png"), ("camera.png", "grey.png")]:
        shutil.copy(samples / name, tmp_path / copy)
    (tmp_path / "broken.jpg").write_text("no picture")
    (tmp_path / "half.png").write_bytes((samples / "coffee.png").read_bytes()[:1000])

    done = support.python(support.ROOT / "examples/pictures.py", tmp_path)
    assert re.search(r"my cat\.PNG .*cat", done.stdout) and re.search(r"cup\?\.png +(espresso|cup)", done.stdout)
    assert re.search(r"grey\.png .*%", done.stdout) and re.search(r"broken\.jpg +cannot be read", done.stdout)
    assert "prepare x2" in done.stdout and "prepare has skipped 2 of its items" in done.stdout
    assert "3/5" in done.stderr and "The busiest is" in done.stdout


def test_a_launch_passes_through_the_functions_that_the_design_page_lists(script):
    rows = re.findall(r"\]\(\.\./(coexist/\S+)\) \| `(\S+)` \|", (support.ROOT / "docs/design.md").read_text())
    called = script("""
        import sys, threading, traceback, coexist

        def describe(frame):
            return f"{frame.f_code.co_filename} {frame.f_code.co_qualname.removesuffix('.__init__')}"

        def stack():
            return [describe(frame) for frame, _ in traceback.walk_stack(sys._getframe())]

        launch, in_caller = coexist.launch, set()
        threading.setprofile(record := lambda frame, *_: in_caller.add(describe(frame)))
        sys.setprofile(record)
        [in_worker] = launch(stack)
        sys.setprofile(None)
        print(*list(in_caller), *in_worker, sep="\\n")
    """)
    assert len(rows) == 16
    assert [row for row in rows if "{} {}\n".format(*row) not in called] == []
