"""The interface through which coexist learns about a framework."""

import contextvars
import ctypes
import dataclasses
import math
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from coexist.adapter import fallbacks, versions
from coexist.errors import TransferError

Array = NDArray[Any]

# TensorFlow aborts the process on a buffer that is aligned to less, and JAX copies it.
ALIGNMENT = 64
NEWEST_CUDA = 13

#: Set while the caller opens a channel's item, which was packed before anyone knew that the caller would read it.
keep_off_gpu = contextvars.ContextVar("keep_off_gpu", default=False)


@dataclasses.dataclass(frozen=True)
class Grant:
    """A framework's part of the GPUs that its process sees. Each tuple has an entry for each, in bytes."""

    totals: tuple[int, ...]
    #: Whole multiples of 2 MiB. None means no cap.
    caps: tuple[int, ...] | None = None
    #: Whether to take memory as it is needed. None leaves that to the user's own variables, and else means no.
    growth: bool | None = None
    #: False if the user gave no budget, and the caps only keep the process out of others' reservations.
    is_budget: bool = True

    @property
    def must_hold(self) -> bool:
        """Whether it is an error if the caps cannot be put in force."""
        return self.is_budget and self.caps is not None


class Adapter:
    """All that coexist knows about one framework.

    Name a subclass in the entry-point group `coexist.adapters`. Every process loads every adapter,
    so import the framework inside the methods. The defaults suit a library that works on NumPy arrays.
    """

    name: str
    aliases: tuple[str, ...] = ()
    #: The framework's top-level packages. A template imports the first.
    modules: tuple[str, ...]
    #: The oldest supported version, as in "2.6". An older one runs with a warning, and cannot have a budget.
    oldest_version = ""
    #: Packages that run on the framework but import it late, so that looking at them does not show it.
    libraries: tuple[str, ...] = ()
    #: Prefixes of the environment variables that it reads while it is imported.
    import_variables: tuple[str, ...] = ()
    #: How to install its CUDA build, for `coexist doctor`.
    install_hint = "see its own instructions"
    #: Whether its tensors promise never to change.
    immutable = False
    #: Whether it takes its memory at once and keeps it. Such a one has `allow_growth`, and as a guest uses the CPU.
    preallocates = False
    #: Whether it makes a CUDA context of its own, and so must never share a process.
    own_context = False
    #: Whether it replaces any other context that it finds current.
    needs_primary_context = False

    def __repr__(self) -> str:
        return f"<coexist adapter for {self.name}>"

    def requirements(self, cuda: int) -> tuple[str, ...]:
        """What `coexist env add` gives pip, for a driver that supports this major version of CUDA."""
        return ()

    def constraints(self, capability: tuple[int, int]) -> tuple[str, ...]:
        """Further requirements that keep to builds which still support cards of this compute capability."""
        return ()

    def optional(self, feature: str) -> fallbacks.SkipIfMissing:
        """A context manager for lines that use a private name. If that is gone, it warns once and skips them.

        `feature` completes the sentence "coexist cannot ...".
        """
        return fallbacks.SkipIfMissing(self, feature)

    # The process. None of these may import the framework or start CUDA.

    def backend(self) -> str:
        """The framework that does the work: another one, for a front end such as Keras."""
        return self.name

    def imported(self) -> bool:
        return sys.modules.get(self.modules[0]) is not None

    def version(self) -> str:
        """The framework's version, or empty if it is not imported or does not say."""
        return str(getattr(sys.modules.get(self.modules[0]), "__version__", ""))

    def is_at_least(self, version: str) -> bool:
        """Whether the imported framework is of this version or a later one."""
        return versions.numbers(self.version()) >= versions.numbers(version)

    def started(self) -> bool:
        """Whether the imported framework has set up its devices in this process."""
        return False

    def environment(self) -> dict[str, str]:
        """Variables that a worker needs in order to import the framework as this process did."""
        return {}

    def would_take_gpu(self) -> bool:
        """Whether making a first tensor here would start CUDA, supposing that there is a GPU."""
        return False

    # Budgets. A grant of None keeps the framework off the GPU. Only `variables` runs before the import.

    def variables(self, grant: Grant | None, environment: Mapping[str, str]) -> dict[str, str | None]:
        """Variables to set, or with None to unset. The user is warned of any of their own that this changes."""
        return {}

    def too_late(self, grant: Grant | None) -> str:
        """What has happened in this process that rules the grant out, if anything has."""
        return ""

    def limit(self, grant: Grant | None) -> None:
        """Put the grant in force, with no CUDA context if that is possible. Overriding this promises a cap.

        Unless the framework `preallocates`, it may be called again with another cap, on any thread.
        """

    def hide_gpu(self) -> None:
        """Beyond `limit(None)`, make code that asks whether there is a GPU choose the CPU."""

    def read_limits(self) -> list[int | None] | None:
        """Start on the GPUs, and return the cap that the framework reports on each that it reaches."""
        return None

    def pool_bytes(self, device: int) -> int | None:
        """What its capped allocator has taken from that GPU, cache included, or None if it does not say.

        The process has a context there, and this must not start the framework.
        """
        return None

    def escaped_cap(self) -> str:
        """What the user's code has done that lets the imported framework allocate outside its cap, if anything."""
        return ""

    def run_kernel(self) -> bool | None:
        """Compute something small on the first GPU, and say whether the result is right. None if not implemented."""
        return None

    def reaches_gpu(self) -> bool | None:
        """None if it cannot be told yet without making a context."""
        return None

    def cuda_build(self) -> str:
        """The version of CUDA that the imported framework was built for, "yes" if it does not say, or empty."""
        return ""

    def holds_gpu(self) -> bool:
        """Whether it has started on a GPU in this process."""
        return False

    def is_out_of_memory(self, error: BaseException) -> bool:
        return False

    # Tensors on a GPU, between frameworks in one process or across a channel.

    def dtype_name(self, tensor: Any) -> str:
        """NumPy's name for the dtype of a tensor that `export_on_gpu` can export, and otherwise empty."""
        return ""

    def export_on_gpu(self, tensor: Any) -> "Exported":
        """The tensor with all work on it finished: itself, or a copy if it is not C-ordered and aligned."""
        raise NotImplementedError

    def takes_from_gpu(self, dtype: str) -> bool:
        return False

    def from_gpu(self, exported: "Exported", copy: bool) -> Any:
        """A tensor over that memory or, with `copy`, a finished copy in the framework's own pool."""
        raise NotImplementedError

    # Values. Except for `from_numpy`, these see only instances of the framework's own classes.

    def is_tensor(self, value: object) -> bool:
        return False

    def on_gpu(self, tensor: Any) -> bool:
        return False

    def to_numpy(self, tensor: Any) -> Array:
        """The tensor's exact values, as a view where possible. Raises `TransferError` if there are none."""
        return np.asarray(tensor)

    def from_numpy(self, array: Array, on_gpu: bool) -> Any:
        """A tensor with exactly these values, or a `TransferError`. It may keep and share `array`."""
        return array

    def plain(self, value: Any) -> Any:
        """A framework-free equal of a shape, dtype or the like, or `NotImplemented`."""
        return NotImplemented

    def reduce(self, value: Any, gpu_allowed: bool) -> Any:
        """How `value` arrives as itself: a `__reduce__` tuple, or `NotImplemented` for its usual pickle.

        NumPy arrays in the tuple cross through shared memory. Raises `TransferError`, with advice,
        for what cannot travel.
        """
        return NotImplemented

    def registration(self, definition: Any) -> tuple[Any, ...] | None:
        """If a script registered this class or function with the framework: a function that does so again
        in a worker, and its further arguments."""
        return None

    def is_model(self, value: object) -> bool:
        return False

    def fingerprint(self, model: Any) -> object:
        """Something cheap that compares unequal once the model has been trained, or None if unknown."""
        return None

    # Settings. Called only once the framework is imported; they must not start CUDA.

    def read_settings(self) -> dict[str, Any]:
        """The process-wide settings that a script may have made, as plain data.

        One named "threads" is lowered in a worker that shares the cores, unless the user has set it.
        """
        return {}

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        """Make those of the caller's settings that differ here, in the order of `read_settings`."""

    def setting_of(self, variable: str) -> str | None:
        """The setting that this environment variable decides, so that `env=` can win over the script."""
        return None

    def draw_seed(self) -> int | None:
        """A 32-bit seed from the framework's global generator, or None if it is unseeded."""
        return None

    def seed(self, seed: int | None) -> None:
        """Seed a new worker. With None, make sure that it does not repeat its template's other workers."""


