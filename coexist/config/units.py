"""Parses sizes, budgets and durations as people write them, and formats sizes."""

import dataclasses
import numbers
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from coexist.errors import ConfigError

MiB = 1 << 20
#: Pools grow by the driver's granule, and TensorFlow loses a cap that is not a whole number of them.
GRANULE = 2 * MiB

# A bare letter is binary, as it is to Docker and Slurm.
_BYTES_PER_UNIT = {
    "b": 1,
    **dict.fromkeys(["k", "ki", "kib"], 1024),
    **dict.fromkeys(["m", "mi", "mib"], 1024**2),
    **dict.fromkeys(["g", "gi", "gib"], 1024**3),
    **dict.fromkeys(["t", "ti", "tib"], 1024**4),
    "kb": 1000,
    "mb": 1000**2,
    "gb": 1000**3,
    "tb": 1000**4,
}
_SECONDS_PER_UNIT = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hour", "hours"], 3600),
}
# A number, with a decimal point or a decimal comma, and then any unit.
_QUANTITY = re.compile(r"\s*([0-9]{1,20}(?:[.,][0-9]{1,20})?|\.[0-9]{1,20})\s*([a-z%]*)\s*", re.IGNORECASE)
# As in 1,500, where the comma could also separate thousands.
_AMBIGUOUS_NUMBER = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")


@dataclasses.dataclass(frozen=True)
class Size:
    """A budget that gives the allocator's cap in bytes."""

    amount: float

    def __str__(self) -> str:
        return format_size(int(self.amount))


@dataclasses.dataclass(frozen=True)
class Share:
    """A budget that is a fraction of the GPU less its reserve. The process's context comes out of it."""

    amount: float

    def __str__(self) -> str:
        return f"{self.amount * 100:g}%"


@dataclasses.dataclass(frozen=True)
class FractionOfTotal:
    """A budget that gives the allocator's cap as a fraction of the whole GPU."""

    amount: float

    def __str__(self) -> str:
        return f"{self.amount:g} of the GPU"


@dataclasses.dataclass(frozen=True)
class Auto:
    """A budget that is learned from earlier calls, with all that is known of those. Sizes are in bytes."""

    #: The part of it that is for one framework.
    amount: float = 1.0
    #: What the peaks are stored under. Empty where they must not be read again.
    key: str = ""
    #: By `Gpu.card`.
    peaks: Mapping[str, int] = dataclasses.field(default_factory=dict, hash=False)
    #: The peak to assume for a card that has none. Without one, the call is measured there.
    default_peak: int | None = None
    #: The cap under which this very call has run out of memory, if it has, and the cap that it should wait for now.
    outgrown: int = 0
    wanted: float = 0
    #: The largest cap that waiting could bring, if that is known.
    ceiling: int | None = None

    def __str__(self) -> str:
        return "auto"

    def peak_on(self, card: str) -> int | None:
        """Return the peak that decides the cap on this card, or None if the call is to be measured there."""
        return None if self.outgrown else self.peaks.get(card, self.default_peak)


Budget = Size | Share | FractionOfTotal | Auto


def is_auto(value: Any) -> bool:
    """Return whether a value of `memory` asks for a budget that is learned."""
    return isinstance(value, str) and value.strip().lower() == "auto"


def parse_budget(value: Any) -> Budget:
    """Parse a value of `memory`: a size such as "2GiB", or a share such as "50%" or 0.5."""
    if is_auto(value):
        raise ConfigError("'auto' is for a task, a `Pool` or `coexist run`, as a whole. Give a size such as '2GiB'.")
    if isinstance(value, str) and value.strip().endswith("%"):
        percent, _ = _split_quantity(value, "a share such as '50%'")
        if not 0 < percent <= 100:
            raise ConfigError(f"{value!r} is not a valid share of a GPU. Give one above 0% and up to 100%.")
        return Share(float(percent / 100))
    if _is_number(value) and not isinstance(value, numbers.Integral):
        if not 0 < value <= 1:
            raise ConfigError(
                f"{value!r} is not a valid share, which is between 0 and 1. For a size, add its unit, as in '2GiB'."
            )
        return Share(float(value))
    size = parse_size(value)
    if size < MiB:
        raise ConfigError(f"{value!r} is under 1 MiB. Write a size such as '2GiB', or a share such as '50%'.")
    return Size(size)


def parse_fraction(value: Any) -> FractionOfTotal:
    """Parse a value of `per_process_gpu_memory_fraction`."""
    if not _is_number(value) or not 0 < value <= 1:
        raise ConfigError(f"{value!r} is not a number above 0 and up to 1, such as 0.4.")
    return FractionOfTotal(float(value))


def parse_size(value: Any) -> int:
    """Parse a size into bytes. A small bare number is refused, since it was surely meant in some unit."""
    if isinstance(value, numbers.Integral) and _is_number(value):
        amount = Fraction(int(value))
        unit = ""
    else:
        amount, unit = _split_quantity(value, "a size such as '2GiB'")
    if not unit and amount != 0 and amount < MiB:
        raise ConfigError(f"{value!r} has no unit. Write a size such as '2GiB' or '512MiB'.")
    if unit and unit not in _BYTES_PER_UNIT:
        raise ConfigError(f"{value!r} has an unknown unit. Use MiB or GiB, or the decimal MB or GB.")
    return int(amount * _BYTES_PER_UNIT[unit or "b"])


def parse_duration(value: Any) -> float:
    """Parse a duration, such as "90s", "10m" or a bare number, into seconds."""
    if _is_number(value) and value >= 0:
        return float(value)
    amount, unit = _split_quantity(value, "a time such as '90s' or '10m'")
    if unit and unit not in _SECONDS_PER_UNIT:
        raise ConfigError(f"{value!r} has an unknown unit. Use s, m or h.")
    return float(amount * _SECONDS_PER_UNIT[unit or "s"])


def format_size(size: int) -> str:
    """Format bytes as whole MiB. With one unit everywhere, a reader can add the figures up."""
    return f"{round(size / MiB):,} MiB"


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _split_quantity(value: Any, expected: str) -> tuple[Fraction, str]:
    """Split a string into its number and its unit in lower case. `expected` completes the error "x is not ..."."""
    match = _QUANTITY.fullmatch(value) if isinstance(value, str) else None
    if match is None:
        raise ConfigError(f"{value!r} is not {expected}.")
    digits, unit = match.groups()
    if _AMBIGUOUS_NUMBER.fullmatch(digits):
        as_thousands = f"{digits.replace(',', '')} {unit}"
        as_decimal = f"{digits.replace(',', '.')} {unit}"
        raise ConfigError(f"{value!r} is ambiguous. Write {as_thousands!r} or {as_decimal!r}.")
    return Fraction(digits.replace(",", ".")), unit.lower()
