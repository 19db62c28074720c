"""Compares coexist's public behaviour with what release 9de35f4 did.

`expected/` holds what the release's own code gave, and `expected_since/` what has been added since. Each file maps
keys to values. Further keys are allowed, but a stored one must keep its value: mend the code, and not the file.
These tests use no internal module, so moving or renaming one needs no change here.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
#: A third-party adapter and its framework, which every program here can import.
PATH = [HERE / "plugin"]


def check(name, found):
    stored = {}
    for file in HERE.glob(f"expected*/{name}.json"):
        stored |= json.loads(file.read_text())
    assert stored, f"Nothing is stored for {name}."
    changed = [
        f"{key}: was {value!r}, and is {found.get(key, 'missing')!r}"
        for key, value in stored.items()
        if key not in found or found[key] != value
    ]
    assert not changed, "\n".join(changed)


def key_types(value, path="$"):
    """The types at each key path of a JSON value. All items of a list have one path."""
    found = {path: [type(value).__name__]}
    children = []
    if isinstance(value, dict):
        children = [(item, f"{path}.{key}") for key, item in value.items()]
    elif isinstance(value, list):
        children = [(item, f"{path}[]") for item in value]
    for child in children:
        for key, types in key_types(*child).items():
            found[key] = sorted({*found.get(key, ()), *types})
    return found


def start(*arguments):
    """Start Python with pipes. `-P` keeps the current folder from deciding which coexist it imports."""
    path = os.pathsep.join(map(str, filter(None, [*PATH, os.environ.get("PYTHONPATH")])))
    return subprocess.Popen(
        [sys.executable, "-P", *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": path, "COLUMNS": "200"},
        text=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
    )


def run(*arguments, code=0):
    with start(*arguments) as process:
        stdout, stderr = process.communicate()
    assert process.returncode == code, stdout + stderr
    return subprocess.CompletedProcess(arguments, code, stdout, stderr)


def report(*arguments, code=0):
    """What the `coexist` command prints with --json."""
    return json.loads(run("-mcoexist", *arguments, "--json", code=code).stdout)


def make_environment(folder):
    """A virtual environment that sees this one's packages, and whose pip only records its arguments."""
    run("-mvenv", "--without-pip", folder)
    [site] = folder.glob("lib/python3.*/site-packages")
    [ours] = Path(sys.prefix).glob("lib/python3.*/site-packages")
    (site / "ours.pth").write_text(f"{ours}\n")
    (site / "pip").mkdir()
    (site / "pip/__init__.py").touch()
    (site / "pip/__main__.py").write_text("import sys; print(*sys.argv[1:], file=open(sys.prefix + '/pip.log', 'w'))")
    return folder
