"""The adapter for TensorFlow. The private names that it uses are in tensorflow_private.py."""

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from coexist.adapter import Adapter, Array, Exported, Grant
from coexist.errors import BudgetError, TransferError

from . import (
    settings,
    tensorflow_functions,
    tensorflow_objects,
    tensorflow_settings,
    tensorflow_tensors,
    tf_keras_models,
)
from . import tensorflow_private as private

_ALLOCATOR = "TF_GPU_ALLOCATOR"
_GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
_MIN_MULTIPROCESSORS = "TF_MIN_GPU_MULTIPROCESSOR_COUNT"
_UNIFIED_MEMORY = "TF_FORCE_UNIFIED_MEMORY"  # NVML charges such memory to no process.

# Its kernels expect int32 on the host, and it has no GPU copy for the smaller or unsigned integers.
_GPU_DTYPES = {"bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128", "int64"}
_SAMPLED_ELEMENTS = 4096

_DEVICES_LISTED = (
    "`tf.test.is_gpu_available`, `tf.test.gpu_device_name` or `device_lib.list_local_devices` has set up its devices"
)

# How many Sessions `_create_allocators` has made. Any others are the user's.
_own_session_count = 0


class TensorFlow(Adapter):
    """Caps TensorFlow by creating its GPU allocators before the user's code can, and sends its tensors."""

    def __init__(self) -> None:
        #: The caps that `limit` has set.
        self._limits: list[int | None] = []

    # Identity

    name = "tensorflow"
    modules = ("tensorflow", "tf_keras")
    aliases = ("tf",)
    libraries = ("tensorflow_datasets", "tensorflow_hub", "tensorflow_text")
    oldest_version = "2.19"
    # Importing it imports Keras, and JAX where that is installed.
    import_variables = ("TF_", "XLA_", "KERAS_", "JAX_", "AUTOGRAPH_", "PROTOCOL_BUFFERS_")
    portable_variables = (
        *("TF_CPP_MIN_LOG_LEVEL", "TF_CPP_MAX_VLOG_LEVEL", "TF_CPP_MIN_VLOG_LEVEL", "TF_CPP_VMODULE"),
        *("TF_DETERMINISTIC_OPS", "TF_CUDNN_DETERMINISTIC", "TF_CUDNN_USE_AUTOTUNE", "TF_CUDNN_USE_FRONTEND"),
        *("TF_ENABLE_ONEDNN_OPTS", "TF_DISABLE_MKL", "TF_ENABLE_AUTO_MIXED_PRECISION", "TF_XLA_FLAGS", "XLA_FLAGS"),
        *("TF_FORCE_GPU_ALLOW_GROWTH", "TF_GPU_ALLOCATOR", "TF_CUDNN_WORKSPACE_LIMIT_IN_MB"),
        *("TF_GPU_THREAD_MODE", "TF_GPU_THREAD_COUNT", "TF_NUM_INTEROP_THREADS", "TF_NUM_INTRAOP_THREADS"),
        *("TF_USE_LEGACY_KERAS", "KERAS_BACKEND", "KERAS_FLOATX", "KERAS_NNX_ENABLED"),
        *("AUTOGRAPH_VERBOSITY", "AUTOGRAPH_STRICT_CONVERSION", "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"),
    )

    def started(self) -> bool:
        return bool(_what_started_it())

    def warm_up(self) -> None:
        private.build_kernel_registry()

    # Memory limits

    preallocates = True
    needs_primary_context = True

    def variables(self, grant: Grant | None, environment: Mapping[str, str]) -> dict[str, str | None]:
        if grant is None:
            # No GPU has this many. Unlike `set_visible_devices`, it also binds a Session with a config of its own.
            return {_MIN_MULTIPROCESSORS: "1000000"}
        changes: dict[str, str | None] = {}
        if grant.caps is not None:
            if environment.get(_ALLOCATOR, "").startswith(("cuda_malloc", "memory_guard")):
                changes[_ALLOCATOR] = None
            if environment.get(_UNIFIED_MEMORY, "0").lower() not in ("0", "false"):
                changes[_UNIFIED_MEMORY] = None
        if grant.growth is not None:
            changes[_GROWTH] = str(grant.growth).lower()
        return changes

    def too_late(self, grant: Grant | None) -> str:
        return _what_started_it()

    def limit(self, grant: Grant | None) -> None:
        import tensorflow as tf

        if grant is None:
            if private.has_listed_devices():  # The variable came too late for that.
                tf.config.set_visible_devices([], "GPU")
        elif grant.caps is not None and tf.config.list_physical_devices("GPU"):
            limits = _create_allocators(grant.caps)
            if limits != list(grant.caps):
                raise BudgetError(f"It is too late to limit tensorflow: {_DEVICES_LISTED}. Set the budget before that.")
            self._limits = list(limits)

    def read_limits(self) -> list[int | None]:
        if self._limits:
            return self._limits
        return [None] * len(sys.modules["tensorflow"].config.list_physical_devices("GPU"))

    def peak_bytes(self, device: int) -> int | None:
        if not self.holds_gpu():
            return 0
        return int(sys.modules["tensorflow"].config.experimental.get_memory_info(f"GPU:{device}")["peak"])

    def is_out_of_memory(self, error: BaseException) -> bool:
        errors = sys.modules["tensorflow"].errors
        text = str(error)
        if isinstance(error, errors.InternalError):  # How a copy to a full GPU fails.
            return "Dst tensor is not initialized" in text
        is_on_host = "allocator cpu" in text or "allocator mklcpu" in text or "open files" in text
        return isinstance(error, errors.ResourceExhaustedError) and not is_on_host

    def out_of_memory_error(self, message: str) -> Any:
        return sys.modules["tensorflow"].errors.ResourceExhaustedError(None, None, f"OOM. {message}")

    def reaches_gpu(self) -> bool:
        return bool(sys.modules["tensorflow"].config.list_physical_devices("GPU"))

    def holds_gpu(self) -> bool:
        if devices := private.runtime_devices():
            return any("GPU" in name for name in devices)
        # A Session may have started it, without the eager runtime.
        return self.started() and _MIN_MULTIPROCESSORS not in os.environ

    def would_take_gpu(self) -> bool:
        if not self.imported():
            return True
        visible = private.visible_devices()
        gpus_are_hidden = private.has_listed_devices() and not any(device.device_type == "GPU" for device in visible)
        return not (gpus_are_hidden or self.started())

    # Host tensors

    immutable = True

    def is_tensor(self, value: object) -> bool:
        import tensorflow as tf

        return isinstance(value, (tf.Tensor, tf.Variable, tf.RaggedTensor, tf.SparseTensor, tf.IndexedSlices))

    def on_gpu(self, tensor: Any) -> bool:
        return "GPU" in (getattr(tensor, "device", None) or "")

    def to_numpy(self, tensor: Any) -> Array:
        import tensorflow as tf

        if isinstance(tensor, tf.RaggedTensor):
            raise TransferError("Only TensorFlow can hold a ragged tensor. Use `.to_tensor()` or `.to_list()` first.")
        if isinstance(tensor, tf.SparseTensor):
            raise TransferError("Only TensorFlow can hold a sparse tensor. Use `tf.sparse.to_dense` first.")
        tensor = tf.convert_to_tensor(tensor)
        if tf.is_symbolic_tensor(tensor):
            raise TransferError("It is a node of a graph, and has no values. Run the graph, and send the result.")
        if tensor.dtype in (tf.resource, tf.variant):
            raise TransferError(tensorflow_objects.BOUND_TO_RUNTIME)
        # A lone string needs the dtype, or NumPy would drop its trailing NULs.
        dtype = object if tensor.dtype == tf.string else None
        with self.optional("read its tensors without a copy"):
            return np.asarray(private.numpy_view(tensor), dtype=dtype)
        return np.asarray(tensor.numpy(), dtype=dtype)

    def from_numpy(self, array: Array, on_gpu: bool) -> Any:
        import tensorflow as tf

        if array.dtype.kind in "OSUT":
            tensor = tensorflow_tensors.from_strings(array)
        else:
            tensor = tensorflow_tensors.from_numbers(array)
        if on_gpu and tf.config.list_logical_devices("GPU"):
            with tf.device("GPU:0"):
                return tf.identity(tensor)
        return tensor

    def is_plain_tensor(self, tensor: Any) -> bool:
        return isinstance(tensor, sys.modules["tensorflow"].Tensor)

    def tensor_fingerprint(self, tensor: Any) -> object:
        """Return the first values of a variable. A slice from the start of a tensor shares its memory."""
        import tensorflow as tf

        if not isinstance(tensor, tf.Variable) or not tf.executing_eagerly():
            return None
        with tf.device(tensor.device):
            return self.to_numpy(tf.reshape(tensor, [-1])[:_SAMPLED_ELEMENTS]).tobytes()

    def needs_gradient(self, tensor: Any) -> bool:
        """Return whether a `GradientTape` records the tensor. It records a variable that can be trained once read."""
        import tensorflow as tf

        record = sys.modules["tensorflow.python.eager.record"]
        if not record.could_possibly_record():
            return False
        if isinstance(tensor, tf.Variable):
            return bool(tensor.trainable)
        return isinstance(tensor, tf.Tensor) and bool(record.should_record_backprop([tensor]))

    # GPU tensors

    def dtype_name(self, tensor: Any) -> str:
        import tensorflow as tf

        if not isinstance(tensor, tf.Tensor | tf.Variable) or tf.is_symbolic_tensor(tensor):
            return ""
        # An int32 tensor that is labelled GPU may be in host memory.
        return str(tensor.dtype.name) if "GPU" in tf.convert_to_tensor(tensor).backing_device else ""

    def export_on_gpu(self, tensor: Any) -> Exported:
        import tensorflow as tf

        tensor = tf.convert_to_tensor(tensor)
        capsule = tf.experimental.dlpack.to_dlpack(tensor)
        return Exported(capsule, device=int(tensor.backing_device.rpartition(":")[2]))

    def takes_from_gpu(self, dtype: str) -> bool:
        return dtype in _GPU_DTYPES and bool(sys.modules["tensorflow"].config.list_logical_devices("GPU"))

    def from_gpu(self, exported: Exported, copy: bool) -> Any:
        import tensorflow as tf

        shared = tf.experimental.dlpack.from_dlpack(exported.capsule)
        if not copy:
            return shared
        with tf.device(f"GPU:{exported.device}"):
            copied = tf.raw_ops.DeepCopy(x=shared)
        tf.experimental.dlpack.to_dlpack(copied)  # An export waits for the device, and `shared` must last until then.
        return copied

    # Objects

    def plain(self, value: Any) -> Any:
        import tensorflow as tf

        if isinstance(value, tf.TensorShape):
            return None if value.rank is None else tuple(value.as_list())
        if isinstance(value, tf.DType) and value.is_numpy_compatible:
            return np.dtype(value.as_numpy_dtype)
        return NotImplemented

    def reduce(self, value: Any, gpu_allowed: bool) -> Any:
        import tensorflow as tf

        if isinstance(value, tf.Variable):
            return self._reduce_variable(value, gpu_allowed)
        if isinstance(value, tf.Tensor):
            return _rebuild_tensor, (self.to_numpy(value), self.on_gpu(value) and gpu_allowed)
        if isinstance(value, tf.Module):
            return tf_keras_models.reduce(value)
        if isinstance(value, tf.types.experimental.PolymorphicFunction) and not private.is_from_saved_model(value):
            return tensorflow_functions.reduce(value)
        return tensorflow_objects.reduce(value)

    def _reduce_variable(self, variable: Any, gpu_allowed: bool) -> Any:
        if (reduction := tf_keras_models.rewrap(variable)) is not NotImplemented:
            return reduction
        if gpu_allowed and isinstance(variable, sys.modules["tensorflow"].distribute.DistributedValues):
            tensorflow_objects.warn_of_strategy("A variable was made under")
        options = {
            "trainable": variable.trainable,
            "name": variable.name.rpartition(":")[0],
            "shape": variable.shape,
            "constraint": variable.constraint,
        }
        return _rebuild_variable, (self.to_numpy(variable), options), private.variable_identity(variable)

    def registration(self, definition: Any) -> tuple[Any, ...] | None:
        return tf_keras_models.registration(definition)

    def is_model(self, value: object) -> bool:
        import tensorflow as tf

        return isinstance(value, tf.Module)

    def fingerprint(self, model: Any) -> object:
        """Return hashes of the last two trainable variables."""
        try:
            variables = model.trainable_variables
        except ValueError:  # A model of tf-keras that has not been built.
            return None
        return [hash(self.to_numpy(variable).tobytes()) for variable in variables[-2:]]

    # Settings

    followed_setters = tensorflow_settings.FOLLOWED_SETTERS

    def read_settings(self) -> dict[str, Any]:
        if private.is_in_strategy_scope():
            tensorflow_objects.warn_of_strategy("This call is in the scope of")
        return settings.read(self, tensorflow_settings.table())

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        settings.apply(self, tensorflow_settings.table(), changed)

    def setting_of(self, variable: str) -> str | None:
        return {"TF_NUM_INTRAOP_THREADS": "threads", "TF_NUM_INTEROP_THREADS": "inter-op threads"}.get(variable)

    def draw_seed(self) -> int | None:
        return private.draw_seed()

    def seed(self, seed: int | None) -> None:
        if seed is not None:
            sys.modules["tensorflow"].random.set_seed(seed)

    # Installation

    install_hint = "pip install 'tensorflow[and-cuda]', in an environment with no CUDA build of torch"

    def requirements(self, cuda: int) -> tuple[str, ...]:
        return ("tensorflow[and-cuda]",)

    def cuda_build(self) -> str:
        tf = sys.modules["tensorflow"]
        if not tf.test.is_built_with_cuda():
            return ""
        return str(tf.sysconfig.get_build_info().get("cuda_version", "yes"))

    def run_kernel(self) -> bool:
        import tensorflow as tf

        with tf.device("GPU:0"):
            values = tf.identity(np.arange(4, dtype="float32"))
            total = values + values
        return "GPU" in total.device and total.numpy().tolist() == [0, 2, 4, 6]


