"""Scripts that check their own results, for `make test-differential`.

Unlike a program, each runs in a new interpreter with fork servers of its own, and imports coexist before its libraries.
"""

from pathlib import Path

import pytest

from testkit import support


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("scripts/*.py")), ids=lambda path: path.stem)
def test_the_script_passes(path, tmp_path):
    support.python(path, cwd=tmp_path)
