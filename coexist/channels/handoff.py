"""Hands a GPU tensor to the reader with one copy on the GPU.

    writer                                          reader
    probe: a slab with random bytes in it   --->    maps it, and reads them back
                                            <---    the dtypes that it takes, or why it takes none
    waits for the tensor's stream, unless
      the copy is queued on that one
    copies it into a slab, and waits        --->    wraps the block as its own kind of tensor
    reuses the block                        <---    the tensor has been dropped, and all queued work is done

A reader that shares its process with other functions copies the tensor out instead, and waits only for that copy.
A tensor that cannot be handed off falls back to host memory.
"""

import contextlib
import ctypes
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from coexist import registry
from coexist.adapter import DLPACK_DTYPES, Adapter, Exported
from coexist.base import cuda, signals
from coexist.base.log import logger
from coexist.config.units import format_size
from coexist.errors import TransferError
from coexist.ipc import dlpack, slabs
from coexist.ipc.arenas import Block
from coexist.ipc.slabs import Slab, SlabBudget, SlabPool
from coexist.pickling.items import ItemPickler
from coexist.pickling.tensors import arrival_framework

_DTYPES = sorted(DLPACK_DTYPES | {"bfloat16"})


class Probe(NamedTuple):
    """The writer's test of whether the reader can read its slabs on one GPU."""

    #: The GPU's index in the writer.
    device: int
    #: The bytes that the reader should find in the block that comes with the probe.
    pattern: bytes


class ProbeResult(NamedTuple):
    """The reader's answer to a probe."""

    #: The GPU's index in the writer.
    device: int
    #: Why no tensor on that GPU can be handed off, or "" if the probe has passed.
    fallback_reason: str = ""
    #: The dtypes that each of the reader's frameworks takes on the GPU.
    dtypes: Mapping[str, frozenset[str]] = {}
    #: The size of earlier channels' slabs that the reader's tensors keep alive. They count against the budget.
    orphaned_bytes: int = 0


#: Sends a probe with its block. It may wait until `GpuSender.record_probe_result` has been given the result.
SendProbe = Callable[[Probe, Block], None]


class _FallBack(Exception):
    """A tensor has to go through the host. The text is a clause that says why."""


# In the writer


class GpuSender:
    """Copies one writer's GPU tensors into slabs, as its items are pickled."""

    def __init__(self, budget: SlabBudget) -> None:
        #: Why a tensor last went through the host.
        self.last_fallback_reason = ""
        self._budget = budget
        #: If set, no tensor is handed off, and this is why.
        self._disabled_reason = "" if budget.size else "no GPU memory is set aside for slabs"
        self._logged_reasons: set[str] = set()
        #: By device.
        self._pools: dict[int, SlabPool] = {}
        #: By device. None means that the reader has not yet answered.
        self._probe_results: dict[int, ProbeResult | None] = {}
        #: The tensors whose copies are still queued.
        self._in_flight: list[Exported] = []
        #: Keeps this thread's capture mode relaxed, from an item's first tensor until `finish_copies`.
        self._capture_mode: contextlib.ExitStack | None = None

    def disable(self, reason: str) -> None:
        """Send every tensor through the host, for this reason."""
        self._disabled_reason = reason

    @signals.deferred
    def reduce_tensor(self, send_probe: SendProbe, pickler: ItemPickler, tensor: Any, owner: Adapter) -> Any:
        """Queue the tensor's copy into a slab, and return its pickle reduction. Return None to use the host instead."""
        try:
            if self._disabled_reason:
                raise _FallBack(self._disabled_reason)
            if self._capture_mode is None:
                self._capture_mode = contextlib.ExitStack()
                self._capture_mode.enter_context(cuda.relaxed_capture_mode())
            return self._copy_to_slab(send_probe, pickler, tensor, owner)
        except slabs.SlabsFull:
            reason = f"the {format_size(self._budget.size)} of slabs were full. Raise `slabs` in the config file"
        except cuda.DriverError as error:
            reason = f"the driver refused: {error}"
        except _FallBack as error:
            reason = str(error)
        self.last_fallback_reason = reason
        if reason not in self._logged_reasons:
            self._logged_reasons.add(reason)
            logger.debug("A channel sends a GPU tensor through the host, because %s.", reason)
        return None

    def finish_copies(self) -> None:
        """Wait for the queued copies. Call this before their item is sent."""
        if self._capture_mode is None:
            return
        with self._capture_mode:
            self._capture_mode = None
            for device in {exported.device for exported in self._in_flight}:
                cuda.finish_copies(device)
        self._in_flight.clear()  # Only now may the frameworks reuse their memory.

    def record_probe_result(self, result: ProbeResult) -> None:
        """Record what the reader takes on one GPU, and drop the slabs there if it takes nothing."""
        self._probe_results[result.device] = result
        if result.fallback_reason and result.device in self._pools:
            self._pools.pop(result.device).abandon()
        elif result.orphaned_bytes:
            self._pools[result.device].lower_limit(result.orphaned_bytes)
        if result.fallback_reason:
            logger.debug("A channel cannot hand off on device %d, because %s.", result.device, result.fallback_reason)
        else:
            logger.debug("A channel's probe has passed on device %d, for %s.", result.device, ", ".join(result.dtypes))

    def has_probe_result(self, device: int) -> bool:
        """Return whether the probe that was sent for this GPU has been answered."""
        return self._probe_results[device] is not None

    def close(self) -> None:
        """Abandon the slabs. Each lasts until the reader has dropped its tensors there."""
        while self._pools:
            _, pool = self._pools.popitem()
            pool.abandon()

    def _copy_to_slab(self, send_probe: SendProbe, pickler: ItemPickler, tensor: Any, owner: Adapter) -> Any:
        dtype = owner.dtype_name(tensor)
        if dtype not in _DTYPES:
            of_dtype = f" of {dtype}" if dtype else ""
            raise _FallBack(f"{owner.name} cannot export such a tensor{of_dtype} on the GPU")
        if not all(tensor.shape):  # It has no bytes to copy.
            return None
        exported = owner.export_on_gpu(tensor) if cuda.is_process_shared else owner.export_for_default_stream(tensor)
        location = dlpack.locate(exported)
        if location is None:
            raise _FallBack(f"{owner.name} does not keep the tensor in C order on the GPU")

        device = exported.device
        if device not in self._probe_results:
            self._probe(device, send_probe)
        result = self._probe_results[device]
        if result is None:
            raise _FallBack("the reader had not yet begun to read")
        if result.fallback_reason:
            raise _FallBack(result.fallback_reason)
        readers_framework = arrival_framework(owner.backend(), list(result.dtypes))
        if dtype not in result.dtypes[readers_framework]:
            raise _FallBack(f"the reader's framework takes no {dtype} on the GPU")

        address, size, layout = location
        block = self._pools[device].allocate(size)
        self._in_flight.append(exported)
        cuda.copy(device, target=block.address, source=address, size=size)
        return _rebuild_tensor, (owner.backend(), pickler.attach(block), tuple(layout), dtype)

    def _probe(self, device: int, send_probe: SendProbe) -> None:
        """Create the pool for this GPU, and send the reader a block of random bytes from it."""
        pattern = os.urandom(16)
        pool = SlabPool(device, self._budget)
        try:
            block = pool.allocate(len(pattern))
            buffer = ctypes.create_string_buffer(pattern)
            cuda.copy(device, target=block.address, source=ctypes.addressof(buffer), size=len(pattern))
            cuda.finish_copies(device)
        except cuda.DriverError as error:
            self.record_probe_result(ProbeResult(device, fallback_reason=f"the probe failed: {error}"))
        else:
            self._pools[device] = pool
            self._probe_results[device] = None
            send_probe(Probe(device, pattern), block)


