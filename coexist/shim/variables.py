"""The environment variables that make a program and its descendants load the shim, and find their counters."""

import os
from collections.abc import Mapping, Sequence

from coexist.base import cuda

#: The paths of the counters that a process is charged to, the innermost first, with colons between them.
COUNTERS = "COEXIST_COUNTERS"

# A program that was built with AddressSanitizer otherwise refuses to start with any library preloaded.
_ASAN_OPTION = "verify_asan_link_order=0"


def for_shim(folder: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to change. The shim is preloaded too, since a script may put the driver's folder first."""
    # LD_PRELOAD is also split at spaces. A bare name is looked for in LD_LIBRARY_PATH.
    preloaded = cuda.LIBRARY if " " in folder else os.path.join(folder, cuda.LIBRARY)
    firsts = {"LD_LIBRARY_PATH": folder, "LD_PRELOAD": preloaded, "ASAN_OPTIONS": _ASAN_OPTION}
    return {name: _put_first(entry, environment.get(name, "")) for name, entry in firsts.items()}


def for_counters(paths: Sequence[str]) -> dict[str, str]:
    """Return the variable that names these counters."""
    return {COUNTERS: ":".join(paths)}


def inherited_counters() -> list[str]:
    """Return the paths of the counters that this process is charged to."""
    return list(filter(None, os.environ.get(COUNTERS, "").split(":")))


def _put_first(entry: str, entries: str) -> str:
    """Return the list with the entry at its front, and with no other shim, which would count some calls by itself."""
    others = [each for each in entries.split(":") if each != entry and not _is_shim(each)] if entries else []
    return ":".join([entry, *others])


def _is_shim(path: str) -> bool:
    return os.path.isabs(path) and os.path.islink(os.path.join(path.removesuffix(cuda.LIBRARY), cuda.DRIVER_LINK))
