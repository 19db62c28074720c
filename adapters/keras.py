"""Keras, a front end whose work is done by the framework of its backend."""

import contextlib
import io
import json
import os
import sys
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from coexist.adapter import Adapter, Array
from coexist.errors import TransferError

_SETTINGS = ("floatx", "epsilon", "image_data_format", "x64_mode", "max_epochs", "max_steps_per_epoch")
_SWITCHES = ("interactive_logging", "traceback_filtering")


class Keras(Adapter):
    name = "keras"
    modules = ("keras",)
    libraries = ("keras_hub",)

    def backend(self) -> str:
        # Not `keras.config`, which is absent until the import has finished.
        if config := sys.modules.get("keras.src.backend.config"):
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
        import keras

        if isinstance(value, keras.Variable):
            options = {"dtype": value.dtype, "trainable": value.trainable, "name": value.name}
            return _variable, (self.to_numpy(value), options, _Tie.of(value))
        if isinstance(value, keras.Layer):
            return _reduce_layer(value, gpu_allowed)
        if isinstance(value, keras.Optimizer) and value.built:
            config = keras.optimizers.serialize(value)
            return _optimizer, (
                config,
                _custom_objects(value),
                list(value._trainable_variables),
                value.variables,
            )
        return NotImplemented

    def is_model(self, value: object) -> bool:
        import keras

        return isinstance(value, keras.Layer)

    def fingerprint(self, model: Any) -> object:
        return [hash(self.to_numpy(variable).tobytes()) for variable in model.trainable_variables[-2:]]

    def read_settings(self) -> dict[str, Any]:
        config = sys.modules["keras"].config
        found = {name: getattr(config, name)() for name in _SETTINGS if hasattr(config, name)}
        found |= {name: getattr(config, f"is_{name}_enabled")() for name in _SWITCHES}
        # `dtype_policy()` would fix the default policy for good, and a later `set_floatx` be ignored.
        policy = sys.modules["keras.src.backend.common.global_state"].get_global_attribute("dtype_policy")
        return found | {"dtype_policy": policy and policy.name}

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        config = sys.modules["keras"].config
        for name, value in changed.items():
            if name in _SWITCHES:
                getattr(config, f"{'enable' if value else 'disable'}_{name}")()
            else:
                getattr(config, f"set_{name}")(
                    config.floatx() if name == "dtype_policy" and not value else value
                )


class _Tie:
    """Joins the copies of a variable that several models share, for each model is saved by itself."""

    # The pickler's memo keeps these alive for just as long as one message is being packed.
    _in_flight: weakref.WeakValueDictionary[int, "_Tie"] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self._copies: list[Any] = []
        self._in_layer = False

    @classmethod
    def of(cls, variable: Any) -> "_Tie":
        return cls._in_flight.setdefault(id(variable), cls())

    def join(self, variable: Any, in_layer: bool) -> None:
        if in_layer and not self._in_layer:  # Only a layer's copy has the constraint and the regularizer.
            self._in_layer = True
            self._copies.insert(0, variable)
        else:
            self._copies.append(variable)
        for copy in self._copies:
            copy.__dict__ = self._copies[0].__dict__

    def any_copy(self) -> Any:
        return self._copies[0] if self._copies else None


def _variable(array: Array, options: dict[str, Any], tie: _Tie) -> Any:
    import keras

    if (variable := tie.any_copy()) is None:
        tie.join(variable := keras.Variable(array, **options), in_layer=False)
    return variable


def _optimizer(config: dict[str, Any], custom: dict[str, Any], trained: list[Any], state: list[Any]) -> Any:
    import keras

    optimizer = keras.optimizers.deserialize(config, custom_objects=custom)
    optimizer.build(trained)
    for variable, value in zip(optimizer.variables, state, strict=True):
        variable.assign(value)
    return optimizer


def _reduce_layer(layer: Any, gpu_allowed: bool) -> Any:
    from keras.src.saving import saving_lib

    file = io.BytesIO()
    custom = _custom_objects(layer)
    try:
        with _under_their_keys(custom):
            saving_lib._save_model_to_fileobj(layer, file)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise TransferError(f"Keras cannot save it. Mend that, or build it in the worker.\n{error}") from None
    attributes = [_own_attributes(each) for each in layer._flatten_layers()]
    ties = [_Tie.of(variable) for variable in layer.weights]
    return _layer, (file, custom, attributes, ties, gpu_allowed)


def _layer(
    file: Any, custom: dict[str, Any], attributes: list[Any], ties: list[_Tie], gpu_allowed: bool
) -> Any:
    import keras
    from keras.src.saving import saving_lib

    file.seek(0)
    on_cpu = not gpu_allowed and keras.config.backend() == "torch"
    with (
        keras.device("cpu") if on_cpu else contextlib.nullcontext(),
        keras.saving.custom_object_scope(custom),
    ):
        layer = saving_lib._load_model_from_fileobj(file, custom, compile=True, safe_mode=False)
    for each, values in zip(layer._flatten_layers(), attributes, strict=True):
        vars(each).update(values)
    for variable, tie in zip(layer.weights, ties, strict=True):
        tie.join(variable, in_layer=True)
    return layer


def _is_keras(value: Any) -> bool:
    return str(value.__module__).partition(".")[0] in ("keras", "builtins")


def _own_attributes(layer: Any) -> dict[str, Any]:
    """Plain attributes of a subclass, which its config loses if they were changed after it was built."""
    if _is_keras(type(layer)):
        return {}
    simple = bool | int | float | str | np.ndarray | np.generic
    return {
        name: v
        for name, v in vars(layer).items()
        if name[0] != "_" and name != "built" and isinstance(v, simple)
    }


def _custom_objects(root: Any) -> dict[str, Any]:
    """The user's own classes and functions in a model, by the names that its config gives them."""
    import keras

    found: dict[str, Any] = {}
    seen: set[int] = set()
    unvisited = [root]
    while unvisited:
        value = unvisited.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        custom: Any = None
        if isinstance(value, dict):
            unvisited += value.values()
        elif isinstance(value, list | tuple | set):
            unvisited += value
        elif isinstance(value, types.FunctionType):
            custom = value
        elif any(base.__module__.startswith("keras.") for base in type(value).__mro__):
            custom = type(value)
            # These hold what Keras compiled and wrapped, which is no part of the config.
            skipped = ("build", "call", "quantize", "train_function", "test_function", "predict_function")
            unvisited += [
                part for name, part in getattr(value, "__dict__", {}).items() if name not in skipped
            ]
        if custom is not None and not _is_keras(custom):
            name = keras.saving.get_registered_name(custom)
            # Functions may share a name, as all lambdas do.
            taken = name == "<lambda>" or found.get(name, custom) is not custom
            found[f"function_{id(custom)}" if taken and custom is value else name] = custom
    return found


@contextlib.contextmanager
def _under_their_keys(custom: dict[str, Any]) -> Iterator[None]:
    """Keras saves a function by its name, but a lambda as bare code, without its globals."""
    names = {key: value.__name__ for key, value in custom.items() if key == f"function_{id(value)}"}
    try:
        for key in names:
            custom[key].__name__ = key
        yield
    finally:
        for key, name in names.items():
            custom[key].__name__ = name
