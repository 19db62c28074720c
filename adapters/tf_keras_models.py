"""Pickles the layers and models of tf-keras, so that those which are shared stay shared.

A model's own pickle saves it whole, and so gives each model copies of its layers. Here each layer is pickled by itself,
without the record of its calls, and a model's graph is rebuilt by calling its layers again.

That takes tf-keras's private attributes at nearly every step, so check this whole file after a new release.
"""

import dis
import functools
import sys
import weakref
from typing import Any

from . import tensorflow_private as private

# A model makes these again when it needs them.
_TRACED = ("train_function", "train_tf_function", "test_function", "predict_function", "_adapt_function")
_CALL_RECORDS = ("_inbound_nodes_value", "_outbound_nodes_value", "_losses")
# A new instance has its own, or needs none.
_PER_INSTANCE = ("_checkpoint", "_serialized_attributes", "update_state", "result")
# These layers have no weights, and wrap their own methods.
_MADE_FROM_CONFIG = ("InputLayer", "TFOpLambda", "SlicingOpLambda", "InstanceProperty", "InstanceMethod", "ClassMethod")


class _TensorIndex(int):
    """Stands for a symbolic tensor, by its index among those of a graph."""


def reduce(value: Any) -> Any:
    """Return a `__reduce__` tuple for a layer, metric or model of tf-keras, or `NotImplemented` for anything else."""
    keras = sys.modules.get("tf_keras")
    if keras is None or not isinstance(value, keras.layers.Layer):
        return NotImplemented
    cls = type(value)
    if cls.__name__ in _MADE_FROM_CONFIG and cls.__module__.startswith("tf_keras."):
        return cls.from_config, (value.get_config(),)

    state = {name: part for name, part in value.__getstate__().items() if name not in _PER_INSTANCE}
    state |= {name: [] for name in _CALL_RECORDS}
    if private.is_from_saved_model(state.get("signatures")):  # Keras has rebuilt the rest from its configuration.
        del state["signatures"]
    if isinstance(value, keras.Sequential):
        layers = [each for each in value._self_tracked_trackables if isinstance(each, keras.layers.Layer)]
        return _rebuild_sequential, (cls, value.name, layers), _without_graph(state), None, None, _add_state
    if getattr(value, "_is_graph_network", False):
        arguments = (cls, value.name, *_describe_graph(value))
        return _rebuild_functional, arguments, _without_graph(state), None, None, _add_state
    return _blank_instance, (cls,), _without_traced_functions(state), None, None, _set_state


def rewrap(variable: Any) -> Any:
    """Return a `__reduce__` tuple for a variable that mixed precision casts, or `NotImplemented` for any other."""
    module = sys.modules.get("tf_keras.src.mixed_precision.autocast_variable")
    if module is None or not isinstance(variable, module.AutoCastVariable):
        return NotImplemented
    return module.create_autocast_variable, (variable._variable,)


def registration(definition: Any) -> tuple[Any, ...] | None:
    """Return how to register a class or function as serializable again, or None if it is not."""
    module = sys.modules.get("tf_keras.src.saving.object_registration")
    name = module and module._GLOBAL_CUSTOM_NAMES.get(definition)
    return (_register, *name.split(">", 1)) if name else None


def _without_traced_functions(state: dict[str, Any]) -> dict[str, Any]:
    """Return the state without the functions that `fit` and the like have traced, or any record of them."""
    traced = {name: state[name] for name in _TRACED if state.get(name) is not None}
    if not traced:
        return state
    counts = type(state["_obj_reference_counts_dict"])()
    counts.update(each for each in state["_obj_reference_counts_dict"].items() if not _is_among(each[0], traced))
    dependencies = [each for each in state["_self_unconditional_checkpoint_dependencies"] if each.name not in traced]
    return {
        **state,
        **dict.fromkeys(traced),
        "_obj_reference_counts_dict": counts,
        "_self_unconditional_checkpoint_dependencies": dependencies,
        "_self_unconditional_dependency_names": {each.name: each.ref for each in dependencies},
    }


def _is_among(value: Any, members: dict[str, Any]) -> bool:
    return any(value is each for each in members.values())


def _without_graph(state: dict[str, Any]) -> dict[str, Any]:
    left_out = {*_graph_attributes(), *_TRACED}
    return {name: part for name, part in state.items() if name not in left_out and not name.startswith("_self_")}


