"""Applies a worker's `GpuAssignment`, and checks what its frameworks then do."""

import contextlib
import dataclasses
import functools
import importlib
import io
import os
import threading
from collections.abc import Mapping
from typing import NamedTuple

from coexist import driver, registry
from coexist.adapter import Grant
from coexist.base import cuda, lifecycle, log
from coexist.base.log import logger
from coexist.config.units import GRANULE
from coexist.errors import BudgetError
from coexist.ipc import slabs
from coexist.ipc.sockets import MessageSocket
from coexist.limits import allocators, caches, cap_reports
from coexist.pickling import error_types
from coexist.protocol.messages import EMPTY_CACHE, GpuAssignment
from coexist.shim import counters, sleep_control, variables
from coexist.worker.gpu_choices import GpuChoices


class Diagnosis(NamedTuple):
    """What to tell the caller about a call's exception."""

    error: BaseException
    #: The framework that ran out of the GPU memory that it was granted, if one did.
    oom_framework: str = ""


class GpuLimits:
    """A worker's GPUs and caps.

    In each method, `frameworks` are those that the worker is for. Any other that has no grant is a guest.
    """

    def __init__(
        self, assignment: GpuAssignment, scripts_choices: Mapping[str, str], caps_socket: MessageSocket
    ) -> None:
        self._assignment = assignment
        self._caps_socket = caps_socket
        self._counter_paths = list(assignment.enclosing_counters)
        if assignment.shim_folder:
            _, [counters_fd, *control_fds] = caps_socket.receive()  # The first stays open, for descendants too.
            self._counter_paths.insert(0, counters.path_of(counters_fd))
            for fd in control_fds:
                self._sleep_socket = io.FileIO(fd)
                lifecycle.close_in_children(self._sleep_socket)
                sleep_control.serve(fd)
        self.choices = GpuChoices(assignment, scripts_choices)
        #: The frameworks that are known to be on the GPU or on the CPU, and so are not checked again.
        self._located: set[str] = set()
        #: Those that have been reported for escaping their caps.
        self._escaped: set[str] = set()
        self._learned = [registry.adapter_for(name) for name, grant in assignment.grants.items() if grant.is_learned]
        self._refusals = 0

    def set_variables(self) -> None:
        """Set the environment variables that select the GPUs and hold the caps.

        Call this before anything starts the driver, and again whenever the caller's variables have been applied.
        """
        self.choices.note_scripts_variables()
        os.environ.update(self._assignment.variables)
        if self._assignment.watchdog:
            os.environ.update(cap_reports.variables(self._assignment.watchdog))
        if self._assignment.shim_folder:
            os.environ.update(variables.for_shim(self._assignment.shim_folder, os.environ))
        if self._counter_paths:
            os.environ.update(variables.for_counters(self._counter_paths))
        allocators.set_variables()

    def apply_grants(self, frameworks: tuple[str, ...]) -> list[str]:
        """Put every cap in force, keep the guests off the GPU, and return warnings."""
        grants: dict[str, Grant | None] = dict.fromkeys(registry.adapters())
        grants |= self._assignment.grants
        own_grants = {name: grant for name in frameworks if (grant := grants.get(name))}
        # Otherwise the driver stays unstarted, so that a function may fork, or choose its GPU, as in a direct call.
        if own_grants.keys() & self._assignment.required or any(grant.caps for grant in own_grants.values()):
            devices = self.choices.start_driver()
            self._check_uuids(devices)
            grants |= {name: allocators.with_totals(grant, devices) for name, grant in own_grants.items()}
        warnings = allocators.apply_grants(grants)
        for name in own_grants.keys() & self._assignment.required:
            importlib.import_module(registry.adapter_for(name).modules[0])
            allocators.verify_caps(name)
        return warnings

    def start_cap_updates(self, frameworks: tuple[str, ...]) -> None:
        """Start a thread that applies each new cap from the caller and empties the caches, if it may be asked to."""
        adjustable = {
            name: grant for name, grant in allocators.grants.items() if grant and name in self._assignment.adjustable
        }
        if adjustable or self._assignment.empties_cache:
            args = (adjustable, max(1, len(frameworks)))
            threading.Thread(target=self._receive_caps, args=args, name="coexist-caps", daemon=True).start()

    def new_warnings(self, frameworks: tuple[str, ...]) -> list[str]:
        """Return warnings, each only once, of frameworks that have escaped their caps or are running on the CPU."""
        warnings: list[str] = []
        if not self._assignment.uuids:
            return warnings
        for name, grant in allocators.grants.items():
            adapter = registry.adapter_for(name)
            if not adapter.imported():
                continue
            if grant and grant.caps and name not in self._escaped and (cause := adapter.escaped_cap()):
                warnings.append(f"{name} is no longer held to its memory limit: {cause}. Keep the default allocator.")
                self._escaped.add(name)
            if name in self._located:
                continue
            if grant is None:
                if adapter.preallocates and adapter.started():
                    advice = _how_to_grant(name, frameworks)
                    warnings.append(f"{name} is a guest in this worker, so it ran on the CPU. {advice}")
                    self._located.add(name)
            elif name in frameworks and self._may_ask(name) and (reaches_gpu := adapter.reaches_gpu()) is not None:
                if not (reaches_gpu or self.choices.is_kept_off_gpu(name)):
                    warnings.append(f"{allocators.unreachable_text(name)} It runs on the CPU.")
                self._located.add(name)
        return warnings

    def pool_sizes(self, frameworks: tuple[str, ...]) -> tuple[int | None, ...]:
        """Return, for each GPU, the most that this process's allocators and slabs hold. The rest is its context."""
        if not (frameworks and all(map(registry.is_cappable, frameworks))):
            return ()
        try:
            return tuple(map(_pool_size, range(len(self._assignment.uuids))))
        except Exception as error:  # The call has succeeded, and must not fail for the sake of a measurement.
            logger.info("The worker's context cannot be measured: %s", repr(error))
            return ()

    def peaks(self, frameworks: tuple[str, ...]) -> tuple[int | None, ...]:
        """Return, for each GPU, the smallest budget that would have held this process's tensors."""
        if self._assignment.reports_peaks:
            with log.ignoring("measuring a worker's peak", Exception):  # The call must not fail for that.
                return tuple(_peak(device, len(frameworks)) for device in range(len(self._assignment.uuids)))
        return ()

    def has_new_refusals(self) -> bool:
        """Return whether a learned budget has made an allocation fail since this was last asked."""
        if not self._learned:
            return False
        before = self._refusals
        self._refusals = sum(each.count_refusals() for each in self._learned if each.imported() and each.started())
        return self._refusals > before

    def diagnose(self, error: BaseException, frameworks: tuple[str, ...]) -> Diagnosis:
        """Find out whether a framework has run out of GPU memory. For a guest, that becomes a `BudgetError`."""
        if not self._assignment.uuids:
            return Diagnosis(error)
        causes = error_types.own_causes(error)
        for name, grant in allocators.grants.items():
            adapter = registry.adapter_for(name)
            if adapter.imported() and any(map(adapter.is_out_of_memory, causes)):
                if grant is not None:
                    return Diagnosis(error, oom_framework=name)
                guest_error = BudgetError(
                    f"{name} is a guest in this worker, and gets no GPU memory. {_how_to_grant(name, frameworks)}"
                )
                guest_error.__cause__ = error
                return Diagnosis(guest_error)
        return Diagnosis(error)

    def sticky_cuda_error(self) -> str:
        """Return the error that has made one of this process's contexts unusable, such as an illegal address."""
        for device in range(len(self._assignment.uuids)):
            if driver.has_primary_context(device) and (error := cuda.sticky_error(device)):
                return error
        return ""

    def _may_ask(self, framework: str) -> bool:
        """Return whether asking the framework if it reaches the GPU would not be what starts the driver."""
        return self.choices.is_settled or registry.adapter_for(framework).started() or not _suits_driver(framework)

    def _check_uuids(self, devices: list[cuda.CudaDevice]) -> None:
        """Raise `BudgetError` if CUDA shows other GPUs than those in the plan."""
        if not self.choices.is_as_planned(devices):
            planned, visible = list(self._assignment.uuids), [device.uuid for device in devices]
            raise BudgetError(
                f"This worker was planned on {planned}, but CUDA shows it {visible}. "
                "Set CUDA_VISIBLE_DEVICES to the UUID of the GPU to use."
            )

    def _receive_caps(self, grants: dict[str, Grant], framework_count: int) -> None:
        """Divide each cap that the caller sends among the frameworks, until the socket closes."""
        totals = next(iter(self._assignment.grants.values())).totals
        with contextlib.suppress(EOFError, OSError):
            while True:
                caps, _fds = self._caps_socket.receive()
                if caps == EMPTY_CACHE:
                    caches.empty()
                    self._caps_socket.send(None)
                    continue
                if caps != totals:  # The whole of each GPU means no limit, and is not divided.
                    caps = tuple(max(GRANULE, cap // framework_count // GRANULE * GRANULE) for cap in caps)
                with log.ignoring("changing a worker's caps", Exception):  # The watchdog still enforces them.
                    allocators.update_grants(
                        {name: dataclasses.replace(grant, caps=caps) for name, grant in grants.items()}
                    )


def _pool_size(device: int) -> int | None:
    """Return the most that allocators and slabs hold on the GPU, or None if that is unknown or it has no context."""
    if not cuda.has_primary_context(device):
        return None
    total = slabs.total_bytes()
    for name, grant in allocators.grants.items():
        adapter = registry.adapter_for(name)
        if grant is None or not adapter.imported():
            continue
        size = adapter.pool_bytes(device)
        if adapter.escaped_cap():
            return None
        if size is not None:
            total += size
        elif grant.caps:
            total += grant.caps[device]
        else:
            return None
    return total


def _peak(device: int, framework_count: int) -> int | None:
    """Return what the frameworks have needed on the GPU, or None if they cannot say. A budget is split evenly."""
    adapters = [registry.adapter_for(name) for name, grant in allocators.grants.items() if grant]
    adapters = [adapter for adapter in adapters if adapter.imported() and adapter.backend() == adapter.name]
    started = [adapter for adapter in adapters if adapter.started()]
    sizes = [adapter.peak_bytes(device) for adapter in started] if cuda.has_primary_context(device) else [0]
    known = [size for size in sizes if size is not None]
    if len(known) < len(sizes) or not all(registry.reports_peak(each.name) for each in adapters):
        return None
    return max(sum(known), max(known, default=0) * framework_count)


@functools.cache
def _suits_driver(framework: str) -> bool:
    """Return whether the framework is known to be built for a version of CUDA that the driver has."""
    major = registry.adapter_for(framework).cuda_build().partition(".")[0]
    return major.isdigit() and int(major) <= cuda.newest_major_version()


def _how_to_grant(guest: str, frameworks: tuple[str, ...]) -> str:
    return f"To grant it a share, pass framework={(*frameworks, guest)!r}, or give it a function of its own."
