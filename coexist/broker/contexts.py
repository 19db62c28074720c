"""What a CUDA context has been measured to cost, for each model of card, driver and framework.

The figures are kept in a file of the user's. It can be deleted at any time, and they are then measured again.
"""

import contextlib
import json
import os
import tempfile
from collections.abc import Collection, Iterable

from coexist.config import Config
from coexist.config.units import GRANULE, MiB

VERSION = 1
#: No context is as large as this, so a larger figure is a wrong one.
LARGEST = 4096 * MiB

#: Pairs of frameworks, joined by "+", and bytes. With no framework it is the bare context.
Measured = tuple[tuple[str, int], ...]

# By the file's path, and then as in the file. It stands in where the file cannot be written.
_unsaved: dict[str, dict[str, dict[str, int]]] = {}


def path() -> str:
    import platformdirs

    return os.path.join(platformdirs.user_state_dir("coexist"), "contexts.json")


def recall(model: str) -> Measured:
    return tuple(sorted(_load().get(model, {}).items()))


def bare(measured: Measured) -> int:
    """The cost of a context in which nothing has run, or 0 if that has not been measured."""
    return dict(measured).get("", 0)


def expected(measured: Measured, frameworks: Collection[str] | None, config: Config) -> int:
    """The bytes to reserve for the context of a process that runs these frameworks or, with None, any."""
    sizes = [size for key, size in measured if not key or frameworks is None or set(key.split("+")) <= set(frameworks)]
    if "context" not in config.sources:
        sizes.append(bare(measured) * 4 // 3)  # It grows as cuBLAS and cuDNN load their kernels.
    largest = max(sizes, default=0)
    return max(config.context, -(-largest // GRANULE) * GRANULE)


def remember(model: str, frameworks: Iterable[str], size: int) -> None:
    """Keep the figure, if it is the largest so far for these frameworks."""
    models, key = _load(), "+".join(sorted(frameworks))
    if not models.get(model, {}).get(key, 0) < size <= LARGEST:
        return
    models.setdefault(model, {})[key] = size
    try:
        _save(models)
    except OSError:
        _unsaved[path()] = models


def _load() -> dict[str, dict[str, int]]:
    if path() in _unsaved:
        return _unsaved[path()]
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        with open(path(), "rb") as file:
            models = json.load(file)["models"]
        return {
            model: {key: size for key, size in sizes.items() if type(size) is int and 0 < size <= LARGEST}
            for model, sizes in models.items()
        }
    return {}


def _save(models: dict[str, dict[str, int]]) -> None:
    folder = os.path.dirname(path())
    if not os.path.isabs(folder):
        raise FileNotFoundError("There is no home folder.")
    os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as drafts:
        with open(draft := os.path.join(drafts, "draft"), "w") as file:
            json.dump({"version": VERSION, "models": models}, file, indent=1)
        os.replace(draft, path())
