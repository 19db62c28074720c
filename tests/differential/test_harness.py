"""The harness sees each kind of fault. These programs differ on purpose, by asking whether they are in a worker."""

import collections
import copy
import itertools
import re
import textwrap
import types

import numpy as np
import pytest

from differential.describing import describe
from differential.program import Program
from testkit import support

TEMPLATE = """\
{declarations}
import logging
import os
import sys
import warnings

import numpy as np

import coexist

CALLER = os.getpid()
logging.basicConfig(handlers=[logging.StreamHandler(open(os.devnull, "w"))])


@coexist.task
def function(again):
    away = os.getpid() != CALLER
    {body}


def main():
    try:
        function(os.path.exists("ran"))
    except (KeyError, IndexError):
        pass
    open("ran", "w").close()
    {afterwards}


main()
"""
WARN = "away and coexist.adapter.warn_of_isolation('test', 'It is lost.')"


@pytest.fixture
def check(launcher, tmp_path):
    def run(body, afterwards="", declarations=""):
        source = TEMPLATE.format(body=body, afterwards=afterwards, declarations=textwrap.dedent(declarations))
        launcher.check(Program(support.write(tmp_path / "program.py", source)), tmp_path)

    return run


def test_a_program_that_is_the_same_passes(check):
    check("print('out'); print('err', file=sys.stderr); logging.error('log'); return {'a': np.arange(3), 'b': again}")


def test_each_kind_of_difference_is_reported(check):
    lines = [
        "print(away)",
        "away and warnings.warn(f'any other warning, {again}')",
        "away or logging.error('only here')",
        "np.save('saved.npy', away)",
        "raise (KeyError if away else IndexError)(1)",
    ]
    with pytest.raises(pytest.fail.Exception) as failure:
        check("; ".join(lines))
    runs = ["task, round 1", "worker, round 1", "worker, round 2"]
    kinds = ["results", "stdout", "stderr", "log records", "files"]
    assert re.findall(r"(?m)^(\S.*): a difference in (.*):", str(failure.value)) == list(itertools.product(runs, kinds))


@pytest.mark.parametrize(
    ("body", "fault"),
    [
        ("return away and again", "^worker, round 2: a difference in results"),
        ("assert not away", "task, round 1: the program fails"),
        ("assert away", "fails without coexist"),
        ("return os.getpid()", "not deterministic"),
        ("away or os._exit(1)", "'direct' died or hung"),
        (WARN, "task: a false alarm"),
        (f"{WARN}; return away", "a word that the program does not declare"),
    ],
    ids=["when warm", "error", "broken program", "random program", "death", "false alarm", "undeclared word"],
)
def test_a_fault_fails(check, body, fault):
    with pytest.raises(pytest.fail.Exception, match=f"(?s){fault}"):
        check(body)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (1, 1.0),
        ((1,), [1]),
        ([[]] * 2, [[], []]),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (np.ones(100), np.ones(100) + 1e-15),
        (np.ones(2, "f4"), np.ones(2, "f8")),
        (np.ones(2), np.ones(2).view(np.recarray)),
        (types.SimpleNamespace(hooks=[len]), types.SimpleNamespace(hooks=[])),
        (collections.deque([1]), collections.deque([2])),
        (KeyError(1), KeyError(2)),
    ],
)
def test_values_that_differ_are_described_differently(one, other):
    assert describe(one, "x") == describe(copy.deepcopy(one), "x")
    assert describe(one, "x") != describe(other, "x")


def test_a_silent_loss_fails_though_the_program_declares_a_word(check):
    with pytest.raises(pytest.fail.Exception, match=r"(?s)a difference in stdout.*No run gave the declared word"):
        check("os.nice(1)", afterwards="print(os.nice(0))", declarations="# word: It is lost")


def test_a_declared_word_is_a_false_alarm_if_nothing_differs(check):
    with pytest.raises(pytest.fail.Exception, match="a false alarm"):
        check(WARN, declarations="# word: It is lost")


def test_a_declared_word_passes_with_a_way_round_that_works(check):
    declarations = """
        # word: IsolationWarning: It is lost
        # way round: os.getpid() != CALLER -> False
    """
    check(f"{WARN}; print(away)", declarations=declarations)


def test_a_way_round_that_does_not_work_fails(check):
    declarations = """
        # word: IsolationWarning: It is lost
        # way round: away and -> False and
    """
    with pytest.raises(pytest.fail.Exception, match="task, the way round, round 1: a difference in stdout"):
        check(f"{WARN}; print(away)", declarations=declarations)
