"""A worker's side of its GPU allowance: taking it up, and noticing what its frameworks then do."""

import contextlib
import dataclasses
import importlib
import logging
import os
import threading

from coexist import driver, registry
from coexist.adapter import Grant
from coexist.base import cuda
from coexist.config.units import GRANULE
from coexist.errors import BudgetError
from coexist.ipc import slabs
from coexist.ipc.sockets import MessageSocket
from coexist.limits import allocators, cap_reports
from coexist.protocol.messages import GpuAssignment


class GpuLimits:
    def __init__(self, assignment: GpuAssignment) -> None:
        self._assignment = assignment
        self._said: set[str] = set()
        self._escaped: set[str] = set()

    def show_gpus(self) -> None:
        """Before anything starts the driver, and again whenever the environment has been changed."""
        os.environ.update(self._assignment.variables)
        if self._assignment.watchdog:
            os.environ.update(cap_reports.variables(self._assignment.watchdog))
        allocators.restore_variables()

    def take_up(self, frameworks: tuple[str, ...]) -> list[str]:
        """Put every budget in force, and return warnings."""
        grants: dict[str, Grant | None] = dict.fromkeys(registry.adapters())
        grants |= self._assignment.grants
        own = {name: grant for name in frameworks if (grant := grants.get(name))}
        if own and (self._assignment.variables or any(grant.caps for grant in own.values())):
            devices = cuda.start_and_list()
            self._check_identity([device.uuid for device in devices])
            grants |= {name: allocators.with_totals(grant, devices) for name, grant in own.items()}
        remarks = allocators.apply_grants(grants)
        for name in own.keys() & self._assignment.required:
            importlib.import_module(registry.adapter_for(name).modules[0])
            allocators.confirm(name)
        return remarks

    def follow(self, orders: MessageSocket, frameworks: tuple[str, ...]) -> None:
        """With no budget: take each new cap that the caller sends, in the frameworks that allow that."""

        def run() -> None:
            with contextlib.suppress(EOFError, OSError):
                while True:
                    room = orders.receive()[0]
                    caps = tuple(max(GRANULE, cap // max(1, len(frameworks)) // GRANULE * GRANULE) for cap in room)
                    caps = room if room == self._assignment.grants[names[0]].totals else caps
                    with contextlib.suppress(Exception):  # The watchdog still holds.
                        allocators.change({name: dataclasses.replace(grants[name], caps=caps) for name in names})

        grants = {
            name: grant for name, grant in allocators.grants.items() if grant and name in self._assignment.adjustable
        }
        if names := list(grants):
            threading.Thread(target=run, name="coexist-caps", daemon=True).start()

    def remarks(self, frameworks: tuple[str, ...]) -> list[str]:
        """Warnings, each given once, about what the last call showed."""
        found = []
        for name, grant in allocators.grants.items() if self._assignment.uuids else ():
            adapter = registry.adapter_for(name)
            if not adapter.imported():
                continue
            if grant and grant.caps and name not in self._escaped and (cause := adapter.escaped_cap()):
                found.append(f"{name} is no longer held to its memory limit: {cause}. Keep the default allocator.")
                self._escaped.add(name)
            if name in self._said:
                continue
            if grant is None and adapter.preallocates and adapter.started():
                found.append(
                    f"{name} is a guest in this worker, so it ran on the CPU. {_how_to_grant(name, frameworks)}"
                )
                self._said.add(name)
            elif grant is not None and name in frameworks and (reaches := adapter.reaches_gpu()) is not None:
                found += [] if reaches else [f"{allocators.unreachable(name)} It runs on the CPU."]
                self._said.add(name)
        return found

    def pools(self, frameworks: tuple[str, ...]) -> tuple[int | None, ...]:
        """For each GPU, the most that this process's allocators and slabs hold there. The rest is its context."""
        if not (frameworks and all(map(registry.is_cappable, frameworks))):
            return ()
        try:
            return tuple(map(_allocated, range(len(self._assignment.uuids))))
        except Exception as error:  # The call has succeeded, and must not fail for the sake of a measurement.
            logging.getLogger("coexist").info("The worker's context cannot be measured: %r", error)
            return ()

    def verdict(self, error: BaseException, frameworks: tuple[str, ...]) -> tuple[BaseException, str]:
        """The exception to send, and the framework that ran out of GPU memory, if one did."""
        causes = [error]
        while causes[-1].__cause__ is not None and causes[-1].__cause__ not in causes:
            causes.append(causes[-1].__cause__)
        for name, grant in allocators.grants.items() if self._assignment.uuids else ():
            adapter = registry.adapter_for(name)
            if adapter.imported() and any(map(adapter.is_out_of_memory, causes)):
                if grant is not None:
                    return error, name
                refusal = BudgetError(
                    f"{name} is a guest in this worker, and gets no GPU memory. {_how_to_grant(name, frameworks)}"
                )
                refusal.__cause__ = error
                return refusal, ""
        return error, ""

    def sticky_cuda_error(self) -> str:
        """After some errors, such as an illegal address, a context answers every call with that error."""
        devices = filter(driver.has_primary_context, range(len(self._assignment.uuids)))
        return next(filter(None, map(cuda.lasting_error, devices)), "")

    def _check_identity(self, seen: list[str]) -> None:
        planned = list(self._assignment.uuids)
        if seen and [uuid[4:] for uuid in seen] != [uuid[4:] for uuid in planned]:  # Less "GPU-" or "MIG-".
            raise BudgetError(
                f"This worker was planned on {planned}, but CUDA shows it {seen}. "
                "Set CUDA_VISIBLE_DEVICES to the UUID of the GPU to use."
            )


def _allocated(device: int) -> int | None:
    if not cuda.has_primary_context(device):
        return None
    total = slabs.bytes_here()
    for name, grant in allocators.grants.items():
        adapter = registry.adapter_for(name)
        if grant is not None and adapter.imported():
            size = adapter.pool_bytes(device)
            if adapter.escaped_cap() or (size is None and not grant.caps):
                return None
            total += grant.caps[device] if size is None and grant.caps else size or 0
    return total


def _how_to_grant(guest: str, frameworks: tuple[str, ...]) -> str:
    return f"To grant it a share, pass framework={(*frameworks, guest)!r}, or give it a function of its own."
