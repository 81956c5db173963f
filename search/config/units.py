"""Parses quantities with units: 90s, 1h30m, 2ms, 85%, 4x, 50M, 2MB."""

import re
from typing import Any

from pydantic import AfterValidator, BeforeValidator, ByteSize, TypeAdapter, ValidationError

from layers.errors import InputError
from layers.options import parse_number

# Validators for tuple fields: a single value stands for a list of one, and duplicates are dropped.
Listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Distinct = AfterValidator(lambda values: tuple(dict.fromkeys(values)))

_SECONDS_PER_UNIT = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}
_TIME_UNITS = "|".join(sorted(_SECONDS_PER_UNIT, key=len, reverse=True))
_TIME_TERM = rf"\s*(\d+\.?\d*|\.\d+)\s*({_TIME_UNITS})\s*"
_MAX_TIME_LENGTH = 49  # bounds the pattern's backtracking
_EXPONENTS = {"K": "e3", "M": "e6", "G": "e9"}
_MAX_COUNT = 1e18


def parse_seconds(value: Any) -> float:
    """Return a duration in seconds. A bare number is rejected, since 10 could mean seconds or minutes."""
    text = str(value).lower()
    if len(text) <= _MAX_TIME_LENGTH and re.fullmatch(f"(?:{_TIME_TERM})+", text):
        seconds = sum(float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in re.findall(_TIME_TERM, text))
        if seconds > 0:
            return seconds
    raise InputError(f"must be a time above zero with its unit, such as 2ms, 90s, 10m or 1h30m, got {value}.")


def parse_milliseconds(value: Any) -> float:
    return 1e3 * parse_seconds(value)


def parse_percentage(value: Any) -> float:
    """Return a number in (1, 100]. 0.85 is rejected, since it could be a fraction or a percentage."""
    digits = str(value).removesuffix("%")
    return _parse_in_range(value, digits, 1, 100, "a percentage above 1, such as 85 or 85%")


def parse_drop(value: Any) -> float:
    """Return points of accuracy in [0, 100), for 2, "2%" or "2 points"."""
    digits = re.sub(r"(%|points?|pts?|pp)$", "", str(value).strip().lower())
    drop = parse_number(digits)
    if "%" in digits or not 0 <= drop < 100:
        raise InputError(f"must be points of accuracy from 0 to below 100, such as 2, 2% or 0.5, got {value}.")
    return drop


def parse_ratio(value: Any) -> float:
    digits = str(value).lower().rstrip("x\N{MULTIPLICATION SIGN}")
    return _parse_in_range(value, digits, 0, 1e9, "a ratio such as 4 or 4x")


def parse_count(value: Any) -> float:
    digits = re.sub(r" ?([kKMG])$", lambda match: _EXPONENTS[match[1].upper()], str(value))
    return _parse_in_range(value, digits, 0, _MAX_COUNT, "a count such as 2000000 or 2M")


def parse_byte_count(value: Any) -> float:
    expected = "a size such as 500kB or 2MB"
    try:
        byte_count = TypeAdapter(ByteSize).validate_python(str(value))
    except ValidationError:
        raise InputError(f"must be {expected}, got {value}.") from None
    return _parse_in_range(value, str(byte_count), 0, _MAX_COUNT, expected)


def _parse_in_range(value: Any, digits: str, low: float, high: float, expected: str) -> float:
    """Return `digits`, which is `value` without its unit, as a number in (low, high]."""
    number = parse_number(digits)
    if "%" in digits or not low < number <= high:
        raise InputError(f"must be {expected}, got {value}.")
    return number
