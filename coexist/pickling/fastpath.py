"""The fast path for the commonest values: a number, a string, an array or a host tensor, or a tuple of them.

They need no pickler of their own. The payload's data is a plain tuple, which is pickled with the message that carries
it. This runs in every warm call, so it is written to make few function calls. `nested` builds on it.

    data = (value, None, form)       if there is no array
           (items, entries, form)    otherwise, with None in `items` in the place of each array

    entry = (index in items, layout, origin, index in the attachments or None)

The origin is a tensor's framework, "" for an array, or the type of a long `str` or `bytes`, which goes as an array.
"""

import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np

from coexist import registry
from coexist.adapter import Array
from coexist.ipc.connection import LARGE_PICKLE_BYTES, Attachment, Payload, make_payload
from coexist.ipc.pool import Pool
from coexist.pickling import arrays
from coexist.pickling.tensors import arrival_framework

#: The forms of a value: the only item, the tuple of the items, or the last item unpickled with the others as buffers.
SINGLE, TUPLE, NESTED = range(3)

# NumPy's codes for booleans, integers, floats and complex numbers.
_DTYPE_CODES = "?bhilqBHILQefdFD"
_NUMPY_SCALARS = frozenset(np.dtype(code).type for code in _DTYPE_CODES)
NUMBERS = _NUMPY_SCALARS | {type(None), bool, int, float, complex}
_TEXT = frozenset({str, bytes})
_SCALARS = NUMBERS | _TEXT
_SCALARS_AND_ARRAYS = _SCALARS | {np.ndarray}
# With more, one block for the whole pickle is cheaper than one for each part.
_MAX_PARTS_WITH_LONG_TEXT = 16

#: An array's index among the items, the array, and its origin.
Found = tuple[int, Array, Any]


def may_accept(parts: tuple[Any, ...]) -> bool:
    """Return whether these arguments are all scalars and arrays, so that `pack` is likely to take them."""
    return _SCALARS_AND_ARRAYS.issuperset(map(type, parts))


def has_plain_dtype(array: Array) -> bool:
    """Return whether the array holds booleans or numbers that every version of NumPy knows."""
    return array.dtype.isbuiltin == 1 and array.dtype.char in _DTYPE_CODES


def pack(value: Any, pool: Pool, with_tensors: bool) -> Payload | None:
    """Return the value's payload, or None if it needs a pickler.

    An error gives None too: the full pickler then meets it again, and says which part it came from.
    """
    if type(value) in NUMBERS:
        return make_payload(((value, None, SINGLE), []))
    form, parts = (TUPLE, value) if type(value) is tuple else (SINGLE, (value,))
    if not parts or NUMBERS.issuperset(map(type, parts)):
        return make_payload(((value, None, form), []))
    has_long_text = _has_long_text(parts)
    if has_long_text and len(parts) > _MAX_PARTS_WITH_LONG_TEXT:
        return None
    if not has_long_text and _SCALARS.issuperset(map(type, parts)):
        return make_payload(((value, None, form), []))
    try:
        # Check every part before copying any.
        found: dict[int, Found] = {}
        for index, part in enumerate(parts):
            if type(part) in _SCALARS and not (has_long_text and type(part) in _TEXT):
                continue
            array, origin = (part, "") if type(part) is np.ndarray else _host_array_of(part, with_tensors)
            if array is None or not has_plain_dtype(array):
                return None
            if id(part) in found:  # Only a pickler makes two references to one array arrive as one array.
                return None
            found[id(part)] = (index, array, origin)
        return with_arrays(list(parts), found.values(), form, pool)
    except (Exception, SystemExit):
        return None


def with_arrays(items: list[Any], found: Iterable[Found], form: int, pool: Pool) -> Payload:
    """Return the payload of these items, in which these arrays take their places."""
    entries: list[tuple[int, arrays.Layout, Any, int | None]] = []
    attachments: list[Attachment] = []
    for index, array, origin in found:
        layout, block = arrays.lay_out(array, pool)
        items[index] = None
        if block is None:
            entries.append((index, layout, origin, None))
        else:
            entries.append((index, layout, origin, len(attachments)))
            attachments.append(block)
    return make_payload(((items, entries, form), attachments))


def unpack(payload: Payload, frameworks: tuple[str, ...]) -> Any:
    """Return the value that `pack` packed. Tensors arrive as one of these frameworks' or, with none, as arrays."""
    (items, entries, form), attachments = payload
    if entries is None:
        return items
    for index, layout, origin, attachment_index in entries:
        block = None if attachment_index is None else attachments[attachment_index]
        array = arrays.rebuild(layout, block)
        if origin is bytes:
            items[index] = array.tobytes()
        elif origin is str:
            items[index] = str(array.data, "utf-8", "surrogatepass")
        elif origin and frameworks:
            items[index] = registry.adapter_for(arrival_framework(origin, frameworks)).from_numpy(array, False)
        else:
            items[index] = array
    if form == NESTED:
        return pickle.loads(items[-1], buffers=items)
    return tuple(items) if form == TUPLE else items[0]


def inline_bytes(payload: Payload) -> int:
    """Return about how many bytes of text and arrays the payload of a call's arguments adds to a message."""
    items, entries, _ = payload.data
    size = 0
    for item in items:
        if type(item) in _TEXT:
            size += len(item)
    for _, (_, _, _, content), _, _ in entries or ():
        if type(content) is bytes:
            size += len(content)
    return size


def _has_long_text(parts: tuple[Any, ...]) -> bool:
    """Return whether the strings and bytes are together too long for a message."""
    length = 0
    for part in parts:
        if type(part) in _TEXT:
            length += len(part)
    return length >= LARGE_PICKLE_BYTES


def _host_array_of(value: Any, with_tensors: bool) -> tuple[Array | None, Any]:
    """Return a host tensor or a text as an array, with its origin. The array is None for any other value."""
    if type(value) in _TEXT:
        data = value if type(value) is bytes else value.encode("utf-8", "surrogatepass")
        return np.frombuffer(data, np.uint8), type(value)
    owner = registry.owner_of(type(value)) if with_tensors else None
    if owner is None or not owner.is_tensor(value) or owner.on_gpu(value) or owner.needs_gradient(value):
        return None, ""
    return owner.to_numpy(value), owner.backend()
