"""Finds out, in a preloader, whether workers can share an import. Each problem is in words that follow "it"."""

import logging
import os
import signal
import sys
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from coexist import registry
from coexist.analysis import origins
from coexist.base import cuda, linux, log
from coexist.preloading import digests
from coexist.state import packed
from coexist.state.process_state import ProcessState

# How long a thread that has been joined may still be listed.
_THREAD_EXIT_SECONDS = 0.1


class Snapshot(NamedTuple):
    """What is compared before and after an import."""

    modules: set[str]
    frameworks: set[str]
    environment: dict[str, str]
    libraries: set[str]
    shared_mappings: set[str]
    descriptor_count: int
    #: What a worker sets up for itself or takes from the script, and so would undo.
    owned_by_worker: Mapping[str, object]

    @classmethod
    def read(cls) -> "Snapshot":
        """Read it now."""
        settings = _read_settings()  # First, since this may import.
        return cls(
            modules=set(sys.modules),
            frameworks={adapter.name for adapter in registry.imported_frameworks()},
            environment=dict(os.environ),
            libraries=linux.loaded_libraries(),
            shared_mappings=linux.shared_mappings(),
            descriptor_count=len(os.listdir("/proc/self/fd")),
            owned_by_worker={
                "the standard streams": (sys.stdin, sys.stdout, sys.stderr),
                "the root logger": (logging.root.level, logging.root.manager.disable, *logging.root.handlers),
                "signal handlers": list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))),
                "the working folder": os.getcwd(),
                "sys.argv": list(sys.argv),
                "the recursion limit": sys.getrecursionlimit(),
                **settings,
            },
        )


def problem_of_process(before: Snapshot, after: Snapshot, temporary_folders: Iterable[str]) -> str:
    """Return why workers cannot be forked from the process as an import has left it, or ""."""
    if cuda.has_started():
        return "starts CUDA"
    if linux.children():
        return "starts a process"
    if _has_other_threads():
        return "starts a thread"
    if after.descriptor_count > before.descriptor_count:
        return "keeps a file or a socket open"
    if after.shared_mappings - before.shared_mappings:
        return "keeps shared memory, such as a lock of multiprocessing"
    if any(map(os.path.exists, temporary_folders)):
        return "keeps a temporary folder"
    for name, value in before.owned_by_worker.items():
        if not packed.is_same(after.owned_by_worker.get(name, value), value):
            return f"changes {name}"
    return ""


def problem_of_modules(namespaces: Mapping[str, dict[str, Any]]) -> str:
    """Return why workers cannot share these new modules, or ""."""
    main = sys.modules["__main__"]
    for name, namespace in namespaces.items():
        file = namespace.get("__file__")
        if (
            isinstance(file, str)
            and os.path.exists(file)
            and not (origins.is_installed_at(file) or origins.is_library(name))
        ):
            return f"imports your own module {name}"
        if any(each is main for each in namespace.values()):
            return "keeps a reference to `__main__`"
    return ""


def problem_of_earlier_modules(name: str, public_settings: Mapping[str, dict[str, str]]) -> str:
    """Return which other package's module the import has patched, or "". A later call may import only that one."""
    for other, settings in public_settings.items():
        if other.partition(".")[0] != name.partition(".")[0] and digests.has_changed(other, settings):
            return f"changes {other}"
    return ""


def _read_settings() -> dict[str, object]:
    """Return the settings of Python, the frameworks and the libraries, but not registries, which imports add to."""
    frameworks = registry.imported_frameworks()
    libraries = [adapter for adapter in registry.imported_libraries() if not adapter.is_registry]
    found = {}
    adapter: Any
    for adapter in (ProcessState(), *frameworks, *libraries):
        with log.ignoring(f"reading the settings of {adapter.name}", Exception):
            for name, value in adapter.read_settings().items():
                found[f"a setting of {adapter.name} ({name})"] = packed.snapshot(value)
    return found


def _has_other_threads() -> bool:
    """Return whether any thread outlasts a fork. A pool such as OpenBLAS's ends at one, and starts again if needed."""
    if linux.thread_count() == 1:
        return False
    if not (pid := linux.fork()):
        os._exit(0)
    os.waitpid(pid, 0)
    deadline = time.monotonic() + _THREAD_EXIT_SECONDS
    while linux.thread_count() > 1 and time.monotonic() < deadline:
        time.sleep(0.001)
    return linux.thread_count() > 1
