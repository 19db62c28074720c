"""Sets up the process that a soak runs in."""

import logging
import os
import resource
import signal
import sys
import threading
import traceback
import warnings
from pathlib import Path

import faults

import coexist
import coexist.api.pool  # Its native module cannot be loaded while a fault holds all descriptors.
from coexist.base import linux

MAX_DESCRIPTORS = 256
_M_ARENA_MAX = -8  # From glibc's malloc.h.


def set_up(folder: Path, timeout: float) -> list[str]:
    """Set up this process for a soak, and return a list that gets the tracebacks of uncaught exceptions.

    The run has a config file and a ledger of its own in the folder, since one of its faults deletes the ledger.
    """
    (folder / "coexist.toml").write_text(f"wait = 0\ngrace = {timeout}\nstartup = {4 * timeout}\n")
    os.environ.update(COEXIST_STATE_DIR=str(folder / "ledger"), COEXIST_CONFIG=str(folder / "coexist.toml"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_DESCRIPTORS, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    linux.libc().mallopt(_M_ARENA_MAX, 1)  # Other arenas each keep megabytes of freed memory, despite `malloc_trim`.
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
    if not coexist.status()["gpus"]:
        sys.exit("The soak needs a GPU for its reservations. `make soak` runs it on the simulated one.")
    uncaught: list[str] = []
    threading.excepthook = lambda report: uncaught.extend(traceback.format_exception(report.exc_value))
    sys.unraisablehook = lambda report: faults.note_unraisable(report, uncaught)
    warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
    logging.getLogger("coexist").addFilter(lambda record: "Too many open files" not in record.getMessage())
    return uncaught
