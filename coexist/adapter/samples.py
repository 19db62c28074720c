"""Takes a sample of an array, by which a later change to it can be noticed at a bounded cost."""

import math

from coexist.adapter.tensors import Array

# Each element of a sample costs about as much as copying this many adjacent bytes.
_BYTES_PER_ELEMENT = 64
_ELEMENTS_AT_EACH_END = 16


def sample(array: Array, limit: int = 16 << 10) -> bytes:
    """Return the array's bytes or, if it has more than `limit`, those of its ends and of evenly spaced elements.

    Example:
        >>> from coexist.adapter import sample
        >>> values = np.zeros(1_000_000)
        >>> before = sample(values)
        >>> values[500_000:] += 1
        >>> sample(values) == before
        False
    """
    if array.nbytes <= limit:
        return array.tobytes("A")
    step = array.size * _BYTES_PER_ELEMENT // limit + 1
    while math.gcd(step, array.size) != 1:  # Or it could fall on the same few columns in every row.
        step += 1
    flat = array.ravel("K") if array.flags.forc else array.flat
    parts = flat[:_ELEMENTS_AT_EACH_END], flat[::step], flat[-_ELEMENTS_AT_EACH_END:]
    return b"".join(part.tobytes() for part in parts)
