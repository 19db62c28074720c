"""What the soak holds while it has no worker. None of it may grow."""

import contextlib
import gc
import os
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil

import coexist
from coexist.base import linux
from coexist.preloading import program
from coexist.preloading.preloaders import MAX_PRELOADERS

_SETTLE_SECONDS = 15
# Threads that start at their first use, and then stay.
_LASTING_THREADS = ("coexist-trimmer", "coexist-output", "coexist-requests")


class Footprint(NamedTuple):
    """Counts for the soak's own process, but for the last three."""

    descriptors: int
    threads: int
    mappings: int
    #: Those that it has started, orphans too, and their descriptors.
    processes: int
    their_descriptors: int
    reservations: int

    def __str__(self) -> str:
        return ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in self._asdict().items())

    def is_within(self, other: "Footprint") -> bool:
        return all(own <= others for own, others in zip(self, other, strict=True))


def first() -> Footprint:
    """Measure it before any fault, once it has stopped changing."""
    coexist.empty(1)  # Its arena is kept for reuse.
    before = None
    while (now := _measure()) != before:
        before = now
        time.sleep(0.5)
    return now


def once_within(baseline: Footprint) -> Footprint:
    """Measure it, with time for what is closed in the background."""
    coexist.empty(1)
    deadline = time.monotonic() + _SETTLE_SECONDS
    while not (now := _measure()).is_within(baseline) and time.monotonic() < deadline:
        time.sleep(0.05)
    return now


def private_memory() -> int:
    linux.libc().malloc_trim(0)  # Freed memory that `malloc` keeps is no leak.
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def details() -> str:
    """List what is held, for a failure's message."""
    targets = [os.path.realpath(path).rpartition("/")[2] for path in Path("/proc/self/fd").iterdir()]
    processes = [f"{each.pid} {each.name()} {each.status()} of {each.ppid()}" for each in _started()]
    return "\n".join(map(str, [targets, [thread.name for thread in threading.enumerate()], processes]))


def _measure() -> Footprint:
    gc.collect()
    lasting = sum(thread.name in _LASTING_THREADS for thread in threading.enumerate())
    own = psutil.Process()
    started = _started()
    names = {process: linux.program_name(process.pid) for process in started}
    preloaders = [process for process, name in names.items() if name == program.PRELOADER_NAME]
    spares = [process for process, name in names.items() if name == program.SPARE_NAME]
    others = [process for process in started if process not in (*preloaders, *spares)]
    # A fork server keeps a few of these for later workers, with a socket for each and a pipe for a preloader.
    surplus = max(0, len(preloaders) - MAX_PRELOADERS * len(others)) + max(
        0, len(spares) - len(preloaders) - len(others)
    )
    their_descriptors = -2 * len(preloaders) - len(spares)
    for process in others:
        with contextlib.suppress(psutil.Error):
            their_descriptors += process.num_fds()
    return Footprint(
        descriptors=own.num_fds(),
        threads=own.num_threads() - lasting,
        mappings=Path("/proc/self/maps").read_text().count("memfd:coexist"),
        processes=len(others) + surplus,
        their_descriptors=their_descriptors,
        reservations=len(list(Path(os.environ["COEXIST_STATE_DIR"]).glob("*.entry"))),
    )


def _started() -> list[psutil.Process]:
    """Return the processes that have inherited the path of this run's ledger, whoever their parents now are."""
    ledger = os.environ["COEXIST_STATE_DIR"]
    everyone = psutil.process_iter(["environ"], ad_value={})
    return [each for each in everyone if (each.info["environ"] or {}).get("COEXIST_STATE_DIR") == ledger]
