import re

import pytest

from testkit import support


def test_the_example_sweeps_keras_and_torch_over_unequal_cards_and_optuna_packs_too(simgpu):
    simgpu(8192, 4096)
    printed = support.python(support.ROOT / "examples/sweep.py").stdout
    trials = re.findall(r"(\w+)_trial\((\d+)\): (\w[\w,]*)", printed)
    assert len(trials) == 17
    failures = {("keras", "4096"): "WorkerDied", ("torch", "1048576"): "OutOfMemory"}
    for name, width, outcome in trials:
        assert outcome == failures.get((name, width), f"{int(width) ** 2:,}")
    packing = re.findall(r"up to (\d+) at once, on GPUs \['0', '1'\]", printed)
    assert len(packing) == 3
    # More than one for each GPU. On a busy machine, a Keras trial takes longer to start than the others wait.
    assert min(map(int, packing[1:])) > 2
    assert printed.count("with a peak of 256 MiB") == 2


@pytest.mark.slow
def test_the_benchmark_of_sweeps_runs_at_a_tiny_size(simgpu):
    simgpu(8192, 4096)
    done = support.python(support.ROOT / "benchmarks/sweeps.py", "--seconds=0", "--waves=1", "--calls=1", check=False)
    assert done.stdout.count("7 slots") == 2, done.stderr
    assert done.stdout.count("in the caller") == 2
