"""The adapter for Keras, a front end whose work is done by the framework of its backend."""

import functools
import json
import operator
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from coexist.adapter import Adapter, Array

from . import keras_models, settings

# Private names. Check these, and keras_models.py, after a new release of Keras.

# Unlike the public `keras.config`, this module exists before the import has finished.
_CONFIG_MODULE = "keras.src.backend.config"
# Returns the name of the backend, given that module.
_backend_name = operator.attrgetter("_BACKEND")


def _registered_name(definition: Any) -> Any:
    """Return the "package>name" under which a class or function is registered as serializable, or None."""
    return sys.modules["keras.src.saving.object_registration"].GLOBAL_CUSTOM_NAMES.get(definition)


def _dtype_policy() -> str | None:
    """Return the name of the global dtype policy, or None if none is set.

    The public `dtype_policy()` would fix the default policy for good, and a later `set_floatx` would be ignored.
    """
    policy = sys.modules["keras.src.backend.common.global_state"].get_global_attribute("dtype_policy")
    return None if policy is None else str(policy.name)


# The adapter

# In `keras.config`, each of these has `NAME` and `set_NAME`, if that version has it at all.
_VALUE_SETTINGS = ("floatx", "epsilon", "image_data_format", "x64_mode", "max_epochs", "max_steps_per_epoch")
# Each of these has `is_NAME_enabled`, `enable_NAME` and `disable_NAME`.
_SWITCH_SETTINGS = ("interactive_logging", "traceback_filtering")
# The private names under which `enable_unsafe_deserialization` and `disable_flash_attention` keep their settings.
_GLOBAL_ATTRIBUTES = ("safe_mode_saving", "flash_attention")


class Keras(Adapter):
    """Sends Keras's models and settings. Its backend's adapter sets the caps."""

    # Identity

    name = "keras"
    modules = ("keras",)
    libraries = ("keras_hub",)
    oldest_version = "3.10"

    def backend(self) -> str:
        """Return the backend that Keras was imported with, or else the one that it would choose."""
        if config := sys.modules.get(_CONFIG_MODULE):
            with self.optional("tell which backend it was imported with"):
                return str(_backend_name(config))
        home = os.environ.get("KERAS_HOME") or "~/.keras"
        try:
            with open(os.path.expanduser(os.path.join(home, "keras.json"))) as file:
                configured = json.load(file)["backend"]
        except (OSError, ValueError, KeyError, TypeError):
            configured = "tensorflow"
        return os.environ.get("KERAS_BACKEND") or str(configured)

    def environment(self) -> dict[str, str]:
        """Return KERAS_BACKEND only if it now names another backend, since a new variable means a new fork server."""
        backend = self.backend()
        if os.environ.get("KERAS_BACKEND", backend) == backend:
            return {}
        return {"KERAS_BACKEND": backend}

    # Host tensors

    def is_tensor(self, value: object) -> bool:
        import keras

        return isinstance(value, keras.Variable)

    def to_numpy(self, tensor: Any) -> Array:
        return np.asarray(tensor.numpy())

    # Objects

    def reduce(self, value: Any, gpu_allowed: bool) -> Any:
        return keras_models.reduce(self, value, gpu_allowed)

    def registration(self, definition: Any) -> tuple[Any, ...] | None:
        name = _registered_name(definition)
        return None if name is None else (_register, *name.split(">", 1))

    def is_model(self, value: object) -> bool:
        import keras

        return isinstance(value, keras.Layer)

    def fingerprint(self, model: Any) -> object:
        """Return hashes of the last two trainable variables."""
        return [hash(self.to_numpy(variable).tobytes()) for variable in model.trainable_variables[-2:]]

    # Settings

    def read_settings(self) -> dict[str, Any]:
        return settings.read(self, _settings_table())

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        settings.apply(self, _settings_table(), changed)


@functools.cache
def _settings_table() -> settings.Table:
    config = sys.modules["keras"].config
    state = sys.modules["keras.src.backend.common.global_state"]

    def set_switch(name: str, enabled: bool) -> None:
        verb = "enable" if enabled else "disable"
        getattr(config, f"{verb}_{name}")()

    table: dict[str, settings.Accessors] = {}
    for name in _VALUE_SETTINGS:
        if hasattr(config, name):
            table[name] = (getattr(config, name), getattr(config, f"set_{name}"))
    for name in _SWITCH_SETTINGS:
        table[name] = (getattr(config, f"is_{name}_enabled"), functools.partial(set_switch, name))
    table["dtype_policy"] = (_dtype_policy, lambda name: config.set_dtype_policy(name or config.floatx()))
    for name in _GLOBAL_ATTRIBUTES:
        table[name] = (
            functools.partial(state.get_global_attribute, name),
            functools.partial(state.set_global_attribute, name),
        )
    return table


def _register(definition: Any, package: str, name: str) -> None:
    """Register a class or function as serializable in a worker."""
    import keras

    keras.saving.register_keras_serializable(package, name)(definition)
