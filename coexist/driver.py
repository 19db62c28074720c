"""The queries of the CUDA driver that adapters may use. None of them makes a context."""

from coexist.base.cuda import CudaDevice as Device
from coexist.base.cuda import (
    foreign_context_is_current,
    has_primary_context,
    has_started,
    library,
    may_have_gpu,
    start_and_list,
)

__all__ = [
    "Device",
    "foreign_context_is_current",
    "has_primary_context",
    "has_started",
    "library",
    "may_have_gpu",
    "start_and_list",
]
