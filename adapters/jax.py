"""JAX."""

import enum
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from coexist.adapter import Adapter, Array, aligned_copy, no_such_dtype
from coexist.errors import TransferError

# Where the caller computes says nothing about where its workers should.
_LOCAL_SETTINGS = ("jax_platforms", "jax_platform_name", "jax_default_device", "jax_cuda_visible_devices")


class Jax(Adapter):
    name = "jax"
    modules = ("jax", "jaxlib")
    libraries = ("equinox", "flax", "haiku", "optax")
    import_variables = ("JAX_", "XLA_", "TF_CPP_")
    immutable = True

    def started(self) -> bool:
        return bool(sys.modules["jax._src.xla_bridge"].backends_are_initialized())

    def would_take_gpu(self) -> bool:
        return not self.imported() or not (self.started() or sys.modules["jax"].config.jax_platforms == "cpu")

    def is_tensor(self, value: object) -> bool:
        import jax

        return isinstance(value, jax.Array)

    def on_gpu(self, tensor: Any) -> bool:
        return any(device.platform == "gpu" for device in tensor.devices())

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
            held = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype))
            return jax.device_put(array if held == array.dtype else _narrowed(array, held))
        except (TypeError, jax.errors.JaxRuntimeError) as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise
            raise no_such_dtype("JAX", array.dtype) from None

    def reduce(self, value: Any, gpu_allowed: bool) -> Any:
        import jax

        if not isinstance(value, jax.Array):
            return NotImplemented
        if _is_key(value):
            return _key, (jax.random.key_data(value), str(jax.random.key_impl(value)))
        return _array, (self.to_numpy(value), value.weak_type)

    def registration(self, definition: Any) -> tuple[Any, ...] | None:
        entry = _pytree_nodes().get(definition)
        return None if entry is None else (_register, entry.to_iter, entry.from_iter)

    def read_settings(self) -> dict[str, Any]:
        values = sys.modules["jax"].config.values
        return {
            name: value.value if isinstance(value, enum.Enum) else value
            for name, value in values.items()
            if isinstance(value, int | float | str | enum.Enum | None) and name not in _LOCAL_SETTINGS
        }

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        config = sys.modules["jax"].config
        for name, value in changed.items():
            if name in config.values:  # Some exist only once a submodule has been imported.
                config.update(name, value)

    def setting_of(self, variable: str) -> str | None:
        return variable.lower()


def _pytree_nodes() -> Any:
    return sys.modules["jax._src.tree_util"]._registry


def _register(cls: type, flatten: Any, unflatten: Any) -> None:
    import jax

    if cls not in _pytree_nodes():
        jax.tree_util.register_pytree_node(cls, flatten, unflatten)


def _is_key(array: Any) -> bool:
    import jax

    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _narrowed(array: Array, dtype: np.dtype[Any]) -> Array:
    """JAX would do this by itself, without looking at what is lost."""
    with np.errstate(all="ignore"):
        narrow = array.astype(dtype)
        pairs = [(narrow.real, array.real), (narrow.imag, array.imag)] if dtype.kind == "c" else [(narrow, array)]
        if all(np.array_equal(after, before, equal_nan=True) for after, before in pairs):
            return narrow
    raise TransferError(
        f"JAX would turn these {array.dtype} values into {dtype}, which cannot hold them exactly. "
        "Cast them yourself, or set `jax.config.update('jax_enable_x64', True)`."
    )


def _key(data: Any, implementation: str) -> Any:
    import jax

    return jax.random.wrap_key_data(data, impl=implementation)


def _array(array: Array, weak: bool) -> Any:
    from jax._src.lax import lax

    made = Jax().from_numpy(array, False)
    return lax._convert_element_type(made, made.dtype, weak_type=True) if weak else made
