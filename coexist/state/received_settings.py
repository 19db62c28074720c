"""Applies, in a worker, the settings that `found_settings` has read."""

import contextlib
from collections.abc import Iterable, Mapping
from contextvars import ContextVar, Token
from typing import Any

from coexist.adapter import LibraryAdapter
from coexist.analysis import graph
from coexist.base import log
from coexist.state import packed
from coexist.state.found_settings import LOST, Accessors, Item, Path


class ReceivedSettings(LibraryAdapter):
    """Applies the settings of one module."""

    def __init__(self, module: str) -> None:
        super().__init__(module)
        self._paths: set[Path] = set()
        self._tokens: dict[ContextVar[Any], Token[Any]] = {}

    def follow(self, keys: Iterable[Any]) -> None:
        """Include these settings in `read_settings`."""
        self._paths.update(key for key in keys if type(key) is Path)

    def read_settings(self) -> dict[Any, Any]:
        return {path: path.read(self.name) for path in self._paths}

    def apply_settings(self, changed: Mapping[Any, Any]) -> None:
        # Setters come first, since they may do nothing once the variables have their new values.
        pairs = {path: value for path, value in changed.items() if type(path[-1]) is Accessors}
        for path, value in pairs.items():
            if not _is_lost(value):
                self._call_setter(path, value)
        with contextlib.ExitStack() as writes:  # One that fails does not keep the others from running.
            for path in reversed([path for path in changed if path not in pairs]):
                writes.callback(self._write, path, changed[path])
        for path, value in pairs.items():
            if packed.is_plain(value) and not _is_lost(value) and value != path.read(self.name):
                raise ValueError(f"{path} did not take the value {value!r}")

    def _call_setter(self, path: Path, value: Any) -> None:
        """Try each way in which a setter may take what its getter returns, until the getter agrees."""
        setter = Path((*path[:-1], path[-1].setter)).read(self.name)
        ways: list[tuple[Any, Any]] = [((value,), {})]
        if isinstance(value, dict):
            ways.insert(0, ((), value))
        elif isinstance(value, tuple):
            ways.append((value, {}))
        for args, kwargs in ways:
            if not _is_like(value, path.read(self.name)):
                with log.ignoring(f"calling {path}", Exception):
                    setter(*path[-1].key, *args, **kwargs)

    def _write(self, path: Path, value: Any) -> None:
        parent, step = Path(path[:-1]), path[-1]
        present = path.read(self.name)
        if _is_like(value, present):
            return
        if type(step) is Item and (parent.read(self.name) is None or parent.read(self.name) is LOST):
            self._write(parent, {})
        holder = parent.read(self.name)
        if step is None and _is_lost(value):
            with contextlib.suppress(KeyError, ValueError):  # The worker has set it itself.
                holder.reset(self._tokens.pop(holder))
        elif step is None:
            self._tokens.setdefault(holder, holder.set(value))
        elif _is_lost(value):
            with contextlib.suppress(AttributeError):  # A class holds its default.
                holder.pop(step.key) if type(step) is Item else delattr(holder, step)
        elif isinstance(present, list | set | dict) and isinstance(present, type(value)):
            present.clear()  # Other modules may have imported this very object.
            present.extend(value) if isinstance(present, list) else present.update(value)
        elif type(step) is Item:
            holder[step.key] = value
        else:
            try:
                setattr(holder, step, value)
            except (AttributeError, TypeError):  # Only its own setter may change it.
                object.__setattr__(holder, step, value)


def _is_lost(value: Any) -> bool:
    return type(value) is str and value == LOST


def _is_like(first: Any, second: Any) -> bool:
    """Return whether one is a copy of the other, as when the script has left the library's default object in place."""
    if packed.is_same(first, second):
        return True
    if type(first) is not type(second) or isinstance(first, (*graph.CODE, Iterable)):
        return False
    return type(first) is object or (hasattr(first, "__dict__") and packed.is_same(vars(first), vars(second)))
