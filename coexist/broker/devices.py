"""Lists the GPUs that this program may use, in the order that CUDA would give them.

NVML is asked first. Where only the CUDA driver knows, a child process asks it, so that it stays unstarted here.
"""

import dataclasses
import functools
import os
import re
import sys
from collections.abc import Iterable, Mapping, Sequence

from coexist.base import cuda, memory, probes
from coexist.base.text import printable
from coexist.broker import contexts, nvml
from coexist.broker.contexts import ContextSizes
from coexist.broker.nvml import GpuProcess, NvmlDevice
from coexist.shim import variables as shim_variables

_PROBE_SECONDS = 60
_MPS_NOTE = (
    "MPS is running, under which killing one client can harm the others. So the watchdog only warns. "
    "A timeout or Ctrl-C still kills a worker that has not stopped within `grace`."
)


@dataclasses.dataclass(frozen=True)
class Gpu:
    """One GPU at one moment. Sizes are in bytes."""

    #: Its position among the visible GPUs.
    index: int
    uuid: str
    name: str
    total: int
    free: int
    #: Whether only one process at a time may have a context on it.
    exclusive: bool = False
    #: NVML's list of its compute processes, or None if there is no plausible one.
    holders: tuple[GpuProcess, ...] | None = ()
    #: Its entry for CUDA_VISIBLE_DEVICES, under PCI order.
    selector: str = ""
    #: What the processes that are only graphics processes use. No request waits for it to be freed.
    graphics: int = 0
    #: `graphics`, and all else that a display is likely to use. It is part of no share.
    estimated_graphics: int = 0
    has_display: bool = False
    under_mps: bool = False
    capability: tuple[int, int] | None = None
    #: Its name and its driver's version, on which the size of a context depends.
    model: str = ""
    #: What has been measured for that model.
    contexts: ContextSizes = ()
    #: The driver's version, if NVML gives it.
    driver: str = ""

    @property
    def processes(self) -> tuple[GpuProcess, ...]:
        """The compute processes that are known to be on it."""
        return self.holders or ()

    @property
    def is_attributed(self) -> bool:
        """Whether NVML tells which of this machine's processes uses how much."""
        return self.holders is not None and all(each.program and each.used is not None for each in self.holders)

    @property
    def used(self) -> int:
        """All that is in use, by anything."""
        return self.total - self.free

    @property
    def card(self) -> str:
        """Its name and size, on which a job's peak depends. MIG instances of all sizes have one name."""
        return f"{printable(self.name, 60)}, {round(self.total / 2**30)} GiB"

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name})"


@dataclasses.dataclass(frozen=True)
class Inventory:
    """A list of GPUs, with what is unknown about them."""

    gpus: tuple[Gpu, ...] = ()
    #: What could not be found out, and what follows from that. With no GPU, the first says why.
    notes: tuple[str, ...] = ()
    #: Whether the driver failed, so that there may be GPUs although none is listed.
    has_failed: bool = False


def inventory(visible: str | None = None) -> Inventory:
    """Return the GPUs that CUDA would show this process, or one with this value of CUDA_VISIBLE_DEVICES."""
    if visible is None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return Inventory(notes=("CUDA_VISIBLE_DEVICES hides every GPU.",))
    nvml_devices: list[NvmlDevice] = []
    nvml_error = "it lists no GPU"
    try:
        nvml_devices = nvml.list_devices()
    except nvml.Unavailable as error:
        nvml_error = str(error)
    notes = [device.error for device in nvml_devices if device.error]

    try:
        cuda_devices = _cuda_devices(nvml_devices, visible)
    except probes.ProbeFailed as failure:
        note = f"The CUDA driver does not start ({printable(str(failure))})."
        return Inventory(notes=(note, *notes), has_failed=True)
    if not cuda_devices:
        if not nvml_devices:
            return Inventory(notes=(f"There is no NVIDIA GPU or driver (NVML: {nvml_error}).",))
        if visible is not None:
            return Inventory(notes=(f"CUDA_VISIBLE_DEVICES={visible!r} names no GPU.", *notes))
        if any(not (device.error or device.mig) for device in nvml_devices):
            return Inventory(notes=("The CUDA driver finds no GPU, although NVML does.",), has_failed=True)
        return Inventory(notes=("The CUDA driver finds no GPU.", *notes))

    context_sizes = contexts.load_all()
    gpus = []
    for index, device in enumerate(cuda_devices):
        gpu, note = _describe(index, device, nvml_devices, nvml_error, context_sizes)
        gpus.append(gpu)
        if note:
            notes.append(note)
    if _is_under_mps():
        notes.append(_MPS_NOTE)
    return Inventory(tuple(gpus), tuple(dict.fromkeys(notes)))


def whole_machine() -> Inventory:
    """Return every GPU that NVML has figures for, whatever CUDA_VISIBLE_DEVICES says."""
    try:
        nvml_devices = nvml.list_devices()
    except nvml.Unavailable as error:
        return Inventory(notes=(f"NVML does not answer ({error}).",))
    gpus = tuple(
        _with_nvml_facts(Gpu(index, device.uuid, device.name, total=device.total, free=device.free), device)
        for index, device in enumerate(nvml_devices)
        if device.total is not None and device.free is not None and not device.mig
    )
    return Inventory(gpus, tuple(device.error for device in nvml_devices if device.error))


def whole_machine_with(planned: Iterable[Gpu]) -> Inventory:
    """Like `whole_machine`, with those of the planned GPUs that NVML does not list. No processes are known on them."""
    machine = whole_machine()
    listed = {gpu.uuid for gpu in machine.gpus}
    unlisted = {gpu.uuid: dataclasses.replace(gpu, holders=None) for gpu in planned if gpu.uuid not in listed}
    return dataclasses.replace(machine, gpus=(*machine.gpus, *unlisted.values()))


