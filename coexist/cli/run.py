"""`coexist run`: reserves GPU memory, starts the command as a child on the same terminal, and reports its peak use.

    coexist run                        has the reservation, the watchdog and the monitor
      ├─ the signal detector           see signals.py
      └─ the command
           └─ any Python process       COEXIST_RUN ─> site/sitecustomize.py ─> inside.py, which sets the caps

Any other process in the command is limited only by the watchdog.
"""

import contextlib
import dataclasses
import json
import math
import os
import resource
import signal
import subprocess
import sys
from typing import Any, NoReturn

from coexist import registry
from coexist.adapter import Grant
from coexist.base import linux
from coexist.base.log import logger
from coexist.broker import requests, reservations, watchdog
from coexist.broker.requests import Request
from coexist.broker.reservations import Reservation
from coexist.cli import views
from coexist.cli.monitor import Monitor
from coexist.cli.signals import SignalFilter
from coexist.config import Config, load_config
from coexist.config.options import Options
from coexist.config.units import MiB, format_size
from coexist.engine import assignments
from coexist.ledger import entries
from coexist.limits import cap_reports
from coexist.process.fork_servers import RUN_VARIABLE

# Exit codes, as shells and Docker use them.
EXIT_NOT_STARTED = 125
EXIT_CANNOT_RUN = 126
EXIT_NOT_FOUND = 127
EXIT_OUT_OF_MEMORY = 137

_SITE_FOLDER = os.path.join(os.path.dirname(__file__), "site")
# The suggested value of --memory is a multiple of this.
_SUGGESTION_STEP = 64 * MiB


def supervise(command: list[str], flags: dict[str, Any], *, as_json: bool) -> int:
    """Run the command with these options, and report on it. Return its exit code, or minus the signal that ended it."""
    config = load_config()
    request = _make_request(command, Options.parse(flags), config)
    plan, [reservation] = reservations.reserve([request], config, "isolate", pid=os.getpid(), program=entries.COMMAND)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(reservation.release)
        for warning in plan.warnings:
            _print_message(warning)
        signals = cleanup.enter_context(contextlib.closing(SignalFilter()))
        monitor = Monitor(reservation, config, signals)
        watched = watchdog.watch(reservation, config, watchdog.Callbacks(monitor.stop))
        cleanup.callback(watchdog.unwatch, watched)

        environment = {**os.environ, **request.env, **_limit_variables(reservation, config)}
        if watched:
            environment |= cap_reports.variables(watched.inbox.address)
        try:
            child = _start(command, environment, reservation)
        except OSError as error:
            _print_message(f"cannot run {command[0]}: {error.strerror}.")
            return EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else EXIT_CANNOT_RUN
        signals.install_handlers()
        logger.debug("Started %s as process %d.", request.name, child.pid)
        monitor.wait(child)

    # A command that was already on its way out keeps its own exit code.
    stopped = monitor.stop_reason if monitor.was_killed else None
    exit_code = EXIT_OUT_OF_MEMORY if stopped else child.returncode
    if as_json:
        budget = max(reservation.entry.budget.values(), default=None)
        _print_line(json.dumps({"exit_code": exit_code, "peak": monitor.peak, "budget": budget, "stopped": stopped}))
    else:
        _print_summary(monitor, reservation, exit_code, was_capped=bool(watched and watched.inbox.read()))
    return exit_code


def exit_as(code: int) -> NoReturn:
    """Exit with this code or, if it is negative, die of that signal, so that a shell's loop ends at Ctrl-C."""
    if code >= 0:
        sys.exit(code)
    number = -code
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # SIGKILL's action cannot be set.
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    sys.exit(128 + number)


def _make_request(command: list[str], options: Options, config: Config) -> Request:
    name = options.name or " ".join([os.path.basename(command[0]), *command[1:2]])
    request = requests.make(name, options.framework or (), options, config)
    # Pools grow as needed unless the config says otherwise, so that the peak is what was needed, not what was allowed.
    growth = dict.fromkeys(request.budgets, True) | dict(request.growth)
    return dataclasses.replace(request, growth=growth, is_command=True, needs_slabs=False)


