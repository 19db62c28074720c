"""Pickles Keras's layers, metrics, optimizers and variables.

Keras's own pickle rebuilds each model from its config. That loses unregistered classes, a subclassed model's
arguments, whatever was changed after building, and the layers that two models share. Here each object is pickled
by itself, attribute by attribute, into a blank instance that Keras has initialised. A functional model's graph is
rebuilt by calling its layers again.

That takes Keras's private attributes at nearly every step, so check this whole file after a new release.
"""

import contextlib
import dis
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from coexist.adapter import Adapter, Array
from coexist.errors import TransferError

_VARIABLE_STATE = ("_autocast", "_path", "trainable", "regularizer", "constraint", "overwrite_with_gradient")
# Keras sets these attributes itself, but they describe the layer and not this process, so they are sent.
_LAYER_STATE = (
    "built",
    "_called",
    "_trainable",
    "_path",
    "_build_shapes_dict",
    "_auto_config",
    "_input_shape_arg",
    "_supports_masking",
    "activity_regularizer",
    "autocast",
    "_input_spec",
    "_call_context_args",
    "_convert_input_args",
    "_allow_non_tensor_positional_args",
)
# Keras puts wrappers of its own on each instance under these names.
_WRAPPERS = ("build", "call", "quantize", "_torch_params")


def reduce(adapter: Adapter, value: Any, gpu_allowed: bool) -> Any:
    """Return a `__reduce__` tuple for one of Keras's objects, or `NotImplemented` for its usual pickle."""
    import keras

    if isinstance(value, keras.Variable):
        state = {name: getattr(value, name) for name in _VARIABLE_STATE}
        return _rebuild_variable, (np.asarray(value.numpy()), value.dtype, value.name, state, gpu_allowed)
    if isinstance(value, keras.Optimizer):
        return _reduce_optimizer(value, gpu_allowed)
    if isinstance(value, keras.KerasTensor):
        raise TransferError("It is a node of a graph of layers. Send a whole model, or build the graph there.")
    if type(value).__name__ == "DynamicBackend":  # Its `__getattr__` recurses on a blank instance.
        return type(value), (value._backend,)
    if isinstance(value, keras.layers.InputLayer):
        return _from_config, (type(value), value.get_config())
    # A layer with assets, such as a vocabulary, keeps them in the backend's tables, which only Keras can save.
    if isinstance(value, keras.Layer) and not hasattr(value, "save_assets"):
        return _reduce_layer(adapter, value)
    if isinstance(value, keras.Metric):
        return _reduce_metric(value)
    if isinstance(value, keras.Operation) and not isinstance(value, keras.Layer | keras.Function):
        return _from_config, (type(value), value.get_config()), {"name": value.name}  # Keras 3.10's config lacks it.
    return NotImplemented


@contextlib.contextmanager
def _rebuilding(*, gpu_allowed: bool = True) -> Iterator[None]:
    """Keep Keras, while it rebuilds an object, from importing TensorFlow and from using a GPU that is not allowed."""
    import keras

    # On other backends, Keras would import all of TensorFlow just to see whether it is installed.
    lazy_tensorflow = sys.modules["keras.src.utils.module_utils"].tensorflow
    with contextlib.ExitStack() as stack:
        if "tensorflow" not in sys.modules and lazy_tensorflow._available is None:
            lazy_tensorflow._available = False
            stack.callback(setattr, lazy_tensorflow, "_available", None)
        if not gpu_allowed and keras.config.backend() == "torch":
            stack.enter_context(keras.device("cpu"))
        yield


def _from_config(cls: Any, config: dict[str, Any]) -> Any:
    with _rebuilding():
        return cls.from_config(config)


def _rebuild_variable(array: Array, dtype: str, name: str, state: dict[str, Any], gpu_allowed: bool) -> Any:
    import keras

    with _rebuilding(gpu_allowed=gpu_allowed):
        variable = keras.Variable(array, dtype=dtype, trainable=state["trainable"], name=name)
    for attribute, value in state.items():
        setattr(variable, attribute, value)
    return variable


# Optimizers. They know their variables by identity, so they are built again.


