"""`coexist run`: reserves, starts the command as a child on the same terminal, and watches it."""

import contextlib
import dataclasses
import functools
import itertools
import json
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from coexist import registry
from coexist.adapter import Grant
from coexist.base import linux
from coexist.base.text import printable
from coexist.broker import devices, requests, reservations, watchdog
from coexist.broker.capacity import usage
from coexist.broker.reservations import Reservation
from coexist.cli.signals import Signals
from coexist.config import Config, load_config
from coexist.config.options import Options
from coexist.config.units import MiB, format_size
from coexist.engine import assignments
from coexist.ledger import entries
from coexist.limits import cap_reports
from coexist.process.fork_servers import RUN_VARIABLE

STOPPED_FOR_MEMORY = 137


def supervise(command: list[str], given: Mapping[str, Any], as_json: bool) -> int:
    """Returns the exit code, or minus the signal."""
    settings, options = load_config(), Options.parse(given)
    name = " ".join([os.path.basename(command[0]), *command[1:2]])
    request = requests.make(name, options.framework or (), options, settings)
    # Growth, so that the peak says what was needed and not what was allowed.
    growth = dict.fromkeys(request.budgets, True) | dict(request.growth)
    request = dataclasses.replace(request, growth=growth, is_command=True, needs_slabs=False)
    plan, [reservation] = reservations.reserve([request], settings, "isolate", pid=os.getpid(), program=entries.COMMAND)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(reservation.release)
        for warning in plan.warnings:
            _say(warning)
        signals = cleanup.enter_context(contextlib.closing(Signals()))
        reasons: list[str] = []
        watched = watchdog.watch(reservation, settings, watchdog.Callbacks(reasons.append))
        cleanup.callback(watchdog.unwatch, watched)
        environment = {**os.environ, **request.env, **_variables(reservation, settings)}
        try:
            child = _start(
                command, environment | (cap_reports.variables(watched.inbox.address) if watched else {}), reservation
            )
        except OSError as error:
            _say(f"cannot run {command[0]}: {error.strerror}.")
            return 127 if isinstance(error, FileNotFoundError) else 126
        signals.catch()
        peak, was_killed = _wait(child, functools.partial(_used, reservation, settings), signals, reasons)
    if reasons and not was_killed:  # It was already on its way out, so its own exit code stands.
        if not as_json:
            _say(f"it had ended before it could be stopped, but {reasons[0].replace('`memory`', '--memory')}")
        reasons.clear()
    code = STOPPED_FOR_MEMORY if reasons else child.returncode
    budget = max(reservation.entry.budget.values(), default=None)
    if as_json:
        report = {"exit_code": code, "peak": peak, "budget": budget, "stopped": next(iter(reasons), None)}
        _report(json.dumps(report))
    else:
        for reason in reasons:
            _say(f"out of GPU memory. The command was stopped, because {reason.replace('`memory`', '--memory')}")
        _say(_describe_peak(peak, reservation))
    return code


def exit_as(code: int) -> NoReturn:
    """By the same signal, so that a shell's loop ends at Ctrl-C."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
    sys.exit(code if code >= 0 else 128 - code)


def _variables(reservation: Reservation, settings: Config) -> dict[str, str]:
    """Those that choose the GPUs, and make any Python in the command cap its frameworks."""
    assignment = assignments.assignment_of(reservation, settings)
    if assignment is None:
        return {}
    grants: dict[str, Grant | None] = dict.fromkeys(registry.adapters()) | assignment.grants
    orders = {
        "bootstrap": registry.bootstrap_statement(),
        "modules": [adapter.modules[0] for adapter in registry.adapters().values()],
        "grants": {name: grant and dataclasses.astuple(grant) for name, grant in grants.items()},
        "variables": assignment.variables
        or {name: os.environ[name] for name in ["CUDA_VISIBLE_DEVICES"] if name in os.environ},
    }
    path = [os.path.join(os.path.dirname(__file__), "site"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**assignment.variables, RUN_VARIABLE: json.dumps(orders), "PYTHONPATH": os.pathsep.join(path)}


def _start(command: list[str], environment: dict[str, str], reservation: Reservation) -> subprocess.Popen[bytes]:
    linux.adopt_orphans()  # So that what they use still counts as the command's.
    if (
        reservation.ledger_file is not None
    ):  # The reservation then outlasts a SIGKILL here for as long as the command does.
        os.set_inheritable(os.dup(reservation.ledger_file.file.fileno()), True)
    return subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=linux.die_with_parent)


def _wait(
    child: subprocess.Popen[bytes], measure: Callable[[], int | None], signals: Signals, reasons: list[str]
) -> tuple[int | None, bool]:
    """Wait until the command, and all that it has left on the GPU, has ended.

    Returns its peak on any one GPU, if that is known, and whether SIGKILL has ended any of its processes.
    """
    peak, was_blind, was_killed, ending = 0, False, False, set[int]()
    while True:
        has_ended, used = child.poll() is not None, measure()
        peak, was_blind = max(peak, used or 0), was_blind or used is None
        while (dead := linux.dead_child()) not in (None, child.pid):
            was_killed |= os.waitstatus_to_exitcode(os.waitpid(dead or 0, 0)[1]) == -signal.SIGKILL
        targets = linux.children() - {signals.witness.pid} if has_ended else {child.pid}
        if has_ended and not (targets and (used or reasons)):
            return peak or (None if was_blind else 0), was_killed or child.returncode == -signal.SIGKILL
        numbers = [signal.SIGKILL] if reasons else signals.take()
        if not has_ended:
            ending.update(numbers)
        elif -child.returncode in ending:  # A shell that dies of a signal does not pass it on.
            numbers, ending = [*numbers, -child.returncode], set()
        for target, number in itertools.product(targets, numbers):
            os.kill(target, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            time.sleep(watchdog.PERIOD_SECONDS) if has_ended else child.wait(watchdog.PERIOD_SECONDS)


def _used(reservation: Reservation, settings: Config) -> int | None:
    """None if NVML does not say."""
    if not reservation.placement.gpus:
        return None
    host = reservations.snapshot(devices.whole_machine()).seen_by(reservation.entry, settings)
    known = [gpu for gpu in host.inventory.gpus if gpu.is_attributed]
    if not any(gpu.uuid in reservation.entry.reserved for gpu in known):
        return None
    return max(usage(gpu, host.claims()).get(os.getpid(), 0) for gpu in known)


def _describe_peak(peak: int | None, reservation: Reservation) -> str:
    if not reservation.placement.gpus:
        return "it ran with no GPU."
    if peak is None:
        return "its peak use is unknown: NVML does not say which process holds what."
    if not peak:
        return "it was not seen to use the GPU."
    step = 64 * MiB
    return f"its peak use was {format_size(peak)}, context included. --memory {-(-peak // step) * 64}MiB covers that."


def _say(text: str) -> None:
    _report(f"coexist: {printable(text, 4096)}")


def _report(line: str) -> None:
    with contextlib.suppress(OSError):  # A closed pipe must not change the exit code.
        os.write(2, f"{line}\n".encode(errors="replace"))
