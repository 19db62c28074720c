"""Notices when the script or a function has chosen GPUs for itself, and says where that differs from the plan."""

import os
from collections.abc import Mapping

from coexist import registry
from coexist.adapter import DEVICE_CHOICE
from coexist.base import cuda, isolation
from coexist.protocol.messages import GpuAssignment

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_UUID_PREFIX_LENGTH = len("GPU-")  # Or "MIG-".


class GpuChoices:
    """Compares a worker's `GpuAssignment` with the choices that the user's code makes.

    Args:
        assignment: The worker's.
        scripts_choices: By framework, the script's setting `DEVICE_CHOICE`. It is kept up to date.
    """

    def __init__(self, assignment: GpuAssignment, scripts_choices: Mapping[str, str]) -> None:
        self._assignment = assignment
        self._scripts_choices = scripts_choices
        #: The variable as it is when the worker has only its own GPUs, and as the script first had it.
        self._planned: str | None = None
        self._scripts_first: str | None = None
        self._has_variables = False
        #: Whether the driver is known to have started, after which its GPUs cannot change.
        self.is_settled = False
        #: Whether coexist started the driver, before any of the user's code could choose.
        self._was_started_early = False

    def note_scripts_variables(self) -> None:
        """Take note of the variables that have just arrived, before the assignment's own are put back."""
        value = os.environ.get(_VISIBLE)
        if not self._has_variables:
            self._has_variables, self._scripts_first = True, value
            self._planned = self._assignment.variables.get(_VISIBLE, value)
        elif _VISIBLE in self._assignment.variables and value not in (self._planned, self._scripts_first):
            _warn_of_variable(value, "The worker has its GPUs already. Set it before the worker starts")

    def start_driver(self) -> list[cuda.CudaDevice]:
        """Start the driver before any of the user's code runs, and return the GPUs that it shows."""
        self.is_settled = self._was_started_early = True
        return cuda.start_and_list()

    def is_as_planned(self, devices: list[cuda.CudaDevice]) -> bool:
        """Return whether these are the GPUs in the plan, or none."""
        planned = [uuid[_UUID_PREFIX_LENGTH:] for uuid in self._assignment.uuids]
        return not devices or [device.uuid[_UUID_PREFIX_LENGTH:] for device in devices] == planned

    def is_kept_off_gpu(self, framework: str) -> bool:
        """Return whether the user's code in this worker has hidden the GPUs from a framework, or chosen among them."""
        is_hidden = os.environ.get(_VISIBLE) != self._planned
        return is_hidden or bool(registry.adapter_for(framework).read_settings().get(DEVICE_CHOICE))

    def check(self, frameworks: tuple[str, ...]) -> list[str]:
        """After a call, warn of each choice that had no effect. Return a warning if one has left the plan."""
        if not self._assignment.uuids:
            return []
        for name in frameworks:
            if (choice := self._scripts_choices.get(name)) and not self._assignment.required:
                _check_scripts_choice(name, choice)
        if self._was_started_early and not self._selects_planned(value := os.environ.get(_VISIBLE)):
            _warn_of_variable(value, "CUDA had started, to put the worker's limits in force. Set it in the script")
        if self.is_settled or not cuda.has_started():
            return []
        self.is_settled = True
        if self.is_as_planned(devices := cuda.start_and_list()):
            return []
        return [
            f"This worker was planned on {list(self._assignment.uuids)}, but with {_VISIBLE}="
            f"{os.environ.get(_VISIBLE)!r} it runs on {[device.uuid for device in devices]}, where nothing keeps it "
            "out of reserved memory. Choose the GPU with `device=` instead."
        ]

    def _selects_planned(self, value: str | None) -> bool:
        if value == self._planned or value is None:
            return value == self._planned
        chosen = value.replace(" ", "").split(",")
        count = len(self._assignment.uuids)
        # With no variable the worker has every GPU, and the driver ignores an index past the last.
        names_all = self._planned is None and chosen[:count] == [str(index) for index in range(count)]
        return names_all or chosen == list(self._assignment.uuids)


def _check_scripts_choice(framework: str, choice: str) -> None:
    """Warn unless the worker has made the same choice. A script often makes one only to leave its workers the GPU."""
    adapter = registry.adapter_for(framework)
    uses_gpu = adapter.imported() and adapter.started() and adapter.reaches_gpu()
    if uses_gpu and adapter.read_settings().get(DEVICE_CHOICE) != choice:
        isolation.warn(
            f"{framework}: {choice}",
            f"The script has chosen where {framework} runs, by {choice}, but that does not apply to a worker. To keep "
            f'a worker on the CPU, do the same in `setup=`, or set {_VISIBLE}="" in the script. To give it a GPU, '
            "pass `device=` or `memory=`.",
        )


def _warn_of_variable(value: str | None, advice: str) -> None:
    isolation.warn(_VISIBLE, f"{_VISIBLE}={value!r} has no effect in this worker. {advice}, or pass `device=`.")
