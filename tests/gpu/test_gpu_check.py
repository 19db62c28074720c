"""The logic of gpu_check/run.py, run in a copy of the checkout whose tests/gpu holds only made-up checks."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import tomllib

import psutil
import pytest
from packaging.requirements import Requirement

from testkit import support

WHEELS = support.ROOT / "build/wheels"
COPIED = [
    "pyproject.toml",
    "tests/conftest.py",
    "tests/testkit/__init__.py",
    "tests/testkit/support.py",
    "tests/testkit/gates.py",
    "tests/testkit/gpu_work.py",
    "tests/gpu/conftest.py",
]
PARTS = """
PARTS[:] = [
    Part("first", "The first", 60, ("test_toy.py::test_b_*", "test_toy.py::test_a_*")),
    Part("brief", "With a short limit", 5, ("test_toy.py::test_brief_*",)),
    Part(OTHERS, "The rest", 60),
    Part(MAIN, "The last", 10, ("test_toy.py::test_main*",)),
]
"""
HEADER = """
import json, os, pathlib, signal, subprocess, sys, time, pytest

pytestmark = pytest.mark.slow
HERE = pathlib.Path(os.environ["CHECKOUT"])

def hang():
    # The sleeper is an orphan in a session of its own, and ignores SIGTERM.
    subprocess.run(f"trap '' TERM; setsid sleep 600 & echo $! > {HERE}/new; mv {HERE}/new {HERE}/pid", shell=True)
    time.sleep(600)

