"""Scripts that check their own results on two simulated GPUs, for `make test-differential`."""

from pathlib import Path

import pytest

from testkit import support


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("scripts/*.py")), ids=lambda path: path.stem)
def test_the_script_passes(simgpu, path, tmp_path):
    simgpu(8192, 4096)
    support.python(path, cwd=tmp_path)
