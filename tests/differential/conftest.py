import contextlib

import pytest

from differential import harness


@pytest.fixture(scope="module")
def launcher(request):
    """A launcher that has imported the library that is its parameter, if it has one."""
    with contextlib.ExitStack() as closing:
        yield harness.Launcher(getattr(request, "param", ""), closing)
