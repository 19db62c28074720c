"""The benchmarks whose peer imports a framework many times. `make test-benchmarks` runs this."""

from test_benchmarks import check_a_tiny_run


def test_the_benchmarks_with_frameworks_run_at_a_tiny_size(tmp_path):
    cases = ["fresh", "script", "sweep", "pictures", "handoff"]
    check_a_tiny_run(tmp_path, ["--cases", *cases, "--peers", "ray"], rows=26)
