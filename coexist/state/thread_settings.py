"""Takes a thread's own settings, such as PyTorch's gradient mode, to another thread of the same process."""

from collections.abc import Callable
from typing import Any, TypeVar

from coexist import registry
from coexist.adapter import Adapter, LibraryAdapter
from coexist.base import log, waits
from coexist.state import packed

T = TypeVar("T")

ThreadSettings = dict[Adapter | LibraryAdapter, dict[Any, Any]]


def read() -> ThreadSettings:
    """Return the settings that a new thread would not have. The process-wide ones are left out, as they may change."""
    adapters: list[Adapter | LibraryAdapter] = [*registry.imported_frameworks()]
    adapters += [each for each in registry.imported_libraries() if not each.is_registry]

    def read_all() -> ThreadSettings:
        return {adapter: _read(adapter) for adapter in adapters}

    defaults = waits.run_in_thread(read_all, "coexist-settings").result()
    own = {
        adapter: {key: value for key, value in values.items() if not packed.is_same(value, defaults[adapter].get(key))}
        for adapter, values in read_all().items()
    }
    return {adapter: values for adapter, values in own.items() if values}


def run_with(settings: ThreadSettings, function: Callable[[], T]) -> T:
    """Call the function with these settings in force on this thread."""
    before = {adapter: _read(adapter) for adapter in settings}
    try:
        for adapter, values in settings.items():
            adapter.apply_settings(dict(values))
        return function()
    finally:
        for adapter, values in settings.items():
            adapter.apply_settings({key: value for key, value in before[adapter].items() if key in values})


def _read(adapter: Adapter | LibraryAdapter) -> dict[Any, Any]:
    with log.ignoring(f"reading the settings of {adapter.name}", Exception):
        return dict(adapter.read_settings())
    return {}
