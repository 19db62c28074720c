"""The GPUs that this program may use, in the order that CUDA would give them."""

import dataclasses
import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence

from coexist.base import cuda, memory
from coexist.base.text import printable
from coexist.broker import contexts, nvml
from coexist.broker.contexts import Measured
from coexist.broker.nvml import GpuProcess, NvmlDevice

_PROBE_SECONDS = 60
_MPS_NOTE = (
    "MPS is running, under which killing one client can harm the others. So the watchdog only warns. "
    "A timeout or Ctrl-C still kills a worker that has not stopped within `grace`."
)


@dataclasses.dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    total: int
    free: int
    exclusive: bool = False
    holders: tuple[GpuProcess, ...] | None = ()
    #: Its entry for CUDA_VISIBLE_DEVICES, under PCI order.
    selector: str = ""
    #: Bytes of the processes that only draw. Nothing waits for them to be freed.
    graphics: int = 0
    #: With all else that a display is likely to take. It is part of no share.
    desktop: int = 0
    has_display: bool = False
    under_mps: bool = False
    capability: tuple[int, int] | None = None
    #: The card's name and its driver's version, on which the cost of a context depends.
    model: str = ""
    contexts: Measured = ()

    @property
    def is_attributed(self) -> bool:
        """Whether NVML tells which of this machine's processes uses how much."""
        return self.holders is not None and all(each.program and each.used is not None for each in self.holders)

    @property
    def used(self) -> int:
        return self.total - self.free

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name})"


@dataclasses.dataclass(frozen=True)
class Inventory:
    gpus: tuple[Gpu, ...] = ()
    #: What could not be found out, and what follows from that.
    notes: tuple[str, ...] = ()
    #: Whether the driver failed, so that there may be GPUs although none is listed.
    has_failed: bool = False


class _DriverFailed(Exception):
    """Its text says how."""


def inventory() -> Inventory:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return Inventory(notes=("CUDA_VISIBLE_DEVICES hides every GPU.",))
    try:
        cards, trouble = nvml.cards(), "it lists no GPU"
    except nvml.Unavailable as error:
        cards, trouble = [], str(error)

    unreadable = [card.error for card in cards if card.error]
    if _nvml_is_enough(cards, visible):
        chosen = [cuda.CudaDevice(card.uuid, card.name, card.total or 0) for card in _visible(cards, visible)]
    else:
        variables = sorted(item for item in os.environ.items() if item[0].startswith(("CUDA_", "LD_")))
        try:
            chosen = _ask_driver((*variables, *(card.uuid for card in cards)))
        except _DriverFailed as failure:
            return Inventory(notes=(f"The CUDA driver does not start ({failure}).", *unreadable), has_failed=True)
        if cards and not chosen:  # The two disagree, which may pass.
            _ask_driver.cache_clear()
            if visible is None and any(not (card.error or card.mig) for card in cards):
                return Inventory(notes=("The CUDA driver finds no GPU, although NVML does.",), has_failed=True)
    if not chosen:
        if not cards:
            return Inventory(notes=(f"There is no NVIDIA GPU or driver (NVML: {trouble}).",))
        reason = (
            "The CUDA driver finds no GPU." if visible is None else f"CUDA_VISIBLE_DEVICES={visible!r} names no GPU."
        )
        return Inventory(notes=(reason, *unreadable))

    found = [_gpu(index, device, cards, trouble) for index, device in enumerate(chosen)]
    notes = [*unreadable, *(note for _, note in found if note), *([_MPS_NOTE] if _under_mps() else [])]
    return Inventory(tuple(gpu for gpu, _ in found), tuple(dict.fromkeys(notes)))


def whole_machine() -> Inventory:
    """Every card that NVML has figures for, whatever the environment now shows."""
    try:
        cards = nvml.cards()
    except nvml.Unavailable as error:
        return Inventory(notes=(f"NVML does not answer ({error}).",))
    gpus = (
        _with_figures(Gpu(index, card.uuid, card.name, card.total, card.free), card)
        for index, card in enumerate(cards)
        if card.total is not None and card.free is not None and not card.mig
    )
    return Inventory(tuple(gpus), tuple(card.error for card in cards if card.error))


def lowest_capability() -> tuple[int, int] | None:
    """The compute capability of the oldest visible card or, if all are hidden, of the machine's oldest."""
    return min((gpu.capability for gpu in inventory().gpus or whole_machine().gpus if gpu.capability), default=None)


