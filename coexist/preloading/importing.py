"""Imports modules in a preloader, and records the effects of each."""

import contextlib
import gc
import importlib
import logging
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from coexist.analysis import origins
from coexist.base import garbage
from coexist.preloading import checks, digests
from coexist.preloading.checks import Snapshot
from coexist.preloading.effects import Effects, signature_of
from coexist.preloading.generators import GeneratorWatch
from coexist.preloading.spies import Spies
from coexist.protocol.imports import Imports
from coexist.state import python_state


class Preloaded:
    """The imports that have been made for this process, by a preloader that it is or descends from."""

    def __init__(self, first_environment: Mapping[str, str]) -> None:
        """`first_environment` is the fork server's, from before its own imports."""
        self._first_environment = first_environment
        self.effects: list[Effects] = []
        #: `sys.path` as the imports have left it, if they have changed it.
        self.path: list[str] | None = None
        #: The `digests.public_settings` of each module that has been asked for.
        self.public_settings: dict[str, dict[str, str]] = {}
        # The random generators that they have left to the system to seed.
        self._generators: list[random.Random] = []
        self._numpy_generators: list[Any] = []

    @property
    def variables_set(self) -> dict[str, str | None]:
        """The environment variables that the imports have set. Workers start without them, and set them again."""
        return {name: value for each in self.effects for name, value in each.variables_set.items()}

    def import_all(
        self, modules: tuple[str, ...], imports: Imports, announce: Callable[[str], object]
    ) -> list[Effects]:
        """Import these as the function would, up to the first that has a problem. Return the effects of each."""
        found: list[Effects] = []
        filters = python_state.describe_filters()
        own_environment = dict(os.environ)
        environment, folder, path, argv, has_log_handler, terminals = imports.surroundings
        scripts = python_state.environment_changes(self._first_environment, environment)
        python_state.apply_environment(scripts | self.variables_set)
        python_state.apply_python({"folder": folder, "path": self.path or path, "argv": argv})
        with garbage.seldom_collected(), _root_handler() if has_log_handler else contextlib.nullcontext():
            for name in modules:
                announce(name)
                with contextlib.nullcontext() if name in imports.named else _silenced(terminals):
                    found.append(self._import(name))
                if found[-1].problem:
                    return found
                self.public_settings = {each: digests.public_settings(each) for each in (*self.public_settings, name)}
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
        generators = GeneratorWatch()
        before = Snapshot.read()
        try:
            with spies:
                module = importlib.import_module(name)
        except BaseException as error:
            failure = f"cannot be imported by {sys.executable} ({type(error).__name__}: {error})"
            return Effects(name, effects.problem or failure)
        finally:
            sys.stdout.flush()  # Or every worker would print it again.
        new = {
            name: origins.namespace(each)
            for name in sys.modules.keys() - before.modules
            if (each := origins.loaded(name))
        }
        for namespace in new.values():  # As after `from io import open`.
            namespace.update(
                {key: spies.originals[id(each)] for key, each in namespace.items() if id(each) in spies.originals}
            )
        effects.digests = digests.of_new_modules(before.modules) | digests.of_new_loggers(())
        effects.words_drawn = generators.words_drawn()
        after = Snapshot.read()
        if guests := after.frameworks - before.frameworks:  # A worker caps or hides a framework as it is imported.
            return Effects(name, f"imports {min(guests)}", is_problem_notable=False)
        effects.problem = (
            effects.problem
            or checks.problem_of_process(before, after, spies.temporary_folders)
            or checks.problem_of_modules(new)
            or checks.problem_of_earlier_modules(name, self.public_settings)
            or generators.problem()
        )
        effects.variables_set = python_state.environment_changes(before.environment, after.environment)
        effects.libraries = sorted(after.libraries - before.libraries)
        effects.installation = {path: signature_of(path) for path in _installation_of(name, module)}
        effects.note_what_exists(spies.paths, sys.path)
        self._generators += spies.generators
        self._numpy_generators += _numpy_generators_seeded_by(spies.entropy)
        return effects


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
def _root_handler() -> Iterator[None]:
    """Give the root logger a handler. Libraries add their own only if it has none."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


@contextlib.contextmanager
def _silenced(terminals: tuple[int, ...]) -> Iterator[None]:
    """Drop what is written to stdout and stderr. The script, or the function's first worker, has shown it already.

    Those in `terminals` are terminals meanwhile, since libraries choose their colours as they are imported.
    """
    with contextlib.ExitStack() as cleanup:
        for fd in (1, 2):
            sinks = os.openpty() if fd in terminals else (os.open(os.devnull, os.O_WRONLY),)
            os.set_blocking(sinks[-1], False)  # Nothing reads it.
            saved = os.dup(fd)
            for each in (*sinks, saved):
                cleanup.callback(os.close, each)
            cleanup.callback(os.dup2, saved, fd)
            os.dup2(sinks[-1], fd)
        yield
