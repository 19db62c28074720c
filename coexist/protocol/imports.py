"""A worker's *imports file*, by which its fork server learns what to preload.

    caller writes `Imports`  -->  fork server reads that, to choose a preloader
    worker appends `Imported` and `Variables`  -->  fork server reads those, once it has reaped the worker

It is an anonymous file of pickles. So no side waits for another, and a killed worker's records still count.
"""

import contextlib
import io
import os
import pickle
from typing import Any, NamedTuple

from coexist.base import linux


class Surroundings(NamedTuple):
    """What an import may see of the script."""

    environment: dict[str, str]
    folder: str
    path: list[str]
    argv: list[str]
    #: Whether the root logger has a handler, and the descriptors of the standard streams that are terminals.
    has_log_handler: bool = False
    terminals: tuple[int, ...] = ()


class Imports(NamedTuple):
    """What the caller knows of the imports that a new worker will make."""

    surroundings: Surroundings
    #: The modules that the script has given to `preload`.
    named: tuple[str, ...] = ()
    #: Identifies the function, and the settings that it runs under. Empty if no function is known yet.
    function: str = ""
    #: The libraries' modules that its code refers to.
    predicted: tuple[str, ...] = ()
    #: The environment variables that coexist sets for this worker alone.
    assigned: frozenset[str] = frozenset()
    #: By `time.monotonic`, when to stop waiting for a preloader.
    deadline: float = 0.0


class Imported(NamedTuple):
    """Records one import of a library's module, with all that it has imported in turn."""

    name: str
    seconds: float
    #: For each of those modules, a checksum of its settings.
    digests: dict[str, int]
    #: The environment variables that it has set.
    variables_set: frozenset[str]
    #: The signature of the file of each of the user's own modules that was imported before it.
    own_files: dict[str, Any]
    #: Whether the function had changed something that it may depend on, so that it must never be preloaded.
    follows_change: bool


class Variables(NamedTuple):
    """Records which environment variables have been set in the worker."""

    by_coexist: frozenset[str] = frozenset()
    by_function: frozenset[str] = frozenset()
    #: Whether the function has changed what a preloaded module had read.
    came_too_late: bool = False


def create_file(imports: Imports) -> int:
    """Create an imports file, and return its descriptor."""
    fd = linux.anonymous_file("coexist-imports")
    try:
        append(fd, imports)
    except BaseException:
        os.close(fd)
        raise
    return fd


def append(fd: int, record: Imports | Imported | Variables) -> None:
    """Add a record to the file."""
    os.write(fd, pickle.dumps(record, pickle.HIGHEST_PROTOCOL))


def read_file(fd: int) -> list[Any]:
    """Return the records, of which the first is the `Imports`."""
    file = io.BytesIO(os.pread(fd, os.fstat(fd).st_size, 0))
    records = []
    with contextlib.suppress(EOFError, pickle.UnpicklingError):  # A kill may have cut the last one short.
        while True:
            records.append(pickle.load(file))
    return records