def selection(gpus: Sequence[Gpu], among: Sequence[Gpu]) -> dict[str, str]:
    """The variables that show a worker only `gpus`. Indices where possible: some libraries parse them."""
    if [gpu.uuid for gpu in gpus] == [gpu.uuid for gpu in among]:
        return {}
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(gpu.selector for gpu in gpus)}


def _nvml_is_enough(cards: list[NvmlDevice], visible: str | None) -> bool:
    if not cards or any(card.mig or card.total is None for card in cards) or (_under_mps() and visible):
        return False
    # By default CUDA puts the fastest card first, and only it knows which that is.
    alike = len({card.name for card in cards}) == 1
    return alike or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or (visible or "").startswith("GPU-")


def _visible(cards: list[NvmlDevice], variable: str | None) -> list[NvmlDevice]:
    """As the driver reads it: an entry that names no card ends the list, and a repeated one empties it."""
    if variable is None:
        return cards
    chosen: list[NvmlDevice] = []
    for entry in map(str.strip, variable.split(",")):
        if variable.lstrip().startswith("GPU-"):
            named = [card for card in cards if entry.startswith("GPU-") and card.uuid.startswith(entry)]
        else:
            digits = re.match(r"\+?[0-9]{1,9}", entry)
            named = cards[int(digits[0]) :][:1] if digits else []
        if len(named) != 1:
            break
        if named[0] in chosen:
            return []
        chosen += named
    return chosen


@functools.cache
def _ask_driver(_circumstances: object) -> list[cuda.CudaDevice]:
    """List the GPUs in a child, so that the driver stays unstarted here. A failure raises, and so is not cached."""
    command = [sys.executable, "-I", "-S", cuda.__file__]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=_PROBE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise _DriverFailed(f"it gave no answer in {_PROBE_SECONDS} seconds") from None
    except OSError as error:
        raise _DriverFailed(f"no process could be started to ask it: {error.strerror}") from None
    try:
        return [cuda.CudaDevice(*row) for row in json.loads(done.stdout.splitlines()[-1])]
    except (ValueError, IndexError):
        said = done.stderr.strip().rpartition("\n")[2]
        raise _DriverFailed(printable(said) or f"the process that asked it ended with {done.returncode}") from None


def _gpu(index: int, device: cuda.CudaDevice, cards: list[NvmlDevice], trouble: str) -> tuple[Gpu, str]:
    gpu = Gpu(index, device.uuid, device.name, device.total, device.total, holders=None, selector=device.uuid)
    card = next((card for card in cards if card.uuid == device.uuid and not card.mig), None)
    blind = "so other programs' memory is not counted."
    if card is None:
        if any(card.mig for card in cards):
            uuid = device.uuid.replace("GPU-", "MIG-")
            return dataclasses.replace(gpu, uuid=uuid, selector=uuid), f"{gpu} is a MIG instance, {blind}"
        if cards:
            return gpu, f"NVML has no figures for {gpu}, {blind}"
        return gpu, f"NVML does not answer ({trouble}), {blind}"

    gpu = _with_figures(gpu, card)
    gpu = dataclasses.replace(gpu, contexts=contexts.recall(gpu.model))
    # Nothing says whether CUDA counts a card that NVML cannot read.
    if not (gpu.under_mps or any(card.error for card in cards)):
        gpu = dataclasses.replace(gpu, selector=str(cards.index(card)))
    if card.free is None:
        note = f"NVML gives no memory figures for {gpu}, as with unified memory, so the host's free memory stands in."
        return dataclasses.replace(gpu, free=min(gpu.total, memory.available())), note
    note = f"NVML does not say which process holds what on {gpu}, as in a container or WSL, so only totals count."
    return dataclasses.replace(gpu, free=card.free), "" if gpu.is_attributed else note


def _with_figures(gpu: Gpu, card: NvmlDevice) -> Gpu:
    under_mps = _under_mps()
    return dataclasses.replace(
        gpu,
        exclusive=card.exclusive and not under_mps,
        holders=card.holders,
        graphics=card.graphics,
        desktop=card.graphics,
        has_display=card.has_display,
        under_mps=under_mps,
        capability=card.capability,
        model=f"{card.name}, driver {card.driver}",
    )


def _under_mps() -> bool:
    return os.path.exists(os.path.join(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control"))