#: The dtypes that every framework's DLPack handles.
DLPACK_DTYPES = frozenset(
    {"bool", "float16", "float32", "float64", "complex64", "complex128"}
    | {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
)


class Exported:
    """A DLPack capsule of the legacy kind, over GPU memory that is ready: it needs no stream."""

    def __init__(self, capsule: Any, device: int) -> None:
        self.capsule, self.device = capsule, device

    def __dlpack__(self, **_: Any) -> Any:
        return self.capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, self.device  # kDLCUDA


def address_of(array: Array) -> int:
    try:  # Several times as quick, but only for a writable, C-ordered array of a plain dtype.
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError, BufferError):
        return array.ctypes.data


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any], content: bytes = b"") -> Array:
    """Like `np.empty`, at an address that every framework can wrap. It begins with `content`."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    start = -address_of(memory) % ALIGNMENT
    memory.data[start : start + len(content)] = content
    return np.ndarray(shape, dtype, memory, start)


def aligned_copy(array: Array) -> Array:
    """A writable, C-ordered, aligned copy in this machine's byte order."""
    if array.dtype.hasobject:
        return array.copy()
    copy = aligned_empty(array.shape, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="))
    copy[...] = array
    return copy


def dtype_named(name: str) -> np.dtype[Any] | None:
    """NumPy's or ml_dtypes' dtype of that name."""
    scalar = np.sctypeDict.get(name)
    if scalar is None:
        try:
            import ml_dtypes  # Slow to import, and most programs never need it.
        except ImportError:
            return None
        scalar = getattr(ml_dtypes, name, None)
    return None if scalar is None else np.dtype(scalar)


def needs_ml_dtypes(dtype: str) -> TransferError:
    """For a dtype that `dtype_named` does not find."""
    found = getattr(sys.modules.get("ml_dtypes"), "__version__", None)
    state = f"ml_dtypes {found} does not add it" if found else f"{sys.executable} lacks ml_dtypes, which may add it"
    return TransferError(
        f"NumPy has no dtype for {dtype}, and {state}. Cast the values to float32, or run "
        f"`pip install --upgrade ml_dtypes numpy=={np.__version__}`."
    )


def no_such_dtype(framework: str, dtype: object) -> TransferError:
    return TransferError(f"{framework} has no dtype for {dtype}. Cast the values to a dtype that it has.")
