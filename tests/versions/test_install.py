"""coexist's own dependencies."""

import json
import shutil

import pytest

from testkit import environments, support

# What the oldest TensorFlow for Python 3.11 has, and what TensorFlow 2.15 has.
USERS = [["numpy==1.23.5"], ["numpy==1.26.4", "ml_dtypes==0.2.0"]]


def pip(python, *arguments):
    return support.python("-m", "pip", "--python", python, "install", "--quiet", *arguments).stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    shutil.copytree(support.ROOT, folder / "copy", ignore=shutil.ignore_patterns(".*", "build", "tests", "*.egg-info"))
    support.python("-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, folder / "copy")
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("installed", USERS, ids=" ".join)
@pytest.mark.slow
def test_installing_changes_nothing_that_is_there(wheel, tmp_path, installed):
    python = environments.make(tmp_path / "env")
    pip(python, *installed)
    plan = json.loads(pip(python, "--dry-run", "--report", "-", wheel))["install"]
    changed = {each["metadata"]["name"].replace("-", "_") for each in plan}
    assert "coexist_gpu" in changed
    assert changed.isdisjoint(["numpy", "ml_dtypes"])


def test_a_dtype_that_needs_ml_dtypes_says_how_to_get_it(script):
    script("""
        import sys
        sys.modules["ml_dtypes"] = None
        import numpy, pytest, torch, coexist

        with pytest.raises(coexist.TransferError, match=f"bfloat16.*lacks ml_dtypes.*numpy=={numpy.__version__}"):
            coexist.convert(torch.ones(1, dtype=torch.bfloat16), "numpy")
        assert coexist.task(lambda x: x.sum().item())(torch.ones(2, dtype=torch.bfloat16)) == 2
    """)
