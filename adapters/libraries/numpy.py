"""The adapter for NumPy's handling of floating-point errors, and its print options."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from coexist.adapter import LibraryAdapter

# Private names. From NumPy 2.1 these context variables hold all the settings, and are much quicker to read.
_errors: Any = getattr(sys.modules.get("numpy._core._multiarray_umath"), "_extobj_contextvar", None)
_printing: Any = getattr(sys.modules.get("numpy._core.printoptions"), "format_options", None)


class NumPy(LibraryAdapter):
    """Sends what `seterr`, `errstate`, `set_printoptions` and their like have set."""

    def settings_key(self) -> object:
        if _errors is None or _printing is None:
            return self.read_settings()
        return _errors.get(), _printing.get()

    def read_settings(self) -> dict[str, Any]:
        return {**np.get_printoptions(), **np.geterr(), "call": np.geterrcall(), "buffer size": np.getbufsize()}

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        def updated(present: Mapping[str, Any]) -> dict[str, Any]:
            return {name: changed.get(name, value) for name, value in present.items()}

        np.set_printoptions(**updated(np.get_printoptions()))  # Every call of it resets the formatter.
        np.seterr(**updated(np.geterr()))
        np.seterrcall(changed.get("call", np.geterrcall()))
        np.setbufsize(changed.get("buffer size", np.getbufsize()))
