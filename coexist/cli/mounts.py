"""Tells from the mount tables whether other programs on the host see the same folder at a path as this one does."""

import os
import re
from pathlib import PurePosixPath
from typing import NamedTuple

from coexist.base import linux

# The inode that Linux always gives its first pid namespace.
_HOST_PID_NAMESPACE = 0xEFFFFFFC
# Where systemd, snap, pam_namespace and SLURM's job_container/tmpfs keep what they mount on /tmp.
_PRIVATE_SOURCES = re.compile(r"/(systemd-private-|snap-private-tmp/|tmp-inst/)|/\.[0-9]+/_?tmp(/|$)")
_TEMPORARY_FOLDERS = ("/tmp", "/var/tmp", "/dev/shm")


class _Location(NamedTuple):
    """Where a path really is: a file system, and the path from its root."""

    device: str
    path: PurePosixPath


def is_private(folder: str) -> bool:
    """Return whether the folder is in a temporary folder that this service, job or login has to itself."""
    path = _real_path(folder)
    location = _locate(path, "self")
    if location is None or not any(path.is_relative_to(temporary) for temporary in _TEMPORARY_FOLDERS):
        return False
    if _PRIVATE_SOURCES.search(str(location.path)):
        return True
    location_for_init = _locate(path, "1")
    return location_for_init is not None and location_for_init != location


def is_container_local(folder: str) -> bool:
    """Return whether this is a container, and the folder is part of its root file system."""
    namespace = linux.pid_namespace()
    if not namespace or namespace == _HOST_PID_NAMESPACE:
        return False
    location = _locate(_real_path(folder), "self")
    root = _locate(_real_path("/"), "self")
    return location is not None and root is not None and location.device == root.device


def _locate(path: PurePosixPath, process: str) -> _Location | None:
    """Return where that process finds the path, or None if its mounts cannot be read."""
    location = None
    depth = 0
    for mount in linux.mounts(process):
        target = PurePosixPath(mount.target)
        if path.is_relative_to(target) and len(target.parts) >= depth:  # A later mount hides an earlier one.
            location = _Location(mount.device, mount.source / path.relative_to(target))
            depth = len(target.parts)
    return location


def _real_path(folder: str) -> PurePosixPath:
    return PurePosixPath(os.path.realpath(folder))