def lowest_capability() -> tuple[int, int] | None:
    """Return the compute capability of the oldest visible GPU or, if all are hidden, of the machine's oldest."""
    gpus = inventory().gpus or whole_machine().gpus
    return min((gpu.capability for gpu in gpus if gpu.capability), default=None)


def variables_to_select(gpus: Sequence[Gpu], among: Sequence[Gpu]) -> dict[str, str]:
    """Return the environment variables that show a worker only `gpus`."""
    if [gpu.uuid for gpu in gpus] == [gpu.uuid for gpu in among]:
        return {}
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(gpu.selector for gpu in gpus)}


def _cuda_devices(nvml_devices: list[NvmlDevice], visible: str | None) -> list[cuda.CudaDevice]:
    """Return the driver's list, given the value of CUDA_VISIBLE_DEVICES. It may raise `ProbeFailed`."""
    if _nvml_is_enough(nvml_devices, visible):
        return [cuda.CudaDevice(each.uuid, each.name, each.total or 0) for each in _select(nvml_devices, visible)]
    variables = sorted(item for item in os.environ.items() if item[0].startswith(("CUDA_", "LD_")))
    found = _ask_driver(visible, (*variables, *(device.uuid for device in nvml_devices)))
    if nvml_devices and not found:  # The two disagree, which may pass.
        _ask_driver.cache_clear()
    return found


def _nvml_is_enough(devices: list[NvmlDevice], visible: str | None) -> bool:
    """Return whether the driver's list can be worked out from NVML's."""
    if not devices or any(device.mig or device.total is None for device in devices):
        return False
    if visible and _is_under_mps():
        return False
    # By default CUDA puts the fastest GPU first, and only it knows which that is.
    are_alike = len({device.name for device in devices}) == 1
    return are_alike or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or (visible or "").startswith("GPU-")


def _select(devices: list[NvmlDevice], visible: str | None) -> list[NvmlDevice]:
    """Apply CUDA_VISIBLE_DEVICES as the driver does: an unknown entry ends the list, and a repeated one empties it."""
    if visible is None:
        return devices
    by_uuid = visible.lstrip().startswith("GPU-")
    selected: list[NvmlDevice] = []
    for entry in map(str.strip, visible.split(",")):
        if by_uuid:
            named = [device for device in devices if entry.startswith("GPU-") and device.uuid.startswith(entry)]
        else:
            digits = re.match(r"\+?[0-9]{1,9}", entry)
            named = [device for index, device in enumerate(devices) if digits and index == int(digits[0])]
        if len(named) != 1:
            break
        if named[0] in selected:
            return []
        selected += named
    return selected


@functools.cache
def _ask_driver(visible: str | None, _cache_key: object) -> list[cuda.CudaDevice]:
    """List the GPUs in a child process. A failure raises `ProbeFailed`, and so is not cached."""
    # A driver cap would shrink the GPUs.
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": visible, shim_variables.COUNTERS: None}
    rows = probes.run([sys.executable, "-I", "-S", cuda.__file__], env=environment, timeout=_PROBE_SECONDS)
    return [cuda.CudaDevice(*row) for row in rows]


def _describe(
    index: int,
    device: cuda.CudaDevice,
    nvml_devices: list[NvmlDevice],
    nvml_error: str,
    context_sizes: Mapping[str, ContextSizes],
) -> tuple[Gpu, str]:
    """Join the driver's facts about a GPU to NVML's. Return it with a note on what is missing, or with ""."""
    gpu = Gpu(index, device.uuid, device.name, device.total, free=device.total, holders=None, selector=device.uuid)
    match = next((each for each in nvml_devices if each.uuid == device.uuid and not each.mig), None)
    if match is None:
        consequence = "so other programs' memory is not counted."
        if any(each.mig for each in nvml_devices):
            uuid = device.uuid.replace("GPU-", "MIG-")
            return dataclasses.replace(gpu, uuid=uuid, selector=uuid), f"{gpu} is a MIG instance, {consequence}"
        if nvml_devices:
            return gpu, f"NVML has no figures for {gpu}, {consequence}"
        return gpu, f"NVML does not answer ({nvml_error}), {consequence}"

    gpu = _with_nvml_facts(gpu, match)
    gpu = dataclasses.replace(gpu, contexts=context_sizes.get(gpu.model, ()))
    # An index is better than a UUID, since some libraries parse the variable. But nothing says whether CUDA counts a
    # GPU that NVML cannot read.
    if not (gpu.under_mps or any(each.error for each in nvml_devices)):
        gpu = dataclasses.replace(gpu, selector=str(nvml_devices.index(match)))
    if match.free is None:
        note = f"NVML gives no memory figures for {gpu}, as with unified memory, so the host's free memory stands in."
        return dataclasses.replace(gpu, free=min(gpu.total, memory.available())), note
    note = f"NVML does not say which process holds what on {gpu}, as in a container or WSL, so only totals count."
    return dataclasses.replace(gpu, free=match.free), "" if gpu.is_attributed else note


def _with_nvml_facts(gpu: Gpu, device: NvmlDevice) -> Gpu:
    under_mps = _is_under_mps()
    return dataclasses.replace(
        gpu,
        exclusive=device.exclusive and not under_mps,
        holders=device.processes,
        graphics=device.graphics,
        estimated_graphics=device.graphics,
        has_display=device.has_display,
        under_mps=under_mps,
        capability=device.capability,
        model=f"{device.name}, driver {device.driver}",
        driver=device.driver,
    )


def _is_under_mps() -> bool:
    return os.path.exists(os.path.join(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control"))
