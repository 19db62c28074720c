"""Let TensorFlow, PyTorch, CuPy, JAX and other CUDA libraries share a GPU."""

from coexist.api.launch import launch, plan
from coexist.api.partition import partition
from coexist.api.pipeline import pipeline
from coexist.api.status import status
from coexist.api.task import task
from coexist.api.worker import Worker
from coexist.channels.channel import Channel
from coexist.errors import (
    BudgetError,
    ConfigError,
    Error,
    OutOfMemory,
    RemoteError,
    TransferError,
    WorkerDied,
)
from coexist.transport.convert import convert
from coexist.transport.shared import empty

__all__ = [
    "BudgetError",
    "Channel",
    "ConfigError",
    "Error",
    "OutOfMemory",
    "RemoteError",
    "TransferError",
    "Worker",
    "WorkerDied",
    "convert",
    "empty",
    "launch",
    "partition",
    "pipeline",
    "plan",
    "status",
    "task",
]
