"""`coexist run`: reserves GPU memory, starts the command as a child on the same terminal, and reports its peak use.

    coexist run                        has the reservation, the watchdog and the monitor
      ├─ the signal detector           see signals.py
      └─ the command                   behind the shim, as are its descendants
           └─ any Python process       COEXIST_RUN ─> site/sitecustomize.py ─> inside.py, which sets the caps

With no driver cap, any other process in the command is limited only by the watchdog.
"""

import contextlib
import dataclasses
import json
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from coexist import registry
from coexist.adapter import Grant
from coexist.base import linux
from coexist.base.log import logger
from coexist.broker import job_peaks, peaks, requests, reservations, watchdog
from coexist.broker.requests import Request
from coexist.broker.reservations import Reservation
from coexist.cli import summary
from coexist.cli.monitor import Monitor
from coexist.cli.signals import SignalFilter
from coexist.config import Config, load_config
from coexist.config.options import Options
from coexist.config.units import Auto
from coexist.engine import assignments, learning
from coexist.engine.calls import Usage
from coexist.ledger import entries
from coexist.limits import cap_reports
from coexist.limits.cap_reports import PoolUse
from coexist.process.fork_servers import RUN_VARIABLE
from coexist.shim import counters, variables

# Exit codes, as shells and Docker use them.
EXIT_NOT_STARTED = 125
EXIT_CANNOT_RUN = 126
EXIT_NOT_FOUND = 127
EXIT_OUT_OF_MEMORY = 137

_SITE_FOLDER = os.path.join(os.path.dirname(__file__), "site")


def supervise(command: list[str], flags: dict[str, Any], *, as_json: bool) -> int:
    """Run the command with these options, and report on it. Return its exit code, or minus the signal that ended it."""
    config = load_config()
    options = Options.parse(flags)
    request = _make_request(command, learning.with_key(options, learning.key_of_command(command, options)), config)
    plan, [reservation] = reservations.reserve([request], config, "isolate", pid=os.getpid(), program=entries.COMMAND)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(reservation.release)
        for warning in plan.warnings:
            summary.print_message(warning)
        signals = cleanup.enter_context(contextlib.closing(SignalFilter()))
        monitor = Monitor(reservation, config, signals)
        watched = watchdog.watch(reservation, config, watchdog.Callbacks(monitor.stop))
        cleanup.callback(watchdog.unwatch, watched)

        environment = {**os.environ, **request.env, **_limit_variables(reservation, config)}
        environment |= _shim_variables(reservation, environment)
        if watched:
            environment |= cap_reports.variables(watched.inbox.address)
        try:
            child = _start(command, environment, reservation)
        except OSError as error:
            summary.print_message(f"cannot run {command[0]}: {error.strerror}.")
            return EXIT_NOT_FOUND if isinstance(error, FileNotFoundError) else EXIT_CANNOT_RUN
        signals.install_handlers()
        logger.debug("Started %s as process %d.", request.name, child.pid)
        monitor.wait(child)
        if watched:
            watched.inbox.read()  # The last reports.

    # A command that was already on its way out keeps its own exit code.
    exit_code = EXIT_OUT_OF_MEMORY if monitor.stop_reason and monitor.was_killed else child.returncode
    if request.auto:
        _learn(request.auto, monitor, reservation, exit_code, watched.inbox.pools if watched else [])
    if as_json:
        summary.print_json(monitor, reservation, exit_code)
    else:
        summary.print_text(monitor, reservation, exit_code, was_capped=bool(watched and watched.inbox.read()))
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


def _learn(auto: Auto, monitor: Monitor, reservation: Reservation, exit_code: int, pools: Sequence[PoolUse]) -> None:
    """Store the command's peak or, if it may have run out of memory, have its next run measured anew."""
    was_refused = bool(reservation.driver_cap and reservation.driver_cap.counters.refusals)
    # A framework's own cap refuses without the driver's knowing, so any failure may have been for memory.
    has_failed = exit_code not in (0, -signal.SIGINT, 128 + signal.SIGINT)
    if has_failed or was_refused or monitor.stop_reason:
        peaks.forget(auto.key)
    else:
        measured = job_peaks.peaks_of_command(reservation, monitor.peak, pools)
        usage = Usage(max(reservation.entry.budget.values(), default=0), measured, has_returned=not exit_code)
        learning.learn(auto, usage, reservation.entry.name)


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
    # The script may read this with another release of coexist, so its keys may only be added to.
    instructions = {
        "bootstrap": registry.bootstrap_statement(),
        "modules": [adapter.modules[0] for adapter in registry.adapters().values()],
        "grants": {framework: _dump_grant(grant) for framework, grant in grants.items()},
        "variables": gpu_variables,
        "is_learned": reservation.placement.request.auto is not None,
    }
    python_path = _SITE_FOLDER
    if inherited := os.environ.get("PYTHONPATH"):
        python_path += os.pathsep + inherited
    return {**assignment.variables, RUN_VARIABLE: json.dumps(instructions), "PYTHONPATH": python_path}


def _shim_variables(reservation: Reservation, environment: dict[str, str]) -> dict[str, str]:
    """Return the variables that put the command under its driver cap, and under those of the commands around it."""
    shim = reservation.placement.request.shim
    if shim and reservation.driver_cap:
        paths = [counters.path_of(reservation.driver_cap.counters.fd), *reservation.enclosing_counters]
        return variables.for_shim(shim.folder, environment) | variables.for_counters(paths)
    return variables.for_counters(reservation.enclosing_counters) if variables.COUNTERS in environment else {}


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
