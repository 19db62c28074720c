"""What a preloader's imports have read and changed, and so which workers it can serve."""

import dataclasses
import functools
import mmap
import os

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
    #: The module's own file, and the folder that it is installed in, which an upgrade changes.
    installation: dict[str, Signature] = dataclasses.field(default_factory=dict)
    #: The paths of the native libraries that it has loaded.
    libraries: list[str] = dataclasses.field(default_factory=list)

    def changed_files(self) -> list[str]:
        """Return those of `files` that are no longer as it found them."""
        return [path for path, signature in self.files.items() if signature_of(path) != signature]

    def is_outdated(self) -> bool:
        """Return whether a new import would find other files."""
        return any(signature_of(path) != signature for path, signature in (self.files | self.installation).items())


def signature_of(path: str) -> Signature:
    """Return the file's time of change in nanoseconds, its size and its inode."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino


@functools.lru_cache(maxsize=1 << 14)
def is_named_in(library: str, variable: str) -> bool:
    """Return whether a native library holds the variable's name. Its own reads of variables cannot be watched."""
    try:
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(os.fsencode(variable)) >= 0
    except (OSError, ValueError):
        return True
