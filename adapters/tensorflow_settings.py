"""The table of TensorFlow's process-wide settings."""

import functools
from collections.abc import Callable

from coexist.adapter import DEVICE_CHOICE

from . import settings, tensorflow_summaries, tf_keras
from . import tensorflow_private as private

#: The setters that few scripts call. Their settings are read only in a script that names them.
FOLLOWED_SETTERS = ("enable_check_numerics", "enable_debug_mode", "enable_dump_debug_info")


@functools.cache
def table() -> settings.Table:
    """Return the settings. None of their getters starts the driver."""
    import tensorflow as tf

    config = tf.config
    return {
        "threads": (private.intra_op_threads, config.threading.set_intra_op_parallelism_threads),
        "inter-op threads": (private.inter_op_threads, config.threading.set_inter_op_parallelism_threads),
        "soft placement": (private.soft_placement, private.set_soft_placement),
        "log placement": (private.log_placement, private.set_log_placement),
        "XLA": (private.xla, private.set_xla),
        "optimizer": (lambda: dict(private.optimizer_options()), config.optimizer.set_experimental_options),
        "determinism": (
            private.is_deterministic,
            _switch(on=config.experimental.enable_op_determinism, off=private.disable_determinism),
        ),
        "TF32": (
            config.experimental.tensor_float_32_execution_enabled,
            config.experimental.enable_tensor_float_32_execution,
        ),
        "eager functions": (config.functions_run_eagerly, config.run_functions_eagerly),
        "eager": (
            private.is_eager_by_default,
            _switch(on=tf.compat.v1.enable_eager_execution, off=tf.compat.v1.disable_eager_execution),
        ),
        "NumPy behaviour": (
            private.dtype_conversion_mode,
            lambda mode: tf.experimental.numpy.experimental_enable_numpy_behavior(dtype_conversion_mode=mode),
        ),
        "summary writer": (tensorflow_summaries.default_writer, tensorflow_summaries.stand_in_for),
        "tf-keras": (tf_keras.read_settings, tf_keras.apply_settings),
        DEVICE_CHOICE: (_device_choice, settings.never_applied),
    }


def _device_choice() -> str:
    physical, visible, scope = private.device_choices()
    if scope and not scope.endswith("GPU:0"):
        return f"`tf.device({scope!r})`"
    return "`tf.config.set_visible_devices`" if physical and len(visible) < len(physical) else ""


def _switch(*, on: Callable[[], object], off: Callable[[], object]) -> Callable[[bool], object]:
    """Return a setter that calls one function to enable a setting, and another to disable it."""
    return lambda enabled: on() if enabled else off()
