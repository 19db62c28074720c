"""Reports as a person reads them. Every string goes in as `Text`, so none is ever taken for markup."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from coexist.base.text import format_table, printable
from coexist.config.units import format_size

_COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "red")
_USED, _UNSPENT, _FREE = "█▒·"


def status(report: dict[str, Any], width: int) -> Group:
    parts: list[RenderableType] = []
    for gpu in report["gpus"]:
        sizes = f"{format_size(gpu['total'] - gpu['free'])} used and {format_size(gpu['available'])} to be had"
        title = f"GPU {gpu['index']}  {gpu['name']}  {sizes}, of {format_size(gpu['total'])}"
        parts += [_text(title, "bold"), _bar(gpu, min(width, 100))]
        if gpu["holders"]:
            columns = ("", "user", "program", "framework", "budget", "used", "held by")
            parts.append(_table(columns, list(map(_holder_row, gpu["holders"], itertools.cycle(_COLOURS)))))
        parts.append(Text())
    if report["queue"]:
        rows = [
            (
                str(place),
                each["user"],
                _program(each),
                ", ".join(f"{format_size(want['bytes'])} of GPU {want['gpu']}" for want in each["wants"]),
                f"{each['seconds']} s",
            )
            for place, each in enumerate(report["queue"], 1)
        ]
        parts += [Text("Waiting", "bold"), _table(("", "user", "program", "wants", "for"), rows), Text()]
    parts += [Text(f"{_USED} used  {_UNSPENT} reserved  {_FREE} free", "dim")] if report["gpus"] else []
    return Group(*parts, *map(_text, report["notes"]))


def doctor(report: dict[str, Any]) -> Group:
    driver = report["driver"]
    parts: list[RenderableType] = [
        _text(f"Driver {driver['version']}, for CUDA {driver['cuda']}" if driver else "No driver")
    ]
    parts += [
        _text(f"GPU {gpu['index']}  {gpu['name']}  {format_size(gpu['total'])}, compute mode {gpu['compute_mode']}")
        for gpu in report["gpus"]
    ]
    answers = {True: "yes", False: "no", None: "unknown"}
    columns = ("framework", "version", "CUDA build", "reaches the GPU", "runs a kernel", "python")
    rows = [
        (
            each["name"],
            each["version"] or "?",
            each["cuda"] or "none",
            answers[each["reaches_gpu"]],
            answers[each["runs_kernel"]],
            each["python"],
        )
        for each in report["frameworks"]
    ]
    parts += [Text(), _table(columns, rows)] if rows else []
    parts += [Text(), *map(_text, report["notes"])]
    for each in report["problems"]:
        parts += [Text("Problem: ", "bold red") + _text(each["problem"], "not bold default")]
        parts += [Text("Fix: ", "bold") + _text(each["fix"], "not bold"), Text()]
    return Group(*parts, *([] if report["problems"] else [Text("No problems found.", "green")]))


def config(values: list[dict[str, Any]]) -> str:
    rows = [(each["key"], json.dumps(each["value"], ensure_ascii=False), each["source"]) for each in values]
    return format_table([("key", "value", "from"), *([printable(cell, 4096) for cell in row] for row in rows)])


def _holder_row(holder: dict[str, Any], colour: str) -> Sequence[str | Text]:
    budget = format_size(holder["budget"]) if holder["budget"] else "none"
    used = "unknown" if holder["used"] is None else format_size(holder["used"])
    return Text(_USED, colour), holder["user"], _program(holder), holder["framework"], budget, used, holder["guard"]


def _program(row: dict[str, Any]) -> str:
    name = f"{row['program']}: {row['name']}" if row["name"] else row["program"] or "unknown"
    return f"{name} ({row['pid']})" if row["pid"] else str(name)


def _bar(gpu: dict[str, Any], width: int) -> Text:
    bar, filled = Text(), 0
    for size, mark, colour in _stretches(gpu):
        filled = min(filled + size, gpu["total"])
        bar.append(mark * (filled * width // max(gpu["total"], 1) - len(bar)), colour)
    return bar


def _stretches(gpu: dict[str, Any]) -> Iterator[tuple[int, str, str]]:
    accounted = 0
    for holder, colour in zip(gpu["holders"], itertools.cycle(_COLOURS)):
        used = holder["used"] or 0
        accounted += holder["reserved"] if holder["used"] is None else used
        yield from [(used, _USED, colour), (max(0, holder["reserved"] - used), _UNSPENT, colour)]
    yield from [(max(0, gpu["total"] - gpu["free"] - accounted), _USED, "dim"), (gpu["total"], _FREE, "dim")]


def _table(columns: Sequence[str], rows: Sequence[Sequence[str | Text]]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for column in columns:
        table.add_column(column, overflow="fold", justify="right" if column in ("budget", "used") else "left")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else _text(cell) for cell in row))
    return table


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text, 4096), style)
