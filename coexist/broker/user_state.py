"""Reads and writes the JSON files in the user's own state folder."""

import json
import os
import tempfile
from typing import Any

#: What reading a damaged file, or using its contents, may raise.
DAMAGE = (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError)


def path_of(name: str) -> str:
    """Return the path of the file with this name."""
    import platformdirs

    return os.path.join(platformdirs.user_state_dir("coexist"), name)


def make_folder(path: str) -> str:
    """Create the folder of this file if need be, and return it."""
    folder = os.path.dirname(path)
    if not os.path.isabs(folder):
        raise FileNotFoundError("There is no home folder.")
    os.makedirs(folder, exist_ok=True)
    return folder


def write(path: str, contents: Any) -> None:
    """Replace the file in one step, so that no reader sees part of it."""
    with tempfile.TemporaryDirectory(dir=make_folder(path)) as drafts:
        draft = os.path.join(drafts, "draft")
        with open(draft, "w") as file:
            json.dump(contents, file, indent=1)
        os.replace(draft, path)
