"""Plain text for people: tables, and other programs' text made safe to print."""

from collections.abc import Sequence


def printable(text: str, longest: int = 200) -> str:
    """Return the text with "?" for each control character, cut to `longest` characters."""
    shown = "".join(letter if letter.isprintable() else "?" for letter in text[:longest])
    return shown if len(text) <= longest else f"{shown[:-3]}..."


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Lay the rows out in left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
