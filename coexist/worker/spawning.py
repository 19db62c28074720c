"""Lets a function in a worker use `multiprocessing` or `multiprocess` with `spawn` or `forkserver`.

Their children expect to find the script's definitions by running it again, which must not happen. So a worker sends
them the definitions that it has, with the data that `multiprocessing` sends to each new child.
"""

import multiprocessing.spawn
import pickle
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

from coexist import registry
from coexist.analysis import graph, origins
from coexist.base import loaders, log
from coexist.errors import TransferError
from coexist.ipc.connection import Payload
from coexist.ipc.pool import Pool
from coexist.pickling import payloads
from coexist.pickling.values import CallOnLoad, Destination
from coexist.worker import children

# `multiprocess` is a fork of `multiprocessing` that pickles with dill.
_FORKED_SPAWN = "multiprocess.spawn"

# A child runs this as it unpickles that data, which is before it has its `sys.path`.
_CHILD_SOURCE = f"""
import sys
sys.path[:] = path
exec(bootstrap)
from coexist.worker.relays import install_in_spawned_child
from {__name__} import load_definitions
install_in_spawned_child(inheritance)
load_definitions(definitions)
"""


def replace_main_module() -> None:
    """Make `__main__` an empty module, for the script's definitions to arrive in."""
    sys.modules["__main__"] = ModuleType("__main__")
    origins.shadow_modules.add(sys.modules["__main__"])


def send_definitions_to_children() -> None:
    """Patch both libraries, so that each child that they spawn gets the functions and classes in `__main__`."""
    _patch(multiprocessing.spawn)
    if module := origins.loaded(_FORKED_SPAWN):
        _patch(module)
    else:
        sys.meta_path.insert(0, _PatchOnImport())


def load_definitions(definitions: bytes) -> None:
    """In a spawned child, put the definitions in `__main__`, and prepare to pass them on to its own children."""
    replace_main_module()
    for fields in pickle.loads(definitions):
        definitions_by_name = Payload(*fields).load()  # This may replace `__main__`.
        vars(sys.modules["__main__"]).update(definitions_by_name)
    if dill := origins.loaded("dill._dill"):  # It gives a function the globals of the `__main__` that it first saw.
        vars(dill)["_main_module"] = sys.modules["__main__"]
    send_definitions_to_children()


class _PatchOnImport(MetaPathFinder):
    """Patches `multiprocess` when it is imported."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name != _FORKED_SPAWN:
            return None
        return loaders.find_wrapped_spec(self, name, path, target, self._execute)

    def _execute(self, loader: Loader, module: ModuleType) -> None:
        loader.exec_module(module)
        _patch(module)


def _patch(spawn: Any) -> None:
    original = spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        namespace = {
            "path": sys.path,
            "bootstrap": registry.bootstrap_statement(),
            "inheritance": children.Inheritance(spawn.reduction),
            "definitions": _dump_definitions(),
        }
        return {**original(name), "coexist": CallOnLoad(exec, _CHILD_SOURCE, namespace)}

    spawn.get_preparation_data = get_preparation_data


def _dump_definitions() -> bytes:
    """Pickle the script's functions and classes together or, if that fails, each one that can be pickled."""
    main = sys.modules["__main__"]
    definitions = {name: each for name, each in vars(main).items() if _is_definition(each)}
    if together := _try_to_pack(definitions):
        return pickle.dumps([together])
    separate = [_try_to_pack({name: each}) for name, each in definitions.items()]
    return pickle.dumps([packed for packed in separate if packed])


def _is_definition(value: Any) -> bool:
    """Return whether this is one of the script's functions or classes, or what a decorator made of one."""
    is_code = isinstance(value, type | FunctionType) or "__wrapped__" in graph.attributes(value)
    return is_code and value.__module__ == "__main__"


def _try_to_pack(definitions: dict[str, Any]) -> tuple[bytes, list[Any]] | None:
    """Return the fields of a payload that needs no shared memory, or None if the definitions cannot be pickled."""
    with log.ignoring("packing the script's definitions for a spawned child", TransferError):
        return payloads.detached(payloads.pack(definitions, Pool(), Destination(), {}))
    return None
