"""The types of a family's options, parsed from a study's syntax. Imports no torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, model_validator

from layers.errors import InputError

_MAX_LISTED_CANDIDATES = 12
_MAX_SIZE = 2**16


def suggest_match(word: Any, candidates: Iterable[str]) -> str:
    """Return a sentence that names the candidate closest to `word`, or lists the candidates if none is close."""
    candidates = list(candidates)
    if matches := get_close_matches(str(word), candidates, 1):
        return f"Did you mean {matches[0]}?"
    listed = ", ".join(candidates[:_MAX_LISTED_CANDIDATES]) or "nothing"
    if len(candidates) > _MAX_LISTED_CANDIDATES:
        listed += ", ..."
    return f"Choose from {listed}."


class StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, serialize_by_alias=True)

    @classmethod
    def get_key_names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def get_field_name(cls, key: str) -> str:
        """Return the Python name of the field whose alias or name is `key`."""
        return list(cls.model_fields)[cls.get_key_names().index(key)]

    def get_value(self, key: str) -> Any:
        return getattr(self, self.get_field_name(key))

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, raw: Any) -> Any:
        if isinstance(raw, dict):
            key_names = cls.get_key_names()
            for key in raw:
                if key not in key_names:
                    raise InputError(f"is not a known key. {suggest_match(key, key_names)}", key=str(key))
        return raw


def omit_if_default(default: Any) -> Any:
    """Return a field that plans omit while it has its default."""
    return Field(default, exclude_if=lambda value: value == default)


@dataclass(frozen=True)
class SpeedDirection:
    """Annotates an option with the direction that makes a layer faster: +1 for larger values, -1 for smaller."""

    direction: int


def parse_number(value: Any) -> float:
    """Parse 0.9, "1e-3" or "90%". Anything else gives NaN, which fails every range check."""
    text = str(value).strip()
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return float("nan")


def is_percent(value: Any) -> bool:
    return isinstance(value, str) and value.strip().endswith("%")


def _parse_sparsity(value: Any) -> float:
    fraction = parse_number(value)
    if 0 <= fraction < 1:
        return round(fraction, 12)
    message = f"must be a fraction of zeros in [0, 1), got {value}."
    if 1 < fraction < 100 and not is_percent(value):
        message += f" Did you mean {fraction / 100:g} or {fraction:g}%?"
    raise InputError(message)


def _parse_strength(value: Any) -> float:
    strength = parse_number(value)
    if 0 <= strength <= 1:
        return strength
    raise InputError(f"must be a number in [0, 1], got {value}.")


def _parse_size(value: Any) -> int | str:
    size = parse_number(value)
    if is_percent(value) and 0 < size <= 100:
        return f"{size * 100:g}%"
    if not is_percent(value) and 1 <= size <= _MAX_SIZE and size.is_integer():
        return int(size)
    message = f"must be a count such as 32, or a percentage of the channels such as 25%, got {value}."
    if 0 < size < 1:
        message += f" Did you mean {size * 100:g}%?"
    raise InputError(message)


Sparsity = Annotated[float, PlainValidator(_parse_sparsity)]
Strength = Annotated[float, PlainValidator(_parse_strength)]
Size = Annotated[int | str, PlainValidator(_parse_size)]


def resolve_size(size: int | str, channels: int) -> int:
    """Return `size` as a count. A percentage is of `channels`."""
    return size if isinstance(size, int) else max(1, round(parse_number(size) * channels))
