"""The adapters for those modules of the standard library that have settings."""

import copyreg
import sys
from collections.abc import Mapping
from typing import Any

from coexist.adapter import LibraryAdapter

_DECIMAL_FIELDS = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
_DIALECT_FIELDS = (
    *("delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting", "skipinitialspace"),
    "strict",
)


class Decimal(LibraryAdapter):
    """Sends the calling thread's context, less the flags that record what has happened in it."""

    def settings_key(self) -> object:
        return repr(sys.modules["decimal"].getcontext())

    def read_settings(self) -> dict[str, Any]:
        context = sys.modules["decimal"].getcontext()
        traps = {signal.__name__: bool(is_trapped) for signal, is_trapped in context.traps.items()}
        return {name: getattr(context, name) for name in _DECIMAL_FIELDS} | traps

    def apply_settings(self, changed: Mapping[str, Any]) -> None:
        decimal = sys.modules["decimal"]
        for name, value in changed.items():
            if name in _DECIMAL_FIELDS:
                setattr(decimal.getcontext(), name, value)
            else:
                decimal.getcontext().traps[getattr(decimal, name)] = value


class Csv(LibraryAdapter):
    """Sends the limit on a field's size, and the registered dialects."""

    def settings_key(self) -> object:
        csv = sys.modules["csv"]
        return csv.field_size_limit(), [*map(csv.get_dialect, csv.list_dialects())]

    def read_settings(self) -> dict[Any, Any]:
        csv = sys.modules["csv"]
        dialects = {name: csv.get_dialect(name) for name in csv.list_dialects()}
        found = {name: {field: getattr(each, field) for field in _DIALECT_FIELDS} for name, each in dialects.items()}
        return {("field size limit",): csv.field_size_limit(), **found}

    def apply_settings(self, changed: Mapping[Any, Any]) -> None:
        csv = sys.modules["csv"]
        for name, value in changed.items():
            if isinstance(name, tuple):
                csv.field_size_limit(value)
            elif value is not None:
                csv.register_dialect(name, **value)
            elif name in csv.list_dialects():
                csv.unregister_dialect(name)


class _Tables(LibraryAdapter):
    """Sends the entries of some of a module's dicts, except those whose functions are the standard library's own."""

    is_registry = True
    tables: tuple[str, ...] = ()

    def settings_key(self) -> object:
        return [getattr(sys.modules[self.name], table) for table in self.tables]

    def read_settings(self) -> dict[Any, Any]:
        return {
            (table, repr(key)): (key, function)
            for table in self.tables
            for key, function in list(getattr(sys.modules[self.name], table).items())
            if self._is_added(str(getattr(function, "__module__", "")).partition(".")[0])
        }

    def apply_settings(self, changed: Mapping[Any, Any]) -> None:
        for (table, key_text), entry in changed.items():
            entries = getattr(sys.modules[self.name], table)
            for key in [key for key in entries if repr(key) == key_text]:
                del entries[key]
            if entry is not None:
                self._add(table, *entry)

    def _is_added(self, package: str) -> bool:
        return package != self.name

    def _add(self, table: str, key: Any, function: Any) -> None:
        raise NotImplementedError


class Copyreg(_Tables):
    """Sends the reducers that `pickle` and `copy` use."""

    tables = ("dispatch_table",)

    def _is_added(self, package: str) -> bool:
        return package not in sys.stdlib_module_names and package != "numpy"

    def _add(self, table: str, key: Any, function: Any) -> None:
        copyreg.pickle(key, function)


class Sqlite3(_Tables):
    """Sends the adapters and converters of values."""

    tables = ("adapters", "converters")

    def _add(self, table: str, key: Any, function: Any) -> None:
        if table == "adapters":
            sys.modules["sqlite3"].register_adapter(key[0], function)
        else:
            sys.modules["sqlite3"].register_converter(key, function)
