"""A study's objectives, and the constraints that a point must meet."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field

from layers.error_context import error_key
from layers.errors import InputError
from layers.options import StrictModel
from search.config import units


@dataclass(frozen=True)
class Metric:
    field: str  # the attribute of a point
    sign: int  # +1 if higher is better, -1 if lower is
    parse: Callable[[Any], float]  # converts a constraint's limit to the field's unit


METRICS = {
    "accuracy": Metric("accuracy", +1, units.parse_percentage),
    "speedup": Metric("speedup", +1, units.parse_ratio),
    "latency": Metric("latency_ms", -1, units.parse_milliseconds),
    "macs": Metric("macs", -1, units.parse_count),
    "parameters": Metric("parameters", -1, units.parse_count),
    "size": Metric("size_bytes", -1, units.parse_byte_count),
}
MetricName = Literal["accuracy", "speedup", "latency", "macs", "parameters", "size"]
ConstraintName = Literal[MetricName, "drop"]

DROP_LIMIT = "drop.max"
SPEEDUP_LIMIT = "speedup.min"
_TRAINING_DEPENDENT_LIMITS = ("accuracy.min", DROP_LIMIT)


class Bounds(StrictModel):
    min: Any = None
    max: Any = None


class _Constraint(NamedTuple):
    metric: ConstraintName
    bound: str  # "min" or "max"
    limit: float

    @property
    def name(self) -> str:
        return f"{self.metric}.{self.bound}"

    def compute_violation(self, point: Any) -> float:
        if self.metric == "drop":  # its limit may be zero
            return float(point.drop - self.limit) / max(1, self.limit)
        excess = float(getattr(point, METRICS[self.metric].field)) / self.limit - 1
        return excess if self.bound == "max" else -excess


def _parse_constraints(constraints: dict[ConstraintName, Bounds]) -> list[_Constraint]:
    parsed = []
    for metric, bounds in constraints.items():
        parse_limit = units.parse_drop if metric == "drop" else METRICS[metric].parse
        for bound, value in bounds.model_dump(exclude_none=True).items():
            with error_key(f"{metric}.{bound}"):
                if (metric, bound) == ("drop", "min"):
                    raise InputError("is not a known key. A drop has only an upper limit, such as {max: 2}.")
                parsed.append(_Constraint(metric, bound, parse_limit(value)))
    return parsed


def _expand_drop(constraints: Any) -> Any:
    """Return `constraints` with `drop: 2` written as `drop: {max: 2}`."""
    if isinstance(constraints, dict) and isinstance(constraints.get("drop"), int | float | str):
        return constraints | {"drop": {"max": constraints["drop"]}}
    return constraints


def _validate_constraints(constraints: dict[ConstraintName, Bounds]) -> dict[ConstraintName, Bounds]:
    _parse_constraints(constraints)
    return constraints


Objectives = Annotated[tuple[MetricName, ...], Field(min_length=1), units.Listed, units.Distinct]
Constraints = Annotated[
    dict[ConstraintName, Bounds], BeforeValidator(_expand_drop), AfterValidator(_validate_constraints)
]


# In these methods, `point` is any object with the attributes that METRICS names, and `drop` where that is checked.
class Goal(StrictModel):
    objectives: Objectives = ("accuracy", "speedup")
    constraints: Constraints = Field(default_factory=dict)

    @property
    def limits(self) -> dict[str, float]:
        """Each constraint's limit in its field's unit, by a name such as `macs.max`."""
        return {constraint.name: constraint.limit for constraint in _parse_constraints(self.constraints)}

    @property
    def max_drop(self) -> float | None:
        """The limit on the drop from the run's best dense model, in points."""
        return self.limits.get(DROP_LIMIT)

    @property
    def min_speedup(self) -> float | None:
        return self.limits.get(SPEEDUP_LIMIT)

    def replace_limits(self, max_drop: float | None, min_speedup: float | None) -> Self:
        """Return the goal with these two limits in place of its own. None removes a limit."""
        constraints = dict(self.constraints)
        constraints["drop"] = Bounds(max=max_drop)
        constraints["speedup"] = Bounds(min=min_speedup, max=constraints.get("speedup", Bounds()).max)
        bounded = {metric: bounds for metric, bounds in constraints.items() if bounds != Bounds()}
        return self.model_copy(update={"constraints": bounded})

    def get_values(self, point: object) -> list[float]:
        """Return the point's value for each objective."""
        return [float(getattr(point, METRICS[name].field)) for name in self.objectives]

    def compute_violations(self, point: object, ignored: tuple[str, ...] = ()) -> dict[str, float]:
        """Return the excess over each limit that is not `ignored`, as a fraction of it. Zero and below is feasible."""
        return {
            constraint.name: constraint.compute_violation(point)
            for constraint in _parse_constraints(self.constraints)
            if constraint.name not in ignored
        }

    def sum_violations(self, point: object, trained: bool = True) -> float:
        """Return the sum of the positive violations, which is zero for a feasible point.

        A point that is not yet `trained` may still gain accuracy, so its minimum accuracy and its drop are ignored.
        """
        violations = self.compute_violations(point, ignored=() if trained else _TRAINING_DEPENDENT_LIMITS)
        return sum(max(0, excess) for excess in violations.values())

    @property
    def costs(self) -> list[MetricName]:
        """The metrics that proposals and promotions trade against accuracy."""
        names = [name for name in (*self.objectives, *self.constraints) if name != "drop"]
        return list(dict.fromkeys(name for name in names if name != "accuracy")) or ["speedup"]
