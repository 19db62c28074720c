"""Tells what a folder holds: installed libraries, a conda environment, or CUDA libraries from PyPI."""

import functools
import glob
import os
import re
import sys

from coexist.analysis import origins


def split(search_path: str) -> list[str]:
    """Return the folders in a variable such as PYTHONPATH, leaving out empty entries."""
    return [folder for folder in search_path.split(os.pathsep) if folder]


def is_conda_prefix(prefix: str) -> bool:
    """Return whether the folder is the root of a conda environment."""
    return os.path.isdir(os.path.join(prefix, "conda-meta"))


def holds_libraries(folder: str) -> bool:
    """Return whether an entry of a search path holds installed libraries, as opposed to the user's own code."""
    if re.fullmatch(r"python[0-9]+\.zip", os.path.basename(folder)):
        return True
    is_conda_lib = os.path.normpath(folder) == os.path.join(sys.prefix, "lib") and is_conda_prefix(sys.prefix)
    return is_conda_lib or origins.is_installed_at(os.path.join(folder, "_"))


@functools.cache
def cuda_libraries_under(entry: str) -> list[str]:
    """Return the folders under this entry of `sys.path` in which wheels have put CUDA libraries."""
    libraries = [*glob.glob("nvidia/*/lib/*.so*", root_dir=entry), *glob.glob("*/lib/libcudnn*.so*", root_dir=entry)]
    return sorted({os.path.join(entry, os.path.dirname(library)) for library in libraries})
