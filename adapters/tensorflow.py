"""TensorFlow."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from coexist.adapter import ALIGNMENT, Adapter, Array, Exported, Grant, aligned_copy, no_such_dtype
from coexist.errors import BudgetError, TransferError

from . import settings, tf_keras

_BUILD_IT_THERE = "It lives in this process's TensorFlow runtime. Build it inside the function that uses it."
_DEVICES_LISTED = (
    "`tf.test.is_gpu_available`, `tf.test.gpu_device_name` or `device_lib.list_local_devices` has set up its devices"
)
_GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
_UNIFIED_MEMORY = "TF_FORCE_UNIFIED_MEMORY"  # NVML charges such memory to no process.
_FEWEST_CORES = "TF_MIN_GPU_MULTIPROCESSOR_COUNT"
_GPU_DTYPES = {"bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128", "int64"}

_own_sessions = 0


class TensorFlow(Adapter):
    name = "tensorflow"
    aliases = ("tf",)
    modules = ("tensorflow", "tf_keras")
    oldest_version = "2.19"
    libraries = ("tensorflow_datasets", "tensorflow_hub", "tensorflow_text")
    # Importing it imports Keras, and JAX where that is installed.
    import_variables = ("TF_", "XLA_", "KERAS_", "JAX_", "AUTOGRAPH_", "PROTOCOL_BUFFERS_")
    install_hint = "pip install 'tensorflow[and-cuda]', in an environment with no CUDA build of torch"
    immutable = preallocates = needs_primary_context = True

    def __init__(self) -> None:
        self._limits: list[int | None] = []

    def requirements(self, cuda: int) -> tuple[str, ...]:
        return ("tensorflow[and-cuda]",)

    def cuda_build(self) -> str:
        tf = sys.modules["tensorflow"]
        return str(tf.sysconfig.get_build_info().get("cuda_version", "yes")) if tf.test.is_built_with_cuda() else ""

    def started(self) -> bool:
        return bool(_what_started_it())

    def variables(self, grant: Grant | None, environment: Mapping[str, str]) -> dict[str, str | None]:
        if grant is None:
            # No GPU has this many. Unlike `set_visible_devices`, it binds a Session with a config of its own too.
            return {_FEWEST_CORES: "1000000"}
        found: dict[str, str | None] = {}
        if grant.caps is not None and environment.get("TF_GPU_ALLOCATOR", "").startswith(
            ("cuda_malloc", "memory_guard")
        ):
            found["TF_GPU_ALLOCATOR"] = None
        if grant.caps is not None and environment.get(_UNIFIED_MEMORY, "0").lower() not in ("0", "false"):
            found[_UNIFIED_MEMORY] = None
        if grant.growth is not None:
            found[_GROWTH] = str(grant.growth).lower()
        return found

    def too_late(self, grant: Grant | None) -> str:
        return _what_started_it()

    def limit(self, grant: Grant | None) -> None:
        import tensorflow as tf

        if grant is None:
            if _eager().context()._physical_devices is not None:  # It has already looked, and remembers.
                tf.config.set_visible_devices([], "GPU")
        elif grant.caps is not None and tf.config.list_physical_devices("GPU"):
            limits = _session_limits(grant.caps)
            if limits != list(grant.caps):
                raise BudgetError(f"It is too late to limit tensorflow: {_DEVICES_LISTED}. Set the budget before that.")
            self._limits = list(limits)

    def read_limits(self) -> list[int | None]:
        return self._limits or [None] * len(sys.modules["tensorflow"].config.list_physical_devices("GPU"))

    def run_kernel(self) -> bool:
        import tensorflow as tf

        with tf.device("GPU:0"):
            values = tf.identity(np.arange(4, dtype="float32"))
            total = values + values
        return "GPU" in total.device and total.numpy().tolist() == [0, 2, 4, 6]

    def reaches_gpu(self) -> bool:
        return bool(sys.modules["tensorflow"].config.list_physical_devices("GPU"))

    def holds_gpu(self) -> bool:
        devices = _eager().context()._context_devices
        return any("GPU" in name for name in devices) if devices else self.started() and _FEWEST_CORES not in os.environ

    def is_out_of_memory(self, error: BaseException) -> bool:
        errors = sys.modules["tensorflow"].errors
        if isinstance(error, errors.InternalError):  # How a copy to a full GPU fails.
            return "Dst tensor is not initialized" in str(error)
        on_host = "allocator cpu" in str(error) or "allocator mklcpu" in str(error) or "open files" in str(error)
        return isinstance(error, errors.ResourceExhaustedError) and not on_host

    def dtype_name(self, tensor: Any) -> str:
        import tensorflow as tf

        if not isinstance(tensor, tf.Tensor | tf.Variable) or tf.is_symbolic_tensor(tensor):
            return ""
        # An int32 tensor that is labelled GPU may be in host memory.
        return str(tensor.dtype.name) if "GPU" in tf.convert_to_tensor(tensor).backing_device else ""

    def export_on_gpu(self, tensor: Any) -> Exported:
        import tensorflow as tf

        tensor = tf.convert_to_tensor(tensor)
        return Exported(tf.experimental.dlpack.to_dlpack(tensor), int(tensor.backing_device.rpartition(":")[2]))

    def takes_from_gpu(self, dtype: str) -> bool:
        # Its kernels expect int32 on the host, and it has no GPU copy for the smaller or unsigned kinds.
        return dtype in _GPU_DTYPES and bool(sys.modules["tensorflow"].config.list_logical_devices("GPU"))

    def from_gpu(self, exported: Exported, copy: bool) -> Any:
        import tensorflow as tf

        shared = tf.experimental.dlpack.from_dlpack(exported.capsule)
        if not copy:
            return shared
        with tf.device(f"GPU:{exported.device}"):
            own = tf.raw_ops.DeepCopy(x=shared)
        tf.experimental.dlpack.to_dlpack(own)  # An export waits for the device, and `shared` must last till then.
        return own

    def would_take_gpu(self) -> bool:
        if not self.imported():
            return True
        context = _eager().context()
        visible = context._visible_device_list
        hidden = context._physical_devices is not None and not any(d.device_type == "GPU" for d in visible)
        return not (hidden or self.started())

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
            raise TransferError(_BUILD_IT_THERE)
        # `.numpy()` would copy. A lone string needs the dtype, or NumPy would drop its trailing NULs.
        dtype = object if tensor.dtype == tf.string else None
        with self.optional("read its tensors without a copy"):
            return np.asarray(tensor._numpy(), dtype=dtype)
        return np.asarray(tensor.numpy(), dtype=dtype)

    def from_numpy(self, array: Array, on_gpu: bool) -> Any:
        import tensorflow as tf

        tensor = _strings(array) if array.dtype.kind in "OSUT" else _numbers(array)
        if on_gpu and tf.config.list_logical_devices("GPU"):
            with tf.device("GPU:0"):
                return tf.identity(tensor)
        return tensor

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
            options = {
                "trainable": value.trainable,
                "name": value.name.rpartition(":")[0],
                "shape": value.shape,
            }
            return _variable, (self.to_numpy(value), options | {"constraint": value.constraint})
        if isinstance(value, tf.Tensor):
            return _tensor, (self.to_numpy(value), self.on_gpu(value) and gpu_allowed)
        if isinstance(value, tf.types.experimental.PolymorphicFunction):
            return _reduce_function(value)
        bound_to_runtime = (tf.data.Dataset, tf.data.Iterator, tf.Graph, tf.Operation, tf.compat.v1.Session)
        if isinstance(value, (*bound_to_runtime, tf.types.experimental.ConcreteFunction)):
            raise TransferError(_BUILD_IT_THERE)
        return NotImplemented

    def is_model(self, value: object) -> bool:
        import tensorflow as tf

        return isinstance(value, tf.Module)

    def fingerprint(self, model: Any) -> object:
        return [hash(self.to_numpy(variable).tobytes()) for variable in model.trainable_variables[-2:]]

    def read_settings(self) -> dict[str, Any]:
        return settings.read(self, _settings())

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        settings.apply(self, _settings(), changed)

    def setting_of(self, variable: str) -> str | None:
        return {"TF_NUM_INTRAOP_THREADS": "threads", "TF_NUM_INTEROP_THREADS": "inter-op threads"}.get(variable)

    def draw_seed(self) -> int | None:
        context = _eager().context()
        return None if context._seed is None else int(context._internal_operation_seed())

    def seed(self, seed: int | None) -> None:
        if seed is not None:
            sys.modules["tensorflow"].random.set_seed(seed)


def _eager() -> Any:
    return sys.modules["tensorflow.python.eager.context"]


def _what_started_it() -> str:
    context = _eager().context_safe()
    if context is not None and context._context_handle is not None:
        return "its runtime was started by a first tensor, variable, dataset or model, or by `list_logical_devices`"
    with TensorFlow().optional("tell whether a Session has started it"):  # `limit` still finds that out.
        if _sessions_made() > _own_sessions:
            return "a `tf.compat.v1.Session` has set up its devices"
    return ""


def _sessions_made() -> int:
    return int(sys.modules["tensorflow.python.client.session"]._python_session_create_counter.get_cell().value())


def _session_limits(caps: tuple[int, ...]) -> list[int]:
    """Ask for these caps, and return those in force.

    There is one allocator for each GPU, and whoever makes it fixes its limit. A throwaway Session does that and
    leaves the eager runtime unstarted, so the usual `set_memory_growth` lines in the user's code still pass.
    """
    global _own_sessions
    import tensorflow as tf

    chosen = settings.read(TensorFlow(), _settings())
    # The thread pools are made now too, and made once.
    config = tf.compat.v1.ConfigProto(
        intra_op_parallelism_threads=chosen.get("threads"), inter_op_parallelism_threads=chosen.get("inter-op threads")
    )
    for cap in caps:
        config.gpu_options.experimental.virtual_devices.add(memory_limit_mb=[cap >> 20])
    _own_sessions += 1
    with tf.compat.v1.Session(graph=tf.Graph(), config=config) as session:
        return [device.memory_limit_bytes for device in session.list_devices() if device.device_type == "GPU"]


@functools.cache
def _settings() -> settings.Table:
    import tensorflow as tf

    def internal(module: str) -> Any:
        return sys.modules[f"tensorflow.python.framework.{module}"]

    def private(name: str) -> Callable[[], Any]:
        # The public getters build the whole configuration, which looks for GPUs and so starts the driver.
        return lambda: getattr(_eager().context(), name)

    def switch(on: Callable[[], object], off: Callable[[], object]) -> Callable[[bool], object]:
        return lambda wanted: on() if wanted else off()

    v1, threading, experimental = tf.compat.v1, tf.config.threading, tf.config.experimental
    return {
        "threads": (private("_intra_op_parallelism_threads"), threading.set_intra_op_parallelism_threads),
        "inter-op threads": (
            private("_inter_op_parallelism_threads"),
            threading.set_inter_op_parallelism_threads,
        ),
        "soft placement": (private("_soft_device_placement"), lambda on: _set("soft_device_placement", on)),
        "log placement": (private("_log_device_placement"), lambda on: _set("log_device_placement", on)),
        "XLA": (private("_optimizer_jit"), lambda on: _set("optimizer_jit", on)),
        "optimizer": (
            lambda: dict(private("_optimizer_experimental_options")()),
            tf.config.optimizer.set_experimental_options,
        ),
        "determinism": (
            lambda: internal("config").is_op_determinism_enabled(),
            switch(experimental.enable_op_determinism, lambda: internal("config").disable_op_determinism()),
        ),
        "TF32": (
            experimental.tensor_float_32_execution_enabled,
            experimental.enable_tensor_float_32_execution,
        ),
        "eager functions": (tf.config.functions_run_eagerly, tf.config.run_functions_eagerly),
        "eager": (
            lambda: _eager().default_execution_mode == _eager().EAGER_MODE,
            switch(v1.enable_eager_execution, v1.disable_eager_execution),
        ),
        "NumPy behaviour": (
            lambda: internal("ops")._dtype_conversion_mode.name.lower(),
            lambda mode: tf.experimental.numpy.experimental_enable_numpy_behavior(dtype_conversion_mode=mode),
        ),
        "tf-keras": (tf_keras.read_settings, tf_keras.apply_settings),
    }


def _set(name: str, value: bool) -> None:
    # The public setters compare with the whole configuration, which starts the driver too.
    context = _eager().context()
    setattr(context, name if context._context_handle else f"_{name}", value)
    context._thread_local_data.function_call_options = None


def _strings(array: Array) -> Any:
    import tensorflow as tf

    items = array.ravel().tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        raise no_such_dtype("TensorFlow", "objects other than strings")
    try:
        encoded = [item.encode() if isinstance(item, str) else item for item in items]
    except UnicodeEncodeError as error:
        raise TransferError(f"TensorFlow holds text as UTF-8, and this is not: {error}.") from None
    with tf.device("CPU:0"):
        return tf.constant(encoded, tf.string, array.shape)


def _numbers(array: Array) -> Any:
    import tensorflow as tf

    native = array.dtype.newbyteorder("=")
    try:
        dtype = tf.as_dtype(np.dtype(native.name) if native.kind in "iu" else native)
    except TypeError:
        raise no_such_dtype("TensorFlow", array.dtype) from None
    if not (array.flags.c_contiguous and array.dtype.isnative and array.ctypes.data % ALIGNMENT == 0):
        array = aligned_copy(array)
    with tf.device("CPU:0"):
        if array.size == 0 or not tf.executing_eagerly():
            return tf.constant(array, dtype)
        if array.dtype.isbuiltin == 1 and array.dtype.kind in "biufc":
            return _wrap(array)
        if dtype == tf.bfloat16:
            return tf.bitcast(_wrap(array.view(np.uint16)), dtype)
        return tf.constant(array, dtype)


class _Writable:
    """NumPy exports only writable arrays by DLPack, though TensorFlow will not write."""

    def __init__(self, array: Array) -> None:
        self._array = array
        self.__array_interface__ = array.__array_interface__ | {"data": (array.ctypes.data, False)}


def _wrap(array: Array) -> Any:
    return sys.modules["tensorflow"].experimental.dlpack.from_dlpack(np.asarray(_Writable(array)).__dlpack__())


def _tensor(array: Array, on_gpu: bool) -> Any:
    return TensorFlow().from_numpy(array, on_gpu)


def _variable(array: Array, options: dict[str, Any]) -> Any:
    import tensorflow as tf

    return tf.Variable(_tensor(array, False), **options)


def _reduce_function(function: Any) -> Any:
    """Its traces stay behind: the receiver makes its own."""
    if function._created_variables:
        raise TransferError("It has made variables of its own. Keep them in a model or a `tf.Module` instead.")
    options = {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
        "experimental_autograph_options": function._experimental_autograph_options,
    }
    # A method's is a copy that TensorFlow made for one instance, which it holds by a weak reference.
    if inspect.isfunction(wrapper := function.python_function):
        cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
        if wrapper.__code__.co_name == "bound_method_wrapper":
            return functools.partial, (_call_method, cells["weak_instance"].cell_contents(), function.__name__)
    return _function, (function.python_function, options)


def _call_method(instance: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(instance, name)(*args, **kwargs)


def _function(python_function: Any, options: dict[str, Any]) -> Any:
    import tensorflow as tf

    return tf.function(python_function, **options)
