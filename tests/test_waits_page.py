"""docs/waits.md lists every blocking wait, so that a new one cannot be added without saying what ends it."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
#: Calls that block. Those of coexist's own functions are left out, since it is these that they come down to.
BLOCKING = re.compile(
    r"""
    .*\.(wait|wait_for|acquire|communicate|recv\w*|sendall|sendmsg|_?poll) | .*(thread\.join|selector\.select)
    | .*future\.(result|exception) | .*(jobs|futures|outcomes|wakeups|_scheduled|_of_threads)\.get
    | time\.sleep | os\.(waitid|waitpid) | fcntl\.(flock|lockf) | subprocess\.(run|call|check_\w+) | ray\.(get|init)
    """,
    re.VERBOSE,
)
IMMEDIATE = re.compile(r"\((0|False|blocking=False)\)$|(process|child|select)\.poll\(\)$|WNOHANG|LOCK_(UN|NB)")


def blocks(call):
    """Whether the call blocks, or passes on a function that does, as `signals.allow(time.sleep, 1)` would."""
    names = [ast.unparse(each) for each in (call.func, *call.args) if isinstance(each, ast.Attribute)]
    is_blocking = any(BLOCKING.fullmatch(name) for name in names if not name.endswith("config.wait"))
    return is_blocking and not IMMEDIATE.search(ast.unparse(call))


def functions(node, prefix=""):
    for child in node.body:
        if isinstance(child, ast.ClassDef):
            yield from functions(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield prefix + child.name, child


def has_wait(function):
    return any(blocks(node) for node in ast.walk(function) if isinstance(node, ast.Call))


@pytest.fixture(scope="module")
def source():
    files = {path.relative_to(ROOT / "coexist"): path for path in (ROOT / "coexist").rglob("*.py")}
    files |= {path.relative_to(ROOT): path for path in (ROOT / "adapters").rglob("*.py")}
    return {
        (str(file), name): node for file, path in files.items() for name, node in functions(ast.parse(path.read_text()))
    }


@pytest.fixture(scope="module")
def listed():
    rows = re.findall(r"^\| `([\w/]+\.py)` ([^|]+)\|", (ROOT / "docs/waits.md").read_text(), re.MULTILINE)
    return {(file, name) for file, names in rows for name in re.findall(r"`([\w.]+)`", names)}


def test_every_function_that_blocks_is_listed(source, listed):
    assert sorted({key for key, function in source.items() if has_wait(function)} - listed) == []


def test_every_listed_function_exists(source, listed):
    assert sorted(listed - source.keys()) == []


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("self._done.wait(timeout)", True),
        ("self._thread.join()", True),
        ("jobs.get()", True),
        ("time.sleep(1)", True),
        ("signals.allow(time.sleep, 1)", True),
        ("status.wait(0)", False),
        ("lock.acquire(blocking=False)", False),
        ("process.poll()", False),
        ("', '.join(names)", False),
        ("table.get(key)", False),
    ],
)
def test_waits_are_told_from_other_calls(statement, expected):
    assert has_wait(ast.parse(statement)) == expected
