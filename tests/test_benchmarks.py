import json
import subprocess

import pytest

from testkit import support


def check_a_tiny_run(tmp_path, arguments, rows):
    support.needs("a network namespace", subprocess.call(["unshare", "--map-root-user", "--net", "true"]) == 0)
    done = support.python(support.ROOT / "benchmarks/bench.py", "--tiny", "--out", tmp_path, *arguments)
    assert len(json.loads((tmp_path / "results.json").read_text())["rows"]) == rows
    assert "| ray |" in done.stdout and "<svg" in (tmp_path / "results.svg").read_text()


@pytest.mark.slow
def test_the_benchmarks_of_calls_run_at_a_tiny_size(tmp_path):
    check_a_tiny_run(tmp_path, ["--cases", "calls", "arguments", "pool", "growth"], rows=52)


def test_the_gpu_benchmark_gives_no_time_without_a_real_gpu():
    done = support.python(support.ROOT / "benchmarks/gpu.py", check=False)
    assert not done.stdout and "real GPU" in done.stderr


def test_the_gpu_benchmarks_cases_that_need_hardware_run_on_the_cpu(script):
    """With torch on the CPU, so that a real GPU is not the first to run this code."""
    script(f"""
        import sys
        sys.path.insert(0, {str(support.ROOT / "benchmarks")!r})
        import gpu

        if __name__ == "__main__":
            modes = ("isolate", "partition")
            seconds = {{f"products-{{mode}}": gpu.launched(mode, side=64, device="cpu") for mode in modes}}
            seconds["products-plain"] = gpu.multiply(64, "cpu")
            seconds["copy-plain"] = gpu.by_one_copy(gpu.WARM_UP + 2, "cpu")
            seconds["handoff-torch"] = gpu.by_torch(gpu.WARM_UP + 2, "cpu")
            seconds["handoff-gpu"] = {{size: 2 * each for size, each in seconds["handoff-torch"].items()}}
            aims = list(gpu.aims(seconds).values())
            assert len(aims) == 6 and aims[1:4] == [{{"speed": 0.5, "aim": 1, "met": False}}] * 3
    """)


@pytest.mark.slow
def test_the_benchmark_of_serving_runs_at_a_tiny_size():
    done = support.python(support.ROOT / "benchmarks/serving.py", "--tiny", check=False)
    assert len(done.stdout.splitlines()) == 7 and "times loky" in done.stdout, done.stderr
