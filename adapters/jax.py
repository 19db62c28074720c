"""The adapter for JAX."""

import enum
import importlib.util
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from coexist.adapter import (
    DEVICE_CHOICE,
    DLPACK_DTYPES,
    Adapter,
    Array,
    Exported,
    Grant,
    aligned_copy,
    no_such_dtype,
    versions,
)
from coexist.errors import BudgetError, TransferError

from . import jax_objects

# Private names. Check these, and jax_objects.py, after a new release of JAX.

# This module says whether the backends have started.
_XLA_BRIDGE = "jax._src.xla_bridge"


def _fraction_from_environment() -> Any:
    """Return the memory fraction that jaxlib would give its GPU backend now, or None."""
    return importlib.import_module("jaxlib.xla_client").generate_pjrt_gpu_plugin_options().get("memory_fraction")


def _runtime_error() -> Any:
    """Return the class of XLA's errors, which has no public name in early versions."""
    jax = sys.modules["jax"]
    return getattr(jax.errors, "JaxRuntimeError", None) or jax.lib.xla_client.XlaRuntimeError


def _key_implementation(key: Any) -> str:
    """Return the name of a random key's algorithm. Early versions give an object in place of the name."""
    implementation = sys.modules["jax"].random.key_impl(key)
    return implementation if isinstance(implementation, str) else str(implementation._impl.name)


def _weakly_typed(array: Any) -> Any:
    return sys.modules["jax._src.lax.lax"]._convert_element_type(array, array.dtype, weak_type=True)


# The adapter

_FRACTION = "XLA_CLIENT_MEM_FRACTION"
_OLD_FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_UNIFIED_MEMORY = "TF_FORCE_UNIFIED_MEMORY"  # It lifts the limit to the whole GPU.

# These are never sent, since where the caller computes says nothing about where its workers should.
_LOCAL_SETTINGS = ("jax_platforms", "jax_platform_name", "jax_default_device", "jax_cuda_visible_devices")
# The settings that decide results, and that mean the same in every supported version.
_PORTABLE_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_numpy_dtype_promotion",
    "jax_numpy_rank_promotion",
    "jax_debug_nans",
    "jax_debug_infs",
    "jax_disable_jit",
)
# The version is sent as a setting, so that a worker learns if its own differs.
_VERSION_SETTING = "version"


