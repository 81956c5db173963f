"""The input resolution of a plan, and the resolutions that a space allows. Imports no torch."""

from dataclasses import dataclass
from typing import Any

from layers.errors import InputError
from layers.options import is_percent, parse_number, resolve_size
from spaces.definition.distributions import Categorical, Distribution, Interval, bind_channels, bind_option
from spaces.definition.parameter_names import RESOLUTION_PARAMETER

ImageSize = tuple[int, int]
"""Height and width, in pixels."""

_MIN_SIDE = 8
_MAX_SIDE = 1024
_MAX_SMALL_SIDE = 64  # up to which sides are rounded to multiples of 4, and above which to multiples of 8


def parse_image_size(value: Any) -> list[int]:
    """Return [height, width] for 96, "96x128" or [96, 128]."""
    parts: Any = [value]
    if isinstance(value, str):
        parts = value.lower().split("x")
    elif isinstance(value, list | tuple):
        parts = value
    sides = [parse_number(part) for part in parts]
    if len(sides) not in (1, 2) or not all(map(_is_valid_side, sides)):
        raise InputError(f"must be a side from {_MIN_SIDE} to {_MAX_SIDE} pixels, or [height, width], got {value}.")
    return [int(sides[0]), int(sides[-1])]


def parse_resolution(value: Any) -> int | str:
    """Return one value of a study's resolution: the shorter side in pixels, or a percentage of the images' size."""
    number = parse_number(value)
    if is_percent(value) and 0 < number <= 1:
        return f"{number * 100:g}%"
    if not is_percent(value) and _is_valid_side(number):
        return int(number)
    message = f"must be a side from {_MIN_SIDE} to {_MAX_SIDE} pixels, or up to 100% of data.size, got {value}."
    if 0 < number <= 1:
        message += f" Did you mean {number * 100:g}%?"
    raise InputError(message)


def _is_valid_side(side: float) -> bool:
    return _MIN_SIDE <= side <= _MAX_SIDE and side.is_integer()


@dataclass(frozen=True)
class ResolutionRange:
    """The distribution of the input's shorter side. The longer side keeps the aspect ratio of `full_size`."""

    distribution: Distribution
    full_size: ImageSize

    def resolve_value(self, value: int | str) -> ImageSize:
        """Return the input size for a value of the distribution.

        Percentages and the values of a range without a step are rounded, so that near values share one size.
        """
        full_side = min(self.full_size)
        side = resolve_size(value, full_side)
        is_continuous = isinstance(self.distribution, Interval) and not self.distribution.step
        if side < full_side and (is_percent(value) or (is_continuous and value not in self.distribution.endpoints)):
            multiple = 4 if full_side <= _MAX_SMALL_SIDE else 8
            side = min(full_side, multiple * round(side / multiple))
            if not is_percent(value):
                low, high = self.distribution.endpoints
                side = min(max(side, low), high)
        height, width = (round(length * side / full_side) for length in self.full_size)
        return height, width

    def list_sizes(self) -> list[ImageSize]:
        """Return every input size that a plan can have, the largest first."""
        distribution = self.distribution
        if isinstance(distribution, Categorical):
            parameters = list(distribution.values)
        else:
            parameters = [distribution.get_quantile(index / _MAX_SIDE) for index in range(_MAX_SIDE + 1)]
        return sorted({self.resolve_value(distribution.get_value(parameter)) for parameter in parameters}, reverse=True)


def bind_resolution(distribution: Distribution, full_size: ImageSize) -> ResolutionRange:
    """Return the range for images of `full_size`. Raise InputError if a value is larger than them, or too small."""
    full_side = min(full_size)
    resolution = ResolutionRange(
        bind_option(bind_channels(distribution, (full_side,)), RESOLUTION_PARAMETER), full_size
    )
    for value in distribution.endpoints:
        side = min(resolution.resolve_value(value))
        if side > full_side:
            raise InputError(f"must be at most data.size, which is {full_side} pixels, got {value}. Raise data.size.")
        if side < _MIN_SIDE:
            raise InputError(f"must be at least {_MIN_SIDE} pixels, got {value} of {full_side}.")
    return resolution
