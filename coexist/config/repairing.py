"""Mends what pasting and habit leave in TOML text. Comments and correctly written strings stay as they are."""

import re

#: A zero-width space, a byte-order mark, and the end-of-file mark of DOS.
INVISIBLE = "\u200b\ufeff\x1a"

_NO_BREAK_SPACES = "\u00a0\u202f"
# Each quotation mark of TOML's, with the curly ones that a web page or a word processor puts in its place.
_DOUBLE = '"\u201c\u201d'
_SINGLE = "'\u2018\u2019"
_TO_ASCII = str.maketrans(_NO_BREAK_SPACES + _DOUBLE + _SINGLE, "  " + 3 * '"' + 3 * "'")

_BOOLEAN_VALUE = re.compile(r"=[ \t]*(true|false)\b", re.IGNORECASE)
_ESCAPE = re.compile(r"\\.")
# What may follow a string. It tells a closing quotation mark from an apostrophe.
_END = rf"(?=[ \t{_NO_BREAK_SPACES}{INVISIBLE}]*(?:[,}}\]=.\#\r\n]|\Z))"
_PART = re.compile(
    rf"""
      (?P<intact> \#.*
        | (?> "{{3}} (?:\\[ -~\r\n]|[^\\])*? "{{3,5}} | '{{3}} [\s\S]*? '{{3,5}}
            | " (?:\\[ -~]|[^"\\\n])* " | ' [^'\n]* ' ) {_END} )
    | (?P<long> [{_DOUBLE}]{{3}} [\s\S]*? (?:[{_DOUBLE}]{{3}} {_END} | \Z)
              | [{_SINGLE}]{{3}} [\s\S]*? (?:[{_SINGLE}]{{3}} {_END} | \Z) )
    | (?P<short> [{_DOUBLE}] (?:\\.|[^\\\n])*? [{_DOUBLE}] {_END} | [{_SINGLE}] .*? [{_SINGLE}] {_END} )
    | (?P<between> [^\#{_DOUBLE}{_SINGLE}]+ )
    | (?P<unclosed> .+ )
    """,
    re.VERBOSE,
)


def repair(text: str) -> str:
    """Return the text with ASCII for pasted quotation marks and spaces, and with `True` and `False` in lower case.

    `INVISIBLE` characters may be dropped. Every other is replaced by exactly one, which editing.py relies on.
    """
    text = text.replace("\x1a", "")  # TOML allows that one nowhere.
    repaired = _PART.sub(_repair_part, text)
    if _is_valid(repaired):
        return repaired
    # Straight and curly marks may be so mixed that strings cannot be told apart. Format 1 accepts such a file.
    by_line = "\n".join(line if _is_valid(line + "\n") else _repair_all(line) for line in text.split("\n"))
    return next(filter(_is_valid, [by_line, _repair_all(text)]), repaired)


def without_invisible(text: str) -> str:
    """Return the text less its `INVISIBLE` characters."""
    return text.translate(dict.fromkeys(map(ord, INVISIBLE)))


def _is_valid(text: str) -> bool:
    import tomllib

    try:
        tomllib.loads(text)
    except ValueError:
        return False
    return True


def _repair_all(text: str) -> str:
    return _BOOLEAN_VALUE.sub(lambda value: value[0].lower(), without_invisible(text).translate(_TO_ASCII))


def _repair_part(match: re.Match[str]) -> str:
    if match.lastgroup in ("intact", "unclosed"):
        return match[0]
    if match.lastgroup == "between":
        return _repair_all(match[0])
    text = without_invisible(match[0])
    marks = 3 if match.lastgroup == "long" else 1
    if len(text) < 2 * marks:
        return text
    content = text[marks:-marks]
    if text[0] in _DOUBLE:
        content = _ESCAPE.sub(lambda escape: escape[0].translate(_TO_ASCII), content)
    return text[:marks].translate(_TO_ASCII) + content + text[-marks:].translate(_TO_ASCII)
