"""Formats each subcommand's report for a person.

A report may quote other users' text. So every string is made printable, and is given to rich as `Text`, which is
never taken for markup.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from coexist.base.text import format_table, printable
from coexist.config.units import format_size

_LONGEST_LINE = 4096
_WIDEST_BAR = 100
_HOLDER_COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "red")
_USED = "█"
_RESERVED = "▒"
_FREE = "·"
_ANSWERS = {True: "yes", False: "no", None: "unknown"}


class _Segment(NamedTuple):
    """A part of a GPU's bar."""

    size: int
    symbol: str
    style: str


def printable_line(text: str) -> str:
    """Return the text without control characters, and cut only if it is longer than any path."""
    return printable(text, _LONGEST_LINE)


def status(report: dict[str, Any], width: int) -> Group:
    """Format the report of `status`, for a terminal of this width."""
    parts: list[RenderableType] = []
    for gpu in report["gpus"]:
        sizes = f"{format_size(gpu['total'] - gpu['free'])} used and {format_size(gpu['available'])} available"
        title = f"GPU {gpu['index']}  {gpu['name']}  {sizes}, of {format_size(gpu['total'])}"
        parts += [_text(title, "bold"), _bar(gpu, min(width, _WIDEST_BAR))]
        if gpu["holders"]:
            parts.append(_holder_table(gpu["holders"]))
        parts.append(Text())
    if report["queue"]:
        parts += [Text("Waiting", "bold"), _queue_table(report["queue"]), Text()]
    if report["gpus"]:
        parts.append(Text(f"{_USED} used  {_RESERVED} reserved  {_FREE} free", "dim"))
    parts += [_text(note) for note in report["notes"]]
    return Group(*parts)


def doctor(report: dict[str, Any]) -> Group:
    """Format the report of `doctor`."""
    driver = report["driver"]
    heading = f"Driver {driver['version']}, for CUDA {driver['cuda']}" if driver else "No driver"
    parts: list[RenderableType] = [_text(heading)]
    for gpu in report["gpus"]:
        size = format_size(gpu["total"])
        parts.append(_text(f"GPU {gpu['index']}  {gpu['name']}  {size}, compute mode {gpu['compute_mode']}"))
    if report["driver_cap"]["works"]:
        tested = "the driver cap and sleep" if report["sleep"]["works"] else "the driver cap"
        parts.append(Text(f"The shim has passed its self-test for {tested}."))
    if report["frameworks"]:
        parts += [Text(), _framework_table(report["frameworks"])]
    parts.append(Text())
    parts += [_text(note) for note in report["notes"]]
    for problem in report["problems"]:
        parts.append(Text("Problem: ", "bold red") + _text(problem["problem"], "not bold default"))
        parts.append(Text("Fix: ", "bold") + _text(problem["fix"], "not bold"))
        parts.append(Text())
    if not report["problems"]:
        parts.append(Text("No problems found.", "green"))
    return Group(*parts)


def config(report: list[dict[str, Any]]) -> str:
    """Format the report of `config show`."""
    rows = [["key", "value", "from"]]
    for entry in report:
        cells = [entry["key"], json.dumps(entry["value"], ensure_ascii=False), entry["source"]]
        rows.append([printable_line(cell) for cell in cells])
    return format_table(rows)


def environment(report: dict[str, Any]) -> str:
    """Format the report of `env add`."""
    outcomes = {True: "reaches the GPU", False: "finds no GPU on this host", None: "has not been tried on a GPU"}
    name = f"{report['name']} {report['version']}" if report["version"] else report["name"]
    lines = [f"{name} now runs from {report['python']}, and {outcomes[report['reaches_gpu']]}."]
    if report["overruled_by"]:
        lines.append(f"But here another setting wins: {report['overruled_by']}. Remove that one.")
    return "\n".join(printable_line(line) for line in lines)


def _holder_table(holders: list[dict[str, Any]]) -> Table:
    rows = []
    for holder, colour in zip(holders, itertools.cycle(_HOLDER_COLOURS)):
        swatch = Text(_USED, colour)
        budget = format_size(holder["budget"]) if holder["budget"] else "none"
        used = "unknown" if holder["used"] is None else format_size(holder["used"])
        rows.append([swatch, holder["user"], _program(holder), holder["framework"], budget, used, holder["guard"]])
    columns = ["", "user", "program", "framework", "budget", "used", "held by"]
    if any(holder["sleep"] for holder in holders):
        columns.append("sleep")
        rows = [[*row, _sleep_state(holder["sleep"])] for row, holder in zip(rows, holders, strict=True)]
    return _table(columns, rows)


def _sleep_state(sleep: dict[str, Any] | None) -> str:
    if sleep is None:
        return ""
    return f"{sleep['state']}, {format_size(sleep['on_host'])} on the host" if sleep["on_host"] else str(sleep["state"])


def _queue_table(queue: list[dict[str, Any]]) -> Table:
    rows = []
    for position, request in enumerate(queue, start=1):
        wants = ", ".join(f"{format_size(want['bytes'])} of GPU {want['gpu']}" for want in request["wants"])
        wants += ", to wake" if request["waking"] else ""
        rows.append([str(position), request["user"], _program(request), wants, f"{request['seconds']} s"])
    return _table(["", "user", "program", "wants", "for"], rows)


def _framework_table(trials: list[dict[str, Any]]) -> Table:
    rows = [
        [
            trial["name"],
            trial["version"] or "?",
            trial["cuda"] or "none",
            _ANSWERS[trial["reaches_gpu"]],
            _ANSWERS[trial["runs_kernel"]],
            trial["python"],
        ]
        for trial in trials
    ]
    return _table(["framework", "version", "CUDA build", "reaches the GPU", "runs a kernel", "python"], rows)


def _program(process: dict[str, Any]) -> str:
    """Return a label such as "train.py: evaluate (1234)" for a holder or a queued request."""
    label: str = process["program"] or "unknown"
    if process["name"]:
        label = f"{process['program']}: {process['name']}"
    return f"{label} ({process['pid']})" if process["pid"] else label


def _bar(gpu: dict[str, Any], width: int) -> Text:
    """Draw the GPU's memory as a bar. Each segment ends at its running total, so rounding errors do not add up."""
    bar = Text()
    filled = 0
    for segment in _segments(gpu):
        filled = min(filled + segment.size, gpu["total"])
        end = filled * width // max(gpu["total"], 1)
        bar.append(segment.symbol * (end - len(bar)), segment.style)
    return bar


def _segments(gpu: dict[str, Any]) -> Iterator[_Segment]:
    """Yield what each holder uses and has reserved besides, then use that no holder accounts for, then the rest."""
    accounted = 0
    for holder, colour in zip(gpu["holders"], itertools.cycle(_HOLDER_COLOURS)):
        used = holder["used"] or 0
        accounted += holder["reserved"] if holder["used"] is None else used
        yield _Segment(used, _USED, colour)
        yield _Segment(max(0, holder["reserved"] - used), _RESERVED, colour)
    yield _Segment(max(0, gpu["total"] - gpu["free"] - accounted), _USED, "dim")
    yield _Segment(gpu["total"], _FREE, "dim")


def _table(columns: Sequence[str], rows: Sequence[Sequence[str | Text]]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for column in columns:
        table.add_column(column, overflow="fold", justify="right" if column in ("budget", "used") else "left")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else _text(cell) for cell in row))
    return table


def _text(text: str, style: str = "") -> Text:
    return Text(printable_line(text), style)
