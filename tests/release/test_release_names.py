"""The release's public names, options and command-line flags."""

import json
import re
import sys

import pytest
from release import pins

import coexist

OPTIONS = {
    "framework": "json",
    "memory": "1GiB",
    "per_process_gpu_memory_fraction": 0.5,
    "allow_growth": True,
    "device": "cpu",
    "python": sys.executable,
    "env": {"NAME": "value"},
    "setup": int,
    "timeout": 60,
    "engine": "local",
}
COMMANDS = ["", "run", "status", "doctor", "config", "config init", "config show", "env", "env add"]


def test_names_signatures_and_returned_objects():
    pins.check("names", json.loads(pins.run(pins.HERE / "list_names.py").stdout))


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("value_given", [True, False], ids=["value", "None"])
def test_task_takes_each_option(name, value_given):
    option = {name: OPTIONS[name] if value_given else None}
    assert coexist.task(abs, **option).__wrapped__ is abs
    assert coexist.task(**option)(abs).__wrapped__ is abs


@pytest.mark.parametrize("name", OPTIONS)
def test_worker_takes_each_option(name):
    coexist.Worker(**{name: OPTIONS[name]}).shutdown()


def test_each_commands_flags():
    source = """if True:
        import contextlib, runpy, sys
        for command in sys.argv[1:]:
            sys.argv = ["coexist", *command.split(), "--help"]
            with contextlib.suppress(SystemExit):
                runpy.run_module("coexist", run_name="__main__")
            print(end="\\0")
    """
    pages = pins.run("-c", source, *COMMANDS).stdout.split("\0")[:-1]
    found = {}
    for command, page in zip(COMMANDS, pages, strict=True):
        for flag, value in re.findall(r"^  (--[\w-]+)( \S)?", page, re.MULTILINE):
            found[" ".join(["coexist", *command.split(), flag])] = "takes a value" if value else "switch"
    pins.check("flags", found)
