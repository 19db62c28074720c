"""The settings of tf-keras, the Keras 2 that `TF_USE_LEGACY_KERAS=1` makes `tf.keras`."""

import importlib
import sys
from typing import Any

_BACKEND_DEFAULTS = {"floatx": "float32", "epsilon": 1e-7, "image_data_format": "channels_last"}


def read_settings() -> dict[str, Any]:
    """The defaults until it is imported, so that a worker imports it only if the script has changed one."""
    package: Any = sys.modules.get("tf_keras")
    if package is None or getattr(package.__spec__, "_initializing", False):
        return _BACKEND_DEFAULTS | {"policy": None}
    found = {name: getattr(package.backend, name)() for name in _BACKEND_DEFAULTS}
    # `global_policy()` does not show whether one was set, or merely follows `floatx`.
    policy = sys.modules["tf_keras.src.mixed_precision.policy"]._global_policy
    return found | {"policy": policy and policy.name}


def apply_settings(wanted: dict[str, Any]) -> None:
    package = importlib.import_module("tf_keras")
    for name in _BACKEND_DEFAULTS:
        getattr(package.backend, f"set_{name}")(wanted[name])
    package.mixed_precision.set_global_policy(wanted["policy"])
