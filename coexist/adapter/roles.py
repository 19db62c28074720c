"""The members of `Adapter`, with their defaults, in one base class for each role. Subclass `Adapter`, not these."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from coexist.adapter import fallbacks, versions
from coexist.adapter.grant import Grant
from coexist.adapter.samples import sample
from coexist.adapter.tensors import Array, Exported

#: The newest major version of CUDA that coexist knows. `coexist env add` installs builds for no later one.
NEWEST_CUDA = 13
#: The setting that says how the script has kept a framework off the GPU, or chosen one. See `read_settings`.
DEVICE_CHOICE = "device choice"


class Identity:
    """Which framework this is, and its version and state in this process.

    These are called in any process, often the caller, so none may import the framework or start CUDA.
    """

    #: The framework's name in `framework=` and in the config file. Required.
    name: str
    #: Its top-level packages. A fork server imports the first. Required.
    modules: tuple[str, ...]
    #: Other names that a user may give it, such as "tf".
    aliases: tuple[str, ...] = ()
    #: Packages that run on the framework but import it late, so that inspecting them does not show it.
    libraries: tuple[str, ...] = ()
    #: The oldest supported version, as in "2.6". An older one runs with a warning, and cannot have a budget.
    oldest_version = ""
    #: Prefixes of the environment variables that its import reads. When one changes, a new fork server starts.
    import_variables: tuple[str, ...] = ()
    #: The whole names of the variables that go to a Ray node. With None, all that `import_variables` covers do.
    portable_variables: tuple[str, ...] | None = None

    def backend(self) -> str:
        """Return the name of the framework that does the work. It differs only for a front end, such as Keras."""
        return self.name

    def imported(self) -> bool:
        """Return whether the framework is imported in this process."""
        return sys.modules.get(self.modules[0]) is not None

    def started(self) -> bool:
        """Return whether the imported framework has set up its devices in this process."""
        return False

    def environment(self) -> dict[str, str]:
        """Return the variables that a worker needs in order to import the framework as this process did.

        Once the caller has imported the framework, it calls this before every call, so this must be fast.
        """
        return {}

    def warm_up(self) -> None:
        """Do the work that the framework does once in each process, where that starts neither a thread nor CUDA.

        A fork server calls this after the import, so that its workers need not repeat it.
        """

    def version(self) -> str:
        """Return the framework's version, or "" if it is not imported or has none."""
        return str(getattr(sys.modules.get(self.modules[0]), "__version__", ""))

    def is_at_least(self, version: str) -> bool:
        """Return whether the imported framework has this version or a later one. This is for the adapter's own use."""
        return versions.numbers(self.version()) >= versions.numbers(version)

    def optional(self, feature: str) -> fallbacks.SkipIfMissing:
        """Return a context manager that warns once and skips the rest of its block if a name there is missing.

        This is for the adapter's own use, around private names. `feature` completes the sentence "coexist cannot ...".
        """
        return fallbacks.SkipIfMissing(self, feature)


