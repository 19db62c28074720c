"""Let TensorFlow, PyTorch, CuPy, JAX and other CUDA libraries share a GPU."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from coexist.errors import (
    BudgetError,
    ConfigError,
    Error,
    IsolationWarning,
    OutOfMemory,
    RemoteError,
    TransferError,
    WorkerDied,
)

# Each is imported at its first use, so that a script pays only for what it needs.
_MODULES = {
    "Channel": "channels.channel",
    "Pipeline": "api.pipeline",
    "Plan": "broker.plans",
    "Pool": "api.pool",
    "Proxy": "api.proxy",
    "Task": "api.task",
    "Worker": "api.worker",
    "by_reference": "pickling.by_reference",
    "convert": "pickling.convert",
    "empty": "ipc.shared",
    "launch": "api.launch",
    "partition": "api.partition",
    "pipeline": "api.pipeline",
    "plan": "api.launch",
    "preload": "api.preload",
    "stage": "api.stage",
    "status": "api.status",
    "task": "api.task",
}

if TYPE_CHECKING:
    from coexist.api.launch import launch, plan
    from coexist.api.partition import partition
    from coexist.api.pipeline import Pipeline, pipeline
    from coexist.api.pool import Pool
    from coexist.api.preload import preload
    from coexist.api.proxy import Proxy
    from coexist.api.stage import stage
    from coexist.api.status import status
    from coexist.api.task import Task, task
    from coexist.api.worker import Worker
    from coexist.broker.plans import Plan
    from coexist.channels.channel import Channel
    from coexist.ipc.shared import empty
    from coexist.pickling.by_reference import by_reference
    from coexist.pickling.convert import convert
else:

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            value = globals()[name] = getattr(_import(_MODULES[name]), name)
            return value
        if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"coexist.{name}"):
            return _import(name)
        raise AttributeError(f"module 'coexist' has no attribute {name!r}")


def load_ipython_extension(shell: Any) -> None:
    """Let the kernel's GPU memory sleep between cells while another program waits. `%load_ext coexist` calls this."""
    importlib.import_module("coexist.api.notebook").load(shell)


def unload_ipython_extension(shell: Any) -> None:
    """Undo `load_ipython_extension`. `%unload_ext coexist` calls this."""
    importlib.import_module("coexist.api.notebook").unload(shell)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__all__ = [
    "BudgetError",
    "Channel",
    "ConfigError",
    "Error",
    "IsolationWarning",
    "OutOfMemory",
    "Pipeline",
    "Plan",
    "Pool",
    "Proxy",
    "RemoteError",
    "Task",
    "TransferError",
    "Worker",
    "WorkerDied",
    "by_reference",
    "convert",
    "empty",
    "launch",
    "partition",
    "pipeline",
    "plan",
    "preload",
    "stage",
    "status",
    "task",
]


def _import(module: str) -> object:
    """Import one of coexist's modules with signals deferred, since importlib would swallow a `TimeoutError`."""
    from coexist.base import signals

    return signals.deferred(importlib.import_module)(f"coexist.{module}")