# In the reader


def answer_probe(probe: Probe, block: Any, frameworks: tuple[str, ...]) -> ProbeResult:
    """Read the probe's block, and return what a reader with these frameworks can take on that GPU."""
    slab: Slab = block.arena
    dtypes = {adapter.name: _gpu_dtypes(adapter) for adapter in map(registry.adapter_for, frameworks)}
    if not any(dtypes.values()):
        return ProbeResult(probe.device, fallback_reason="the reader does not use a GPU")
    if slab.uuid not in slabs.device_uuids():
        return ProbeResult(probe.device, fallback_reason="the reader is on another GPU")
    buffer = ctypes.create_string_buffer(len(probe.pattern))
    try:
        with cuda.relaxed_capture_mode():
            cuda.copy(slab.device, target=ctypes.addressof(buffer), source=block.address, size=len(buffer))
            cuda.finish_copies(slab.device)
    except cuda.DriverError as error:
        return ProbeResult(probe.device, fallback_reason=f"the probe failed: {error}")
    return ProbeResult(
        probe.device,
        fallback_reason="" if buffer.raw == probe.pattern else "the probe gave wrong values",
        dtypes=dtypes,
        orphaned_bytes=slabs.orphaned_bytes(slab.uuid),
    )


def _gpu_dtypes(adapter: Adapter) -> frozenset[str]:
    """Return the dtypes that the framework takes on the GPU. One that has not been imported takes none."""
    if not adapter.imported():
        return frozenset()
    return frozenset(filter(adapter.takes_from_gpu, _DTYPES))


def _rebuild_tensor(origin: str, block: Block, layout: tuple[Any, ...], dtype: str) -> Any:
    """Unpickle a tensor of the framework `origin`, which lies in a slab, as a tensor of the reader's framework."""
    adapter = registry.adapter_for(arrival_framework(origin))
    slab = block.arena
    assert isinstance(slab, Slab)
    if not adapter.takes_from_gpu(dtype):
        raise TransferError(
            f"{adapter.name} no longer takes {dtype} on the GPU, as it did when the channel was opened."
        )
    device = slab.device  # This starts the driver, so it comes first.
    with cuda.relaxed_capture_mode():
        exported = dlpack.export(block, device, dlpack.Layout(*layout))
        return adapter.from_gpu(exported, copy=cuda.is_process_shared)
