"""Puts what `coexist doctor` finds into the report of gpu_check."""

import json

import pytest

from testkit import support

pytestmark = pytest.mark.slow


def test_doctor_finds_that_each_framework_reaches_the_gpu(gpu, record_property):
    done = support.python("-mcoexist", "doctor", "--json", check=False)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    record_property("doctor", report)
    rows = {each["name"]: each for each in report["frameworks"]}
    # On the simulated GPU each framework's kernel fails, and doctor must find that and nothing else.
    for name in gpu.frameworks:
        assert (rows[name]["reaches_gpu"], rows[name]["runs_kernel"]) == (True, gpu.runs_kernels), rows[name]
    assert len(report["problems"]) == (0 if gpu.runs_kernels else len(gpu.frameworks)), report["problems"]