class MemoryLimits:
    """How to cap the framework's GPU memory, and how to tell what it uses.

    These are called in the process that is limited: a worker, a script that calls `partition`, or a program under
    `coexist run`. Unless a method says otherwise, the framework is imported by then. A grant of None means that it
    must stay off the GPU.
    """

    #: Whether it takes its memory at once and keeps it. If so, it has `allow_growth`, and as a guest it uses the CPU.
    preallocates = False
    #: Whether it makes a CUDA context of its own, and so must never share a process.
    own_context = False
    #: Whether it replaces any other context that it finds current.
    needs_primary_context = False

    def variables(self, grant: Grant | None, environment: Mapping[str, str]) -> dict[str, str | None]:
        """Return the environment variables that the grant needs. A value of None unsets one.

        This is called before `limit`, and perhaps before the import. `environment` has the user's own variables, and
        the user is warned of any that this changes.
        """
        return {}

    def too_late(self, grant: Grant | None) -> str:
        """Return what has already happened in this process that rules the grant out, or "". `partition` asks this."""
        return ""

    def limit(self, grant: Grant | None) -> None:
        """Cap the framework's allocator, without making a CUDA context if that is possible.

        Overriding this promises that the cap is enforced. It is called as soon as the framework is imported. Unless
        the framework `preallocates`, it may be called again with another cap, on any thread.
        """

    def hide_gpu(self) -> None:
        """Make code that asks whether there is a GPU choose the CPU. This follows `limit(None)`."""

    def read_limits(self) -> list[int | None] | None:
        """Start the framework on its GPUs, and return the cap that it reports on each that it reaches.

        A worker checks its budget by this, and `coexist doctor` counts the GPUs. An entry of None means no cap on that
        GPU. A result of None means that the framework cannot report its caps.
        """
        return None

    def pool_bytes(self, device: int) -> int | None:
        """Return the bytes that its capped allocator has taken from that GPU, cache included, or None if unknown.

        A worker measures its context by this. The process has a context there, and this must not start the framework.
        """
        return None

    def peak_bytes(self, device: int) -> int | None:
        """Return the most bytes that its tensors have had on that GPU at once, cache left out, or None if unknown.

        A task's worker asks this after its call, if the framework has `started` and the process has a context there.
        `memory="auto"` is learned from it. Without it, that is learned from the driver cap's count.
        """
        return None

    def count_refusals(self) -> int:
        """Return how many allocations have failed in this process, or 0 if that is unknown.

        Under a learned budget, this is asked after each call if the framework has `started`. A call that has caught an
        out-of-memory error may have taken another path than with the whole GPU, and so is run again.
        """
        return 0

    def empty_cache(self) -> None:
        """Give the blocks that its allocator has cached back to the driver.

        This is called on any thread while the process is idle, and must not start the framework.
        """

    def escaped_cap(self) -> str:
        """Return what the user's code has done that lets the framework allocate outside its cap, or ""."""
        return ""

    def is_out_of_memory(self, error: BaseException) -> bool:
        """Return whether the error means that the framework ran out of GPU memory.

        A worker asks this of a function's exception and of its causes, in order to raise `OutOfMemory`.
        """
        return False

    def out_of_memory_error(self, message: str) -> Exception | None:
        """Return the framework's own out-of-memory error with this message, or None if it has no such class.

        The caller asks this when it has no original, as after the watchdog's kill. The default looks among the
        framework's exception classes for one that `is_out_of_memory` accepts.
        """
        classes = [Exception]
        for cls in classes:  # The list grows as subclasses are found.
            classes += type.__subclasses__(cls)
            if str(cls.__module__).partition(".")[0] in getattr(self, "modules", ()):
                with contextlib.suppress(Exception):  # Its constructor may take other arguments.
                    if self.is_out_of_memory(error := cls(message)):
                        return error
        return None

    def reaches_gpu(self) -> bool | None:
        """Return whether the framework can use a GPU, or None if only making a context would tell."""
        return None

    def holds_gpu(self) -> bool:
        """Return whether the framework has started on a GPU in this process. The caller asks this too."""
        return False

    def would_take_gpu(self) -> bool:
        """Return whether making a first tensor here would start CUDA, supposing that there is a GPU.

        The caller asks this before it unpickles a returned model, perhaps before the import. This must not import
        the framework or start CUDA.
        """
        return False


class HostTensors:
    """How to convert the framework's tensors to and from NumPy arrays.

    These are called for each tensor that is sent, received or converted, in whichever process does that. Except for
    `from_numpy`, they see only instances of the framework's own classes.
    """

    #: Whether its tensors never change. `convert` then does not share their memory with a writable tensor.
    immutable = False

    def is_tensor(self, value: object) -> bool:
        """Return whether the value is one of the framework's tensors."""
        return False

    def on_gpu(self, tensor: Any) -> bool:
        """Return whether the tensor is on a GPU, so that the receiver can put it on one too."""
        return False

    def to_numpy(self, tensor: Any) -> Array:
        """Return the tensor's exact values, as a view where possible, or raise `TransferError`."""
        return np.asarray(tensor)

    def from_numpy(self, array: Array, on_gpu: bool) -> Any:
        """Return a tensor with exactly these values, or raise `TransferError`.

        The tensor may keep and share `array`. The framework may not have been imported yet.
        """
        return array

    def is_plain_tensor(self, tensor: Any) -> bool:
        """Return whether `from_numpy` of its `to_numpy` gives all that `reduce` would. It then takes the fast path."""
        return False

    def tensor_fingerprint(self, tensor: Any) -> object:
        """Return a cheap value that compares unequal once the tensor has been changed in place, or None.

        A worker takes one before and after a call. The default samples a writable tensor on the host.
        """
        return None if self.immutable or self.on_gpu(tensor) else sample(self.to_numpy(tensor))

    def needs_gradient(self, tensor: Any) -> bool:
        """Return whether operations on the tensor are being recorded on this thread, for a backward pass."""
        return False

    def is_leaf(self, tensor: Any) -> bool:
        """Return whether a tensor that needs a gradient has no history, so that a copy can get that gradient."""
        return False