@functools.cache
def _graph_attributes() -> set[str]:
    """Return the attributes that describe a model's graph, as the bytecode that builds one shows them."""
    from tf_keras.src.engine.functional import Functional

    build = Functional._init_graph_network
    while hasattr(build, "__wrapped__"):
        build = build.__wrapped__
    assigned = {each.argval for each in dis.get_instructions(build) if each.opname == "STORE_ATTR"}
    others = {"_tensor_usage_count", "_created_nodes", "_obj_reference_counts_dict", "_graph_initialized"}
    return (assigned | others | set(_CALL_RECORDS)) - {"built"}


def _describe_graph(model: Any) -> tuple[Any, ...]:
    """Return the model's input layers, each call that it makes in order, its inputs and its outputs."""
    import tensorflow as tf
    from tf_keras.src.engine.keras_tensor import KerasTensor

    indices: dict[int, _TensorIndex] = {}

    def index_of(item: Any) -> Any:
        return indices.setdefault(id(item), _TensorIndex(len(indices))) if isinstance(item, KerasTensor) else item

    def indexed(structure: Any) -> Any:
        return tf.nest.map_structure(index_of, structure)

    # A loss that was added to the model has its nodes at depths below zero.
    nodes = [node for depth in sorted(model._nodes_by_depth, reverse=True) for node in model._nodes_by_depth[depth]]
    input_layers = {indexed(node.outputs): node.layer for node in nodes if node.is_input}
    calls = [
        (node.layer, indexed(node.call_args), indexed(node.call_kwargs), indexed(tf.nest.flatten(node.outputs)))
        for node in nodes
        if not node.is_input
    ]
    return input_layers, calls, indexed(model._nested_inputs), indexed(model._nested_outputs)


# In the receiver


def _register(definition: Any, package: str, name: str) -> None:
    import tf_keras

    tf_keras.saving.register_keras_serializable(package, name)(definition)


def _blank_instance(cls: Any) -> Any:
    import tf_keras

    # A metric's `__new__` wraps its methods. A layer's only records its arguments, which are in its state.
    return tf_keras.metrics.Metric.__new__(cls) if issubclass(cls, tf_keras.metrics.Metric) else object.__new__(cls)


def _set_state(layer: Any, state: dict[str, Any]) -> None:
    import tf_keras

    layer.__setstate__({**vars(layer), **state})
    if isinstance(layer, tf_keras.Model):
        vars(layer)["_checkpoint"] = sys.modules["tensorflow"].train.Checkpoint(root=weakref.ref(layer))


def _add_state(model: Any, state: dict[str, Any]) -> None:
    """Give a model whose graph has been rebuilt its other attributes. Only those of a subclass need tracking."""
    for name, part in state.items():
        if name in vars(model) or name.startswith("_"):
            vars(model)[name] = part
        else:
            setattr(model, name, part)


def _rebuild_sequential(cls: Any, name: str, layers: list[Any]) -> Any:
    import tf_keras

    model = object.__new__(cls)
    tf_keras.Sequential.__init__(model, layers, name=name)
    return model


def _rebuild_functional(cls: Any, name: str, input_layers: Any, calls: list[Any], inputs: Any, outputs: Any) -> Any:
    """Repeat the calls that `_describe_graph` listed, and return a blank model over the new graph."""
    import tensorflow as tf
    from tf_keras.src.engine.functional import Functional

    tensors = {index: layer.output for index, layer in input_layers.items()}

    def symbolic(structure: Any) -> Any:
        return tf.nest.map_structure(lambda item: tensors[item] if type(item) is _TensorIndex else item, structure)

    nodes = []
    for layer, args, kwargs, result_indices in calls:
        results = layer(*symbolic(args), **symbolic(kwargs))
        tensors.update(zip(result_indices, tf.nest.flatten(results), strict=True))
        nodes.append(layer.inbound_nodes[-1])
    model = object.__new__(cls)
    Functional.__init__(model, symbolic(inputs), symbolic(outputs), name=name)

    reached = {id(node) for same_depth in model._nodes_by_depth.values() for node in same_depth}
    if for_losses := [node for node in nodes if id(node) not in reached]:
        model._insert_layers(list({id(node.layer): node.layer for node in for_losses}.values()), for_losses)
    return model
