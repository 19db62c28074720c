"""Every private name of TensorFlow that its adapter uses. Check these after a new release.

Most stand in for a public function that would look for GPUs, and so start the driver. Each name is looked up when it
is used, so that a missing one costs only the feature that needs it.
"""

import functools
import importlib
import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any

_CONFIG = "tensorflow.python.framework.config"
_CONTEXT = "tensorflow.python.eager.context"
_DISTRIBUTE = "tensorflow.python.distribute.distribute_lib"
_OPS = "tensorflow.python.framework.ops"
_SESSION = "tensorflow.python.client.session"
_SUMMARIES = "tensorflow.python.ops.summary_ops_v2"

# The state of the runtime


def runtime_has_started() -> bool:
    """Return whether the eager runtime has started."""
    context = sys.modules[_CONTEXT].context_safe()
    return context is not None and context._context_handle is not None


def build_kernel_registry() -> None:
    """Have TensorFlow index its kernels, as it otherwise does in its first operation."""
    importlib.import_module("tensorflow.python.framework.kernels").get_registered_kernels_for_op("Const")


def runtime_devices() -> Any:
    """Return the names of the eager runtime's devices, or None before it has started."""
    return sys.modules[_CONTEXT].context()._context_devices


def session_count() -> int:
    """Return how many `tf.compat.v1.Session`s this process has made."""
    return int(sys.modules[_SESSION]._python_session_create_counter.get_cell().value())


def has_listed_devices() -> bool:
    """Return whether TensorFlow has looked for physical devices. It does that only once."""
    return sys.modules[_CONTEXT].context()._physical_devices is not None


def visible_devices() -> Any:
    """Return the physical devices that are visible. There are none until it has listed them."""
    return sys.modules[_CONTEXT].context()._visible_device_list


def device_choices() -> tuple[Any, Any, str]:
    """Return the physical devices, the visible ones, and the device that `tf.device` has chosen for this thread."""
    context = sys.modules[_CONTEXT].context()
    return context._physical_devices, context._visible_device_list, context.device_name


# Tensors and functions

#: Returns an eager tensor's values without the copy that `.numpy()` makes.
numpy_view = operator.methodcaller("_numpy")


def has_created_variables(function: Any) -> bool:
    """Return whether tracing a `tf.function` has created variables."""
    return bool(function._created_variables)


def function_options(function: Any) -> dict[str, Any]:
    """Return the keyword arguments with which a `tf.function` was made."""
    return {
        "input_signature": function.input_signature,
        "autograph": function._autograph,
        "jit_compile": function._jit_compile,
        "reduce_retracing": function._reduce_retracing,
        "experimental_autograph_options": function._experimental_autograph_options,
    }


def weak_instance(function: Any) -> Any:
    """Return a weak reference to the instance whose method this `tf.function` is, or None if it is no method.

    TensorFlow makes a copy of a decorated method for each instance, around a wrapper that has this in its closure.
    """
    wrapper = function.python_function
    if not inspect.isfunction(wrapper) or wrapper.__code__.co_name != "bound_method_wrapper":
        return None
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
    return cells["weak_instance"].cell_contents


# Other objects

#: Returns what a mutable lookup table gives for a missing key.
table_default = operator.attrgetter("_default_value")
#: Returns a vocabulary table's own static table, or None, and its number of buckets for other keys.
vocabulary_table_parts = operator.attrgetter("_table", "_num_oov_buckets")


def variable_identity(variable: Any) -> dict[str, Any] | None:
    """Return the attribute by which tf-keras's optimizers know the variable, if it has one."""
    return {"_unique_id": variable._unique_id} if "_unique_id" in vars(variable) else None


def is_from_saved_model(value: Any) -> bool:
    """Return whether `tf.saved_model.load` made this object or function."""
    cls = type(value)
    if cls.__name__ in ("_UserObject", "_SignatureMap", "RestoredFunction", "_WrapperFunction", "RestoredResource"):
        return True
    return cls.__name__ == "AutoTrackable" and "graph_debug_info" in vars(value)  # It was saved by TensorFlow 1.


def is_strategy(value: Any) -> bool:
    """Return whether this is a distribution strategy, of TensorFlow 1 or 2."""
    return isinstance(value, sys.modules[_DISTRIBUTE].StrategyBase)


def is_default_strategy(strategy: Any) -> bool:
    """Return whether this is the strategy that is in effect outside any scope."""
    return strategy is sys.modules[_DISTRIBUTE]._get_default_strategy()


def is_in_strategy_scope() -> bool:
    """Return whether this thread is in a strategy's scope. Before each call, `has_strategy` would take too long."""
    graph = sys.modules[_OPS]._default_graph_stack._global_default_graph
    return graph is not None and bool(getattr(graph._thread_local, "_distribution_strategy_stack", None))


# Summaries


def summary_state() -> Any:
    """Return the thread-local object that has the default `writer`, and the condition `is_recording`."""
    return sys.modules[_SUMMARIES]._summary_state


def wrap_recording_check(wrapper: Callable[..., Any]) -> None:
    """Wrap the function that each summary asks whether to write. The wrapper gets the original first."""
    module: Any = sys.modules[_SUMMARIES]
    module._should_record_summaries_internal = functools.partial(wrapper, module._should_record_summaries_internal)


# Settings


def _context_getter(attribute: str) -> Callable[[], Any]:
    """Return a function that reads an option. The public getters build the whole configuration, and look for GPUs."""
    return lambda: getattr(sys.modules[_CONTEXT].context(), attribute)


def _context_setter(option: str) -> Callable[[Any], None]:
    """Return a function that sets an option. The public setters compare with the whole configuration first."""

    def set_option(value: Any) -> None:
        context = sys.modules[_CONTEXT].context()
        # A runtime that has started learns of the change only through the property.
        setattr(context, option if context._context_handle else f"_{option}", value)
        context._thread_local_data.function_call_options = None

    return set_option


intra_op_threads = _context_getter("_intra_op_parallelism_threads")
inter_op_threads = _context_getter("_inter_op_parallelism_threads")
optimizer_options = _context_getter("_optimizer_experimental_options")
soft_placement = _context_getter("_soft_device_placement")
set_soft_placement = _context_setter("soft_device_placement")
log_placement = _context_getter("_log_device_placement")
set_log_placement = _context_setter("log_device_placement")
xla = _context_getter("_optimizer_jit")
set_xla = _context_setter("optimizer_jit")


def is_deterministic() -> Any:
    """Return whether `enable_op_determinism` is in effect."""
    return sys.modules[_CONFIG].is_op_determinism_enabled()


def disable_determinism() -> None:
    """Undo `enable_op_determinism`."""
    sys.modules[_CONFIG].disable_op_determinism()


def is_eager_by_default() -> bool:
    """Return False after `disable_eager_execution`, and otherwise True, even while a function is being traced."""
    module = sys.modules[_CONTEXT]
    return bool(module.default_execution_mode == module.EAGER_MODE)


def dtype_conversion_mode() -> Any:
    """Return the mode that `experimental_enable_numpy_behavior` has set, as that function names it."""
    return sys.modules[_OPS]._dtype_conversion_mode.name.lower()


def draw_seed() -> int | None:
    """Return the next operation seed, or None if no global seed is set."""
    context = sys.modules[_CONTEXT].context()
    return None if context._seed is None else int(context._internal_operation_seed())
