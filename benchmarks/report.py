"""The rows of a run as a table, as JSON and as a chart."""

import json
import os
import platform
import statistics
from pathlib import Path

from cases import Row

_NO_PEERS = ("coexist", "floor", "one process", "every core")


def write(rows: list[Row], folder: Path) -> str:
    folder.mkdir(parents=True, exist_ok=True)
    machine = {"cores": len(os.sched_getaffinity(0)), "python": platform.python_version(), "kind": platform.machine()}
    records = [row._asdict() | {"median": _median(row), "quartiles": _quartiles(row)} for row in rows]
    (folder / "results.json").write_text(json.dumps({"machine": machine, "rows": records}))
    lines = ["| Work | By | Median | Quartiles | Best peer over this |", "|---|---|---|---|---|"]
    for work, group in _groups(rows).items():
        for row in group:
            spread = " to ".join(_show(value, row.unit) for value in _quartiles(row)) if len(row.samples) > 1 else ""
            ratio = _ratio(row, group)
            cells = [work if row is group[0] else "", row.who, _show(_median(row), row.unit), spread]
            lines.append(f"| {' | '.join(cells)} | {f'{ratio:.3g}x' if ratio else ''} |")
    (folder / "results.md").write_text("\n".join(lines) + "\n")
    _chart(rows, folder / "results.svg")
    return "\n".join(lines)


def _chart(rows: list[Row], path: Path) -> None:
    import matplotlib

    matplotlib.rcParams["svg.fonttype"] = "none"
    from matplotlib.figure import Figure

    ratios = {
        f"{work}{row.who.removeprefix('coexist') and f' ({row.who.split()[1]})'}": ratio
        for work, group in _groups(rows).items()
        for row in group
        if (ratio := _ratio(row, group))
    }
    figure = Figure(figsize=(9, 1 + 0.32 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = ["#2a7f9e" if ratio >= 1 else "#c0504d" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.3g}x" for ratio in ratios.values()], padding=3)
    axes.set(xscale="log", xlim=(0.03, 50), xlabel="The best peer's cost over coexist's")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    figure.savefig(path, metadata={"Date": None})


def _groups(rows: list[Row]) -> dict[str, list[Row]]:
    return {work: [row for row in rows if row.work == work] for work in dict.fromkeys(row.work for row in rows)}


def _ratio(row: Row, group: list[Row]) -> float | None:
    """Return the best peer's cost over this row's. Where they took turns, that is the median of the rounds' ratios."""
    peers = [each for each in group if not each.who.startswith(_NO_PEERS)]
    if not (peers and row.who.startswith("coexist") and _median(row)):
        return None
    best = min(peers, key=_median)
    if row.is_in_turns and best.is_in_turns:
        return statistics.median(theirs / ours for theirs, ours in zip(best.samples, row.samples, strict=True))
    return _median(best) / _median(row)


def _median(row: Row) -> float:
    return float(statistics.median(row.samples))


def _quartiles(row: Row) -> list[float]:
    return statistics.quantiles(row.samples, method="inclusive")[::2] if len(row.samples) > 1 else row.samples * 2


def _show(value: float, unit: str) -> str:
    if unit != "s":
        return f"{value:,.{0 if value >= 100 else 2}f} {unit}"
    scale, name = (1, "s") if value >= 1 or not value else (1e3, "ms") if value >= 1e-3 else (1e6, "us")
    return f"{value * scale:.3g} {name}"
