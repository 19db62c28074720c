"""Puts the shim in a folder of the user's own, under the driver's name and beside a link to the driver.

    libcuda.so.1           a copy of the shim
    libcuda.so             a link to that
    libcoexist-driver.so   a link to NVIDIA's libcuda.so.1

There is a folder for each shim and driver. None is ever changed, so an upgrade does not disturb a running program.
"""

import contextlib
import ctypes
import hashlib
import os
import stat
import tempfile
from pathlib import Path

from coexist.base import cuda, linux

BUILT = Path(__file__).with_name("libshim.so")
#: The problem and the fix, if that file is missing.
NOT_BUILT = (
    "coexist was installed without its shim, which needs a C compiler to build.",
    "Install gcc, and then coexist again, with pip's --force-reinstall --no-deps --no-cache-dir.",
)

_RTLD_DI_ORIGIN = 6
_PATH_MAX = 4096
# The loader splits its variables at these, or expands them.
_SPECIAL_CHARACTERS = ":;$"
_CHOOSE_ANOTHER = "Set XDG_STATE_HOME to a folder that only you can write to."


class Unavailable(Exception):
    """The shim cannot be installed. The arguments are the problem and the fix."""


def install(library_path: str, driver_version: str) -> Path:
    """Return the folder for the driver that a program with this LD_LIBRARY_PATH loads, or raise `Unavailable`."""
    try:
        shim = BUILT.read_bytes()
    except FileNotFoundError:
        raise Unavailable(*NOT_BUILT) from None
    driver = _find_driver(library_path, shim)
    parent = _parent_folder()
    try:
        status = driver.stat()
        identity = (driver, driver.resolve(), status.st_size, status.st_mtime_ns, driver_version, os.uname().release)
        folder = parent / hashlib.sha256(shim + repr(identity).encode()).hexdigest()[:16]
        _make_folders(parent)
        if not all((folder / name).exists() for name in (cuda.LIBRARY, "libcuda.so", cuda.DRIVER_LINK)):
            _write_files(folder, shim, driver)
        for path in (folder / cuda.LIBRARY, folder, *folder.parents):
            _check_private(path)
    except OSError as error:
        raise Unavailable(f"The shim cannot be put in {parent}: {error.strerror}.", _CHOOSE_ANOTHER) from None
    return folder


def _find_driver(library_path: str, shim: bytes) -> Path:
    """Return the path of NVIDIA's library. Its links are not resolved, since an upgrade removes their target."""
    listed = (Path(folder, cuda.LIBRARY) for folder in library_path.split(os.pathsep) if folder)
    found = next((path for path in listed if _is_for_same_machine(path, shim)), None) or _ask_loader()
    link = found.with_name(cuda.DRIVER_LINK)
    return link.readlink() if link.is_symlink() else found.absolute()  # This process may be behind a shim itself.


def _is_for_same_machine(library: Path, shim: bytes) -> bool:
    """Return whether the file has the shim's ELF class, type and machine. The loader passes over a 32-bit driver."""
    with contextlib.suppress(OSError), library.open("rb") as file:
        header = file.read(20)
        return (header[:6], header[16:]) == (shim[:6], shim[16:20])
    return False


def _ask_loader() -> Path:
    try:
        handle = ctypes.c_void_p(cuda.library()._handle)
    except OSError as error:
        raise Unavailable(f"CUDA's driver cannot be loaded: {error}.", "Install NVIDIA's driver.") from None
    folder = ctypes.create_string_buffer(_PATH_MAX)
    linux.libc().dlinfo(handle, _RTLD_DI_ORIGIN, folder)
    return Path(os.fsdecode(folder.value), cuda.LIBRARY)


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


def _write_files(folder: Path, shim: bytes, driver: Path) -> None:
    """Put each file in place whole, and the shim last, since another program may be doing the same."""
    folder.mkdir(0o755, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        drafts = Path(name)
        (drafts / cuda.DRIVER_LINK).symlink_to(driver)
        (drafts / "libcuda.so").symlink_to(cuda.LIBRARY)
        (drafts / cuda.LIBRARY).write_bytes(shim)
        (drafts / cuda.LIBRARY).chmod(0o755)
        for file in (cuda.DRIVER_LINK, "libcuda.so", cuda.LIBRARY):
            (drafts / file).replace(folder / file)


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
