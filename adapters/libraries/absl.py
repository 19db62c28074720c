"""The adapter for Abseil's flags."""

import pkgutil
import sys
from collections.abc import Mapping
from typing import Any

from coexist.adapter import LibraryAdapter

_PARSED = "is parsed"  # No flag's name has a space.
_FIELDS = ("default", "present", "using_default_value", "value")


class AbslFlags(LibraryAdapter):
    """Sends each flag's value. A worker's `FLAGS` takes the place of the script's."""

    def settings_key(self) -> object:
        values = sys.modules["absl.flags"].FLAGS
        return values.is_parsed(), [vars(flag) for flag in values._flags().values()]

    def read_settings(self) -> dict[str, Any]:
        values = sys.modules["absl.flags"].FLAGS
        found: dict[str, Any] = {name: tuple(getattr(values[name], field) for field in _FIELDS) for name in values}
        return found | {_PARSED: values.is_parsed()}

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        flags = sys.modules["absl.flags"]
        values = flags.FLAGS
        for name, state in changed.items():
            if name == _PARSED:
                vars(values)["__flags_parsed"] = state
            elif state is not None:
                if name not in values:  # The module that defines it may yet be imported here, and define it again.
                    parser, serializer = flags.ArgumentParser(), flags.ArgumentSerializer()
                    options = {"allow_override": True, "allow_using_method_names": True}
                    values[name] = flags.Flag(parser, serializer, name, None, "", **options)
                for field, value in zip(_FIELDS, state, strict=True):
                    setattr(values[name], field, value)
            elif name in values:
                delattr(values, name)

    def reduce(self, value: Any) -> Any:
        if value is sys.modules["absl.flags"].FLAGS:
            return pkgutil.resolve_name, ("absl.flags:FLAGS",)
        return NotImplemented
