"""`make gpu-rehearsal`: runs gpu_check/run.py as a GPU machine would, and asserts on its reports.

It runs with no network, under Python 3.12 without TensorFlow, on the simulated GPU with an H100's size and context.
`make test` does not collect this file by its name, since it needs an environment of its own.
"""

import json
import os
import re
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

from testkit import support

PREFIX = Path(sys.prefix) / "rehearsal"
OUT = support.ROOT / "build/gpu-rehearsal"
FRAMEWORKS = ["torch", "cupy", "jax"]
H100 = {"SIMGPU_MIB": "81079", "SIMGPU_RESERVED_MIB": "480", "SIMGPU_CAPABILITY": "9.0"}
#: Each machine's variables, its parts, and what to call before the script starts.
MACHINES = {
    "h100": ({"SIMGPU_CONTEXT_MIB": "620"}, [], None),
    "gvisor": (
        {"SIMGPU_CONTEXT_MIB": "690", "SIMGPU_NVML": "pid-1"},
        ["contexts", "nvml", "shim", "sleep", "doctor", "benchmark", "main"],
        support.refuse_hole_punching,
    ),
}
OFFLINE = ["unshare", "--map-root-user", "--net"]
# A busy CI machine must not decide an outcome. test_gpu_check.py tests the limits.
LIMITS = ["--time-limit=1500", "--check-limit=150"]

pytestmark = pytest.mark.timeout(1600)


@pytest.fixture(scope="module")
def reports(simulator_variables, tmp_path_factory):
    """Each machine's report. They run at the same time, as both spend much of theirs waiting."""
    support.needs("a network namespace", subprocess.call([*OFFLINE, "true"]) == 0)
    running = []
    for name, (variables, parts, prepare) in MACHINES.items():
        (OUT / name / "report.json").unlink(missing_ok=True)
        simulator = simulator_variables(PREFIX, tmp_path_factory.mktemp(name) / "ledger")
        # No PATH, so that it finds no compiler and no make.
        environment = [f"{key}={text}" for key, text in (simulator | H100 | variables | {"PATH": os.devnull}).items()]
        script = [PREFIX / "bin/python", support.ROOT / "gpu_check/run.py", "--out", OUT / name, *LIMITS, *parts]
        running.append(subprocess.Popen([*OFFLINE, "env", "-i", *environment, *script], preexec_fn=prepare))
    assert [each.wait() in (0, 1) for each in running] == [True] * len(running)
    return {name: json.loads((OUT / name / "report.json").read_text()) for name in MACHINES}


@pytest.fixture(params=MACHINES)
def report(reports, request):
    return reports[request.param]


def find(report, ending):
    [check] = [each for each in report["checks"] if each["name"].endswith(ending)]
    return check


def test_every_check_passed_or_says_why_it_could_not_run(report):
    assert report["finished"]
    assert {
        each["name"]: each["detail"] for each in report["checks"] if each["outcome"] not in ("passed", "not run")
    } == {}
    reasons = {each["detail"] for each in report["checks"] if each["outcome"] == "not run"}
    assert reasons - {find(report, "stops_a_library_past_its_budget")["detail"]} == {
        "runs kernels, which needs a real GPU",
        "tensorflow is not installed",
    }


@pytest.mark.parametrize("name", MACHINES)
def test_the_machine_is_the_one_to_be_rehearsed(reports, name):
    machine = reports[name]["machine"]
    assert machine["allows_madv_remove"] == (name != "gvisor")
    assert machine["python"].startswith("3.12.")
    assert machine["frameworks"] == FRAMEWORKS
    assert machine["packages"]["torch"] == "2.11.0"
    assert [(gpu["total"], gpu["capability"]) for gpu in machine["gpus"]] == [(81079 * support.MiB, [9, 0])]


def test_the_report_says_that_it_is_simulated_and_has_no_times(report):
    assert (report["version"], report["simulated"]) == (1, True)
    assert report["evidence"].startswith("SIMULATED GPU")
    assert not re.search(r'"[^"]*seconds[^"]*":', json.dumps(report))


def test_checks_that_need_kernels_are_not_run(reports):
    checks = reports["h100"]["checks"]
    with_kernels = [each for each in checks if re.search(r"(?<!no-)kernel|test_aims", each["name"])]
    assert {each["part"] for each in with_kernels} >= {
        "contexts",
        "shim",
        "sleep",
        "budgets",
        "races",
        "benchmark",
        "main",
    }
    assert {each["outcome"] for each in with_kernels} == {"not run"}


def test_each_pattern_of_each_part_matches_a_check(reports, monkeypatch):
    monkeypatch.syspath_prepend(support.ROOT)
    from gpu_check.parts import PARTS

    checks = reports["h100"]["checks"]
    assert list(dict.fromkeys(each["part"] for each in checks)) == [part.name for part in PARTS]
    for pattern in (pattern for part in PARTS for pattern in part.tests):
        assert any(fnmatchcase(each["name"], pattern) for each in checks), pattern


def test_it_ends_with_the_main_job(report):
    last = report["checks"][-1]
    assert (last["part"], last["outcome"]) == ("main", "passed")
    stages = last["figures"]["stages"]
    assert [(each["framework"], each["on the GPU"], each["right"]) for each in stages] == [
        (name, True, True) for name in FRAMEWORKS
    ]
    assert [each["bytes sent"]["on the GPU"] for each in stages[:-1]] == [64 * support.MiB] * 2


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("machine, context, by_pid", [("h100", 620, 620), ("gvisor", 690, None)])
def test_it_measures_each_frameworks_context(reports, framework, machine, context, by_pid):
    figures = find(reports[machine], f"a_frameworks_context[{framework}-no-kernels]")["figures"]
    assert figures["MiB less the pool"] == {"by the card's total": context, "by its pid": by_pid}
    assert figures["MiB planned at first"] >= context


@pytest.mark.parametrize(
    "machine, listed, payers",
    [
        ("h100", "NVML lists the worker under its own pid", ["creator"] * 3 + ["nobody"] * 2),
        ("gvisor", "NVML lists pid 1 in the worker's place", ["NVML does not say"] * 5),
    ],
)
def test_it_records_whom_nvml_charges(reports, machine, listed, payers):
    assert find(reports[machine], "under_its_own_pid")["figures"]["finding"] == listed
    _, *moments = find(reports[machine], "charges_for_a_slab")["figures"].values()
    assert [each["charged to"] for each in moments] == payers


def test_it_shows_the_watchdog_at_work_or_why_it_is_blind(reports):
    sighted, blind = (find(reports[name], "stops_a_library_past_its_budget") for name in MACHINES)
    assert "past its budget of 256 MiB" in sighted["figures"]["error"]
    assert (blind["outcome"], blind["detail"]) == (
        "not run",
        "the watchdog is blind, because NVML lists pid 1 in the worker's place",
    )


def test_it_holds_the_doctors_report_and_the_benchmarks_proof(report):
    doctor = find(report, "each_framework_reaches_the_gpu")["figures"]["doctor"]
    assert {each["name"] for each in doctor["frameworks"] if each["reaches_gpu"]} == set(FRAMEWORKS)
    assert find(report, "test_case[handoff-gpu]")["figures"] == {"handoff-gpu": {"outcome": "proved"}}
