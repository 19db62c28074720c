"""The adapters for the options of pandas, and for the accessors that have been registered with it."""

import functools
import inspect
import operator
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from coexist.adapter import LibraryAdapter

# Private names. The public `get_option` is slow, and warns of deprecated options.
_CONFIG_MODULE = "pandas._config.config"

_CLASSES = {"DataFrame": "dataframe", "Series": "series", "Index": "index"}


class PandasOptions(LibraryAdapter):
    """Sends what `set_option`, `option_context` and `options` have set."""

    def settings_key(self) -> Any:
        return sys.modules[_CONFIG_MODULE]._global_config

    def read_settings(self) -> dict[str, Any]:
        names = sys.modules[_CONFIG_MODULE]._registered_options
        return {name: functools.reduce(operator.getitem, name.split("."), self.settings_key()) for name in names}

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        with warnings.catch_warnings(action="ignore"):  # The script has been told of a deprecated option.
            for name in changed.keys() & sys.modules[_CONFIG_MODULE]._registered_options:
                sys.modules["pandas"].set_option(name, changed[name])


class PandasAccessors(LibraryAdapter):
    """Sends the classes that `register_dataframe_accessor` and its like have been given."""

    is_registry = True

    def settings_key(self) -> object:
        pandas = sys.modules["pandas"]
        return pandas.DataFrame._accessors, pandas.Series._accessors, pandas.Index._accessors

    def read_settings(self) -> dict[Any, Any]:
        found = {}
        for class_name in _CLASSES:
            cls = getattr(sys.modules["pandas"], class_name)
            for name in cls._accessors:
                accessor = getattr(inspect.getattr_static(cls, name, None), "_accessor", None)
                if accessor is not None and not accessor.__module__.startswith("pandas."):
                    found[class_name, name] = accessor
        return found

    def apply_settings(self, changed: Mapping[Any, Any]) -> None:
        extensions = sys.modules["pandas"].api.extensions
        with warnings.catch_warnings(action="ignore"):  # It warns when one is replaced.
            for (class_name, name), accessor in changed.items():
                if accessor is not None:
                    getattr(extensions, f"register_{_CLASSES[class_name]}_accessor")(name)(accessor)
