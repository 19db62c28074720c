import os
import sys

import pytest
from gpu.conftest import *  # noqa: F403  # The simulated GPU's fixtures.

from testkit import support

# It is about syntax that Python 3.11 lacks. `make test-pythons` runs it.
collect_ignore = ["test_generics.py"] if sys.version_info < (3, 12) else []


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Return a function that writes a file onto every new interpreter's path. Use it after `simgpu`."""
    folder = tmp_path / "site"
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])))
    return lambda name, source: support.write(folder / name, source)
