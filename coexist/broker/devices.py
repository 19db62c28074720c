"""The GPUs that this program may use, in the order that CUDA would give them."""

import dataclasses
import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence

from coexist import driver
from coexist.broker import nvml
from coexist.broker.nvml import Card, Holder
from coexist.transport import memory

_PROBE_SECONDS = 60


@dataclasses.dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    name: str
    total: int
    free: int
    exclusive: bool = False
    holders: tuple[Holder, ...] | None = ()
    #: Its entry for CUDA_VISIBLE_DEVICES, under PCI order.
    selector: str = ""

    @property
    def is_attributed(self) -> bool:
        """Whether NVML tells which of this machine's processes uses how much."""
        return self.holders is not None and all(each.program and each.used is not None for each in self.holders)

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name})"


@dataclasses.dataclass(frozen=True)
class Survey:
    gpus: tuple[Gpu, ...] = ()
    #: What could not be found out, and what follows from that.
    notes: tuple[str, ...] = ()


def survey() -> Survey:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return Survey(notes=("CUDA_VISIBLE_DEVICES hides every GPU.",))
    try:
        cards, trouble = nvml.cards(), "it lists no GPU"
    except nvml.Unavailable as error:
        cards, trouble = [], str(error)

    if _nvml_is_enough(cards, visible):
        chosen = [driver.Device(card.uuid, card.name, card.total or 0) for card in _visible(cards, visible)]
    else:
        chosen = _ask_driver(tuple(sorted((k, v) for k, v in os.environ.items() if k.startswith(("CUDA_", "LD_")))))
    if not chosen:
        hidden = cards and visible is not None
        reason = f"CUDA_VISIBLE_DEVICES={visible!r} names no GPU." if hidden else "The CUDA driver finds no GPU."
        return Survey(notes=(reason if cards else f"There is no NVIDIA GPU or driver (NVML: {trouble}).",))

    found = [_gpu(index, device, cards, trouble) for index, device in enumerate(chosen)]
    return Survey(tuple(gpu for gpu, _ in found), tuple(dict.fromkeys(note for _, note in found if note)))


def whole_machine() -> Survey:
    """Every card that NVML has figures for, whatever the environment now shows."""
    try:
        cards = [card for card in nvml.cards() if not card.mig]
    except nvml.Unavailable:
        cards = []
    gpus = (
        Gpu(index, card.uuid, card.name, card.total, card.free, card.exclusive, card.holders)
        for index, card in enumerate(cards)
        if card.total is not None and card.free is not None
    )
    return Survey(tuple(gpus))


def selection(gpus: Sequence[Gpu], among: Sequence[Gpu]) -> dict[str, str]:
    """The variables that show a worker only `gpus`. Indices where possible: some libraries parse them."""
    if list(gpus) == list(among):
        return {}
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(gpu.selector for gpu in gpus)}


def _nvml_is_enough(cards: list[Card], visible: str | None) -> bool:
    if not cards or any(card.mig or card.total is None for card in cards) or (_under_mps() and visible):
        return False
    # By default CUDA puts the fastest card first, and only it knows which that is.
    alike = len({card.name for card in cards}) == 1
    return alike or os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or (visible or "").startswith("GPU-")


def _visible(cards: list[Card], variable: str | None) -> list[Card]:
    """As the driver reads it: an entry that names no card ends the list, and a repeated one empties it."""
    if variable is None:
        return cards
    chosen: list[Card] = []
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
def _ask_driver(_variables: object) -> list[driver.Device]:
    """In a child, so that the driver stays unstarted here."""
    command = [sys.executable, "-I", "-S", driver.__file__]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PROBE_SECONDS)
        return [driver.Device(*row) for row in json.loads(done.stdout.splitlines()[-1])]
    except (OSError, subprocess.TimeoutExpired, ValueError, IndexError):
        return []


def _gpu(index: int, device: driver.Device, cards: list[Card], trouble: str) -> tuple[Gpu, str]:
    gpu = Gpu(index, device.uuid, device.name, device.total, device.total, holders=None, selector=device.uuid)
    card = next((card for card in cards if card.uuid == device.uuid and not card.mig), None)
    blind = "so other programs' memory is not counted."
    if card is None:
        if any(card.mig for card in cards):
            uuid = device.uuid.replace("GPU-", "MIG-")
            return dataclasses.replace(gpu, uuid=uuid, selector=uuid), f"{gpu} is a MIG instance, {blind}"
        return gpu, f"NVML does not answer ({trouble}), {blind}"

    selector = card.uuid if _under_mps() else str(cards.index(card))
    gpu = dataclasses.replace(
        gpu, exclusive=card.exclusive and not _under_mps(), holders=card.holders, selector=selector
    )
    if card.free is None:
        note = f"NVML gives no memory figures for {gpu}, as with unified memory, so the host's free memory stands in."
        return dataclasses.replace(gpu, free=min(gpu.total, memory.available())), note
    note = f"NVML does not say which process holds what on {gpu}, as in a container or WSL, so only totals count."
    return dataclasses.replace(gpu, free=card.free), "" if gpu.is_attributed else note


def _under_mps() -> bool:
    return os.path.exists(os.path.join(os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "control"))
