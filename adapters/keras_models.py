"""How Keras layers, metrics, optimizers and variables travel.

Keras's own pickle rebuilds each model from its config. That loses unregistered classes, a subclassed model's
arguments, whatever was changed after building, and the layers that two models share. Here each object is pickled
by itself, attribute by attribute, into a blank that Keras has initialised; a graph of layers is called again.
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
# Keras sets these itself, yet they describe the layer, not this process.
_KEPT = (
    *("built", "_called", "_trainable", "_path", "_build_shapes_dict", "_auto_config", "_input_shape_arg"),
    *("_supports_masking", "activity_regularizer", "autocast", "_input_spec", "_call_context_args"),
    *("_convert_input_args", "_allow_non_tensor_positional_args"),
)
_WRAPPED = ("build", "call", "quantize", "_torch_params")


def reduce(adapter: Adapter, value: Any, gpu_allowed: bool) -> Any:
    import keras

    if isinstance(value, keras.Variable):
        state = {name: getattr(value, name) for name in _VARIABLE_STATE}
        return _variable, (np.asarray(value.numpy()), value.dtype, value.name, state, gpu_allowed)
    if isinstance(value, keras.Optimizer):
        return _reduce_optimizer(value, gpu_allowed)
    if isinstance(value, keras.KerasTensor):
        raise TransferError("It is a node of a graph of layers. Send a whole model, or build the graph there.")
    if type(value).__name__ == "DynamicBackend":  # Its `__getattr__` recurses on a blank instance.
        return type(value), (value._backend,)
    if isinstance(value, keras.layers.InputLayer):
        return _from_config, (type(value), value.get_config())
    if isinstance(value, keras.Layer) and not hasattr(value, "save_assets"):
        return _reduce_layer(adapter, value)
    if isinstance(value, keras.Metric):
        contents = (_attributes(value, keras.Metric), value._variables, None)
        options = {"name": value.name, "dtype": value._dtype_policy}
        return _blank, (type(value), keras.Metric, options), contents, None, None, _fill
    if isinstance(value, keras.Operation) and not isinstance(value, keras.Layer | keras.Function):
        return _from_config, (type(value), value.get_config()), {"name": value.name}  # Keras 3.10's config lacks it.
    return NotImplemented  # Vocabularies, above all, live in the backend's tables, which only Keras can save.


@contextlib.contextmanager
def _receiving(gpu_allowed: bool = True) -> Iterator[None]:
    import keras

    # On other backends, Keras would import all of TensorFlow just to see whether it is installed.
    probe = sys.modules["keras.src.utils.module_utils"].tensorflow
    with contextlib.ExitStack() as stack:
        if "tensorflow" not in sys.modules and probe._available is None:
            probe._available = False
            stack.callback(setattr, probe, "_available", None)
        if not gpu_allowed and keras.config.backend() == "torch":
            stack.enter_context(keras.device("cpu"))
        yield


def _from_config(cls: Any, config: dict[str, Any]) -> Any:
    with _receiving():
        return cls.from_config(config)


def _variable(array: Array, dtype: str, name: str, state: dict[str, Any], gpu_allowed: bool) -> Any:
    import keras

    with _receiving(gpu_allowed):
        variable = keras.Variable(array, dtype=dtype, trainable=state["trainable"], name=name)
    for attribute, value in state.items():
        setattr(variable, attribute, value)
    return variable


# Optimizers know their variables by identity, so they are built again.


def _reduce_optimizer(optimizer: Any, gpu_allowed: bool) -> Any:
    config = optimizer.get_config()
    if callable(optimizer._learning_rate):
        config["learning_rate"] = optimizer._learning_rate
    if hasattr(optimizer, "inner_optimizer"):
        config["inner_optimizer"] = optimizer.inner_optimizer
    trained = list(optimizer._trainable_variables)
    keys = getattr(optimizer, "_exclude_from_weight_decay", ())
    if keys and not optimizer.built:
        raise TransferError("It exempts variables from weight decay, but is not built. Call its `build` first.")
    exempt = [variable for variable in trained if optimizer._var_key(variable) in keys]
    no_decay = (exempt, getattr(optimizer, "_exclude_from_weight_decay_pattern", None))
    values = [np.asarray(variable.numpy()) for variable in optimizer.variables]
    return _optimizer, (type(optimizer), config, no_decay, trained if optimizer.built else None, values, gpu_allowed)


def _optimizer(cls: Any, config: Any, no_decay: Any, trained: Any, values: list[Array], gpu_allowed: bool) -> Any:
    with _receiving(gpu_allowed):
        optimizer = cls(**config)
        optimizer._exclude_from_weight_decay = set(map(optimizer._var_key, no_decay[0]))
        optimizer._exclude_from_weight_decay_pattern = no_decay[1]
        if trained is not None:
            optimizer.build(trained)
        for variable, value in zip(optimizer.variables, values, strict=True):
            variable.assign(value)
    return optimizer


# Layers


def _reduce_layer(adapter: Adapter, layer: Any) -> Any:
    import keras
    from keras.src.models import Functional

    base = next(cls for cls in (keras.Sequential, Functional, keras.Model, keras.Layer) if isinstance(layer, cls))
    options = {"name": layer.name}
    arguments: tuple[Any, ...]
    if base is keras.Sequential:
        maker, arguments = _blank, (base, {**options, "layers": list(layer._layers)})
    elif base is Functional:
        maker, arguments = _functional, (options, *_graph(layer))  # type: ignore[assignment]
    else:
        maker, arguments = _blank, (base, options)
    compiled_with: Any = None
    if getattr(layer, "compiled", False):
        chosen = {**_plain(layer._compile_config.config), "optimizer": layer.optimizer, "auto_scale_loss": False}
        compiled_with = chosen, None
        with adapter.optional("send a compiled model's running metrics"):
            compiled_with = chosen, _running_metrics(layer)
    attributes = _attributes(layer, base) | {"_dtype_policy": layer.dtype_policy}
    if history := getattr(layer, "history", None):
        attributes["history"] = history
    state = (attributes, [*layer._trainable_variables, *layer._non_trainable_variables], compiled_with)
    return maker, (type(layer), *arguments), state, None, None, _fill


def _blank(cls: Any, base: Any, options: dict[str, Any]) -> Any:
    with _receiving():
        made = base.__new__(cls)
        base.__init__(made, **options)
    return made


def _fill(made: Any, state: tuple[dict[str, Any], list[Any], Any]) -> None:
    attributes, variables, compiled_with = state
    with _receiving():
        made._tracker.unlock()
        for variable in variables:
            made._tracker.track(variable)
        for name, value in attributes.items():
            if name in _KEPT:
                object.__setattr__(made, name, value)
            else:
                setattr(made, name, value)
        if hasattr(made, "_post_build") and made.built:
            made._post_build()
            made._lock_state()
        if compiled_with is not None:
            chosen, running = compiled_with
            sys.modules["keras"].Model.compile(made, **chosen)
            if running is not None:
                _restore_running_metrics(made, *running)


def _running_metrics(model: Any) -> tuple[Any, ...]:
    """What compiling again would reset. Keras 3.10's `train_on_batch` reports these averages."""
    loss, of_outputs = model._compile_loss, None
    # Building it again with stand-ins is safe unless it chooses a loss from the targets' shapes.
    if loss is not None and loss.metrics and not {"ce", "crossentropy"} & set(map(str, _leaves(loss._user_loss))):
        of_outputs = loss._y_true_build_structure, loss._y_pred_build_structure, loss.metrics
    return model._loss_tracker, model._compile_metrics, of_outputs


