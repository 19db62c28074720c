"""Sizes, budgets and durations, as people write them."""

import dataclasses
import numbers
import re
from fractions import Fraction
from typing import Any

from coexist.errors import ConfigError

MiB = 1 << 20
#: Pools grow by the driver's granule, and TensorFlow loses a cap that is not a whole number of them.
GRANULE = 2 * MiB

# A bare letter is binary, as it is to Docker and Slurm.
_UNITS = {"b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {
    unit: seconds
    for seconds, units in ((1, "s sec secs second seconds"), (60, "m min mins minute minutes"), (3600, "h hour hours"))
    for unit in units.split()
}
_QUANTITY = re.compile(r"\s*([0-9]{1,20}(?:[.,][0-9]{1,20})?|\.[0-9]{1,20})\s*([a-z%]*)\s*", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Size:
    """The allocator's cap, in bytes."""

    amount: float

    def __str__(self) -> str:
        return format_size(int(self.amount))


@dataclasses.dataclass(frozen=True)
class Share:
    """A slice of the card less its reserve, context included."""

    amount: float

    def __str__(self) -> str:
        return f"{self.amount * 100:g}%"


@dataclasses.dataclass(frozen=True)
class FractionOfTotal:
    """The allocator's cap, as a fraction of the whole card."""

    amount: float

    def __str__(self) -> str:
        return f"{self.amount:g} of the card"


Budget = Size | Share | FractionOfTotal


def parse_budget(value: Any) -> Budget:
    if isinstance(value, str) and value.strip().endswith("%"):
        percent, _ = _quantity(value, "a share such as '50%'")
        if not 0 < percent <= 100:
            raise ConfigError(f"{value!r} is no share of a card. Give one above 0% and up to 100%.")
        return Share(float(percent / 100))
    if _is_number(value) and not isinstance(value, numbers.Integral):
        if not 0 < value <= 1:
            raise ConfigError(f"{value!r} is no share between 0 and 1. For a size, add its unit, as in '2GiB'.")
        return Share(float(value))
    size = parse_size(value)
    if size < MiB:
        raise ConfigError(f"{value!r} is under 1 MiB. Write a size such as '2GiB', or a share such as '50%'.")
    return Size(size)


def parse_fraction(value: Any) -> FractionOfTotal:
    if not _is_number(value) or not 0 < value <= 1:
        raise ConfigError(f"{value!r} is not a number above 0 and up to 1, such as 0.4.")
    return FractionOfTotal(float(value))


def parse_size(value: Any) -> int:
    """Bytes. A small bare number is refused, since it was surely meant in some unit."""
    if isinstance(value, numbers.Integral) and _is_number(value):
        amount, unit = Fraction(int(value)), ""
    else:
        amount, unit = _quantity(value, "a size such as '2GiB'")
    if not unit and amount != 0 and amount < MiB:
        raise ConfigError(f"{value!r} has no unit. Write a size such as '2GiB' or '512MiB'.")
    if unit and unit not in _UNITS:
        raise ConfigError(f"{value!r} has an unknown unit. Use MiB or GiB, or the decimal MB or GB.")
    return int(amount * _UNITS[unit or "b"])


def parse_duration(value: Any) -> float:
    """Seconds."""
    if _is_number(value) and value >= 0:
        return float(value)
    amount, unit = _quantity(value, "a time such as '90s' or '10m'")
    if unit and unit not in _SECONDS:
        raise ConfigError(f"{value!r} has an unknown unit. Use s, m or h.")
    return float(amount * _SECONDS[unit or "s"])


def format_size(size: int) -> str:
    """Whole MiB wherever figures may be added up by eye."""
    return f"{round(size / MiB):,} MiB"


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _quantity(value: Any, expected: str) -> tuple[Fraction, str]:
    match = _QUANTITY.fullmatch(value) if isinstance(value, str) else None
    if match is None:
        raise ConfigError(f"{value!r} is not {expected}.")
    digits, unit = match.groups()
    if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}", digits):
        meanings = " or ".join(repr(f"{digits.replace(',', mark)} {unit}") for mark in ("", "."))
        raise ConfigError(f"{value!r} is ambiguous. Write {meanings}.")
    return Fraction(digits.replace(",", ".")), unit.lower()
