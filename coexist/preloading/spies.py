"""Watches, in a preloader, which variables, files and modules an import looks for, and which generators it seeds.

An audit hook would see more, but can never be removed, and would slow every worker down.
"""

import builtins
import contextlib
import functools
import io
import os
import random
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterator
from importlib.abc import MetaPathFinder
from typing import Any

from coexist.analysis import origins
from coexist.preloading.effects import Effects, signature_of

_SYSTEM_FOLDERS = ("/dev/", "/proc/", "/sys/")


class Spies(MetaPathFinder):
    """Patches the standard library for the length of a `with` block, and adds what it sees to `effects`."""

    def __init__(self, effects: Effects) -> None:
        self.effects = effects
        self.temporary_folders: list[str] = []
        #: Those outside the installed packages that it has looked for, or made.
        self.paths: set[str] = set()
        #: The generators of `random` that the system has seeded, and the seeds that it has given to NumPy's.
        self.generators: weakref.WeakSet[random.Random] = weakref.WeakSet()
        self.entropy: set[int] = set()
        #: Each original function, by the `id` of its replacement.
        self.originals: dict[int, Any] = {}
        # The names that going through the environment has given, by `id`.
        self._listed: dict[int, str] = {}
        self._replacements: list[Any] = []
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> None:
        environ = type(os.environ)
        self._patch(environ, "__getitem__", functools.partialmethod, self._get_variable)
        self._patch(environ, "__iter__", functools.partialmethod, self._list_variables)
        self._patch(random.Random, "seed", functools.partialmethod, self._seed)
        self._patch(random, "_urandom", functools.partial, self._draw_entropy)
        self._patch(tempfile, "mkdtemp", functools.partial, self._make_folder)
        self._patch(builtins, "open", functools.partial, self._open)
        self._patch(io, "open", functools.partial, self._open)
        self._patch(os, "stat", functools.partial, self._note_path)
        self._patch(os, "mkdir", functools.partial, self._note_path)
        sys.meta_path.insert(0, self)

    def __exit__(self, *_: object) -> None:
        self._undo.close()
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        self.effects = Effects("")  # A module may have kept a replacement.

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        """Record the name, and leave the search to the other finders."""
        if "." not in name:
            self.effects.modules_sought.add(name)

    def _patch(self, holder: Any, name: str, bind: Any, spy: Callable[..., Any]) -> None:
        """Replace a function or a method with `spy`, which gets the original before its other arguments."""
        original = getattr(holder, name)
        replacement = bind(lambda *args, **kwargs: spy(original, *args, **kwargs))
        self._replacements.append(replacement)
        self.originals[id(replacement)] = original
        self._undo.callback(_restore, holder, name, replacement, original)
        setattr(holder, name, replacement)
        # Libraries test for a feature by looking for the function in these sets.
        for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in functions:
                functions.add(replacement)
                self._undo.callback(functions.discard, replacement)

    def _get_variable(self, original: Any, environ: Any, name: Any) -> Any:
        if id(name) not in self._listed and isinstance(name, str | bytes):
            self.effects.variables_read.add(os.fsdecode(name))
        return original(environ, name)

    def _list_variables(self, original: Any, environ: Any) -> Iterator[Any]:
        names = list(original(environ))
        self.effects.reads_all_variables = True
        self._listed |= {id(name): name for name in names}
        return iter(names)

    def _seed(self, original: Any, generator: random.Random, a: Any = None, *args: Any, **kwargs: Any) -> Any:
        if a is None:
            self.generators.add(generator)
        else:
            self.generators.discard(generator)
        return original(generator, a, *args, **kwargs)

    def _draw_entropy(self, original: Any, size: int) -> Any:
        drawn = original(size)
        self.entropy.add(int.from_bytes(drawn))
        return drawn

    def _make_folder(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self.temporary_folders.append(original(*args, **kwargs))
        return self.temporary_folders[-1]

    def _open(self, original: Any, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        if path := _outside_path(file):
            signature = signature_of(path)
            if "w" in str(mode) and signature and signature[1]:  # It may be the script's log.
                self.effects.problem = f"overwrites {path}"
                raise PermissionError(path)
            self.effects.files.setdefault(path, signature)
        return original(file, mode, *args, **kwargs)

    def _note_path(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None and (outside := _outside_path(path)):
            self.paths.add(outside)
        return original(path, *args, **kwargs)


def _outside_path(file: object) -> str:
    """Return the absolute path of a file that is neither the system's nor installed, and otherwise ""."""
    if not isinstance(file, str | bytes | os.PathLike):
        return ""
    path = os.path.abspath(os.fsdecode(file))
    return "" if path.startswith(_SYSTEM_FOLDERS) or origins.is_installed_at(path) else path


def _restore(holder: Any, name: str, replacement: Any, original: Any) -> None:
    if vars(holder).get(name) is replacement:  # A patch that the import has made stays.
        setattr(holder, name, original)
