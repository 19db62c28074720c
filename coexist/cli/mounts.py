"""Whether other programs on the host see the same folder under a path as this one does."""

import contextlib
import os
import re
from pathlib import PurePosixPath
from typing import NamedTuple

# The inode that Linux always gives its first pid namespace.
_HOSTS_PID_NAMESPACE = 0xEFFFFFFC
# Where systemd, snap, pam_namespace and SLURM's job_container/tmpfs keep what they mount on /tmp.
_PRIVATE_SOURCES = re.compile(r"/(systemd-private-|snap-private-tmp/|tmp-inst/)|/\.[0-9]+/_?tmp(/|$)")
_TEMPORARY_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


class _Place(NamedTuple):
    """Where a path really is."""

    device: str
    #: From the root of that file system.
    path: PurePosixPath


def is_private(folder: str) -> bool:
    """Whether it is in a temporary folder that this service, job or login has to itself."""
    path = PurePosixPath(os.path.realpath(folder))
    own = _locate(path, "self")
    if own is None or not any(map(path.is_relative_to, _TEMPORARY_FOLDERS)):
        return False
    return bool(_PRIVATE_SOURCES.search(str(own.path))) or _locate(path, "1") not in (own, None)


def is_containers_own(folder: str) -> bool:
    """Whether this is a container, and the folder is part of its root file system."""
    with contextlib.suppress(OSError):
        if os.stat("/proc/self/ns/pid").st_ino != _HOSTS_PID_NAMESPACE:
            own, root = (_locate(PurePosixPath(os.path.realpath(path)), "self") for path in (folder, "/"))
            return own is not None and root is not None and own.device == root.device
    return False


def _locate(path: PurePosixPath, process: str) -> _Place | None:
    """Where that process finds the path. None if its mounts cannot be read."""
    found, depth = None, 0
    with contextlib.suppress(OSError), open(f"/proc/{process}/mountinfo", errors="surrogateescape") as lines:
        for line in lines:
            _, _, device, source, target = map(_unescape, line.split(" ")[:5])
            mount = PurePosixPath(target)
            if path.is_relative_to(mount) and len(mount.parts) >= depth:  # A later mount hides an earlier one.
                found, depth = _Place(device, source / path.relative_to(mount)), len(mount.parts)
    return found


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)
