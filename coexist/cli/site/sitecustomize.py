"""Python runs this at start-up under `coexist run`. It loads nothing until the script imports a framework.

It may run in any interpreter, so it keeps to old syntax and the standard library.
"""

import importlib.machinery
import importlib.util
import json
import os
import sys
from typing import Any


class FirstFramework:
    def __init__(self, orders: Any) -> None:
        self._orders = orders

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in self._orders["modules"]:
            return None
        sys.meta_path.remove(self)
        try:
            if importlib.util.find_spec("coexist") is None:
                exec(self._orders["bootstrap"])
            from coexist.cli.inside import take_up
        except Exception:
            print(
                f"coexist: {sys.executable} cannot run coexist, so {name} is watched but not capped.",
                file=sys.stderr,
            )
        else:
            take_up(self._orders)
        return importlib.util.find_spec(name)


def run_the_hidden_one() -> None:
    """This file stands in front of any that the interpreter has."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


try:
    run_the_hidden_one()
finally:
    if "COEXIST_RUN" in os.environ:
        sys.meta_path.insert(0, FirstFramework(json.loads(os.environ["COEXIST_RUN"])))