def _what_started_it() -> str:
    """Return a clause that says what has set up TensorFlow's devices in this process, or "" if nothing has."""
    if private.runtime_has_started():
        return "its runtime was started by a first tensor, variable, dataset or model, or by `list_logical_devices`"
    with TensorFlow().optional("tell whether a Session has started it"):  # `limit` still finds that out.
        if private.session_count() > _own_session_count:
            return "a `tf.compat.v1.Session` has set up its devices"
    return ""


def _create_allocators(caps: tuple[int, ...]) -> list[int]:
    """Create the GPUs' allocators with these caps, unless they exist, and return the limits that they have.

    There is one allocator for each GPU, and whoever creates it fixes its limit. A throwaway Session does that and
    leaves the eager runtime unstarted, so the usual `set_memory_growth` lines in the user's code still pass.
    """
    global _own_session_count
    import tensorflow as tf

    # The Session creates the thread pools too, and they are created only once.
    current = settings.read(TensorFlow(), tensorflow_settings.table())
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=current.get("threads"),
        inter_op_parallelism_threads=current.get("inter-op threads"),
    )
    for cap in caps:
        config.gpu_options.experimental.virtual_devices.add(memory_limit_mb=[cap >> 20])
    _own_session_count += 1
    with tf.compat.v1.Session(graph=tf.Graph(), config=config) as session:
        return [device.memory_limit_bytes for device in session.list_devices() if device.device_type == "GPU"]


def _rebuild_tensor(array: Array, on_gpu: bool) -> Any:
    return TensorFlow().from_numpy(array, on_gpu)


def _rebuild_variable(array: Array, options: dict[str, Any]) -> Any:
    import tensorflow as tf

    return tf.Variable(_rebuild_tensor(array, on_gpu=False), **options)