def _reduce_optimizer(optimizer: Any, gpu_allowed: bool) -> Any:
    config = optimizer.get_config()
    if callable(optimizer._learning_rate):
        config["learning_rate"] = optimizer._learning_rate
    if hasattr(optimizer, "inner_optimizer"):
        config["inner_optimizer"] = optimizer.inner_optimizer
    trainable = list(optimizer._trainable_variables)
    exempt_keys = getattr(optimizer, "_exclude_from_weight_decay", ())
    if exempt_keys and not optimizer.built:
        raise TransferError("It exempts variables from weight decay, but is not built. Call its `build` first.")
    exempt = [variable for variable in trainable if optimizer._var_key(variable) in exempt_keys]
    exempt_pattern = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    built_for = trainable if optimizer.built else None
    values = [np.asarray(variable.numpy()) for variable in optimizer.variables]
    return _rebuild_optimizer, (type(optimizer), config, (exempt, exempt_pattern), built_for, values, gpu_allowed)


def _rebuild_optimizer(
    cls: Any, config: Any, decay_exemptions: Any, built_for: Any, values: list[Array], gpu_allowed: bool
) -> Any:
    exempt, exempt_pattern = decay_exemptions
    with _rebuilding(gpu_allowed=gpu_allowed):
        optimizer = cls(**config)
        optimizer._exclude_from_weight_decay = set(map(optimizer._var_key, exempt))
        optimizer._exclude_from_weight_decay_pattern = exempt_pattern
        if built_for is not None:
            optimizer.build(built_for)
        for variable, value in zip(optimizer.variables, values, strict=True):
            variable.assign(value)
    return optimizer


# Layers and metrics


def _reduce_layer(adapter: Adapter, layer: Any) -> Any:
    import keras
    from keras.src.models import Functional

    base = next(cls for cls in (keras.Sequential, Functional, keras.Model, keras.Layer) if isinstance(layer, cls))
    options = {"name": layer.name}
    constructor: tuple[Any, tuple[Any, ...]]
    if base is keras.Sequential:
        constructor = (_blank_instance, (type(layer), base, {**options, "layers": list(layer._layers)}))
    elif base is Functional:
        constructor = (_rebuild_functional, (type(layer), options, *_describe_graph(layer)))
    else:
        constructor = (_blank_instance, (type(layer), base, options))

    compilation = _describe_compilation(adapter, layer) if getattr(layer, "compiled", False) else None
    attributes = _own_attributes(layer, base) | {"_dtype_policy": layer.dtype_policy}
    if history := getattr(layer, "history", None):
        attributes["history"] = history
    variables = [*layer._trainable_variables, *layer._non_trainable_variables]
    return *constructor, (attributes, variables, compilation), None, None, _set_state


def _reduce_metric(metric: Any) -> Any:
    import keras

    state = (_own_attributes(metric, keras.Metric), metric._variables, None)
    options = {"name": metric.name, "dtype": metric._dtype_policy}
    return _blank_instance, (type(metric), keras.Metric, options), state, None, None, _set_state


def _blank_instance(cls: Any, base: Any, options: dict[str, Any]) -> Any:
    """Return an instance of `cls` on which only the constructor of Keras's own class `base` has run."""
    with _rebuilding():
        instance = base.__new__(cls)
        base.__init__(instance, **options)
    return instance


def _set_state(instance: Any, state: tuple[dict[str, Any], list[Any], Any]) -> None:
    """Give a blank layer or metric its variables and attributes, and compile it if the original was compiled."""
    attributes, variables, compilation = state
    with _rebuilding():
        instance._tracker.unlock()
        for variable in variables:
            instance._tracker.track(variable)
        for name, value in attributes.items():
            if name in _LAYER_STATE:
                object.__setattr__(instance, name, value)
            else:
                setattr(instance, name, value)
        if hasattr(instance, "_post_build") and instance.built:
            instance._post_build()
            instance._lock_state()
        if compilation is not None:
            arguments, running_metrics = compilation
            sys.modules["keras"].Model.compile(instance, **arguments)
            if running_metrics is not None:
                _restore_running_metrics(instance, *running_metrics)


def _own_attributes(instance: Any, base: type) -> dict[str, Any]:
    """Return the attributes to send: `_LAYER_STATE`, and those that the user or a subclass of `base` has set."""
    return {
        name: _untracked(value)
        for name, value in vars(instance).items()
        if name in _LAYER_STATE or not (name in _attributes_set_by(base) or name.startswith("_self_"))
    }


@functools.cache
def _attributes_set_by(base: Any) -> set[str]:
    """Return the attributes that one of Keras's own classes sets, as its bytecode and a new instance show them."""
    import keras

    members = [member for cls in base.__mro__ for member in vars(cls).values()]
    for member in members:  # The list grows, so as to reach through decorators and into the setters of properties.
        members += filter(None, (getattr(member, inner, None) for inner in ("__wrapped__", "fset")))
    functions = [member for member in members if hasattr(member, "__code__")]
    instructions = (instruction for function in functions for instruction in dis.get_instructions(function))
    assigned = {instruction.argval for instruction in instructions if instruction.opname == "STORE_ATTR"}
    root_class = keras.Metric if base is keras.Metric else keras.Layer
    return assigned | {*vars(root_class(name="blank")), *_WRAPPERS, "history"}


