import pytest

from testkit import support
from testkit.both_ways import same_output


@pytest.fixture(autouse=True)
def _headless(tmp_path, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))


def test_a_figure_that_is_left_open_is_the_scripts(tmp_path):
    printed = same_output(
        tmp_path,
        """
        import hashlib, io
        import matplotlib.pyplot as plt

        def report():
            plt.savefig(file := io.BytesIO(), format="raw", dpi=20)
            print(len(plt.get_fignums()), len(plt.gca().lines), hashlib.md5(file.getvalue()).hexdigest())

        def draw():
            plt.plot([1, 3, 2])

        def make():
            figure, axes = plt.subplots()
            axes.bar([1], [2])
            return figure

        for finish in (int, plt.clf, plt.close):
            call(draw), report(), finish()
        call(draw), report(), plt.close()
        print(call(make) is plt.gcf()), report(), plt.close()
        call(lambda: (draw(), plt.close()))
        print(plt.get_fignums())
        """,
    )
    assert [line[:3] for line in printed.splitlines()] == ["1 1", "1 2", "1 1", "1 1", "Tru", "1 0", "[]"]


def test_drawing_that_cannot_reach_the_script_is_named(tmp_path):
    source = """
        import threading, warnings, coexist, sys

        def save():
            import matplotlib.pyplot as plt
            plt.plot([1])
            plt.savefig("done.png", dpi=20)

        def spoil():
            plt.figure().lock = threading.Lock()

        warnings.showwarning = lambda message, *_: print(message)
        with coexist.Worker("numpy") as worker:
            worker.call(save)
            assert "matplotlib" not in sys.modules
            import matplotlib.pyplot as plt
            worker.call(save)
            print("so far, none")
            plt.figure(), plt.title("the script's")
            worker.call(lambda: plt.plot([1]) and None)
            worker.call(spoil)
    """
    none, current, spoiled = support.python(support.write(tmp_path / "s.py", source), cwd=tmp_path).stdout.splitlines()
    assert none == "so far, none"
    assert "uses pyplot's current figure" in current
    assert "left a figure open" in spoiled
