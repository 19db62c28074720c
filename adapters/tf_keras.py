"""Reads and applies the settings of tf-keras, the Keras 2 that `TF_USE_LEGACY_KERAS=1` makes `tf.keras`."""

import importlib
import sys
from typing import Any

# Private names. Check these after a new release of tf-keras.

_POLICY_MODULE = "tf_keras.src.mixed_precision.policy"
# The public `global_policy()` does not show whether one was set, or merely follows `floatx`.
_POLICY_ATTRIBUTE = "_global_policy"
# The first mixed policy of a process logs whether the GPUs suit it, and sets this flag.
_CHECK_MODULE = "tf_keras.src.mixed_precision.device_compatibility_check"
_CHECK_FLAG = "_logged_compatibility_check"

# The settings

_BACKEND_DEFAULTS = {"floatx": "float32", "epsilon": 1e-7, "image_data_format": "channels_last"}


def read_settings() -> dict[str, Any]:
    """Return its settings or, until it is imported, their defaults. So a worker imports it only if one has changed."""
    package: Any = sys.modules.get("tf_keras")
    if package is None or getattr(package.__spec__, "_initializing", False):
        return _BACKEND_DEFAULTS | {"policy": None}
    values = {name: getattr(package.backend, name)() for name in _BACKEND_DEFAULTS}
    policy = getattr(sys.modules[_POLICY_MODULE], _POLICY_ATTRIBUTE)
    return values | {"policy": None if policy is None else policy.name}


def apply_settings(wanted: dict[str, Any]) -> None:
    """Import tf-keras, and apply the result of `read_settings`."""
    package = importlib.import_module("tf_keras")
    for name in _BACKEND_DEFAULTS:
        getattr(package.backend, f"set_{name}")(wanted[name])
    if str(wanted["policy"]).startswith("mixed_") and _CHECK_MODULE in sys.modules:
        setattr(sys.modules[_CHECK_MODULE], _CHECK_FLAG, True)  # The script has logged it.
    package.mixed_precision.set_global_policy(wanted["policy"])
