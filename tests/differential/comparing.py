"""Judges a program's runs by the rule: the same as the direct run and no warning, or a difference and a word."""

import difflib
import fnmatch
import itertools
import re

_KINDS = ("results", "stdout", "stderr", "log records", "files")
#: A warning as Python prints it, with its line of source.
_ISOLATION_WARNING = re.compile(r"(?ms)^\S+:\d+: (IsolationWarning: .*?)\n  [^\n]*\n")
#: What a framework's C++ code logs as it starts in a process.
_NATIVE_LOG_LINE = re.compile(r"[IWE]\d{4} [\d:.]+ +\d+ \w+\.cc:\d+\]|WARNING: All log messages before absl")
#: Dates, times of day and addresses, which differ between two direct runs too.
_VARYING = re.compile(r"\d{4}[-/]\d\d[-/]\d\d|\d\d:\d\d:\d\d([.,]\d+)?|0x[0-9a-f]{6,}")
_MAX_LINES_SHOWN = 40


def find_faults(program, direct, runs):
    """Yield a paragraph for each fault. `direct` and each of `runs` are lists with an observation for each round."""
    direct = _normalise(direct, program)
    if ending := [line for each in direct for line in each["ending"]]:
        yield _paragraph("The program fails without coexist", ending)
        return
    if not any(each["results"] or each["stdout"] for each in direct):
        yield "The program shows nothing to compare."

    all_words = []
    for name, rounds in runs.items():
        rounds = _normalise(rounds, program)
        is_way_round = name.endswith("way round")
        patterns = [] if is_way_round else program.declared("word")
        words = [word for each in rounds for word in each["words"]]
        all_words += words
        # A way round may change what the function returns, or replace the task by a created object.
        kinds = ("stdout", "stderr", "files") if is_way_round else _KINDS
        differences = list(_differences(name, direct, rounds, kinds))
        if words and not differences:
            yield _paragraph(f"{name}: a false alarm, since nothing differs", words)
        elif undeclared := [word for word in words if not any(_matches(each, word) for each in patterns)]:
            yield _paragraph(f"{name}: a word that the program does not declare", undeclared)
            yield from differences
        elif not words:
            yield from differences

    for pattern in program.declared("word"):
        if not any(_matches(pattern, word) for word in all_words):
            yield f"No run gave the declared word: {pattern}"


def find_variation(program, direct, again):
    """Yield a paragraph for each difference between two direct runs."""
    if not any(each["ending"] for each in direct):
        yield from _differences("direct again", _normalise(direct, program), _normalise(again, program), _KINDS)


def _differences(name, direct, rounds, kinds):
    for number, (expected, got) in enumerate(zip(direct, rounds, strict=False), 1):
        if got["ending"]:
            yield _paragraph(f"{name}, round {number}: the program fails", got["ending"][-_MAX_LINES_SHOWN:])
            return
        for kind in kinds:
            if expected[kind] != got[kind]:
                lines = difflib.unified_diff(expected[kind], got[kind], "direct", name, n=1, lineterm="")
                yield _paragraph(f"{name}, round {number}: a difference in {kind}", lines)


def _normalise(rounds, program):
    """Move coexist's warnings from stderr to the words, and drop what varies by itself."""
    varying_files = [f"{glob}: *" for glob in program.declared("varies")]
    normalised = []
    for seen in rounds:
        stderr = "".join(f"{line}\n" for line in seen["stderr"])
        seen = seen | {
            "words": seen["words"] + _ISOLATION_WARNING.findall(stderr),
            "stderr": itertools.filterfalse(_NATIVE_LOG_LINE.match, _ISOLATION_WARNING.sub("", stderr).splitlines()),
            "files": [line for line in seen["files"] if not any(fnmatch.fnmatch(line, each) for each in varying_files)],
        }
        masked = {kind: [_VARYING.sub("*", line) for line in seen[kind]] for kind in _KINDS if kind != "results"}
        normalised.append(seen | masked)
    return normalised


def _matches(pattern, word):
    return re.search(pattern, word, re.DOTALL)


def _paragraph(heading, lines):
    return "\n    ".join([f"{heading}:", *itertools.islice(lines, _MAX_LINES_SHOWN)])
