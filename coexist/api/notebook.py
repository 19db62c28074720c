"""`%load_ext coexist`: the kernel's own GPU memory sleeps between cells while another program waits for it."""

import ctypes
import math
import os
from collections.abc import Sequence
from typing import Any

from coexist.api.partition import reservation as partitions_reservation
from coexist.base import cuda, log, signals
from coexist.broker import reservations, shims
from coexist.broker.capacity import context_of
from coexist.broker.devices import Gpu
from coexist.broker.lifetimes import Lifetime
from coexist.broker.own_entries import Reservation
from coexist.broker.plans import Placement
from coexist.broker.requests import UNDECIDED, Request
from coexist.broker.sleepers import Sleeper, Target
from coexist.config import load_config
from coexist.errors import BudgetError
from coexist.limits import caches
from coexist.shim import counters, self_test, sleep_control, variables
from coexist.shim.self_test import Shim
from coexist.shim.sleep_control import SleepControl

_NAME = "a notebook"
_TOO_LATE = Shim(
    problem="CUDA's library was loaded before the extension.",
    fix="Restart the kernel, and put `%load_ext coexist` before the first import of a framework.",
)


class _Kernel:
    """Treats each cell as a call of a sleeper. It lasts as long as the process, since the shim does."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        config = load_config()
        shim = _TOO_LATE if cuda.is_loaded() else shims.look_up(gpus, {}, with_sleep=True)
        if shim.is_untested:
            shim = self_test.run(shim.folder, max(gpus, key=lambda gpu: gpu.free).uuid)
        if shim.problem:
            log.warn(
                f"This notebook cannot sleep. {shim.problem} {shim.fix} Until then it gives back only the cached "
                "blocks of PyTorch and CuPy while another program waits. A `Worker` with `sleep=True` gives back all."
            )
        request = Request(_NAME, {UNDECIDED: ()}, is_caller=True, sleep=math.inf, sleep_shim=shim)
        contexts = tuple(context_of([UNDECIDED], gpu, config) for gpu in gpus)
        placement = Placement(request, tuple(gpus), reserved=(0,) * len(gpus), contexts=contexts)
        # It reserves nothing, so it needs no admission.
        self._own = Reservation(
            placement, reservations.snapshot(), config, pid=os.getpid(), program=None, lifetime=Lifetime()
        )
        self._sleeper = Sleeper(self._own, config)
        self._sleeper.attach(Target(caches.empty, self._load_shim(shim) if shim.has_passed else None))
        # For each cell that has begun, why it must not run, or "".
        self._failures: list[str] = []

    def begin_cell(self, *_: object) -> None:
        self._failures.append("The wait for the GPU was interrupted.")
        try:
            self._wake()
        except BudgetError as error:
            self._failures[-1] = str(error)
        except KeyboardInterrupt:  # IPython would print it, and run the cell all the same.
            return

    def end_cell(self, *_: object) -> None:
        if self._failures and not self._failures.pop():
            self._sleeper.use(partitions_reservation() or self._own)
            self._sleeper.end_call()

    def visit(self, cell: Any) -> Any:
        """As one of IPython's AST transformers, refuse a cell before which the kernel could not wake."""
        from IPython.core.error import InputRejected

        if self._failures and self._failures[-1]:
            raise InputRejected(f"{self._failures[-1]}\nThe cell has not run, and the notebook's values are safe.")
        return cell

    @signals.deferred
    def _wake(self) -> None:
        self._sleeper.begin_call(lambda: None)
        self._failures[-1] = ""

    def _load_shim(self, shim: Shim) -> SleepControl:
        assert self._own.driver_cap is not None
        os.environ.update(variables.for_counters([counters.path_of(self._own.driver_cap.counters.fd)]))
        ctypes.CDLL(os.path.join(shim.folder, cuda.LIBRARY))
        control = SleepControl()
        sleep_control.serve(control.other_end.fileno())
        return control


_kernel: _Kernel | None = None


@signals.deferred
def load(shell: Any) -> None:
    """Start taking turns. On a machine with no GPU this does nothing."""
    global _kernel
    if _kernel is None:
        gpus = reservations.snapshot().inventory.gpus
        if not gpus:
            return
        _kernel = _Kernel(gpus)
        _kernel.begin_cell()
    # After `unload`, the cell that ran it has not ended for the sleeper. This cell's end stands for that one's.
    shell.events.register("pre_run_cell", _kernel.begin_cell)
    shell.events.register("post_run_cell", _kernel.end_cell)
    shell.ast_transformers.append(_kernel)


def unload(shell: Any) -> None:
    """Stay awake from now on."""
    if _kernel is not None:
        shell.events.unregister("pre_run_cell", _kernel.begin_cell)
        shell.events.unregister("post_run_cell", _kernel.end_cell)
        shell.ast_transformers.remove(_kernel)
