"""Puts the shim in a folder of the user's own, under the driver's name and beside a link to the driver.

    libcuda.so.1           a copy of the cap layer or, for a process that may sleep, of the sleep layer
    libcuda.so             a link to that
    libcoexist-cap.so      behind the sleep layer, a copy of the cap layer
    libcoexist-driver.so   a link to NVIDIA's libcuda.so.1

There is a folder for each shim and driver. None is ever changed, so an upgrade does not disturb a running program.
"""

import contextlib
import errno
import functools
import hashlib
import os
import re
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

from coexist.base import cuda

#: The folder in which libcap.so and libsleep.so have been built.
BUILT = Path(__file__).parent
#: The name of the cap layer behind the sleep layer.
CAP_LAYER = "libcoexist-cap.so"
#: The problem and the fix, if they have not been built.
NOT_BUILT = (
    "coexist was installed without its shim, which needs a C compiler to build.",
    "Install gcc, and then coexist again, with pip's --force-reinstall --no-deps --no-cache-dir.",
)

_LOADER_SECONDS = 60
# The loader splits its variables at these, or expands them.
_SPECIAL_CHARACTERS = ":;$"
_CHOOSE_ANOTHER = "Set XDG_STATE_HOME to a folder that only you can write to."


class Unavailable(Exception):
    """The shim cannot be installed. The arguments are the problem and the fix."""


def is_built() -> bool:
    """Return whether the shim was built when coexist was installed."""
    return (BUILT / "libcap.so").exists()


def install(library_path: str, driver_version: str, *, with_sleep: bool = False) -> Path:
    """Return the folder for the driver that a program with this LD_LIBRARY_PATH loads, or raise `Unavailable`."""
    layers = {CAP_LAYER: "libcap.so", cuda.LIBRARY: "libsleep.so"} if with_sleep else {cuda.LIBRARY: "libcap.so"}
    try:
        files = {name: (BUILT / built).read_bytes() for name, built in layers.items()}
    except FileNotFoundError:
        raise Unavailable(*NOT_BUILT) from None
    parent = _parent_folder()
    try:
        driver = _find_driver(library_path)
        status = driver.stat()
        identity = (driver, driver.resolve(), status.st_size, status.st_mtime_ns, driver_version, os.uname().release)
        folder = parent / hashlib.sha256(b"".join([*files.values(), repr(identity).encode()])).hexdigest()[:16]
        _make_folders(parent)
        if not all((folder / name).exists() for name in (*files, "libcuda.so", cuda.DRIVER_LINK)):
            _write_files(folder, files, driver)
        for path in (*(folder / name for name in files), folder, *folder.parents):
            _check_private(path)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):  # That will pass, and must not cost a process its cap.
            raise
        raise Unavailable(f"The shim cannot be put in {parent}: {error.strerror}.", _CHOOSE_ANOTHER) from None
    return folder


@functools.cache
def _find_driver(library_path: str) -> Path:
    """Return the path of NVIDIA's library. Its links are not resolved, since an upgrade removes their target.

    The loader is asked as `ldd` asks it, and runs nothing. Loading the driver here would keep a shim out for good.
    """
    variables = {"LD_TRACE_LOADED_OBJECTS": "1", "LD_PRELOAD": cuda.LIBRARY, "LD_LIBRARY_PATH": library_path}
    with contextlib.suppress(subprocess.TimeoutExpired):
        listed = subprocess.run([sys.executable, "-V"], env=variables, capture_output=True, timeout=_LOADER_SECONDS)
        if match := re.search(rf"{re.escape(cuda.LIBRARY)} => (.+) \(0x", os.fsdecode(listed.stdout)):
            link = Path(match[1]).with_name(cuda.DRIVER_LINK)  # This process may be behind a shim itself.
            return link.readlink() if link.is_symlink() else Path(match[1]).absolute()
    raise Unavailable(f"The loader does not find {cuda.LIBRARY}.", "Add the driver's folder to LD_LIBRARY_PATH.")


def _parent_folder() -> Path:
    import platformdirs

    state = Path(platformdirs.user_state_dir("coexist"))
    if not state.is_absolute():
        raise Unavailable("There is no home folder to put the shim in.", _CHOOSE_ANOTHER)
    parent = Path(os.path.realpath(state / "shims"))
    if set(_SPECIAL_CHARACTERS) & set(str(parent)):
        problem = f"The loader cannot use {parent}, since that path has one of the characters {_SPECIAL_CHARACTERS}."
        raise Unavailable(problem, _CHOOSE_ANOTHER)
    return parent


def _make_folders(path: Path) -> None:
    """Create the folder and its parents. `os.makedirs` would leave the parents' modes to the umask."""
    if not path.is_dir():
        _make_folders(path.parent)
        path.mkdir(0o755, exist_ok=True)


def _write_files(folder: Path, files: dict[str, bytes], driver: Path) -> None:
    """Put each file in place whole, and the first layer last, since another program may be doing the same."""
    folder.mkdir(0o755, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        drafts = Path(temporary)
        (drafts / cuda.DRIVER_LINK).symlink_to(driver)
        (drafts / "libcuda.so").symlink_to(cuda.LIBRARY)
        for name, content in files.items():
            (drafts / name).write_bytes(content)
            (drafts / name).chmod(0o755)
        for name in (cuda.DRIVER_LINK, "libcuda.so", *files):
            (drafts / name).replace(folder / name)


def _check_private(path: Path) -> None:
    """Raise `Unavailable` if another user could replace what is there, and so run code in this user's programs."""
    status = path.lstat()
    is_shared = status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid))
    is_sticky = stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX and path.parent.name != "shims"
    # In a user namespace, root's files have whichever owner the root folder has.
    if status.st_uid not in (os.geteuid(), 0, os.stat(os.sep).st_uid) or (is_shared and not is_sticky):
        raise Unavailable(f"Another user can write to {path}, so the shim is not loaded from there.", _CHOOSE_ANOTHER)


def _is_own_group(gid: int) -> bool:
    """Return whether the group is only this user's, as on systems that give each user one and set umask 002."""
    import grp
    import pwd

    with contextlib.suppress(KeyError):
        group, user = grp.getgrgid(gid), pwd.getpwuid(os.geteuid()).pw_name
        return group.gr_name == user and set(group.gr_mem) <= {user}
    return False
