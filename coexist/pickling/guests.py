"""Keeps a pickle from importing a guest framework in the worker that unpickles it.

A script that uses two frameworks has both among its globals, class attributes and annotations. A value that would
import the other framework is pickled separately, and unpickled only if the worker reads it. An annotation that names
the other framework is sent as text.
"""

import dataclasses
import typing
from collections.abc import Callable
from typing import Any

import numpy as np

from coexist.analysis import detection
from coexist.base.log import logger
from coexist.errors import TransferError
from coexist.ipc.arenas import Block
from coexist.ipc.connection import Payload
from coexist.pickling import generics, hints
from coexist.pickling.bindings import CHANNEL_VERSION, BindingVersion, LazyValue
from coexist.pickling.values import Attachments, CallOnLoad, Destination

#: Packs one part of a value as a payload of its own, given a label for errors and the version of its bindings.
PackSeparately = Callable[[Any, str, BindingVersion], Payload]


class LazyReduce(CallOnLoad):
    """Unpickles as a `LazyValue`."""


class GuestFilter:
    """Replaces the parts of one pickle that would import a guest."""

    def __init__(
        self,
        destination: Destination,
        attachments: Attachments,
        version: BindingVersion,
        pack_separately: PackSeparately,
    ) -> None:
        #: Whether there is anything to filter: this process has imported a framework that the receiving worker lacks.
        self.is_active = not destination.is_caller and detection.any_other_imported(destination.frameworks)
        self._frameworks = destination.frameworks
        self._attachments = attachments
        self._version = version
        self._pack_separately = pack_separately

    # Values

    def is_imported_by(self, value: Any) -> bool:
        """Return whether unpickling the value would import a guest."""
        return self.is_active and bool(detection.loaded_by(value, self._frameworks))

    def lazy(self, value: Any, label: str) -> LazyReduce:
        """Pickle the value separately. If that fails, the error is raised only when the receiver reads it."""
        logger.debug("Sending %s lazily, since unpickling it would import a guest framework.", label)
        version = self._version
        if version != CHANNEL_VERSION:
            version = version._replace(is_lazy=True)
        try:
            data, attachments = self._pack_separately(value, label, version)
        except TransferError as error:
            return LazyReduce(LazyValue, b"", [], str(error))
        return LazyReduce(LazyValue, data, [self._attachments.attach(attachment) for attachment in attachments])

    def reduce_lazy_value(self, lazy: LazyValue) -> Any:
        """Reduce a lazy value that this process received and never read."""
        data, attachments = lazy.payload
        forwarded: list[Any] = []
        for attachment in attachments:
            if isinstance(attachment, Block) and not attachment.arena.shared:
                # A borrowed block cannot be passed on, but a copy of its bytes can.
                forwarded.append(np.asarray(attachment))
            else:
                forwarded.append(self._attachments.attach(attachment))
        return LazyValue, (data, forwarded, lazy.error_message)

    # Annotations

    def is_named_in(self, annotation: Any) -> bool:
        """Return whether the annotation names a guest's type, at any depth."""
        parts = [annotation]
        for part in parts:  # The list grows as arguments are found.
            parts += part if isinstance(part, list) else typing.get_args(part)
            if self.is_imported_by(typing.get_origin(part) or part):
                return True
        return False

    def annotations_of(self, function_or_class: Any) -> dict[str, Any]:
        """Return its annotations, with text in place of those that name a guest."""
        annotations = hints.read(function_or_class)
        if not self.is_active:
            return annotations
        return {name: self._filter_annotation(annotation) for name, annotation in annotations.items()}

    def filter_type(self, type_: Any) -> Any:
        """Return an alias's value or a parameter's bound or default. If it names a guest, return an error instead."""
        if not self.is_named_in(type_):
            return type_
        advice = "Name that one too in `framework=`, or use the type itself."
        error = TransferError(f"{type_!r} belongs to another framework than the worker's. {advice}")
        return generics.Unavailable(error)

    def reduce_field(self, field: Any) -> Any:
        """Reduce a dataclass's field, without a default or a type that would import a guest."""
        slots = {name: getattr(field, name) for name in type(field).__slots__}
        for name in ("default", "default_factory"):
            if self.is_imported_by(slots[name]):
                slots[name] = dataclasses.MISSING  # `__init__` has its own reference to it.
        slots["type"] = self._filter_annotation(field.type)
        return object.__new__, (type(field),), (None, slots)

    def _filter_annotation(self, annotation: Any) -> Any:
        if not self.is_named_in(annotation):
            return annotation
        return annotation.__qualname__ if isinstance(annotation, type) else repr(annotation)
