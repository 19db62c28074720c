"""In a fork server, stops the workers that are on a GPU for as long as their caller is stopped, as by Ctrl-Z.

The watchdog, and the thread that restores ledger entries, are the caller's and so stop with it. A worker that ran on
could exceed its budget unseen.
"""

import contextlib
import os
import signal
from collections.abc import Iterator

from coexist.base import linux
from coexist.ledger.ledger_files import LedgerFile

_PERIOD_SECONDS = 0.05


class Suspension:
    """Keeps workers stopped, and their entries in the ledger, while the caller is stopped."""

    def __init__(self, caller_pid: int) -> None:
        self._caller_pid = caller_pid
        #: By the worker's pid.
        self._ledger_files: dict[int, LedgerFile] = {}
        self._stopped: set[int] = set()

    @property
    def period(self) -> float | None:
        """The seconds after which `follow_caller` is due, or None while no worker is included."""
        return _PERIOD_SECONDS if self._ledger_files else None

    @contextlib.contextmanager
    def including(self, pid: int, ledger_file: LedgerFile) -> Iterator[None]:
        """Include a worker, with its process group. The block must end as soon as the worker has been reaped."""
        self._ledger_files[pid] = ledger_file
        try:
            yield
        finally:
            del self._ledger_files[pid]
            self._stopped.discard(pid)

    def follow_caller(self) -> None:
        """Stop the workers if the caller is stopped, and continue them if it no longer is."""
        if self._ledger_files and linux.is_stopped(self._caller_pid):
            _signal_groups(self._ledger_files.keys() - self._stopped, signal.SIGSTOP)
            self._stopped = set(self._ledger_files)
            for ledger_file in self._ledger_files.values():
                ledger_file.restore()
        else:
            _signal_groups(self._stopped, signal.SIGCONT)
            self._stopped = set()


def _signal_groups(leaders: set[int], number: int) -> None:
    for pid in leaders:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, number)
