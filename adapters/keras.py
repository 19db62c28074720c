"""Keras, a front end whose work is done by the framework of its backend."""

import functools
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from coexist.adapter import Adapter, Array

from . import keras_models, settings

_SETTINGS = ("floatx", "epsilon", "image_data_format", "x64_mode", "max_epochs", "max_steps_per_epoch")
_SWITCHES = ("interactive_logging", "traceback_filtering")


class Keras(Adapter):
    name = "keras"
    modules = ("keras",)
    oldest_version = "3.10"
    libraries = ("keras_hub",)

    def backend(self) -> str:
        # Not `keras.config`, which is absent until the import has finished.
        if config := sys.modules.get("keras.src.backend.config"):
            with self.optional("tell which backend it was imported with"):
                return str(config._BACKEND)
        home = os.environ.get("KERAS_HOME") or "~/.keras"
        try:
            with open(os.path.expanduser(os.path.join(home, "keras.json"))) as file:
                configured = json.load(file)["backend"]
        except (OSError, ValueError, KeyError, TypeError):
            configured = "tensorflow"
        return os.environ.get("KERAS_BACKEND") or str(configured)

    def environment(self) -> dict[str, str]:
        # Only when it matters, since a new variable would mean a new template.
        same = os.environ.get("KERAS_BACKEND", self.backend()) == self.backend()
        return {} if same else {"KERAS_BACKEND": self.backend()}

    def is_tensor(self, value: object) -> bool:
        import keras

        return isinstance(value, keras.Variable)

    def to_numpy(self, tensor: Any) -> Array:
        return np.asarray(tensor.numpy())

    def reduce(self, value: Any, gpu_allowed: bool) -> Any:
        return keras_models.reduce(self, value, gpu_allowed)

    def registration(self, definition: Any) -> tuple[Any, ...] | None:
        name = sys.modules["keras.src.saving.object_registration"].GLOBAL_CUSTOM_NAMES.get(definition)
        return None if name is None else (_register, *name.split(">", 1))

    def is_model(self, value: object) -> bool:
        import keras

        return isinstance(value, keras.Layer)

    def fingerprint(self, model: Any) -> object:
        return [hash(self.to_numpy(variable).tobytes()) for variable in model.trainable_variables[-2:]]

    def read_settings(self) -> dict[str, Any]:
        return settings.read(self, _settings())

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        settings.apply(self, _settings(), changed)


@functools.cache
def _settings() -> settings.Table:
    config = sys.modules["keras"].config

    def switch(name: str, on: bool) -> None:
        getattr(config, f"{'enable' if on else 'disable'}_{name}")()

    found: dict[str, Any] = {
        name: (getattr(config, name), getattr(config, f"set_{name}")) for name in _SETTINGS if hasattr(config, name)
    }
    found |= {name: (getattr(config, f"is_{name}_enabled"), functools.partial(switch, name)) for name in _SWITCHES}
    return found | {"dtype_policy": (_dtype_policy, lambda name: config.set_dtype_policy(name or config.floatx()))}


def _dtype_policy() -> str | None:
    # `dtype_policy()` would fix the default policy for good, and a later `set_floatx` be ignored.
    policy = sys.modules["keras.src.backend.common.global_state"].get_global_attribute("dtype_policy")
    return None if policy is None else str(policy.name)


def _register(definition: Any, package: str, name: str) -> None:
    import keras

    keras.saving.register_keras_serializable(package, name)(definition)
