"""The command line: checks the input and the machine, and divides the time between the parts."""

import argparse
import importlib.util
import math
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from gpu_check import ROOT, CannotRun, parts
from gpu_check.machine import FRAMEWORKS
from gpu_check.report import Check, Report
from gpu_check.runner import Runner
from gpu_check.workspace import Workspace

_LEAST_FREE_MIB = 6144


def main() -> int:
    options = _parse_arguments()
    if options.list:
        for part in parts.PARTS:
            print(f"{part.name:10} {part.summary} (up to {part.seconds:g} s a check)")
        return 0
    deadline = time.monotonic() + options.time_limit
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            signal.signal(number, lambda number, _: sys.exit(128 + number))  # So that the clean-up below runs.
    try:
        _require_packages()
        with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as folder:
            return _run(options, Workspace(Path(folder), options.wheels), deadline)
    except CannotRun as error:
        print(f"gpu-check: {error}", file=sys.stderr)
        return 2


def _run(options: argparse.Namespace, workspace: Workspace, deadline: float) -> int:
    runner = Runner(workspace, _open_log(options.out))
    machine = runner.describe_machine() | {"ignored_variables": workspace.dropped}
    _require_gpu(machine)
    names, broken_files = runner.collect()
    tests = parts.arrange(names)
    checks = [
        Check(name, part.name, options.check_limit or part.seconds)
        for part in parts.PARTS
        if part.name in options.parts or not options.parts
        for name in tests[part.name]
    ]
    if not checks and not broken_files:
        raise CannotRun(f"No test is in {' or '.join(options.parts)}. Correct the patterns in gpu_check/parts.py.")
    last = [check for check in checks if check.part == parts.MAIN]
    set_aside = sum(check.limit for check in last)
    if set_aside > options.time_limit:
        raise CannotRun(
            f"The part '{parts.MAIN}' may need {set_aside:g} seconds, and --time-limit is {options.time_limit:g}. "
            "Raise that, lower --check-limit, or name other parts."
        )
    failures = [Check(part="import", limit=0, **result) for result in broken_files]
    report = Report(options.out / "report.json", machine, failures + checks)
    try:
        runner.run([check for check in checks if check not in last], deadline - set_aside, report.update)
        runner.run(last, deadline, report.update)
    finally:
        report.finish()
    return report.exit_code


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python3 gpu_check/run.py",
        description="Check coexist on this machine's GPU, with this interpreter's frameworks. It needs no network.",
        epilog="The exit code is 1 if a check failed, 2 if none could run, and 3 if some were not reached.",
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="run only these parts")
    add("--list", action="store_true", help="list the parts, and run nothing")
    add("--out", type=Path, default=ROOT / "build/gpu-check", metavar="FOLDER", help="for report.json and log.txt")
    add("--wheels", type=Path, default=ROOT / "build/wheels", metavar="FOLDER", help="what fetch.py downloaded")
    add("--time-limit", type=_seconds, default=560, metavar="SECONDS", help="for the whole run (default: 560)")
    add("--check-limit", type=_seconds, metavar="SECONDS", help="for each check (default: its part's)")
    options = parser.parse_intermixed_args()
    known = [part.name for part in parts.PARTS]
    if unknown := [name for name in options.parts if name not in known]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from: {', '.join(known)}.")
    return options


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"give a number of seconds above 0, not {text!r}.")


def _open_log(folder: Path) -> Path:
    """Make the output folder, with an empty log and no report from an earlier run."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "report.json").unlink(missing_ok=True)
        (folder / "log.txt").write_text("")
    except OSError as error:
        raise CannotRun(f"Cannot write to {folder}: {error.strerror}. Name another folder with --out.") from None
    return folder / "log.txt"


def _require_packages() -> None:
    missing = [name for name in ("numpy", "ml_dtypes") if not importlib.util.find_spec(name)]
    if not any(map(importlib.util.find_spec, FRAMEWORKS)):
        missing.append(f"any of {', '.join(FRAMEWORKS)}")
    if missing:
        raise CannotRun(
            f"{sys.executable} does not have {' or '.join(missing)}. "
            "Install that, or run this with the interpreter that has the frameworks."
        )


def _require_gpu(machine: dict[str, Any]) -> None:
    if not machine["gpus"]:
        raise CannotRun(f"{' '.join(machine['notes'])} Run this where nvidia-smi lists a GPU, and leave it visible.")
    if (free := max(gpu["free"] for gpu in machine["gpus"]) >> 20) < _LEAST_FREE_MIB:
        raise CannotRun(
            f"The checks need {_LEAST_FREE_MIB:,} MiB free on one GPU, and the emptiest has {free:,} MiB. "
            "Stop what is using it, or use a larger one."
        )
