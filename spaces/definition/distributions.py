"""The values that one option may take. In a study, a distribution is a value, a list, or {min, max, log, step}."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from layers.errors import InputError
from layers.options import StrictModel, is_percent, parse_number, resolve_size


@dataclass(frozen=True)
class Categorical:
    values: tuple[Any, ...]
    channel_counts: tuple[int, ...] = field(default=(), compare=False)  # by layer: what a percentage refers to

    @property
    def endpoints(self) -> tuple[Any, ...]:
        return self.values

    @property
    def largest(self) -> Any:
        return self.get_quantile(1)

    def get_value(self, parameter: Any) -> Any:
        """Convert a sampled parameter to the option's value."""
        return parameter

    def get_quantile(self, fraction: float) -> Any:
        """Return the parameter at `fraction` of the way from the smallest to the largest."""
        return sorted(self.values, key=self._get_sort_key)[round(fraction * (len(self.values) - 1))]

    def _get_sort_key(self, value: Any) -> tuple[float, float]:
        return sum(resolve_size(value, channels) for channels in self.channel_counts), parse_number(value)

    def __str__(self) -> str:
        return " | ".join(map(str, self.values))


@dataclass(frozen=True)
class Interval:
    """Both ends are included. Integer ends mean integer values; with `percent`, the ends are in percent."""

    low: float
    high: float
    log: bool = False
    step: float | None = None
    percent: bool = False
    option: str = field(default="", compare=False, repr=False)  # its name, if known, which decides a grid's levels

    @property
    def is_integer(self) -> bool:
        return isinstance(self.low, int)

    @property
    def endpoints(self) -> tuple[Any, ...]:
        return self.get_value(self.low), self.get_value(self.high)

    @property
    def largest(self) -> Any:
        return self.get_value(self.high)

    def get_value(self, parameter: float) -> Any:
        """Convert a sampled parameter to the option's value."""
        return f"{parameter:g}%" if self.percent else parameter

    def get_quantile(self, fraction: float) -> Any:
        """Return the parameter at `fraction` of the way from `low` to `high`."""
        if self.log:
            point = self.low * (self.high / self.low) ** fraction
        else:
            point = self.low + fraction * (self.high - self.low)
        if self.step or self.is_integer:
            step = self.step or 1
            point = self.low + round((point - self.low) / step) * step
        if self.is_integer:
            return int(point)
        return min(max(round(point, 10), self.low), self.high)

    def __str__(self) -> str:
        return "..".join(map(str, self.endpoints))


Distribution = Categorical | Interval


def bind_channels(distribution: Distribution, channel_counts: tuple[int, ...]) -> Distribution:
    """Return a size's distribution for layers with these channels, so that 16 and 100% are compared as counts."""
    if isinstance(distribution, Categorical):
        return replace(distribution, channel_counts=channel_counts)
    return distribution


def bind_option(distribution: Distribution, option: str) -> Distribution:
    """Return the distribution with the name of its option, for `grid.enumerate_params`."""
    if isinstance(distribution, Interval):
        return replace(distribution, option=option)
    return distribution


class _IntervalConfig(StrictModel):
    min: Any
    max: Any
    log: bool = False
    step: Any = None


def read_distribution(raw: Any, parse_value: Callable[[Any], Any]) -> Distribution:
    """Parse a study's distribution. `parse_value` returns one value in its canonical form, or raises InputError."""
    if isinstance(raw, dict):
        return _read_interval(raw, parse_value)
    raw_values = raw if isinstance(raw, list) else [raw]
    if not raw_values:
        raise InputError("must list at least one value, got [].")
    return Categorical(tuple(dict.fromkeys(map(parse_value, raw_values))))


def _read_interval(raw: dict[str, Any], parse_value: Callable[[Any], Any]) -> Distribution:
    config = _IntervalConfig.model_validate(raw)
    low = parse_value(config.min)
    high = parse_value(config.max)
    if low == high:
        return Categorical((low,))
    percent = is_percent(low)
    if not math.isfinite(parse_number(low) + parse_number(high)) or is_percent(high) != percent:
        raise InputError(f"min and max must be numbers of one kind, got {config.min} and {config.max}.")
    step = None if config.step is None else parse_number(config.step)
    if percent:
        low = float(low.removesuffix("%"))
        high = float(high.removesuffix("%"))
        if step is not None:
            step = round(step * 100, 10)
    if low > high:
        raise InputError(f"min must not be above max, got {config.min} and {config.max}.")
    if config.log and (low <= 0 or step is not None):
        raise InputError(f"a log range needs a min above 0 and no step, got {raw}.")
    if step is not None and not _is_valid_step(low, high, step):
        raise InputError(f"step must lead from min to max in whole steps, got {raw}.")
    return Interval(low, high, config.log, step, percent)


def _is_valid_step(low: float, high: float, step: float) -> bool:
    if isinstance(low, int) and not step.is_integer():
        return False
    step_count = (high - low) / step if step > 0 else 0
    return round(step_count) >= 1 and abs(step_count - round(step_count)) <= 1e-6
