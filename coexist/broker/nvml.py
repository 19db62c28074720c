"""What NVML says of the machine's GPUs. Asking it starts no CUDA context."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from coexist.text import printable

_initialised = False


class Holder(NamedTuple):
    pid: int
    #: None where NVML gives no figure, as under WSL.
    used: int | None
    #: Empty if the pid means nothing here, as in many containers.
    program: str
    #: Its parent, and so on up.
    ancestors: tuple[int, ...] = ()


class Card(NamedTuple):
    uuid: str
    name: str
    #: As CUDA counts it, without what the driver keeps. None if NVML will not say.
    total: int | None
    free: int | None
    exclusive: bool
    mig: bool
    #: None if NVML will not say.
    holders: tuple[Holder, ...] | None


class Unavailable(Exception):
    """Its text says why."""


def cards() -> list[Card]:
    """All of the machine's, whatever CUDA_VISIBLE_DEVICES says, in PCI order."""
    global _initialised
    import pynvml

    try:
        if not _initialised:  # It stays so, because starting it can take a second.
            pynvml.nvmlInit()
            _initialised = True
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        return [_card(handle) for handle in sorted(handles, key=_bus_address)]
    except pynvml.NVMLError as error:
        raise Unavailable(str(error)) from None


def versions() -> dict[str, str]:
    """The driver's, and the newest CUDA that it supports. Empty if NVML will not say."""
    import pynvml

    with contextlib.suppress(Unavailable, pynvml.NVMLError):
        cards()
        cuda = pynvml.nvmlSystemGetCudaDriverVersion_v2()
        return {"version": pynvml.nvmlSystemGetDriverVersion(), "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}"}
    return {}


def lineage(pid: int) -> tuple[int, ...]:
    """The process, its parent, and so on up."""
    found = [pid]
    with contextlib.suppress(OSError, IndexError):
        while len(found) < 100:
            with open(f"/proc/{found[-1]}/stat", "rb") as file:
                found.append(int(file.read().rpartition(b")")[2].split()[1]))
    return tuple(filter(None, found))


def _ask(question: Callable[..., Any], *arguments: Any) -> Any:
    import pynvml

    try:
        return question(*arguments)
    except pynvml.NVMLError:
        return None


def _bus_address(handle: Any) -> tuple[int, ...]:
    import pynvml

    place = _ask(pynvml.nvmlDeviceGetPciInfo, handle)
    return (place.domain, place.bus, place.device) if place else ()


def _card(handle: Any) -> Card:
    import pynvml

    read_memory = pynvml.nvmlDeviceGetMemoryInfo
    memory = _ask(read_memory, handle, pynvml.nvmlMemory_v2) or _ask(read_memory, handle)
    rows = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    return Card(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=_ask(pynvml.nvmlDeviceGetName, handle) or "GPU",
        total=memory.total - getattr(memory, "reserved", 0) if memory else None,
        free=memory.free if memory else None,
        exclusive=_ask(pynvml.nvmlDeviceGetComputeMode, handle) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        mig=(_ask(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0] == pynvml.NVML_DEVICE_MIG_ENABLE,
        holders=None
        if rows is None
        else tuple(Holder(r.pid, r.usedGpuMemory, _program(r.pid), lineage(r.pid)[1:]) for r in rows),
    )


def _program(pid: int) -> str:
    try:
        with open(f"/proc/{pid}/comm", errors="replace") as file:
            name = file.read().removesuffix("\n")
    except OSError:
        return ""
    return printable(name) or "?"


def _after_fork() -> None:
    global _initialised
    _initialised = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