class GpuTensors:
    """How to pass tensors without leaving the GPU, in `convert` or through a channel.

    The sender calls the first three, and the receiver the others. By default, tensors go through host memory.
    """

    def dtype_name(self, tensor: Any) -> str:
        """Return NumPy's name for the tensor's dtype, or "" if `export_on_gpu` cannot export the tensor."""
        return ""

    def export_on_gpu(self, tensor: Any) -> Exported:
        """Wait for all work on the tensor, and export it, as a copy if it is not C-ordered and aligned."""
        raise NotImplementedError

    def export_for_default_stream(self, tensor: Any) -> Exported:
        """Like `export_on_gpu`, for a copy on the legacy default stream. Work on that stream need not be waited for."""
        return self.export_on_gpu(tensor)

    def takes_from_gpu(self, dtype: str) -> bool:
        """Return whether `from_gpu` can import a tensor of this dtype in this process."""
        return False

    def from_gpu(self, exported: Exported, copy: bool) -> Any:
        """Return a tensor over that memory or, with `copy`, a finished copy in the framework's own pool."""
        raise NotImplementedError


class Objects:
    """How to send the framework's other objects, such as shapes, variables and models.

    Unless a method says otherwise, it is called in the process that sends. Except for `registration`, these see only
    instances of the framework's own classes.
    """

    def plain(self, value: Any) -> Any:
        """Return an equivalent of a shape, dtype or the like that needs no framework, or `NotImplemented`."""
        return NotImplemented

    def reduce(self, value: Any, gpu_allowed: bool) -> Any:
        """Return a `__reduce__` tuple that rebuilds the value as itself, or `NotImplemented` for its usual pickle.

        NumPy arrays in the tuple are sent through shared memory. Without `gpu_allowed`, rebuilding it must not start
        CUDA. For a value that cannot be sent, raise `TransferError` with advice.
        """
        return NotImplemented

    def after_load(self, value: Any) -> tuple[Any, ...] | None:
        """Return what the receiver must do once the value's usual pickle has rebuilt it, or None if nothing.

        The result is `(function, *arguments)`, and the receiver calls `function(value, *arguments)`.
        """
        return None

    def registration(self, definition: Any) -> tuple[Any, ...] | None:
        """Return how to register this class or function in a worker, or None if the script did not register it.

        The result is `(function, *arguments)`, and the worker calls `function(definition, *arguments)`.
        """
        return None

    def is_model(self, value: object) -> bool:
        """Return whether the value is a model, which may be returned to the caller as itself."""
        return False

    def fingerprint(self, model: Any) -> object:
        """Return a cheap value that compares unequal once the model has been trained, or None if there is none.

        A worker takes one before and after a call, in order to warn when only its own copy of a model was trained.
        """
        return None

    def hidden_parts(self, value: Any) -> dict[str, Any]:
        """Return, by name, what else a worker should watch in a tensor or a model, such as a gradient or a hook."""
        return {}


class Settings:
    """How to copy the script's settings and seeds to a worker.

    These are called only once the framework is imported, and must not start CUDA.
    """

    #: The names of those functions whose settings `read_settings` leaves out, for coexist to find as it does in a
    #: library that has no adapter. If it finds none, a script that has called the function gets a warning.
    followed_setters: tuple[str, ...] = ()

    def read_settings(self) -> dict[str, Any]:
        """Return the process-wide settings that a script may have made, as plain data.

        The caller calls this before every call, so it must be fast. A worker calls it to see what differs. A setting
        named "threads" is lowered in a worker that shares the cores, unless the user has set it. One named
        `DEVICE_CHOICE` is never applied. It names the call, if any, by which the script has hidden or chosen GPUs.
        """
        return {}

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        """Apply, in a worker, those of the caller's settings that differ. They come in the order of `read_settings`."""

    def setting_of(self, variable: str) -> str | None:
        """Return the setting that this environment variable decides, if any, so that `env=` overrides the script."""
        return None

    def draw_seed(self) -> int | None:
        """Return a 32-bit seed for a new worker from the caller's global generator, or None if that is unseeded."""
        return None

    def seed(self, seed: int | None) -> None:
        """Seed a new worker. With None, make sure that it does not repeat its fork server's other workers."""


class Installation:
    """How `coexist env add` installs the framework, and how `coexist doctor` checks it."""

    #: How to install its CUDA build. `coexist doctor` prints this.
    install_hint = "see its own instructions"

    def requirements(self, cuda: int) -> tuple[str, ...]:
        """Return what to give pip, for a driver that supports this major version of CUDA.

        The framework may not be installed.
        """
        return ()

    def constraints(self, capability: tuple[int, int]) -> tuple[str, ...]:
        """Return further requirements, which select builds that still support GPUs of this compute capability."""
        return ()

    def cuda_build(self) -> str:
        """Return the version of CUDA that the imported framework was built for: "yes" if unknown, and "" if none."""
        return ""

    def run_kernel(self) -> bool | None:
        """Compute something small on the first GPU, and return whether the result is right, or None if not implemented.

        This is called in a worker that `coexist doctor` starts.
        """
        return None
