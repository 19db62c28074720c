"""Runs docs/tutorial.md on the simulated GPU, and compares each step's output with the page."""

import re

import pytest

from testkit import support

END_OF_STEP = "-- end of step --"


def steps():
    """Return each step's code, with the output that the page shows for it."""
    page = "docs/tutorial.md"
    return list(zip(support.examples(page), support.examples(page, "text"), strict=True))


def matches(shown, printed):
    """Whether the output is what the page shows, where an ellipsis stands for any text."""
    pattern = ".*".join(re.escape(part) for part in shown.strip().split("..."))
    return re.fullmatch(pattern, printed.strip(), re.DOTALL) is not None


@pytest.mark.slow
def test_the_first_script_runs_out_of_memory(simgpu, tmp_path):
    simgpu(8192).needs("tensorflow", "torch")
    code, shown = steps()[0]

    done = support.python(support.write(tmp_path / "script.py", code), check=False)

    assert done.returncode == 1, done.stderr
    assert any(matches(shown, line) for line in done.stderr.splitlines()), done.stderr


def test_the_later_steps_print_what_the_page_shows(simgpu, script):
    simgpu(8192).needs("tensorflow", "torch")
    later = steps()[1:]

    output = script(f"print({END_OF_STEP!r})\n".join(code for code, _ in later))

    for (_, shown), printed in zip(later, output.split(END_OF_STEP), strict=True):
        assert matches(shown, printed), f"The page shows:\n{shown}\nThe step printed:\n{printed}"
