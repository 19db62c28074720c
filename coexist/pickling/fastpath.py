"""A quick way for the commonest values: a number, text, array or tensor, or a tuple of them.

They need no pickler of their own. The parcel's data is plain, and is pickled with the message that carries it.
"""

from typing import Any

import numpy as np

from coexist import registry
from coexist.adapter import Array
from coexist.ipc.connection import Attachment, Payload
from coexist.ipc.pool import Pool
from coexist.pickling import arrays

_CODES = "?bhilqBHILQefdFD"
_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, *(np.dtype(code).type for code in _CODES)})


def may_be_flat(parts: tuple[Any, ...]) -> bool:
    return all(type(part) in _IMMUTABLE or type(part) is np.ndarray for part in parts)


def pack(value: Any, pool: Pool, with_tensors: bool) -> Payload | None:
    """None if the value is not flat, or cannot go: the full pickler then says which part it was."""
    is_tuple = type(value) is tuple
    parts = value if is_tuple else (value,)
    if _IMMUTABLE.issuperset(map(type, parts)):
        return Payload((value, None, is_tuple), [])
    try:
        found: dict[int, tuple[int, Array, str]] = {}
        for place, part in enumerate(parts):
            if type(part) not in _IMMUTABLE:
                array, origin = (part, "") if type(part) is np.ndarray else _from_tensor(part, with_tensors)
                if array is None or array.dtype.isbuiltin != 1 or array.dtype.char not in _CODES or id(part) in found:
                    return None
                found[id(part)] = place, array, origin
        rest, layouts, attachments = list(parts), [], list[Attachment]()
        for place, array, origin in found.values():
            layout, block = arrays.lay_out(array, pool)
            rest[place] = None
            layouts.append((place, layout, origin, None if block is None else len(attachments)))
            if block is not None:
                attachments.append(block)
    except (Exception, SystemExit):
        return None
    return Payload((rest, layouts, is_tuple), attachments)


def unpack(payload: Payload, frameworks: tuple[str, ...]) -> Any:
    """Tensors arrive as one of these frameworks' or, with none, as arrays."""
    (parts, layouts, is_tuple), attachments = payload
    if layouts is None:
        return parts
    for place, layout, origin, attached in layouts:
        parts[place] = array = arrays.rebuild(layout, None if attached is None else attachments[attached])
        if origin and frameworks:
            adapter = registry.adapter_for(origin if origin in frameworks else frameworks[0])
            parts[place] = adapter.from_numpy(array, False)
    return tuple(parts) if is_tuple else parts[0]


def _from_tensor(value: Any, is_wanted: bool) -> tuple[Array | None, str]:
    owner = registry.owner_of(type(value)) if is_wanted else None
    if owner is None or not owner.is_tensor(value) or owner.on_gpu(value):
        return None, ""
    return owner.to_numpy(value), owner.backend()