def test_main(gpu): pass
"""


class Checkout:
    def __init__(self, folder):
        self.folder = folder
        self.command = [folder / "gpu_check/run.py", "--wheels", WHEELS, "--out", folder / "out"]

    def add_checks(self, source):
        support.write(self.folder / "tests/gpu/test_toy.py", HEADER + textwrap.dedent(source))

    def run(self, *arguments, code, python=sys.executable):
        done = subprocess.run([python, *self.command, *arguments], capture_output=True, text=True)
        assert done.returncode == code, done.stdout + done.stderr
        return done

    def report(self):
        return json.loads((self.folder / "out/report.json").read_text())

    def checks(self):
        return {each["name"].removeprefix("test_toy.py::test_"): each for each in self.report()["checks"]}

    def outcomes(self):
        return [(name, each["outcome"]) for name, each in self.checks().items()]

    def sleeper_is_gone(self):
        return not psutil.pid_exists(int((self.folder / "pid").read_text()))


@pytest.fixture
def checkout(simgpu, tmp_path, monkeypatch):
    assert WHEELS.exists(), "Run `make gpu-wheels` first."
    simgpu().needs("torch")  # The script refuses an interpreter that has no framework.
    folder = tmp_path / "a checkout"
    for name in ("coexist", "adapters", "gpu_check"):
        shutil.copytree(support.ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in COPIED:
        support.write(folder / name, (support.ROOT / name).read_text())
    with open(folder / "gpu_check/parts.py", "a") as file:
        file.write(PARTS)
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.setenv("CHECKOUT", str(tmp_path / "link"))
    made = Checkout(folder)
    made.add_checks("")
    return made


def test_it_goes_on_after_a_failure_a_crash_and_a_hang_and_kills_what_they_started(checkout):
    checkout.add_checks("""
        def test_a_fails(gpu): assert 1 + 1 == 3
        def test_a_crashes(gpu, record_property):
            record_property("so far", 7)
            os.kill(os.getpid(), signal.SIGSEGV)
        def test_a_leaks(gpu): subprocess.Popen(["sleep", "600"])
        def test_b_passes(gpu): pass
        def test_brief_hangs(gpu): hang()
        def test_finds_the_sleeper_gone(gpu): assert not os.path.exists("/proc/" + (HERE / "pid").read_text().strip())
        @pytest.mark.hardware
        def test_needs_kernels(gpu): pass
        def test_assumes_a_hidden_gpu(): assert False
        def test_needs_the_simulator(simgpu, toycaffe): assert False
    """)
    support.write(checkout.folder / "tests/gpu/test_broken.py", "import no_such_module")
    printed = checkout.run(code=1).stdout
    assert checkout.outcomes() == [
        ("test_broken.py", "failed"),
        ("b_passes", "passed"),
        ("a_fails", "failed"),
        ("a_crashes", "crashed"),
        ("a_leaks", "failed"),
        ("brief_hangs", "timed out"),
        ("finds_the_sleeper_gone", "passed"),
        ("needs_kernels", "not run"),
        ("main", "passed"),
    ]
    checks = checkout.checks()
    assert "no_such_module" in checks["test_broken.py"]["detail"]
    assert checks["a_crashes"]["figures"] == {"so far": 7}
    assert "killed by signal 11" in checks["a_crashes"]["detail"]
    assert checks["a_leaks"]["detail"].startswith("The test passed, and then its clean-up failed")
    assert "in hang" in checks["brief_hangs"]["detail"]
    assert "test_a_fails: assert (1 + 1) == 3" in printed


def test_the_report_is_written_after_each_check_and_when_the_run_is_stopped(checkout, program):
    checkout.add_checks("def test_a_passes(gpu): pass\ndef test_hangs(gpu): hang()")
    running = program(None, *checkout.command)
    assert support.eventually((checkout.folder / "pid").exists, 60)
    expected = [("a_passes", "passed"), ("hangs", "not reached"), ("main", "not reached")]
    assert support.eventually(lambda: checkout.outcomes() == expected)
    assert not checkout.report()["finished"]
    running.terminate()
    assert running.wait() == 128 + signal.SIGTERM
    assert checkout.sleeper_is_gone()
    assert checkout.outcomes() == expected
    assert "run.py others main" in running.stdout.read()


def test_a_kill_of_the_script_ends_its_pytest_too(checkout, program, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # The script gets no chance to remove its folder.
    checkout.add_checks("def test_waits(gpu): (HERE / 'started').touch(); time.sleep(600)")
    running = program(None, *checkout.command)
    assert support.eventually((checkout.folder / "started").exists, 60)
    [child] = psutil.Process(running.pid).children()
    running.kill()
    assert support.eventually(lambda: support.is_gone(child.pid))


def test_the_time_limit_leaves_room_for_the_main_job_and_says_what_was_not_reached(checkout):
    checkout.add_checks("def test_a_hangs(gpu): hang()\ndef test_later(gpu): pass")
    printed = checkout.run("--time-limit", "25", code=3).stdout
    assert checkout.outcomes() == [("a_hangs", "not reached"), ("later", "not reached"), ("main", "passed")]
    assert checkout.report()["unfinished_parts"] == ["first", "others"]
    assert "python3 gpu_check/run.py first others\n" in printed


def test_named_parts_run_alone_on_the_wheels_and_write_only_the_report(checkout, tmp_path, monkeypatch):
    checkout.add_checks("""
        def test_a_is_not_wanted(gpu): assert False
        def test_has_only_what_was_brought(gpu, pytestconfig):
            import cloudpickle, coexist, coexist_adapters, psutil, typer
            for module in (cloudpickle, coexist, coexist_adapters, psutil, pytest, typer):
                assert module.__file__.startswith(str(HERE.parent / "temporary"))
            assert not pytestconfig.pluginmanager.has_plugin("xdist")
            assert "TF_FORCE_UNIFIED_MEMORY" not in os.environ
    """)
    for name in ("HOME", "TMPDIR"):
        monkeypatch.setenv(name, str(tmp_path / "temporary"))
    monkeypatch.setenv("TF_FORCE_UNIFIED_MEMORY", "1")
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    (tmp_path / "temporary").mkdir()
    before = set(checkout.folder.rglob("*"))
    checkout.run("main", "others", code=0)
    assert checkout.outcomes() == [("has_only_what_was_brought", "passed"), ("main", "passed")]
    assert checkout.report()["machine"]["ignored_variables"]["TF_FORCE_UNIFIED_MEMORY"] == "1"
    assert {path.name for path in set(checkout.folder.rglob("*")) - before} == {"out", "report.json", "log.txt"}
    assert not os.listdir(tmp_path / "temporary")


@pytest.mark.parametrize(
    "arguments, variables, message",
    [
        (["frist"], {}, "no part 'frist'. Choose from: first, brief, others, main"),
        (["brief"], {}, "No test is in brief. Correct the patterns"),
        (["--time-limit", "soon"], {}, "seconds above 0, not 'soon'"),
        (["--check-limit", "nan"], {}, "seconds above 0, not 'nan'"),
        (["--time-limit", "9"], {}, "may need 10 seconds, and --time-limit is 9. Raise that"),
        (["--wheels", "/nowhere"], {}, "Run `python3 gpu_check/fetch.py`"),
        (["--out", "/dev/null/out"], {}, "Name another folder with --out"),
        ([], {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES hides every GPU"),
        ([], {"SIMGPU_MIB": "4096"}, "need 6,144 MiB free on one GPU, and the emptiest has 4,096 MiB"),
    ],
)
def test_bad_input_gets_its_cause_and_its_fix(checkout, monkeypatch, arguments, variables, message):
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    printed = checkout.run(*arguments, code=2).stderr
    assert message in printed
    assert "Traceback" not in printed


def test_a_damaged_wheel_is_named(checkout, tmp_path):
    [wheel] = shutil.copytree(WHEELS, tmp_path / "wheels").glob("typer-*")
    os.truncate(wheel, 1000)
    assert f"{wheel} is damaged" in checkout.run("--wheels", wheel.parent, code=2).stderr


def test_an_interpreter_with_no_packages_can_list_the_parts_and_is_told_what_it_lacks(checkout, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    support.python("-m", "venv", "--without-pip", tmp_path / "bare")
    bare = tmp_path / "bare/bin/python"
    listed = checkout.run("--list", code=0, python=bare).stdout
    assert [line.split()[0] for line in listed.splitlines()] == ["first", "brief", "others", "main"]
    assert "does not have numpy or ml_dtypes or any of tensorflow" in checkout.run(code=2, python=bare).stderr


def test_the_wheels_meet_coexists_requirements():
    lines = (support.ROOT / "gpu_check/requirements.txt").read_text().splitlines()
    pins = dict(line.split()[0].split("==") for line in lines if not line.startswith("#"))
    project = tomllib.loads((support.ROOT / "pyproject.toml").read_text())["project"]
    for needed in map(Requirement, project["dependencies"]):
        is_unused = needed.name in ("multiprocess", "tqdm")  # No check makes a pool, or has a terminal.
        assert is_unused or needed.name in ("numpy", "ml_dtypes") or pins[needed.name] in needed.specifier


@pytest.mark.parametrize("card, has_times", [("NVIDIA H100 80GB HBM3", True), ("Simulated 81079 MiB", False)])
def test_only_a_real_cards_report_has_times(tmp_path, monkeypatch, capsys, card, has_times):
    monkeypatch.syspath_prepend(support.ROOT)
    from gpu_check.report import Check, Report

    check = Check("test_it", "main", limit=60, outcome="passed", seconds=12.0)
    Report(tmp_path / "report.json", {"gpus": [{"name": card}], "frameworks": ["torch"]}, [check]).update(check)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["simulated"] != has_times
    assert ("seconds" in report["checks"][0]) == has_times
    assert ("(12 s)" in capsys.readouterr().out) == has_times


def test_the_pure_psutil_agrees_with_the_real_one(program, monkeypatch):
    monkeypatch.syspath_prepend(support.ROOT)
    from gpu_check import pure_psutil

    parent = program("import os, sys; print(os.fork() or os._exit(0), flush=True); sys.stdin.read()")
    zombie = int(parent.stdout.readline())
    assert support.eventually(lambda: pure_psutil.Process(zombie).status() == psutil.STATUS_ZOMBIE)
    assert pure_psutil.Process(parent.pid).status() != pure_psutil.STATUS_ZOMBIE
    for recursive in (False, True):
        ours, real = ({each.pid for each in module.Process().children(recursive)} for module in (pure_psutil, psutil))
        assert ours == real
    parent.communicate()
    assert not pure_psutil.pid_exists(parent.pid)
    with pytest.raises(pure_psutil.NoSuchProcess):
        pure_psutil.Process(parent.pid).status()
