"""Every program, for `make test-differential`. test_programs.py runs the quick ones."""

from differential import harness
from differential.program import find_all


@harness.for_each(find_all())
def test_the_same_answer_or_a_word(launcher, program, tmp_path):
    launcher.check(program, tmp_path)
