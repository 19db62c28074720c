"""Hands a GPU tensor to the reader with one copy on the GPU.

writer                                        reader
probe: a slab with random bytes in it   --->  maps it, and reads them back
                                        <---  the dtypes that it takes, or why it takes none
waits for the tensor's stream
copies it into a slab, and waits        --->  wraps the block as its own kind of tensor
reuses the block                        <---  the tensor has died, and all queued work is done

A reader that shares its process with other functions copies the tensor out instead, and waits only for that copy.
"""

import ctypes
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from coexist import registry
from coexist.adapter import DLPACK_DTYPES, Adapter, Exported
from coexist.base import cuda
from coexist.config.units import format_size
from coexist.errors import TransferError
from coexist.ipc import dlpack, slabs
from coexist.ipc.arenas import Block
from coexist.ipc.slabs import Slab, SlabBudget, SlabPool
from coexist.pickling.items import ItemPickler, kind_for

_DTYPES = sorted(DLPACK_DTYPES | {"bfloat16"})


class Probe(NamedTuple):
    device: int
    pattern: bytes


class Verdict(NamedTuple):
    #: As the writer numbers it.
    device: int
    refusal: str = ""
    #: For each of the reader's frameworks.
    dtypes: Mapping[str, frozenset[str]] = {}
    #: Bytes of earlier channels' slabs that the reader's tensors keep alive. They count against the allowance.
    kept: int = 0


class _Detour(Exception):
    """Its text says why a tensor has to go through the host."""


class GpuSender:
    """The writer's side. `ask` sends a probe, and may wait for `hear` to be given the verdict."""

    def __init__(self, allowance: SlabBudget) -> None:
        #: If set, no tensor is handed off, and this is why.
        self.refusal = "" if allowance.size else "no GPU memory is set aside for slabs"
        #: Why a tensor last went through the host.
        self.last_detour = ""
        self._allowance = allowance
        self._pools: dict[int, SlabPool] = {}
        self._verdicts: dict[int, Verdict | None] = {}
        self._in_flight: list[Exported] = []

    def ship(self, ask: Callable[[Probe, Block], None], pickler: ItemPickler, tensor: Any, owner: Adapter) -> Any:
        try:
            if self.refusal:
                raise _Detour(self.refusal)
            with cuda.relaxed_capture_mode():
                return self._ship(ask, pickler, tensor, owner)
        except slabs.Full:
            self.last_detour = (
                f"the {format_size(self._allowance.size)} of slabs were full. Raise `slabs` in the config file"
            )
        except cuda.Refused as error:
            self.last_detour = f"the driver refused: {error}"
        except _Detour as detour:
            self.last_detour = str(detour)
        return None

    def finish(self) -> None:
        """Call this before the item is sent."""
        for device in {exported.device for exported in self._in_flight}:
            with cuda.relaxed_capture_mode():
                cuda.finish_copies(device)
        self._in_flight.clear()  # Only now may the frameworks reuse their memory.

    def hear(self, verdict: Verdict) -> None:
        self._verdicts[verdict.device] = verdict
        if verdict.refusal and verdict.device in self._pools:
            self._pools.pop(verdict.device).abandon()
        elif verdict.kept:
            self._pools[verdict.device].allowance -= verdict.kept

    def has_heard(self, device: int) -> bool:
        return self._verdicts[device] is not None

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].abandon()

    def _ship(self, ask: Callable[[Probe, Block], None], pickler: ItemPickler, tensor: Any, owner: Adapter) -> Any:
        dtype = owner.dtype_name(tensor)
        if dtype not in _DTYPES:
            raise _Detour(f"{owner.name} cannot export such a tensor{dtype and f' of {dtype}'} on the GPU")
        if not all(tensor.shape):
            return None
        exported = owner.export_on_gpu(tensor)
        device, place = exported.device, dlpack.locate(exported)
        if place is None:
            raise _Detour(f"{owner.name} does not keep the tensor in C order on the GPU")
        if device not in self._verdicts:
            self._probe(device, ask)
        verdict = self._verdicts[device]
        if verdict is None or verdict.refusal:
            raise _Detour(verdict.refusal if verdict else "the reader had not yet begun to read")
        if dtype not in verdict.dtypes[kind_for(owner.backend(), list(verdict.dtypes))]:
            raise _Detour(f"the reader's framework takes no {dtype} on the GPU")
        address, size, layout = place
        block = self._pools[device].allocate(size)
        self._in_flight.append(exported)
        cuda.copy(device, block.address, address, size)
        return _tensor, (owner.backend(), pickler.attach(block), tuple(layout), dtype)

    def _probe(self, device: int, ask: Callable[[Probe, Block], None]) -> None:
        probe, pool = Probe(device, os.urandom(16)), SlabPool(device, self._allowance)
        try:
            block = pool.allocate(len(probe.pattern))
            source = ctypes.create_string_buffer(probe.pattern)
            cuda.copy(device, block.address, ctypes.addressof(source), len(probe.pattern))
            cuda.finish_copies(device)
        except cuda.Refused as error:
            self.hear(Verdict(device, refusal=f"the probe failed: {error}"))
        else:
            self._pools[device], self._verdicts[device] = pool, None
            ask(probe, block)


def answer(probe: Probe, block: Any, frameworks: tuple[str, ...]) -> Verdict:
    """The reader's side of a probe."""
    slab: Slab = block.arena
    dtypes = {
        adapter.name: frozenset(filter(adapter.takes_from_gpu, _DTYPES if adapter.imported() else ()))
        for adapter in map(registry.adapter_for, frameworks)
    }
    if not any(dtypes.values()):
        return Verdict(probe.device, refusal="the reader does not use a GPU")
    if slab.uuid not in slabs.gpus():
        return Verdict(probe.device, refusal="the reader is on another GPU")
    seen = ctypes.create_string_buffer(len(probe.pattern))
    try:
        with cuda.relaxed_capture_mode():
            cuda.copy(slab.device, ctypes.addressof(seen), block.address, len(seen))
            cuda.finish_copies(slab.device)
    except cuda.Refused as error:
        return Verdict(probe.device, refusal=f"the probe failed: {error}")
    refusal = "" if seen.raw == probe.pattern else "the probe gave wrong values"
    return Verdict(probe.device, refusal, dtypes, slabs.outlived_channels(slab.uuid))


def _tensor(origin: str, block: Block, layout: tuple[Any, ...], dtype: str) -> Any:
    adapter, slab = registry.adapter_for(kind_for(origin)), block.arena
    assert isinstance(slab, Slab)
    if not adapter.takes_from_gpu(dtype):
        raise TransferError(f"{adapter.name} took {dtype} when the channel was opened, and does no longer.")
    device = slab.device
    with cuda.relaxed_capture_mode():
        return adapter.from_gpu(dlpack.export(block, device, dlpack.Layout(*layout)), copy=cuda.is_process_shared)