def _untracked(value: Any) -> Any:
    """Return the value without the tracking containers that Keras puts around lists and dicts."""
    if type(value).__module__.startswith(("keras.", "tensorflow.")) or "Wrapper" in type(value).__name__:
        for container in (list, tuple, set):
            if isinstance(value, container):
                return container(map(_untracked, value))
        if isinstance(value, dict):
            return {key: _untracked(item) for key, item in value.items()}
    return value


# Compiled models


def _describe_compilation(adapter: Adapter, model: Any) -> tuple[dict[str, Any], Any]:
    """Return the arguments with which to compile the model again, and its running metrics."""
    arguments = {**_untracked(model._compile_config.config), "optimizer": model.optimizer, "auto_scale_loss": False}
    running_metrics = None
    with adapter.optional("send a compiled model's running metrics"):
        running_metrics = _running_metrics(model)
    return arguments, running_metrics


def _running_metrics(model: Any) -> tuple[Any, ...]:
    """Return the averages that compiling again would reset. Keras 3.10's `train_on_batch` reports them."""
    loss = model._compile_loss
    output_losses = None
    if loss is not None and loss.metrics:
        # Building it again from placeholders is safe unless it chooses a loss from the targets' shapes.
        names = set(map(str, sys.modules["keras"].tree.flatten(loss._user_loss)))
        if names.isdisjoint({"ce", "crossentropy"}):
            output_losses = (loss._y_true_build_structure, loss._y_pred_build_structure, loss.metrics)
    return model._loss_tracker, model._compile_metrics, output_losses


def _restore_running_metrics(model: Any, total_loss: Any, metrics: Any, output_losses: Any) -> None:
    import keras

    pairs = [(model._loss_tracker, total_loss)]
    if metrics is not None and metrics.built:
        vars(model._compile_metrics).update(_own_attributes(metrics, keras.Metric))
    if output_losses is not None:
        *structures, loss_metrics = output_losses
        placeholders = keras.tree.map_structure(lambda _: keras.KerasTensor((None, 1)), structures)
        model._compile_loss.build(*placeholders)
        pairs += zip(model._compile_loss.metrics, loss_metrics, strict=True)
    for new, old in pairs:
        for variable, value in zip(new.variables, old.variables, strict=True):
            variable.assign(value)


# The graphs of functional models


class _TensorIndex(int):
    """Stands for a symbolic tensor, by its index among those of a graph."""


def _describe_graph(model: Any) -> tuple[Any, ...]:
    """Return the model's input layers, each call that it makes in order, its inputs and its outputs."""
    import keras

    indices: dict[int, _TensorIndex] = {}

    def index_of(item: Any) -> Any:
        if not isinstance(item, keras.KerasTensor):
            return item
        return indices.setdefault(id(item), _TensorIndex(len(indices)))

    def indexed(structure: Any) -> Any:
        return keras.tree.map_structure(index_of, _untracked(structure))

    calls = [
        (node.operation, indexed(node.arguments.args), indexed(node.arguments.kwargs), indexed(node.outputs))
        for depth in sorted(model._nodes_by_depth, reverse=True)
        for node in model._nodes_by_depth[depth]
        if not node.is_input
    ]
    input_layers = {indexed(tensor): tensor._keras_history.operation for tensor in model.inputs}
    return input_layers, calls, indexed(model._inputs_struct), indexed(model._outputs_struct)


def _rebuild_functional(cls: Any, options: Any, input_layers: Any, calls: list[Any], inputs: Any, outputs: Any) -> Any:
    """Repeat the calls that `_describe_graph` listed, and return a blank model over the new graph."""
    import keras
    from keras.src.models import Functional

    tensors = {index: layer.output for index, layer in input_layers.items()}

    def symbolic(structure: Any) -> Any:
        return keras.tree.map_structure(lambda item: tensors[item] if type(item) is _TensorIndex else item, structure)

    with _rebuilding():
        for operation, args, kwargs, result_indices in calls:
            results = operation(*symbolic(args), **symbolic(kwargs))
            tensors.update(zip(result_indices, keras.tree.flatten(results), strict=True))
    return _blank_instance(cls, Functional, {**options, "inputs": symbolic(inputs), "outputs": symbolic(outputs)})
