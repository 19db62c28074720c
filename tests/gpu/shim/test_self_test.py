"""The shim's folder and its self-test, and what happens where either fails."""

import json
import os
import sys
from pathlib import Path

import pytest

import coexist
from coexist.cli import doctor
from coexist.shim import installing, self_test
from testkit import gpu_work, support
from testkit.support import command


def job(**options):
    return coexist.task(gpu_work.take, framework="ctypes", memory="256MiB", **options)


def shims():
    return Path(os.environ["XDG_STATE_HOME"], "coexist/shims")


@pytest.fixture
def report(monkeypatch):
    """Gives the report of `doctor`, with no framework tried."""
    monkeypatch.setitem(vars(doctor), "_try_frameworks", lambda _: ([], []))
    monkeypatch.setitem(vars(doctor), "_wheel_problems", lambda _: [])
    return doctor.examine


def check_falls_back(reason, report):
    assert job()(300) == 0
    plan = coexist.plan(job())
    assert plan.placements[0].guard == "watchdog"
    assert reason in str(plan)
    assert reason in coexist.status()["notes"][0]
    assert [reason in each["problem"] for each in report()["problems"]] == [True]
    with pytest.raises(coexist.BudgetError, match="asks for `driver_cap`") as caught:
        job(driver_cap=True)(1)
    assert reason in str(caught.value)


def test_it_runs_once_for_each_driver(simgpu, monkeypatch, report):
    gpu = simgpu()
    assert "tests itself before its first use" in str(coexist.plan(job()))
    assert not gpu.trace.exists()
    assert job()(300) == 2
    [result] = shims().glob("*/self-test.json")
    assert json.loads(result.read_text()) == {"version": 1, "failure": ""}
    assert "tests itself" not in str(coexist.plan(job()))

    gpu.trace.write_text("")
    command("run", "--driver-cap", "--memory", "256MiB", "true")
    assert "cuInit" not in gpu.trace.read_text()
    monkeypatch.setenv("SIMGPU_CONTEXT_MIB", "302")  # It is part of the driver's version.
    assert job()(300) == 2
    assert len(list(shims().glob("*/self-test.json"))) == 2
    found = report()
    assert found["driver_cap"] == found["sleep"] == {"works": True, "reason": None}


def test_a_route_that_escapes_fails_it_and_doctor_tries_again(simgpu, monkeypatch, report):
    simgpu()
    monkeypatch.setenv("SIMGPU_UNHOOKABLE", "1")
    reason = "failed its self-test with this driver: by cuGetProcAddress, cuMemAlloc was not refused past the cap."
    check_falls_back(reason, report)
    monkeypatch.delenv("SIMGPU_UNHOOKABLE")
    assert reason in command("run", "--memory", "256MiB", "true").stderr
    assert reason in command("run", "--driver-cap", "true", code=125).stderr
    assert not report()["problems"]
    assert job()(300) == 2


def test_a_first_use_that_insists_raises_and_reserves_nothing(simgpu, monkeypatch):
    simgpu()
    monkeypatch.setenv("SIMGPU_UNHOOKABLE", "1")
    with pytest.raises(coexist.BudgetError, match="failed its self-test"):
        coexist.Worker("toyflow", memory="1GiB", driver_cap=True)
    assert not coexist.status()["gpus"][0]["holders"]


def test_where_nvml_is_blind_too_a_warning_gives_both_reasons(simgpu, monkeypatch):
    simgpu(nvml="denied")
    monkeypatch.setenv("SIMGPU_UNHOOKABLE", "1")
    with pytest.warns(UserWarning, match="may not be enforced.*NVML does not say.*failed its self-test"):
        assert job()(300) == 0


@pytest.mark.parametrize(
    ("content", "reason"), [(None, "needs a C compiler"), (b"\0" * 4096, "the loader did not load it")]
)
def test_a_shim_that_is_missing_or_cannot_be_loaded(simgpu, monkeypatch, tmp_path, report, content, reason):
    simgpu()
    if content:
        (tmp_path / "libcap.so").write_bytes(content)
    monkeypatch.setitem(vars(installing), "BUILT", tmp_path)
    check_falls_back(reason, report)


def test_on_a_full_gpu_it_is_tried_again_later(simgpu, program, monkeypatch, report):
    simgpu(1024)
    holder = program("from testkit import gpu_work; print(gpu_work.take(400), flush=True); input()")
    assert holder.stdout.readline() == "0\n"
    assert coexist.task(int, framework="ctypes")() == 0
    assert "could not be completed: the GPU is full." in coexist.status()["notes"][0]
    found = report()
    assert (found["driver_cap"]["works"], found["problems"]) == (None, [])
    holder.communicate("\n")
    self_test._unsaved.clear()  # As a few minutes would.
    assert job()(300) == 2


@pytest.mark.parametrize("damage", ["self-test.json", "libcoexist-driver.so", "libcuda.so.1"])
def test_a_damaged_folder_is_mended(simgpu, damage):
    simgpu()
    job()(2)
    [path] = shims().glob(f"*/{damage}")
    path.write_text("[") if damage.endswith("json") else path.unlink()
    assert command("run", "--memory", "256MiB", "--driver-cap", "echo", "ran").stdout == "ran\n"
    assert job()(300) == 2


def test_its_files_are_private_whatever_the_umask(simgpu, tmp_path, monkeypatch):
    simgpu()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "my state"))
    source = "from testkit import gpu_work; print(gpu_work.take(300))"
    assert command("run", "--memory", "256MiB", sys.executable, "-c", source, umask=0).stdout == "2\n"
    paths = [*shims().rglob("*"), shims(), shims().parent, shims().parents[1]]
    assert [path for path in paths if path.stat().st_mode & 0o022] == []


@pytest.mark.parametrize("fault", ["mode", "owner", "colon"])
def test_a_folder_that_is_not_safe_is_not_used(simgpu, tmp_path, monkeypatch, report, fault):
    simgpu()
    home = tmp_path / ("a:b" if fault == "colon" else "home")
    home.mkdir()
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "state"))
    if fault == "mode":
        home.chmod(0o777)
    elif fault == "owner":
        support.needs("root", os.geteuid() == 0)
        os.chown(home, 12345, 12345)
    check_falls_back("The loader cannot use" if fault == "colon" else f"Another user can write to {home},", report)


def test_the_driver_is_found_as_the_loader_would_find_it(simgpu, tmp_path):
    simgpu()
    driver = Path(sys.prefix, "simgpu/lib/libcuda.so.1")
    (tmp_path / driver.name).write_bytes(b"\x7fELF\x01" + driver.read_bytes()[5:4096])  # For 32 bits.
    first = installing.install(f"{tmp_path}:{driver.parent}", "")
    assert (first / "libcoexist-driver.so").readlink() == driver
    assert installing.install(f"{first}:{tmp_path}", "") == first
