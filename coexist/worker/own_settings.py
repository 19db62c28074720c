"""Keeps to one generator the settings that it holds across a `yield`, as in `with torch.no_grad()`.

Other clients' calls and streams run between its steps. They would get those settings, and two such blocks that ended
out of order would leave the worker with them for good.
"""

import contextvars
import sys
from collections.abc import Callable
from typing import Any

from coexist import registry
from coexist.state import packed
from coexist.state.thread_settings import ThreadSettings

_UNSET = object()


class OwnSettings:
    """Keeps a generator's changes to context variables and to frameworks' settings from the worker's other calls.

    Those that it has not changed follow the worker's.
    """

    def __init__(self) -> None:
        self._context = contextvars.copy_context()
        self._outer = self._context.copy()
        self._changed: ThreadSettings = {}

    def run(self, step: Callable[[], Any]) -> Any:
        """Take one of its steps."""
        self._follow_context()
        outside = _read()
        for adapter, values in self._changed.items():
            adapter.apply_settings(dict(values))
        try:
            return self._context.run(step)
        finally:
            if outside:
                self._put_back(outside)

    def _follow_context(self) -> None:
        earlier, self._outer = self._outer, contextvars.copy_context()
        for variable, value in self._outer.items():
            before = earlier.get(variable, _UNSET)
            if value is not before and self._context.get(variable, _UNSET) is before:
                self._context.run(variable.set, value)

    def _put_back(self, outside: ThreadSettings) -> None:
        self._changed = {}
        for adapter, before in outside.items():
            now = adapter.read_settings()
            if names := [name for name in before if name in now and not packed.is_same(now[name], before[name])]:
                self._changed[adapter] = {name: now[name] for name in names}
                adapter.apply_settings({name: before[name] for name in names})


def _read() -> ThreadSettings:
    adapters = [each for each in registry.adapters().values() if each.modules[0] in sys.modules and each.imported()]
    return {adapter: dict(adapter.read_settings()) for adapter in adapters}
