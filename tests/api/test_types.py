"""What a type checker makes of the public API, and whether the examples in its docstrings are true."""

import dataclasses
import doctest
import inspect
from pathlib import Path

import numpy as np
import pytest

import coexist
from coexist.config.options import FRACTION, PARSERS, Options, TaskOptions
from testkit import support

FUNCTIONS = [name for name in coexist.__all__ if inspect.isfunction(getattr(coexist, name))]


def test_mypy_accepts_a_users_program_and_catches_its_mistakes():
    # Under --strict, a `type: ignore` that hides no error of its kind is itself an error.
    program = Path(__file__).with_name("typed_program.py")
    done = support.python("-m", "mypy", "--strict", "--follow-imports=silent", program, cwd=support.ROOT)
    assert done.stdout.startswith("Success")


def test_each_option_has_a_type_a_parser_and_a_field():
    only_for_workers = set(inspect.signature(coexist.Worker).parameters) & set(PARSERS)
    assert set(TaskOptions.__annotations__) | only_for_workers == set(PARSERS)
    assert {field.name for field in dataclasses.fields(Options)} - {"is_warm"} == set(PARSERS) - {FRACTION}


@pytest.mark.parametrize("name", [*FUNCTIONS, "Worker", "Pool", "Channel"])
def test_each_public_docstring_has_an_example_that_runs(name):
    found = doctest.DocTestFinder().find(
        getattr(coexist, name), name, module=False, globs={"coexist": coexist, "np": np}
    )
    assert any(test.examples for test in found if test.name == name)
    runner = doctest.DocTestRunner()
    for test in found:
        assert runner.run(test).failed == 0