def _limit_variables(reservation: Reservation, config: Config) -> dict[str, str]:
    """Return the variables that choose the GPUs, and that make any Python in the command cap its frameworks."""
    assignment = assignments.assignment_of(reservation, config)
    if assignment is None:
        return {}
    grants: dict[str, Grant | None] = dict.fromkeys(registry.adapters()) | assignment.grants
    gpu_variables = assignment.variables
    if not gpu_variables and "CUDA_VISIBLE_DEVICES" in os.environ:
        gpu_variables = {"CUDA_VISIBLE_DEVICES": os.environ["CUDA_VISIBLE_DEVICES"]}
    # The script may read this with another release of coexist, so its keys and shapes must not change.
    instructions = {
        "bootstrap": registry.bootstrap_statement(),
        "modules": [adapter.modules[0] for adapter in registry.adapters().values()],
        "grants": {framework: _dump_grant(grant) for framework, grant in grants.items()},
        "variables": gpu_variables,
    }
    python_path = _SITE_FOLDER
    if inherited := os.environ.get("PYTHONPATH"):
        python_path += os.pathsep + inherited
    return {**assignment.variables, RUN_VARIABLE: json.dumps(instructions), "PYTHONPATH": python_path}


def _dump_grant(grant: Grant | None) -> list[Any] | None:
    """Return the JSON of a grant, which `inside._load_grant` reads. None keeps a framework off the GPU."""
    if grant is None:
        return None
    return [grant.totals, grant.caps, grant.growth, grant.is_budget]


def _start(command: list[str], environment: dict[str, str], reservation: Reservation) -> subprocess.Popen[bytes]:
    """Start the command, as a child that dies with this process."""
    linux.adopt_orphans()  # So that what they use still counts as the command's.
    if reservation.ledger_file is not None:
        # The command inherits the entry's lock. After a SIGKILL here, the reservation then lasts as long as it does.
        inherited = os.dup(reservation.ledger_file.file.fileno())
        os.set_inheritable(inherited, True)
    return subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=linux.die_with_parent)


def _print_summary(monitor: Monitor, reservation: Reservation, exit_code: int, *, was_capped: bool) -> None:
    """Print any reason that the watchdog gave, the peak use, and what that says about --memory."""
    if monitor.stop_reason:
        reason = monitor.stop_reason.replace("`memory`", "--memory").replace("`device`", "--device")
        if monitor.was_killed:
            _print_message(f"out of GPU memory. The command was stopped, because {reason}")
        else:
            _print_message(f"it had ended before it could be stopped, but {reason}")
    if not reservation.placement.gpus:
        _print_message("it ran with no GPU.")
    elif monitor.peak is None:
        _print_message("its peak use is unknown: NVML does not say which process holds what.")
    elif not monitor.peak:
        _print_message(
            f"no sample found it on the GPU. Use that lasts less than {watchdog.PERIOD_SECONDS:g} s can be missed."
        )
    else:
        advice = _advise(monitor.peak, has_failed=bool(exit_code), was_capped=was_capped)
        _print_message(f"its peak use was {format_size(monitor.peak)}, context included. {advice}")


def _advise(peak: int, *, has_failed: bool, was_capped: bool) -> str:
    """Say what budget covers the peak. An allocation that was refused is in no peak, so a failure shows nothing."""
    if has_failed:
        return "It failed, so it may need more. If it ran out of GPU memory, give it more with --memory."
    enough = math.ceil(peak / _SUGGESTION_STEP) * _SUGGESTION_STEP
    proviso = ", unless it ran out of memory and carried on" if was_capped else ""
    return f"--memory {enough // MiB}MiB covers that{proviso}."


def _print_message(text: str) -> None:
    _print_line(f"coexist: {views.printable_line(text)}")


def _print_line(line: str) -> None:
    """Write a line to stderr, unbuffered. A closed pipe must not change the exit code."""
    with contextlib.suppress(OSError):  # The log would go to the same stderr.
        os.write(2, f"{line}\n".encode(errors="replace"))
