"""What `env=` changes about where a worker's interpreter looks, and whether it starts."""

import os
import sys

import pytest

import coexist
from testkit import environments, support


def where(name):
    return os.path.dirname(sys.modules[name].__file__)


@pytest.mark.parametrize("is_other", [False, True])
def test_a_framework_that_only_env_puts_on_the_path_is_found(tmp_path, monkeypatch, is_other):
    python = environments.make(tmp_path / "env", "numpy") if is_other else None
    folder = support.write(tmp_path / "built/homemade.py", "").parent
    monkeypatch.chdir(tmp_path)
    with pytest.raises(coexist.ConfigError, match="homemade"):
        coexist.Worker("homemade", python=python)
    for path in (folder, "built"):
        found = coexist.task(where, framework="homemade", python=python, env={"PYTHONPATH": path})("homemade")
        assert found == str(folder)


def test_an_interpreter_that_needs_env_in_order_to_start_is_probed_with_it(tmp_path):
    python = environments.make(tmp_path / "env", "numpy")
    guard = "import os; 'SITE_LICENCE' in os.environ or os._exit(1)"
    support.write(environments.packages(tmp_path / "env") / "guard.pth", guard)
    with pytest.raises(coexist.ConfigError, match="does not run as a Python"):
        coexist.Worker("numpy", python=python)
    prefix = coexist.task(lambda: sys.prefix, framework="numpy", python=python, env={"SITE_LICENCE": "1"})()
    assert prefix == str(tmp_path / "env")
