"""Imports modules in a preloader, and finds out whether workers can share the result."""

import contextlib
import gc
import importlib
import logging
import os
import random
import signal
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from coexist import registry
from coexist.analysis import origins
from coexist.base import cuda, garbage, linux
from coexist.preloading import digests
from coexist.preloading.effects import Effects, signature_of
from coexist.preloading.spies import Spies
from coexist.protocol.imports import Imports
from coexist.state import python_state

# How long a thread that has been joined may still be listed.
_THREAD_EXIT_SECONDS = 0.1


class Preloaded:
    """The imports that have been made for this process, by a preloader that it is or descends from."""

    def __init__(self, first_environment: Mapping[str, str]) -> None:
        """`first_environment` is the fork server's, from before its own imports."""
        self._first_environment = first_environment
        self.effects: list[Effects] = []
        #: `sys.path` as the imports have left it, if they have changed it.
        self.path: list[str] | None = None
        # The random generators that they have left to the system to seed.
        self._generators: list[random.Random] = []
        self._numpy_generators: list[Any] = []

    @property
    def variables_set(self) -> dict[str, str | None]:
        """The environment variables that the imports have set. Workers start without them, and set them again."""
        return {name: value for each in self.effects for name, value in each.variables_set.items()}

    def import_all(self, modules: tuple[str, ...], imports: Imports) -> list[Effects]:
        """Import these as the function would, up to the first that has a problem. Return the effects of each."""
        found: list[Effects] = []
        filters = python_state.describe_filters()
        own_environment = dict(os.environ)
        environment, folder, path, argv = imports.surroundings
        scripts = python_state.environment_changes(self._first_environment, environment)
        python_state.apply_environment(scripts | self.variables_set)
        python_state.apply_python({"folder": folder, "path": self.path or path, "argv": argv})
        with garbage.seldom_collected():
            for name in modules:
                with contextlib.nullcontext() if name in imports.named else _silenced():
                    found.append(self._import(name))
                if found[-1].problem:
                    return found
        self.effects += found
        self.path = None if sys.path == path else list(sys.path)
        python_state.keep_import_filters(filters)
        python_state.apply_environment(python_state.environment_changes(dict(os.environ), own_environment))
        os.chdir("/")
        return found

    def reseed(self) -> None:
        """In a fork, give the generators seeds of their own, as a new import would."""
        for generator in self._generators:
            random.Random.seed(generator)
        for generator in self._numpy_generators:
            generator.__init__()

    def _import(self, name: str) -> Effects:
        effects = Effects(name)
        spies = Spies(effects)
        before = _ProcessState.read()
        try:
            with spies:
                module = importlib.import_module(name)
        except BaseException as error:
            return Effects(name, f"cannot be imported by {sys.executable} ({type(error).__name__}: {error})")
        finally:
            sys.stdout.flush()  # Or every worker would print it again.
        new = {
            name: origins.namespace(each)
            for name in sys.modules.keys() - before.modules
            if (each := origins.loaded(name))
        }
        after = _ProcessState.read()
        if guests := after.frameworks - before.frameworks:  # A worker caps or hides a framework as it is imported.
            return Effects(name, f"imports {min(guests)}", is_problem_notable=False)
        effects.problem = _problem_of_process(before, after, spies) or _problem_of_modules(new)
        effects.digests = digests.of_new_modules(before.modules)
        effects.variables_set = python_state.environment_changes(before.environment, after.environment)
        effects.libraries = sorted(after.libraries - before.libraries)
        effects.installation = {path: signature_of(path) for path in _installation_of(name, module)}
        for namespace in new.values():  # As after `from io import open`.
            namespace.update(
                {key: spies.originals[id(each)] for key, each in namespace.items() if id(each) in spies.originals}
            )
        self._generators += spies.generators
        self._numpy_generators += _numpy_generators_seeded_by(spies.entropy)
        return effects


class _ProcessState(NamedTuple):
    """What is compared before and after an import."""

    modules: set[str]
    frameworks: set[str]
    environment: dict[str, str]
    libraries: set[str]
    descriptor_count: int
    #: What a worker sets up for itself, and so would undo.
    owned_by_worker: Mapping[str, object]

    @classmethod
    def read(cls) -> "_ProcessState":
        """Read it now."""
        return cls(
            modules=set(sys.modules),
            frameworks={adapter.name for adapter in registry.adapters().values() if adapter.imported()},
            environment=dict(os.environ),
            libraries=linux.loaded_libraries(),
            descriptor_count=len(os.listdir("/proc/self/fd")),
            owned_by_worker={
                "the standard streams": (sys.stdin, sys.stdout, sys.stderr),
                "the root logger": (logging.root.level, *logging.root.handlers),
                "signal handlers": list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))),
                "the working folder": os.getcwd(),
                "sys.argv": list(sys.argv),
                "the recursion limit": sys.getrecursionlimit(),
            },
        )


def _problem_of_process(before: _ProcessState, after: _ProcessState, spies: Spies) -> str:
    if cuda.has_started():
        return "starts CUDA"
    if linux.children():
        return "starts a process"
    if _has_other_threads():
        return "starts a thread"
    if after.descriptor_count > before.descriptor_count:
        return "keeps a file or a socket open"
    if any(map(os.path.exists, spies.temporary_folders)):
        return "keeps a temporary folder"
    changed = [name for name, value in after.owned_by_worker.items() if value != before.owned_by_worker[name]]
    return f"changes {changed[0]}" if changed else ""


def _problem_of_modules(namespaces: Mapping[str, dict[str, Any]]) -> str:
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


def _has_other_threads() -> bool:
    """Return whether any thread outlasts a fork. A pool such as OpenBLAS's ends at one, and starts again if needed."""
    if linux.thread_count() == 1:
        return False
    with warnings.catch_warnings(action="ignore"):
        pid = os.fork()
    if not pid:
        os._exit(0)
    os.waitpid(pid, 0)
    deadline = time.monotonic() + _THREAD_EXIT_SECONDS
    while linux.thread_count() > 1 and time.monotonic() < deadline:
        time.sleep(0.001)
    return linux.thread_count() > 1


def _installation_of(name: str, module: Any) -> list[str]:
    file = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(file, str):
        return []
    return [
        file,
        *(folder for folder in sys.path if folder and file.startswith(os.path.join(folder, name.partition(".")[0]))),
    ]


def _numpy_generators_seeded_by(entropy: set[int]) -> list[Any]:
    module = sys.modules.get("numpy.random")
    if not (entropy and module):
        return []
    generators = [each for each in gc.get_objects() if issubclass(type(each), module.BitGenerator)]
    seeds = [getattr(each._seed_seq, "entropy", None) for each in generators]
    return [each for each, seed in zip(generators, seeds, strict=True) if type(seed) is int and seed in entropy]


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Drop what is written to stdout and stderr. The script, or the function's first worker, has shown it already."""
    with contextlib.ExitStack() as cleanup, open(os.devnull, "wb") as nowhere:
        for fd in (1, 2):
            saved = os.dup(fd)
            cleanup.callback(os.close, saved)
            cleanup.callback(os.dup2, saved, fd)
            os.dup2(nowhere.fileno(), fd)
        yield
