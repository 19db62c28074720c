"""Lets a function use `multiprocessing` with `spawn` or `forkserver`.

Their children expect to find the script's definitions by running it again, which must not happen. So a worker sends
along those that it has.
"""

import contextlib
import multiprocessing.spawn
import pickle
import sys
from types import FunctionType, ModuleType
from typing import Any

from coexist import registry
from coexist.analysis import origins
from coexist.errors import TransferError
from coexist.ipc.connection import Payload
from coexist.ipc.pool import Pool
from coexist.pickling import payloads
from coexist.pickling.values import Call, Destination

# It runs before the child has its `sys.path`.
_LOAD = f"import sys; sys.path[:] = path; exec(bootstrap); import {__name__} as here; here.load(data)"


def make_way_for_main() -> None:
    sys.modules["__main__"] = ModuleType("__main__")
    origins.stand_ins.add(sys.modules["__main__"])


def send_definitions_along() -> None:
    usual = multiprocessing.spawn.get_preparation_data

    def preparation_data(name: str) -> dict[str, Any]:
        given = {"path": sys.path, "bootstrap": registry.bootstrap_statement(), "data": _definitions()}
        return {**usual(name), "coexist": Call(exec, _LOAD, given)}

    multiprocessing.spawn.get_preparation_data = preparation_data


def load(data: bytes) -> None:
    make_way_for_main()
    for payload in pickle.loads(data):
        Payload(*payload).open()
    send_definitions_along()


def _definitions() -> bytes:
    names = vars(sys.modules["__main__"]).values()
    own = [value for value in names if isinstance(value, type | FunctionType) and value.__module__ == "__main__"]
    return pickle.dumps(_packed(own) or [payload for each in own for payload in _packed([each])])


def _packed(definitions: list[Any]) -> list[tuple[bytes, list[Any]]]:
    with contextlib.suppress(TransferError):
        return [payloads.detached(payloads.pack(definitions, Pool(), Destination(), {}))]
    return []
