"""What a preloader's imports have read and changed, and so which workers it can serve."""

import dataclasses
import functools
import inspect
import mmap
import os
from collections.abc import Iterable

#: Changes when a file does. None stands for a file that does not exist.
Signature = tuple[int, int, int] | None


@dataclasses.dataclass
class Effects:
    """Those of importing one module, with all that it imports in turn."""

    name: str
    #: Why no worker may have this import made for it, in words that follow "it". Empty if any may.
    problem: str = ""
    #: Whether that is for the user to know, if the module was given to `preload`.
    is_problem_notable: bool = True
    #: For each module that has been imported, a checksum of its settings.
    digests: dict[str, int] = dataclasses.field(default_factory=dict)
    #: The environment variables that it has read by name, and whether it has gone through them all.
    variables_read: set[str] = dataclasses.field(default_factory=set)
    reads_all_variables: bool = False
    #: Those that it has set. None stands for one that it has unset.
    variables_set: dict[str, str | None] = dataclasses.field(default_factory=dict)
    #: The files that it has read or looked for, outside the installed packages.
    files: dict[str, Signature] = dataclasses.field(default_factory=dict)
    #: For each other path there that it has looked for or made, whether that existed afterwards.
    paths: dict[str, bool] = dataclasses.field(default_factory=dict)
    #: The top-level modules that it has looked for, and those of them that each folder of `sys.path` held.
    modules_sought: set[str] = dataclasses.field(default_factory=set)
    modules_held: dict[str, frozenset[str]] = dataclasses.field(default_factory=dict)
    #: The module's own file, and the folder that it is installed in, which an upgrade changes.
    installation: dict[str, Signature] = dataclasses.field(default_factory=dict)
    #: The paths of the native libraries that it has loaded.
    libraries: list[str] = dataclasses.field(default_factory=list)
    #: How many 32-bit words it has drawn from `random`.
    words_drawn: int = 0

    def note_what_exists(self, paths: Iterable[str], folders: Iterable[str]) -> None:
        """Fill in `paths` for these, and `modules_held` for these folders."""
        self.paths = {path: os.path.exists(path) for path in paths}
        self.modules_held = {folder: self._held_in(folder) for folder in map(os.path.abspath, folders)}

    def may_have_read(self, variable: str) -> bool:
        """Return whether it may depend on this environment variable."""
        if self.reads_all_variables or variable in self.variables_read:
            return True
        return any(_is_named_in(library, variable) for library in self.libraries)

    def changed_files(self) -> list[str]:
        """Return those of `files` that are no longer as it found them."""
        return changed(self.files)

    def is_outdated(self) -> bool:
        """Return whether a new import would find other files."""
        return (
            bool(changed(self.files | self.installation))
            or any(os.path.exists(path) != existed for path, existed in self.paths.items())
            or any(self._held_in(folder) != held for folder, held in self.modules_held.items())
        )

    def _held_in(self, folder: str) -> frozenset[str]:
        if not self.modules_sought:
            return frozenset()
        return _module_names_in(folder, signature_of(folder)) & self.modules_sought


def changed(files: dict[str, Signature]) -> list[str]:
    """Return those of the files that no longer have these signatures."""
    return [path for path, signature in files.items() if signature_of(path) != signature]


def signature_of(path: str) -> Signature:
    """Return the file's time of change in nanoseconds, its size and its inode."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino


@functools.lru_cache(maxsize=64)
def _module_names_in(folder: str, _signature: Signature) -> frozenset[str]:
    try:
        return frozenset(inspect.getmodulename(name) or name for name in os.listdir(folder))
    except (OSError, ValueError):
        return frozenset()


@functools.lru_cache(maxsize=1 << 14)
def _is_named_in(library: str, variable: str) -> bool:
    """Return whether a native library holds the variable's name. Its own reads of variables cannot be watched."""
    try:
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(os.fsencode(variable)) >= 0
    except (OSError, ValueError):
        return True
