"""Lets a function in a worker use `multiprocessing` with `spawn` or `forkserver`.

Their children expect to find the script's definitions by running it again, which must not happen. So a worker sends
them the definitions that it has, with the data that `multiprocessing` sends to each new child.
"""

import multiprocessing.spawn
import pickle
import sys
from types import FunctionType, ModuleType
from typing import Any

from coexist import registry
from coexist.analysis import origins
from coexist.base import log
from coexist.errors import TransferError
from coexist.ipc.connection import Payload
from coexist.ipc.pool import Pool
from coexist.pickling import payloads
from coexist.pickling.values import CallOnLoad, Destination

# A child runs this as it unpickles that data, which is before it has its `sys.path`.
_CHILD_SOURCE = f"""
import sys
sys.path[:] = path
exec(bootstrap)
from {__name__} import load_definitions
load_definitions(definitions)
"""


def replace_main_module() -> None:
    """Make `__main__` an empty module, for the script's definitions to arrive in."""
    sys.modules["__main__"] = ModuleType("__main__")
    origins.shadow_modules.add(sys.modules["__main__"])


def send_definitions_to_children() -> None:
    """Patch `multiprocessing`, so that each child that it spawns gets the functions and classes in `__main__`."""
    original = multiprocessing.spawn.get_preparation_data

    def get_preparation_data(name: str) -> dict[str, Any]:
        namespace = {"path": sys.path, "bootstrap": registry.bootstrap_statement(), "definitions": _dump_definitions()}
        return {**original(name), "coexist": CallOnLoad(exec, _CHILD_SOURCE, namespace)}

    multiprocessing.spawn.get_preparation_data = get_preparation_data


def load_definitions(definitions: bytes) -> None:
    """In a spawned child, put the definitions in `__main__`, and prepare to pass them on to its own children."""
    replace_main_module()
    for fields in pickle.loads(definitions):
        Payload(*fields).load()
    send_definitions_to_children()


def _dump_definitions() -> bytes:
    """Pickle the script's functions and classes together or, if that fails, each one that can be pickled."""
    values = vars(sys.modules["__main__"]).values()
    definitions = [each for each in values if isinstance(each, type | FunctionType) and each.__module__ == "__main__"]
    if together := _try_to_pack(definitions):
        return pickle.dumps([together])
    separate = [_try_to_pack([each]) for each in definitions]
    return pickle.dumps([packed for packed in separate if packed])


def _try_to_pack(definitions: list[Any]) -> tuple[bytes, list[Any]] | None:
    """Return the fields of a payload that needs no shared memory, or None if the definitions cannot be pickled."""
    with log.ignoring("packing the script's definitions for a spawned child", TransferError):
        return payloads.detached(payloads.pack(definitions, Pool(), Destination(), {}))
    return None