def _restore_running_metrics(model: Any, total: Any, metrics: Any, of_outputs: Any) -> None:
    import keras

    pairs = [(model._loss_tracker, total)]
    if metrics is not None and metrics.built:
        vars(model._compile_metrics).update(_attributes(metrics, keras.Metric))
    if of_outputs is not None:
        *structures, saved = of_outputs
        model._compile_loss.build(*keras.tree.map_structure(lambda _: keras.KerasTensor((None, 1)), structures))
        pairs += zip(model._compile_loss.metrics, saved, strict=True)
    for new, old in pairs:
        for variable, value in zip(new.variables, old.variables, strict=True):
            variable.assign(value)


def _leaves(nest: Any) -> list[Any]:
    return list(sys.modules["keras"].tree.flatten(nest))


def _attributes(value: Any, base: type) -> dict[str, Any]:
    """What the classes below `base`, or the user, have put on an instance."""
    return {
        name: _plain(item)
        for name, item in vars(value).items()
        if name in _KEPT or not (name in _set_by(base) or name.startswith("_self_"))
    }


@functools.cache
def _set_by(base: Any) -> set[str]:
    """The attributes that the methods of this class of Keras's assign."""
    import keras

    members = [member for cls in base.__mro__ for member in vars(cls).values()]
    for member in members:
        members += filter(None, (getattr(member, inner, None) for inner in ("__wrapped__", "fset")))
    steps = (step for member in members if hasattr(member, "__code__") for step in dis.get_instructions(member))
    blank = (keras.Metric if base is keras.Metric else keras.Layer)(name="blank")
    return {step.argval for step in steps if step.opname == "STORE_ATTR"} | {*vars(blank), *_WRAPPED, "history"}


def _plain(value: Any) -> Any:
    """Without the tracking containers that Keras puts around lists and dicts."""
    if type(value).__module__.startswith(("keras.", "tensorflow.")) or "Wrapper" in type(value).__name__:
        for container in (list, tuple, set):
            if isinstance(value, container):
                return container(map(_plain, value))
        if isinstance(value, dict):
            return {key: _plain(item) for key, item in value.items()}
    return value


class _Edge(int):
    """A symbolic tensor, by its place among those of a graph."""


def _graph(model: Any) -> tuple[Any, ...]:
    """Each call that the model makes, in order, and its inputs and outputs."""
    import keras

    edges: dict[int, _Edge] = {}

    def numbered(nest: Any) -> Any:
        def number(item: Any) -> Any:
            return edges.setdefault(id(item), _Edge(len(edges))) if isinstance(item, keras.KerasTensor) else item

        return keras.tree.map_structure(number, _plain(nest))

    calls = [
        (node.operation, numbered(node.arguments.args), numbered(node.arguments.kwargs), numbered(node.outputs))
        for depth in sorted(model._nodes_by_depth, reverse=True)
        for node in model._nodes_by_depth[depth]
        if not node.is_input
    ]
    sources = {numbered(tensor): tensor._keras_history.operation for tensor in model.inputs}
    return sources, calls, numbered(model._inputs_struct), numbered(model._outputs_struct)


def _functional(cls: Any, options: Any, sources: Any, calls: list[Any], inputs: Any, outputs: Any) -> Any:
    import keras
    from keras.src.models import Functional

    tensors = {edge: layer.output for edge, layer in sources.items()}

    def symbolic(nest: Any) -> Any:
        return keras.tree.map_structure(lambda item: tensors[item] if type(item) is _Edge else item, nest)

    with _receiving():
        for operation, args, kwargs, results in calls:
            made = operation(*symbolic(args), **symbolic(kwargs))
            tensors.update(zip(results, keras.tree.flatten(made), strict=True))
    return _blank(cls, Functional, {**options, "inputs": symbolic(inputs), "outputs": symbolic(outputs)})