class Jax(Adapter):
    """Caps JAX by XLA's memory fraction, and sends its arrays, random keys and pytree registrations."""

    # Identity

    name = "jax"
    modules = ("jax", "jaxlib")
    libraries = ("equinox", "flax", "haiku", "optax")
    oldest_version = "0.4.33"
    import_variables = ("JAX_", "XLA_", "TF_CPP_")
    portable_variables = (
        *("JAX_PLATFORMS", "JAX_PLATFORM_NAME", "JAX_NUM_CPU_DEVICES", "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"),
        *("JAX_ENABLE_X64", "JAX_DEFAULT_MATMUL_PRECISION", "JAX_NUMPY_DTYPE_PROMOTION", "JAX_NUMPY_RANK_PROMOTION"),
        *("JAX_DEFAULT_PRNG_IMPL", "JAX_THREEFRY_PARTITIONABLE", "JAX_DISABLE_JIT", "JAX_DEBUG_NANS", "JAX_DEBUG_INFS"),
        *("JAX_ENABLE_COMPILATION_CACHE", "JAX_COMPILATION_CACHE_DIR", "JAX_LOG_COMPILES", "JAX_TRACEBACK_FILTERING"),
        *("XLA_FLAGS", "XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_ALLOCATOR", "TF_CPP_MIN_LOG_LEVEL"),
    )

    def started(self) -> bool:
        return bool(sys.modules[_XLA_BRIDGE].backends_are_initialized())

    # Memory limits

    preallocates = True

    def variables(self, grant: Grant | None, environment: Mapping[str, str]) -> dict[str, str | None]:
        """Set the memory fraction, unless the user's own is lower, and unset the variables that would defeat it."""
        if grant is None:
            return {"JAX_PLATFORMS": "cpu"}
        changes: dict[str, str | None] = {}
        # Setting both names is an error, so keep to the one that the user chose.
        name = _OLD_FRACTION if _OLD_FRACTION in environment or _reads_only_old_fraction() else _FRACTION
        if grant.caps is None:
            changes[name] = environment.get(name, "0.95")  # Its default would leave a quarter of the GPU unused.
        else:
            # It rounds up to 2 MiB, so aim just below.
            fraction = min((cap - (1 << 20)) / total for cap, total in zip(grant.caps, grant.totals, strict=True))
            changes[name] = environment[name] if _is_at_most(environment.get(name, ""), fraction) else repr(fraction)
            if environment.get("XLA_PYTHON_CLIENT_ALLOCATOR", "bfc").lower() not in ("default", "bfc"):
                changes["XLA_PYTHON_CLIENT_ALLOCATOR"] = None
            if environment.get("TF_GPU_ALLOCATOR", "").startswith("cuda_malloc"):
                changes["TF_GPU_ALLOCATOR"] = None
            if environment.get(_UNIFIED_MEMORY, "0").lower() not in ("0", "false"):
                changes[_UNIFIED_MEMORY] = None
        user_growth = environment.get(_PREALLOCATE) in ("false", "False", "0")
        if grant.growth is not None and grant.growth != user_growth:
            changes[_PREALLOCATE] = str(not grant.growth).lower()
        return changes

    def too_late(self, grant: Grant | None) -> str:
        return "its backends were started by a first array, or by `jax.devices`" if self.started() else ""

    def limit(self, grant: Grant | None) -> None:
        """Check that JAX will read the cap that `variables` has set."""
        if grant is None:  # JAX_PLATFORMS is read at import, which may have come first.
            sys.modules["jax"].config.update("jax_platforms", "cpu")
        elif grant.must_hold and not versions.is_too_old(self):
            with self.optional("check that it reads its cap from the environment"):
                _require_fraction_is_read()

    def read_limits(self) -> list[int | None]:
        return [(device.memory_stats() or {}).get("bytes_limit") for device in _gpus()]

    def pool_bytes(self, device: int) -> int | None:
        if not self.holds_gpu():
            return 0
        return (_gpus()[device].memory_stats() or {}).get("pool_bytes")

    def peak_bytes(self, device: int) -> int | None:
        return (_gpus()[device].memory_stats() or {}).get("peak_bytes_in_use") if self.holds_gpu() else 0

    def is_out_of_memory(self, error: BaseException) -> bool:
        kinds = (_runtime_error(), ValueError)
        return isinstance(error, kinds) and str(error).startswith("RESOURCE_EXHAUSTED") and self.holds_gpu()

    def out_of_memory_error(self, message: str) -> Any:
        return _runtime_error()(f"RESOURCE_EXHAUSTED: Out of memory. {message}")

    def reaches_gpu(self) -> bool | None:
        return bool(_gpus()) if self.started() else None

    def holds_gpu(self) -> bool:
        return bool(self.reaches_gpu())

    def would_take_gpu(self) -> bool:
        if not self.imported():
            return True
        return not (self.started() or sys.modules["jax"].config.jax_platforms == "cpu")

    # Host tensors

    immutable = True

    def is_tensor(self, value: object) -> bool:
        import jax

        return isinstance(value, jax.Array)

    def on_gpu(self, tensor: Any) -> bool:
        is_traced = isinstance(tensor, sys.modules["jax"].core.Tracer)
        return not is_traced and any(device.platform == "gpu" for device in tensor.devices())

    def to_numpy(self, tensor: Any) -> Array:
        import jax

        if isinstance(tensor, jax.core.Tracer):
            raise TransferError("It is being traced, and has no values. Send it from outside `jit` or `grad`.")
        if _is_key(tensor):
            raise TransferError("Only JAX can hold a random key. Use `jax.random.key_data` first.")
        return np.asarray(tensor)

    def from_numpy(self, array: Array, on_gpu: bool) -> Any:
        import jax

        if not array.dtype.isnative or not array.flags.aligned:
            array = aligned_copy(array)
        try:
            dtype = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype))
            return jax.device_put(array if dtype == array.dtype else _narrow_exactly(array, dtype))
        except (TypeError, _runtime_error()) as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise
            raise no_such_dtype("JAX", array.dtype) from None

    def is_plain_tensor(self, tensor: Any) -> bool:
        return not (_is_key(tensor) or tensor.weak_type)

    # GPU tensors

    def dtype_name(self, tensor: Any) -> str:
        return str(tensor.dtype) if len(tensor.devices()) == 1 else ""

    def export_on_gpu(self, tensor: Any) -> Exported:
        capsule = tensor.block_until_ready().__dlpack__()
        _, device = tensor.__dlpack_device__()
        return Exported(capsule, device)

    def takes_from_gpu(self, dtype: str) -> bool:
        if dtype not in DLPACK_DTYPES | {"bfloat16"}:
            return False
        keeps_dtype = str(sys.modules["jax"].dtypes.canonicalize_dtype(dtype)) == dtype
        return keeps_dtype and bool(_gpus())

    def from_gpu(self, exported: Exported, copy: bool) -> Any:
        import jax

        shared = jax.dlpack.from_dlpack(exported)
        if not copy:
            return shared
        result = jax.device_put(shared, shared.device, may_alias=False) if self.is_at_least("0.4.36") else shared
        # Earlier versions lack `may_alias`, and some later ones ignore it. Those copy through the host.
        if result.unsafe_buffer_pointer() == shared.unsafe_buffer_pointer():
            result = jax.device_put(np.array(shared), shared.device)
        return result.block_until_ready()

    # Objects

    def reduce(self, value: Any, gpu_allowed: bool) -> Any:
        import jax

        if not isinstance(value, jax.Array):
            return jax_objects.reduce(value)
        if _is_key(value):
            return _rebuild_key, (jax.random.key_data(value), _key_implementation(value))
        return _rebuild_array, (self.to_numpy(value), value.weak_type)

    def registration(self, definition: Any) -> tuple[Any, ...] | None:
        return jax_objects.registration(definition)

    # Settings

    def read_settings(self) -> dict[str, Any]:
        values = sys.modules["jax"].config.values
        return {_VERSION_SETTING: self.version(), DEVICE_CHOICE: _device_choice(values)} | {
            name: value.value if isinstance(value, enum.Enum) else value
            for name, value in values.items()
            if isinstance(value, int | float | str | enum.Enum | None) and name not in _LOCAL_SETTINGS
        }

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        config = sys.modules["jax"].config
        # Across versions the other settings may differ only in their defaults, and those can stop it from starting.
        if _VERSION_SETTING in changed:
            versions.warn_once(
                f"The script has jax {changed[_VERSION_SETTING]} and its worker {self.version()}, so of `jax.config` "
                f"the worker starts with only {', '.join(_PORTABLE_SETTINGS)}. "
                "Set others in `setup=`, or use one version."
            )
            changed = {name: value for name, value in changed.items() if name in _PORTABLE_SETTINGS}
        for name, value in changed.items():
            if name in config.values:  # Some exist only once a submodule has been imported.
                config.update(name, value)

    def setting_of(self, variable: str) -> str | None:
        return variable.lower()

    # Installation

    install_hint = "pip install 'jax[cuda13]', or 'jax[cuda12]'"

    def requirements(self, cuda: int) -> tuple[str, ...]:
        return (f"jax[cuda{cuda}]",)

    def cuda_build(self) -> str:
        for major in ("13", "12"):
            if importlib.util.find_spec(f"jax_cuda{major}_plugin"):
                return major
        return ""

    def run_kernel(self) -> bool:
        values = sys.modules["jax"].device_put(np.arange(4, dtype="float32"), _gpus()[0])
        return bool((values + values).tolist() == [0, 2, 4, 6])


