import ast
import os
import shutil
import subprocess
import sys

import pytest

import coexist
from testkit import support

USE = """
import sys, numpy, coexist
assert "site-packages" in coexist.__file__
assert sorted(coexist.registry.adapters()) == ["caffe", "cupy", "jax", "keras", "pycuda", "tensorflow", "torch"]
assert coexist.launch(lambda: numpy.ones(100_000))[0].sum() == 100_000
try:
    coexist.Worker("torch")
except coexist.ConfigError as error:
    print(error)
try:
    coexist.launch(int, engine="ray")
except coexist.ConfigError as error:
    print(error)
"""


def test_the_public_names():
    assert set(coexist.__all__) == {
        *("launch", "task", "Worker", "convert", "empty", "partition", "plan", "Channel", "pipeline", "status"),
        *("Task", "Pool", "Proxy", "Pipeline", "Plan", "IsolationWarning", "by_reference", "stage", "preload"),
        *("Error", "WorkerDied", "OutOfMemory", "BudgetError", "ConfigError", "TransferError", "RemoteError"),
    }
    for name in coexist.__all__:
        value = getattr(coexist, name)
        if isinstance(value, type) and issubclass(value, Exception):
            assert issubclass(value, UserWarning if name.endswith("Warning") else coexist.Error)
            assert repr(value) == f"<class 'coexist.{name}'>"


def test_importing_loads_nothing_heavy_and_changes_nothing(script):
    loaded = script("""
        import os, sys, threading, numpy
        before, environment = set(sys.modules), dict(os.environ)
        import coexist
        for name in set(coexist.__all__) - {"Pool"}:  # That one is multiprocess's.
            getattr(coexist, name)
        assert dict(os.environ) == environment and threading.active_count() == 1
        print({name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names - {"numpy"})
    """)
    assert {name for name in ast.literal_eval(loaded) if name[0] != "_"} == {
        "coexist",
        "cloudpickle",
    }


def test_elsewhere_than_linux_a_worker_says_so(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(coexist.ConfigError, match="needs Linux"):
        coexist.launch(os.getpid)


def test_the_leak_check_sees_a_leak():
    before = support.holdings()
    with coexist.Worker("numpy") as leaked:
        leaked.call(len, bytearray(1))
        result = leaked.call(lambda: __import__("numpy").ones(support.MiB))
        assert {entry.split()[0] for entry in support.holdings() - before} == {
            "process",
            "mapping",
            "descriptor",
            "reservation",
        }
    assert result.all()


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_with_no_framework(tmp_path, source):
    """From git, there is no compiler."""

    def run(*command, cwd=tmp_path, code=0):
        environment = os.environ | ({"CC": "no-such-compiler"} if source == "git" else {})
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    copy = tmp_path / "checkout"
    unwanted = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__", "*.so")
    shutil.copytree(support.ROOT, copy, ignore=unwanted)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, copy)
        [target] = tmp_path.glob("*.whl")
        listing = run(sys.executable, "-m", "zipfile", "-l", target)
        assert "coexist/py.typed" in listing and "LICENSE" in listing and "tests/" not in listing
        assert "coexist/cli/site/sitecustomize.py" in listing
        assert "coexist/shim/libcap.so" in listing and "coexist/shim/libsleep.so" in listing
        assert "-py3-none-linux_" in target.name
    else:
        run("git", "init", "-q", cwd=copy)
        run("git", "add", ".", cwd=copy)
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.org", "commit", "-qm", "copy", cwd=copy)
        target = f"git+file://{copy}"
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "-q", target)
    shutil.rmtree(copy)
    printed = run(tmp_path / "env/bin/python", "-c", USE)
    assert "torch is not installed" in printed and "coexist env add torch" in printed
    assert 'pip install ".[ray]"' in printed
    assert run(tmp_path / "env/bin/coexist", "--version").startswith("coexist ")
    assert ("needs a C compiler" in run(tmp_path / "env/bin/coexist", "doctor", "--json", code=1)) == (source == "git")
