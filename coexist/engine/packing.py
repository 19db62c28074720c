"""Packs a call's function and arguments, with the script's settings, for one worker."""

import contextvars
import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from coexist.analysis import references
from coexist.channels import transfers
from coexist.channels.channel import Channel
from coexist.config.options import RAY
from coexist.engine import local
from coexist.engine.backlog import Backlog
from coexist.engine.calls import PackedCall
from coexist.engine.ray import node_settings
from coexist.engine.spec import WorkerSpec
from coexist.ipc.arenas import Block
from coexist.ipc.connection import Constant, Payload
from coexist.ipc.pool import Pool
from coexist.pickling import exports, fastpath, nested, originals
from coexist.pickling.call_cache import CachedCall, CachedPickle, CallCache
from coexist.pickling.code import Reducers
from coexist.pickling.values import Destination
from coexist.state import settings
from coexist.state.libraries import LibrarySettings
from coexist.state.modules.sender import ModuleSender, Snapshot
from coexist.state.settings import Seeds, Settings

# With this many bytes in a call, the class that it replaces may hold as many.
_WORTH_A_COLLECTION = 1 << 20
# How many classes of its earlier arguments a cached function keeps, when it is given another.
_MAX_KEPT_CLASSES = 8


class CallArgs(NamedTuple):
    """A function and its arguments, not yet packed."""

    function: Callable[..., Any]
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = {}
    #: Where coexist's own function wraps the user's: the index of the first argument that the user wrote.
    first_user_arg: int = 0


