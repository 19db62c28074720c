"""Describes, in the caller, the values that a worker keeps or replaces whole."""

import contextvars
import enum
import functools
import logging
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from coexist import registry
from coexist.analysis import detection, graph, references
from coexist.analysis.assignments import Evidence
from coexist.base import isolation
from coexist.errors import TransferError
from coexist.ipc.connection import Payload
from coexist.ipc.pool import Pool
from coexist.pickling import originals, payloads
from coexist.pickling.code import CodePickler
from coexist.pickling.values import CallOnLoad, Destination
from coexist.state.modules import digests, patches, records, twins
from coexist.state.modules.digests import Digest
from coexist.state.modules.entries import Entry
from coexist.state.modules.patches import Patches
from coexist.state.modules.records import Leaf
from coexist.state.modules.watch import Watch

# A larger value is sent only to a worker that asks for it, and is read again only if code outside the call uses it.
_MAX_SMALL_BYTES = 1 << 15
_VALUE_PACKAGES = ("builtins", "datetime", "decimal", "fractions", "numpy", "pathlib", "re", "typing", "uuid")


class RecordingPickler(CodePickler):
    """Adds to `met` the user's functions, classes and modules that it pickles."""

    def __init__(self, met: dict[int, Any], patched: Patches, *args: Any) -> None:
        super().__init__(*args)
        self._met = met
        self._patched = patched

    def reducer_override(self, value: Any) -> Any:
        """Return the value's reduction, or `NotImplemented` for the usual one. `pickle` calls this."""
        cls = type(value)
        if cls is CallOnLoad or (cls is FunctionType and value.__globals__.get("__package__") == "coexist.pickling"):
            pass  # Most of what any pickle has.
        elif (code := references.users_code_in(value)) is not None:
            self._met[id(code)] = code
        elif issubclass(cls, type | BuiltinFunctionType) and (place := patches.displaced_by(self._patched, value)):
            return twins.displaced, place  # As after `original = print`.
        return super().reducer_override(value)


class LeafReader:
    """Reads the leaves for one call, and adds to `watch` what may change in place."""

    def __init__(self, destination: Destination, patched: Patches, watch: Watch) -> None:
        self._destination = destination
        self._patched = patched
        self._watch = watch
        self._has_guests = detection.any_other_imported(destination.frameworks)
        # By the value's `id`, which stays its own while it is held here. A guest's value has no digest.
        self._samples: dict[int, tuple[Any, Digest | None]] = {}
        self._watched: set[tuple[int, bool]] = set()

    def code_in(self, value: Any) -> list[Any]:
        """Return the user's functions, classes and modules in the value."""
        sample = self._sample_of(value)
        return sample.code if sample else []

    def describe(self, entry: Entry, evidence: Evidence, group: str) -> Leaf:
        """Return the leaf for the entry's value. `group` is the name of the module that holds it."""
        value = entry.value
        leaf = Leaf(entry.key, records.type_name(value), None, False, True, evidence, None)
        if (sample := self._sample_of(value)) is None:
            return leaf
        is_small = sample.size <= _MAX_SMALL_BYTES and not sample.has_tensors
        is_exact = not is_small and (evidence.is_used or evidence.is_changed)
        digest = self._digest(value, is_exact=True) if is_exact else sample

        is_left_to_worker = sample.is_opaque and not evidence.is_changed
        if any(map(self._is_by_value, sample.code)) or not (is_left_to_worker or _is_immutable(value)):
            if evidence.is_changed or is_small:
                self._watch_digest(value, is_exact, digest)
            elif is_exact:
                self._watch_digest(value, False, sample)
            elif type(value) in (dict, list, set):
                self._watch.size(value)
        is_found_by_name = issubclass(type(value), graph.CODE) and _is_immutable(value) and not sample.code
        return leaf._replace(
            digest=digest.value,
            is_exact=is_exact,
            is_opaque=digest.is_opaque,
            is_generator=digests.is_generator(value),
            payload=self._pack(value) if is_small and not (digest.is_opaque or is_found_by_name) else None,
            group=group if is_framework_object(value) else "",
        )

    def _sample_of(self, value: Any) -> Digest | None:
        if id(value) not in self._samples:
            is_guests = self._has_guests and detection.loaded_by(value, self._destination.frameworks)
            self._samples[id(value)] = (value, None if is_guests else self._digest(value, is_exact=False))
        return self._samples[id(value)][1]

    def _is_by_value(self, code: Any) -> bool:
        module = code.__globals__.get("__name__") if type(code) is FunctionType else getattr(code, "__module__", None)
        return self._destination.needs_by_value(module)

    def _digest(self, value: Any, *, is_exact: bool) -> Digest:
        return Digest(value, is_exact, self._destination.needs_by_value)

    def _watch_digest(self, value: Any, is_exact: bool, digest: Digest) -> None:
        if (id(value), is_exact) not in self._watched:
            self._watched.add((id(value), is_exact))
            check = functools.partial(_checksum, value, is_exact, self._destination.needs_by_value)
            self._watch.result(check, digest.value)

    def _pack(self, value: Any) -> Payload | None:
        if digests.is_dispatcher(value) and references.import_path(value):
            value = CallOnLoad(twins.with_registrations, value, dict(value.registry))
        pickler = functools.partial(RecordingPickler, {}, self._patched)
        pool = Pool()
        sent = originals.collected()

        def pack() -> Payload:
            with isolation.collecting(None), originals.collecting(sent):  # The worker may never need it.
                return payloads.pack(value, pool, self._destination, {}, pickler_class=pickler)

        try:
            # It outlasts the call, so it must not use that call's channels and references.
            return Payload(*payloads.detached(contextvars.Context().run(pack)))
        except TransferError:  # A worker that needs it asks for it, and so learns the reason.
            return None
        finally:
            pool.abandon()


def is_framework_object(value: Any) -> bool:
    """Return whether this is a model, an optimizer or another object of a framework that may hold tensors."""
    owner = None if references.is_module(value) else registry.owner_of(type(value))
    return (
        owner is not None
        and not owner.is_tensor(value)
        and bool(records.attributes(value))
        and (owner.is_model(value) or not callable(value))
    )


def _checksum(value: Any, is_exact: bool, is_by_value: Callable[[object], bool]) -> int:
    return Digest(value, is_exact, is_by_value).value


def _is_immutable(value: Any) -> bool:
    """Return whether the value is a library's code, or is hashed by its contents, as a path or a tuple is."""
    cls: Any = type(value)
    if issubclass(cls, graph.CODE) or cls is object:
        return not (digests.is_dispatcher(value) or cls in (BuiltinFunctionType, MethodType)) or references.is_module(
            getattr(value, "__self__", None)
        )
    if cls is tuple or cls is frozenset:
        return len(value) > 1000 or all(map(_is_immutable, value))
    if cls in references.WRAPPERS or (callable(value) and "__wrapped__" in records.attributes(value)):
        return True
    if issubclass(cls, enum.Enum | logging.Logger):
        return True
    if owner := registry.owner_of(cls):  # As with a dtype or a device.
        return not owner.is_tensor(value) and owner.plain(value) is not NotImplemented
    is_standard = str(cls.__module__).partition(".")[0] in _VALUE_PACKAGES
    return is_standard and cls.__hash__ not in (None, object.__hash__)
