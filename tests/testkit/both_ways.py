"""Runs one script with direct calls and with calls to a worker."""

import difflib
import textwrap

from testkit import support

_PREAMBLE = """
import sys, coexist
sys.stdout.reconfigure(line_buffering=True)
call = task = lambda function, *args: function(*args)
if sys.argv[1] == "worker":
    call, task = coexist.Worker("numpy").call, lambda function: coexist.task(function)()
"""


def same_output(folder, source, modules=None, **options):
    """Return what the script prints, which must be the same both ways. It makes its calls by `call` and `task`."""
    support.write(folder / "script.py", _PREAMBLE + textwrap.dedent(source))
    for name, text in (modules or {}).items():
        support.write(folder / f"{name}.py", text)
    direct, isolated = (
        support.python(folder / "script.py", way, cwd=folder, **options) for way in ("direct", "worker")
    )
    for expected, found in ((direct.stdout, isolated.stdout), (direct.stderr, isolated.stderr)):
        assert found == expected, "\n".join(difflib.unified_diff(expected.splitlines(), found.splitlines()))
    return isolated.stdout