class CallPacker:
    """The packing side of a client. Any thread may use it."""

    def __init__(self, reducers: Reducers, backlog: Backlog | None = None, seeds: Seeds | None = None) -> None:
        """With a `backlog`, it packs into that one's pool. With no `seeds`, its first call draws them."""
        self._reducers = reducers
        self._owns_pool = backlog is None
        self.backlog = backlog or Backlog(Pool())
        self._pool = self.backlog.pool
        self._cache = CallCache()
        #: Those of the worker's calls and created objects.
        self.scopes: weakref.WeakSet[exports.Scope] = weakref.WeakSet()
        #: Those of every framework, as of the first call. Each new process starts from them.
        self.first_settings: Settings = {}
        self._seeds = seeds
        self._libraries = LibrarySettings()
        self._modules = ModuleSender()
        # Both are set by the first call, and again once the frameworks are known. Only later calls can be cached.
        self._frameworks: tuple[str, ...] = ()
        self._settings_cache: settings.SettingsCache | None = None

    def pack(
        self, spec: WorkerSpec, call: CallArgs, label: str, subject: Any, destination: Destination
    ) -> tuple[PackedCall, dict[bytes, Channel]]:
        """Pack the call, and return it with the channels in it. `subject` is what the user knows as `label`."""
        self._cache.clear()
        self._modules.set_elsewhere(bool(spec.request.env or spec.request.python) or spec.engine == RAY)
        proxies: list[Any] = []
        reducers = {cls: functools.partial(_record, proxies, reducer) for cls, reducer in self._reducers.items()}
        value = (call.function, call.args, call.kwargs)
        with transfers.collecting() as channels, exports.collecting(self.scopes) as exported:
            labels = _labels(call, label, subject)
            payload, snapshot = self._modules.pack(value, self._pool, destination, labels, reducers)
        if sum(each.size for each in payload.attachments if isinstance(each, Block)) >= _WORTH_A_COLLECTION:
            originals.free_replaced_classes()
        proxies.append(snapshot)  # The worker may ask for its large values.
        packed = PackedCall(
            label,
            [payload],
            self._read_settings(spec, subject),
            spec.frameworks,
            contextvars.copy_context(),
            proxies=proxies,
        )
        return packed._replace(scope=exported.scope), channels

    def pack_cached(self, key: Hashable, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> PackedCall | None:
        """Pack only the arguments of a function that is cached under `key`. None if that is not possible."""
        if kwargs:
            key = (key, *kwargs)
            args = (*args, *kwargs.values())
        cached = self._cache.calls.get(key)
        settings_cache = self._settings_cache
        if cached is None or settings_cache is None or not cached.is_current():
            return None
        payload = fastpath.pack(args, self._pool, False) or self._pack_nested(args, cached)
        if payload is None:
            return None
        payload.attachments.append(cached.constant)
        has_objects = cached.classes is not None
        now = settings_cache.read(None if has_objects else cached.code)
        context = contextvars.copy_context()
        kept = [cached.module_state]
        return PackedCall(cached.label, [payload], now, self._frameworks, context, True, kept, has_objects)

    def pack_like(self, last: PackedCall, key: Hashable, args: tuple[Any, ...]) -> PackedCall | None:
        """Like `pack_cached`, just after it has packed `last`, and so with no check of the function or the settings."""
        cached = self._cache.calls.get(key)
        payload = cached and (fastpath.pack(args, self._pool, False) or self._pack_nested(args, cached))
        if cached is None or payload is None or last.has_objects is (cached.classes is None):
            return None
        payload.attachments.append(cached.constant)
        kept = [cached.module_state]
        return PackedCall(
            last.label,
            [payload],
            last.settings,
            last.frameworks,
            last.context,
            True,
            kept,
            last.has_objects,
            site=last.site,
        )

    def cache_and_pack(self, key: Hashable, code: Any, call: CallArgs, label: str) -> PackedCall | None:
        """Cache the function under `key`, and pack the call by that. None if it or its arguments do not allow it.

        `code` is the function or class of the user's that the call runs.
        """
        function, args, kwargs, first_user_arg = call
        user_args = tuple(args[first_user_arg:])
        values = (*user_args, *kwargs.values())
        full_key = (key, *kwargs) if kwargs else key
        destination = Destination(self._frameworks)
        if self._settings_cache is None:
            return None
        classes = parts = None
        if not fastpath.may_accept(values):
            if (parts := nested.split(values, destination)) is None:
                return None
            if parts.has_objects:
                classes = frozenset([*parts.classes, *_classes_to_keep(self._cache.calls.get(full_key))])

        def pack_function(containers: list[Any]) -> tuple[Constant, Snapshot]:
            bound = functools.partial(function, *args[:first_user_arg]) if first_user_arg else function
            cached = CachedPickle(bound, tuple(kwargs), self._frameworks, list(classes or ()), containers)
            takes_objects = classes is not None
            return self._modules.pack_function(
                cached, self._pool, destination, self._reducers, takes_objects=takes_objects
            )

        if not self._cache.add(full_key, code, label, self._frameworks, classes, parts, pack_function):
            return None
        self._libraries.note_cached(code)
        return self.pack_cached(key, user_args, kwargs)

    def repeat(self, label: str, payload: Payload, code: Any) -> PackedCall | None:
        """Pack again a cached call of coexist's own that holds no block, with the settings that `code` may use now."""
        if (settings_cache := self._settings_cache) is None:
            return None
        now = settings_cache.read(code)
        return PackedCall(label, [payload], now, self._frameworks, contextvars.copy_context(), True)

    def take_seeds(self) -> Seeds:
        """Return the seeds for a new process. The next one gets others."""
        assert self._seeds is not None
        seeds = self._seeds
        self._seeds = settings.next_seeds(seeds)
        return seeds

    def is_cached(self, key: Hashable, kwargs: Mapping[str, Any]) -> bool:
        """Return whether a function has been cached under `key`, for calls with these keywords."""
        return ((key, *kwargs) if kwargs else key) in self._cache.calls

    def is_still_cached(self, call: PackedCall) -> bool:
        """Return whether the call was packed by a cached function, which is still in the cache."""
        constants = [cached.constant for cached in self._cache.calls.values()]
        return call.is_cached and call.payloads[0].attachments[-1] in constants

    def clear_cache(self) -> None:
        """Forget the cached functions. This is safe in a finaliser."""
        self._cache.clear()

    def pack_next_in_full(self) -> None:
        """Cache nothing more until a call has been packed in full, as is due once the frameworks are known."""
        self._settings_cache = None
        self._cache.clear()

    def forget_code(self) -> None:
        """Drop all that is kept about earlier calls' functions and classes, so that those may die."""
        self._cache.clear()
        self._modules.forget_snapshots()

    def close(self) -> None:
        """Give up the shared memory that is kept for reuse, and the objects that were sent by reference."""
        exports.close_all(self.scopes)
        self._modules.close()
        if self._owns_pool:
            self._pool.abandon()

    def _pack_nested(self, args: tuple[Any, ...], cached: CachedCall) -> Payload | None:
        parts = nested.split(args, Destination(self._frameworks))
        if parts is None or parts.holds_any(cached.container_ids):
            return None
        if parts.has_objects and (cached.classes is None or not cached.classes >= {*parts.classes}):
            return None
        return parts.pack(self._pool)

    def _read_settings(self, spec: WorkerSpec, subject: Any) -> Settings:
        if not self.first_settings:
            self.first_settings = read_settings(spec, None)
            self._seeds = self._seeds or settings.draw_seeds()
        now = read_settings(spec, spec.frameworks or None)
        if self._settings_cache is None or (spec.frameworks and not self._frameworks):
            self._frameworks = spec.frameworks
            read = functools.partial(read_settings, spec, spec.frameworks or None)
            self._settings_cache = settings.SettingsCache(read, spec.frameworks, self._libraries)
        return now | self._libraries.read(subject, spec.frameworks, spec.options, is_remote=spec.engine == RAY)


def read_settings(spec: WorkerSpec, frameworks: tuple[str, ...] | None) -> Settings:
    """Read the script's settings for this worker: Python's, and those of these frameworks or, with None, of all."""
    if spec.engine == RAY:
        return node_settings.read_portable(spec.options.env or {}, frameworks)
    return local.read_settings(spec, frameworks)


def _classes_to_keep(earlier: CachedCall | None) -> list[type]:
    """Return the classes that a function has been cached for, without any that have been defined again since."""
    classes = earlier.classes if earlier and earlier.classes else ()
    return [cls for cls in classes if references.import_path(cls)][:_MAX_KEPT_CLASSES]


def _labels(call: CallArgs, label: str, subject: Any) -> dict[str, Any]:
    """Name the parts of a call as the user knows them, for the error if one cannot be sent."""
    labels = {label: subject}
    labels |= {f"{label}'s args[{index}]": value for index, value in enumerate(call.args[call.first_user_arg :])}
    labels |= {f"{label}'s argument {name}": value for name, value in call.kwargs.items()}
    return labels


def _record(seen: list[Any], reducer: Callable[[Any], Any], value: Any) -> Any:
    seen.append(value)
    return reducer(value)
