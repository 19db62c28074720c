"""Reads the machine's GPUs and their processes from NVML, which starts no CUDA context."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from coexist.base import lifecycle, linux, waits
from coexist.base.lifecycle import Phase
from coexist.config.units import MiB

#: CUDA 13 builds nothing for a lower compute capability, though its driver may still run such GPUs.
LOWEST_FOR_CUDA_13 = (7, 5)
# A GPU with no process on it has less than this in use.
_IDLE_BYTES = 64 * MiB

#: NVML can take tens of seconds to start on a large machine. With a faulty GPU, any call may never return.
ANSWER_SECONDS = 60.0

_initialised = False
# The last query that did not end in time.
_overdue: Future[Any] | None = None


class GpuProcess(NamedTuple):
    """A compute process on one GPU."""

    pid: int
    #: None where NVML gives no figure, as under WSL.
    used: int | None
    #: Empty if the pid means nothing here, as in many containers.
    program: str
    #: Its parent, and so on up.
    ancestors: tuple[int, ...] = ()
    #: Whether it is a graphics process too.
    is_graphics: bool = False


class NvmlDevice(NamedTuple):
    """One GPU. If NVML counts it but cannot read it, only `error` is set."""

    uuid: str = ""
    name: str = ""
    #: As CUDA counts it, without what the driver keeps. None if NVML gives no figure.
    total: int | None = None
    free: int | None = None
    exclusive: bool = False
    mig: bool = False
    #: Its compute processes. None if NVML gives no list, or one that is implausible.
    processes: tuple[GpuProcess, ...] | None = None
    #: The bytes of the processes that are only graphics processes.
    graphics: int = 0
    has_display: bool = False
    capability: tuple[int, int] | None = None
    driver: str = ""
    error: str = ""


class Unavailable(Exception):
    """NVML cannot be used. The text says why."""


def list_devices() -> list[NvmlDevice]:
    """Return all of the machine's GPUs in PCI order, whatever CUDA_VISIBLE_DEVICES says.

    NVML is asked on another thread, since neither a signal nor a timeout can end a call of the driver.
    """
    global _overdue
    if _overdue is None or _overdue.done():
        try:
            query = waits.run_in_thread(_list_devices, "coexist-nvml")
        except RuntimeError:  # The interpreter is exiting.
            return _list_devices()
        waits.until(query.done, [query], ANSWER_SECONDS)
        if query.done():
            return query.result()
        _overdue = query
    raise Unavailable(f"it has not answered in {ANSWER_SECONDS:g} seconds")


def _list_devices() -> list[NvmlDevice]:
    global _initialised
    import pynvml

    try:
        if not _initialised:  # It is never shut down, because starting it can take a second.
            pynvml.nvmlInit()
            _initialised = True
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        raise Unavailable(str(error)) from None
    addressed: list[tuple[tuple[int, ...], NvmlDevice]] = []
    for index in range(count):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            addressed.append((_pci_address(handle), _read_device(handle)))
        except pynvml.NVMLError as error:
            addressed.append(((), NvmlDevice(error=f"NVML cannot read its GPU {index} ({error}).")))
    return [device for _, device in sorted(addressed, key=lambda pair: pair[0])]


def used_by(pid: int, processes: Sequence[GpuProcess] | None) -> int:
    """Return the bytes that NVML charges to this process itself, without its descendants."""
    return total_used([process for process in processes or () if process.pid == pid])


def total_used(processes: Sequence[GpuProcess]) -> int:
    """Return the bytes that NVML charges to these processes."""
    return sum(process.used or 0 for process in processes)


def versions() -> dict[str, str]:
    """Return the driver's "version" and the newest "cuda" that it supports, or nothing if NVML is unavailable."""
    import pynvml

    with contextlib.suppress(Unavailable, pynvml.NVMLError):
        list_devices()
        cuda = pynvml.nvmlSystemGetCudaDriverVersion_v2()
        return {"version": pynvml.nvmlSystemGetDriverVersion(), "cuda": f"{cuda // 1000}.{cuda % 1000 // 10}"}
    return {}


def _query(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return an NVML function's result, or None if it fails. Few GPUs support them all."""
    import pynvml

    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def _pci_address(handle: Any) -> tuple[int, ...]:
    import pynvml

    pci = _query(pynvml.nvmlDeviceGetPciInfo, handle)
    return (pci.domain, pci.bus, pci.device) if pci else ()


def _read_device(handle: Any) -> NvmlDevice:
    import pynvml

    read_memory = pynvml.nvmlDeviceGetMemoryInfo
    memory = _query(read_memory, handle, pynvml.nvmlMemory_v2) or _query(read_memory, handle)
    total = memory.total - getattr(memory, "reserved", 0) if memory else None
    processes, graphics = _read_processes(handle, used=total - memory.free if memory else 0)
    current_mig_mode, _pending = _query(pynvml.nvmlDeviceGetMigMode, handle) or (None, None)
    return NvmlDevice(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=_query(pynvml.nvmlDeviceGetName, handle) or "GPU",
        total=total,
        free=memory.free if memory else None,
        exclusive=_query(pynvml.nvmlDeviceGetComputeMode, handle) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        mig=current_mig_mode == pynvml.NVML_DEVICE_MIG_ENABLE,
        processes=processes,
        graphics=graphics,
        has_display=bool(_query(pynvml.nvmlDeviceGetDisplayActive, handle)),
        capability=_query(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        driver=_query(pynvml.nvmlSystemGetDriverVersion) or "",
    )


def _read_processes(handle: Any, used: int) -> tuple[tuple[GpuProcess, ...] | None, int]:
    """Return a device's `processes` and `graphics`, given the bytes that are in use on it."""
    import pynvml

    compute = _query(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    if compute is None:
        return None, 0
    listed = {row.pid for row in compute}
    mps_clients = _query(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle) or []
    compute += [row for row in mps_clients if row.pid not in listed]
    graphics = {row.pid: row for row in _query(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []}
    if not _is_plausible([*compute, *graphics.values()], used):
        return None, 0
    processes = tuple(
        GpuProcess(
            pid=row.pid,
            used=row.usedGpuMemory,
            program=linux.program_name(row.pid),
            ancestors=_ancestors_of(row.pid),
            is_graphics=row.pid in graphics,
        )
        for row in compute
    )
    only_graphics = graphics.keys() - {process.pid for process in processes}
    return processes, sum(graphics[pid].usedGpuMemory or 0 for pid in only_graphics)


def _ancestors_of(pid: int) -> tuple[int, ...]:
    """Return the process's parent, and so on up. A worker's orphan has other parents, but is still in its group."""
    lineage = linux.lineage(pid)
    leader = linux.group_of(pid)
    is_orphan_of_worker = leader not in lineage and linux.tag_of(pid) is not None
    return (leader, *lineage[1:]) if is_orphan_of_worker else lineage[1:]


def _is_plausible(rows: list[Any], used: int) -> bool:
    """Return whether a GPU's process list can be believed."""
    if not rows:  # The driver leaves out other pid namespaces.
        return used <= _IDLE_BYTES
    return any(row.pid != 1 for row in rows)  # Under gVisor the whole sandbox is pid 1.


@lifecycle.hook(Phase.FORGET_PARENT)
def _forget_initialisation() -> None:
    global _initialised, _overdue
    _initialised = False
    _overdue = None
