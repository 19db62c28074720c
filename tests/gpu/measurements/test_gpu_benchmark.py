"""benchmarks/gpu.py, whose times and ratios go into the report of gpu_check."""

import json

import pytest

from testkit import support

pytestmark = pytest.mark.slow

BENCHMARK = support.ROOT / "benchmarks/gpu.py"
NEED_HARDWARE = ["copy-plain", "handoff-torch", "products-isolate", "products-partition", "products-plain"]


@pytest.mark.hardware
def test_aims(gpu, record_property):
    """A miss is a figure for the report, and no failure."""
    gpu.needs("torch")
    result = json.loads(support.python(BENCHMARK, "--cases", "handoff-gpu", *NEED_HARDWARE).stdout)
    for name in ("cases", "aims"):
        record_property(name, result[name])
    assert len(result["aims"]) == 6


@pytest.mark.parametrize("case", ["handoff-gpu", "handoff-host"])
def test_case(gpu, case, record_property):
    gpu.needs("torch")
    result = json.loads(support.python(BENCHMARK, "--cases", case).stdout)["cases"][case]
    record_property(case, result)
    assert result["outcome"] == "proved"
    assert ("seconds" in result) == gpu.runs_kernels


def test_a_hand_off_that_left_the_device_is_refused_and_the_other_cases_go_on(simgpu):
    simgpu()
    done = support.python(BENCHMARK, env={"SIMGPU_NO_IMPORT": "1"}, check=False)
    cases = json.loads(done.stdout)["cases"]
    assert done.returncode == 1
    assert "bytes, 0 stayed on the GPU" in cases.pop("handoff-gpu")["error"]
    assert cases == {"handoff-host": {"outcome": "proved"}} | {name: {"outcome": "not run"} for name in NEED_HARDWARE}
