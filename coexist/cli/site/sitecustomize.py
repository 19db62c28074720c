"""Python runs this at start-up under `coexist run`. It loads nothing until the script imports a framework.

It may run in any interpreter, so it keeps to old syntax and the standard library.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any


class FirstImportHook:
    """An import hook that has coexist set its caps when the first framework is imported, and then removes itself."""

    def __init__(self, instructions: Any) -> None:
        self._instructions = instructions

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        """Set the caps if this module is a framework, and leave the finding to the other finders."""
        if name not in self._instructions["modules"]:
            return None
        sys.meta_path.remove(self)
        try:
            if importlib.util.find_spec("coexist") is None:
                exec(self._instructions["bootstrap"])
            # The script may have another release of coexist, so this name must be the same in all of them.
            from coexist.cli.inside import take_up
        except Exception:
            print(
                f"coexist: {sys.executable} cannot run coexist, so {name} is watched but not capped.",
                file=sys.stderr,
            )
        else:
            take_up(self._instructions)
        return importlib.util.find_spec(name)


def run_shadowed_sitecustomize() -> None:
    """Take this folder off the path, and run any other `sitecustomize` that this file has shadowed."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


try:
    run_shadowed_sitecustomize()
finally:
    if "COEXIST_RUN" in os.environ:
        sys.meta_path.insert(0, FirstImportHook(json.loads(os.environ["COEXIST_RUN"])))
