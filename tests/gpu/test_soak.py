"""A short, seeded part of the soak."""

from testkit import support


def test_the_soak_passes_in_small(simgpu):
    simgpu()
    options = ["--operations", 4000, "--faults", 40, "--timeout", 5]
    printed = support.python(support.ROOT / "benchmarks/soak", *options).stdout
    faults = ["SIGKILL", "SIGSTOP", "SIGINT", "alarm", "fork", "deleted ledger", "no descriptors"]
    assert all(fault in printed for fault in faults) and printed.endswith("PASSED\n")