def _device_choice(values: Mapping[str, Any]) -> str:
    """Return the flag by which the script has hidden or chosen GPUs. One that a variable has set reaches a worker."""
    for name in _LOCAL_SETTINGS:
        if (value := values.get(name)) and value not in ("all", os.environ.get(name.upper())):
            is_first_gpu = str(value).startswith(("cuda", "gpu")) and not getattr(value, "id", 0)
            if not is_first_gpu:
                return f"`{name}` ({value})"
    return ""


def _is_at_most(text: str, limit: float) -> bool:
    """Return whether the text is a number that is no greater than the limit."""
    try:
        return float(text) <= limit
    except ValueError:
        return False


def _reads_only_old_fraction() -> bool:
    """Return whether the installed jaxlib predates XLA_CLIENT_MEM_FRACTION. It is not imported."""
    import importlib.metadata

    try:
        return versions.numbers(importlib.metadata.version("jaxlib")) < (0, 4, 33)
    except importlib.metadata.PackageNotFoundError:
        return False


def _require_fraction_is_read() -> None:
    """Raise `BudgetError` unless jaxlib takes its fraction from the variable.

    Reading the real limit back would start its backends, before the script has configured them.
    """
    fraction = _fraction_from_environment()
    text = os.environ.get(_OLD_FRACTION) or os.environ.get(_FRACTION)
    if not text or fraction != float(text):
        raise BudgetError(
            f"jax {Jax().version()} does not take its cap from {_FRACTION}, or the script has unset that. "
            "Leave it set, upgrade coexist, or drop the budget."
        )


def _gpus() -> list[Any]:
    """Return the GPUs that JAX sees. This starts its backends."""
    return [device for device in sys.modules["jax"].local_devices() if device.platform == "gpu"]


def _is_key(array: Any) -> bool:
    import jax

    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _narrow_exactly(array: Array, dtype: np.dtype[Any]) -> Array:
    """Cast to a narrower dtype, or raise `TransferError` if a value would change. JAX would cast without checking."""
    with np.errstate(all="ignore"):
        narrow = array.astype(dtype)
        pairs = [(narrow.real, array.real), (narrow.imag, array.imag)] if dtype.kind == "c" else [(narrow, array)]
        if all(np.array_equal(after, before, equal_nan=True) for after, before in pairs):
            return narrow
    raise TransferError(
        f"JAX would turn these {array.dtype} values into {dtype}, which cannot hold them exactly. "
        "Cast them yourself, or set `jax.config.update('jax_enable_x64', True)`."
    )


def _rebuild_key(data: Any, implementation: str) -> Any:
    import jax

    return jax.random.wrap_key_data(data, impl=implementation)


def _rebuild_array(array: Array, weak_type: bool) -> Any:
    adapter = Jax()
    rebuilt = adapter.from_numpy(array, on_gpu=False)
    if weak_type:
        with adapter.optional("keep an array weakly typed"):
            return _weakly_typed(rebuilt)
    return rebuilt
