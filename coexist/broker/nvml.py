"""What NVML says of the machine's GPUs. Asking it starts no CUDA context."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from coexist.base import lifecycle, linux
from coexist.base.lifecycle import Phase
from coexist.config.units import MiB

#: CUDA 13 builds nothing for a lower compute capability, though its driver may still run such cards.
LOWEST_FOR_CUDA_13 = (7, 5)
# A card with no process on it has less than this in use.
_IDLE_BYTES = 64 * MiB

_initialised = False


class GpuProcess(NamedTuple):
    pid: int
    #: None where NVML gives no figure, as under WSL.
    used: int | None
    #: Empty if the pid means nothing here, as in many containers.
    program: str
    #: Its parent, and so on up.
    ancestors: tuple[int, ...] = ()
    #: Whether it is a graphics process too.
    draws: bool = False


class NvmlDevice(NamedTuple):
    """One GPU. All but `error` is missing from one that NVML counts and cannot read."""

    uuid: str = ""
    name: str = ""
    #: As CUDA counts it, without what the driver keeps. None if NVML will not say.
    total: int | None = None
    free: int | None = None
    exclusive: bool = False
    mig: bool = False
    #: Its compute processes. None if NVML will not say, or its list makes no sense.
    holders: tuple[GpuProcess, ...] | None = None
    #: Bytes held by processes that only draw.
    graphics: int = 0
    has_display: bool = False
    capability: tuple[int, int] | None = None
    driver: str = ""
    error: str = ""


class Unavailable(Exception):
    """Its text says why."""


def cards() -> list[NvmlDevice]:
    """All of the machine's, whatever CUDA_VISIBLE_DEVICES says, in PCI order."""
    global _initialised
    import pynvml

    try:
        if not _initialised:  # It stays so, because starting it can take a second.
            pynvml.nvmlInit()
            _initialised = True
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise Unavailable(str(error)) from None
    found: list[tuple[tuple[int, ...], NvmlDevice]] = []
    for index in range(count):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            found.append((_bus_address(handle), _card(handle)))
        except pynvml.NVMLError as error:
            found.append(((), NvmlDevice(error=f"NVML cannot read its GPU {index} ({error}).")))
    return [card for _, card in sorted(found, key=lambda pair: pair[0])]


def used_by(pid: int, holders: Sequence[GpuProcess] | None) -> int:
    """The bytes that NVML charges to this process itself, without its descendants."""
    return sum(holder.used or 0 for holder in holders or () if holder.pid == pid)


def versions() -> dict[str, str]:
    """The driver's, and the newest CUDA that it supports. Empty if NVML will not say."""
    import pynvml

    with contextlib.suppress(Unavailable, pynvml.NVMLError):
        cards()
        cuda = pynvml.nvmlSystemGetCudaDriverVersion_v2()
        return {"version": pynvml.nvmlSystemGetDriverVersion(), "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}"}
    return {}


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


def _card(handle: Any) -> NvmlDevice:
    import pynvml

    read_memory = pynvml.nvmlDeviceGetMemoryInfo
    memory = _ask(read_memory, handle, pynvml.nvmlMemory_v2) or _ask(read_memory, handle)
    total = memory.total - getattr(memory, "reserved", 0) if memory else None
    holders, graphics = _processes(handle, total - memory.free if memory else 0)
    return NvmlDevice(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=_ask(pynvml.nvmlDeviceGetName, handle) or "GPU",
        total=total,
        free=memory.free if memory else None,
        exclusive=_ask(pynvml.nvmlDeviceGetComputeMode, handle) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        mig=(_ask(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0] == pynvml.NVML_DEVICE_MIG_ENABLE,
        holders=holders,
        graphics=graphics,
        has_display=bool(_ask(pynvml.nvmlDeviceGetDisplayActive, handle)),
        capability=_ask(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        driver=_ask(pynvml.nvmlSystemGetDriverVersion) or "",
    )


def _processes(handle: Any, used: int) -> tuple[tuple[GpuProcess, ...] | None, int]:
    """The card's compute processes, if NVML's lists can be believed, and the bytes of those that only draw."""
    import pynvml

    computing = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    if computing is None:
        return None, 0
    listed = {row.pid for row in computing}
    clients = _ask(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle) or []
    computing += [row for row in clients if row.pid not in listed]
    drawing = {row.pid: row for row in _ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []}
    if not _is_plausible([*computing, *drawing.values()], used):
        return None, 0
    holders = tuple(
        GpuProcess(
            row.pid, row.usedGpuMemory, linux.program_name(row.pid), linux.lineage(row.pid)[1:], row.pid in drawing
        )
        for row in computing
    )
    only_drawing = drawing.keys() - {holder.pid for holder in holders}
    return holders, sum(drawing[pid].usedGpuMemory or 0 for pid in only_drawing)


def _is_plausible(processes: list[Any], used: int) -> bool:
    """Whether a card's process list can be believed.

    The driver leaves out other pid namespaces, and under gVisor the whole sandbox is pid 1.
    """
    return any(process.pid != 1 for process in processes) if processes else used <= _IDLE_BYTES


@lifecycle.hook(Phase.FORGET_PARENT)
def _after_fork() -> None:
    global _initialised
    _initialised = False
