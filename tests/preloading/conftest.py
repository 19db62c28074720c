import os
import sys
import textwrap

import pytest

from testkit import support

# The checksums pass over what an `Opaque` holds.
HEADER = """import os, time
from collections import UserList as Opaque
time.sleep(0.03)
IMPORTED_IN = Opaque([os.getpid()])
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Writes a library that is slow to import, under a name that no fork server has seen. Returns that name."""
    folder = tmp_path / "site-packages"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)

    def write(source="", name=None):
        name = name or f"library_{os.urandom(4).hex()}"
        support.write(folder / f"{name.replace('.', '/')}.py", HEADER + textwrap.dedent(source))
        return name.removesuffix(".__init__")

    yield write
    for name in [name for name in sys.modules if name.startswith("library_")]:
        del sys.modules[name]
