"""A run's measured points, and the front among them."""

import os
import shlex
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from itertools import compress
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from layers.errors import InputError
from search.config.kinds import AccuracyKind
from search.config.objectives import Goal
from search.metrics.noise import (
    DROP_TOLERANCE,
)
from search.metrics.pareto import build_objective_matrix, compute_nondominated_mask
from search.storage.run_directory import BASELINE_TRIAL, RunDirectory
from search.storage.schemas import HostInfo, NonNegativeInt, Positive, Real
from search.storage.validation_data import ValidationData
from spaces.definition.plan_schema import PlanDict

if TYPE_CHECKING:
    import optuna
    import pandas
    from torch import nn

    from layers.backends.registry import Runner

_MAX_NEAREST_MISSES = 3
_SCORE_NAMES = {"balanced": "balanced accuracy", "agreement": "agreement", "metric": "metric"}


@dataclass(frozen=True)
class Point:
    """A measured trial. The field names are public: they are also the keys of `--json` and of stored runs."""

    trial: NonNegativeInt
    accuracy: Real  # on the validation images, in percent
    speedup: Positive
    speedup_spread: Real
    latency_ms: Positive
    engine: str
    engines_ms: dict[str, Real]
    macs: NonNegativeInt
    parameters: NonNegativeInt
    size_bytes: NonNegativeInt  # of what the engine loads
    train_images: NonNegativeInt
    plan: PlanDict
    precision: str
    machine: HostInfo
    source: str
    recipe: dict[str, Real]
    metric: Real | None = None  # mIoU, mAP or F1, of which `accuracy` is 100 times; or the user's, see `metric_step`
    accuracy_margin: float | None = None  # half of a 95% interval
    ended_seconds: Real = 0.0  # into the run
    parent: NonNegativeInt | None = None
    train_seconds: Real = 0.0
    trained_on: str | None = None
    predicted_speedup: float | None = None
    stitched_divergence: float | None = None
    trained_with_rounding: bool = False
    sparsity: dict[str, dict[str, Real]] = field(default_factory=dict)
    drop: Real = 0.0  # from `reference_trial`
    fewer_macs: Real = 1.0
    speedup_over_int8: Real | None = None
    test_accuracy: Real | None = None
    test_metric: Real | None = None
    test_drop: Real | None = None
    test_drop_margin: float | None = None
    disturbed: bool = False  # other programs loaded the machine throughout its timing
    has_weights: bool = True
    reference_trial: NonNegativeInt = BASELINE_TRIAL  # the run's best dense model
    drop_margin: float | None = None  # half of a paired 95% interval
    drop_upper_bound: float | None = None  # allows for having been picked among all of the run's candidates
    equal_training_drop: Real = 0.0  # from the best dense model that had no more training
    accuracy_kind: AccuracyKind = "top-1"
    worst_class: str | None = None
    worst_class_accuracy: Real | None = None
    lost_classes: list[str] = field(default_factory=list)
    test_reference_trial: NonNegativeInt | None = None  # the dense model that `test_drop` is measured from
    test_agreement: Real | None = None  # the percentage of test images on which it predicts the original's class
    validation_seen: bool = False  # those images may have been seen in training or selection
    test_seen: bool = False
    was_restored: bool = False  # its last training made it worse, and was undone
    metric_name: str | None = None
    metric_step: Real | None = None  # for one point of `accuracy`; of the user's metric, 1% of the original's

    @property
    def score(self) -> float:
        """The figure that is shown: the metric if there is one, and otherwise the accuracy."""
        return self.accuracy if self.metric is None else self.metric

    @property
    def score_name(self) -> str:
        return self.metric_name or _SCORE_NAMES.get(self.accuracy_kind, "accuracy")

    @property
    def score_margin(self) -> float:
        return (self.accuracy_margin or 0) * abs(self.metric_step or 1)

    def format_score(self, accuracy: float | None = None, is_named: bool = True) -> str:
        """Return a text such as `88.5%` or `mIoU 0.713`, for the point or for another accuracy in its run."""
        score = self.score if accuracy is None else self.convert_accuracy(accuracy)
        if self.metric is None:
            text = f"{score:.1f}%"
        else:
            text = f"{score:.4g}" if self.accuracy_kind == "metric" else f"{score:.3f}"
        needs_name = self.metric is not None or self.accuracy_kind == "agreement"
        return f"{self.score_name} {text}" if is_named and needs_name else text

    def convert_accuracy(self, accuracy: float) -> float:
        """Return the `score` that corresponds to an accuracy in this point's run."""
        return self.score + (accuracy - self.accuracy) * (self.metric_step or 1)

    @property
    def min_drop_limit(self) -> float:
        """The smallest limit on the drop that this point meets, allowing for noise."""
        if self.drop_upper_bound is None:
            return self.drop
        return max(self.drop, round(self.drop_upper_bound - DROP_TOLERANCE, 4))

    @property
    def is_dense(self) -> bool:
        return not self.plan["layers"] and "arguments" not in self.plan and not self.resolution

    @property
    def resolution(self) -> str:
        """The input's size, such as 96x96, or an empty string where it is the original's."""
        return "x".join(map(str, self.plan.get("resolution", ())))

    def was_timed_on(self, machine: HostInfo) -> bool:
        return all(machine.get(key) == value for key, value in self.machine.items())

    @property
    def kinds(self) -> Counter[str]:
        return count_layer_kinds(self.plan)

    @property
    def summary(self) -> str:
        parts = [f"{key} {value}" for key, value in self.plan.get("arguments", {}).items()]
        if self.resolution:
            parts.append(f"{self.resolution} input")
        parts += [f"{count} {kind}" for kind, count in self.kinds.most_common()]
        if parts:
            return ", ".join(parts)
        return "original" if self.trial == BASELINE_TRIAL else "dense"


def count_layer_kinds(plan: PlanDict) -> Counter[str]:
    """Count the layers of each family, and under `narrow` those with a width."""
    layers = plan["layers"].values()
    families = [layer["family"] for layer in layers if layer["family"] != "dense"]
    return Counter(families + ["narrow" for layer in layers if "width" in layer])


@dataclass(frozen=True)
class Results:
    directory: RunDirectory
    trials: list[Point] = field(default_factory=list)
    front: list[Point] = field(default_factory=list)  # slowest first
    failures: dict[int, str] = field(default_factory=dict)
    stopped: list[int] = field(default_factory=list)  # pruned before training, for the divergence of their fit
    nearest_misses: list[Point] = field(default_factory=list)  # where no point meets the constraints
    goal: Goal = field(default_factory=Goal)
    fallbacks: list[Point] = field(default_factory=list)  # off the front, but with a more certain drop
    validation: ValidationData = field(default_factory=ValidationData, compare=False, repr=False)
    candidates: list[Point] = field(default_factory=list, repr=False)  # the trials of a precision that is allowed

    def apply_goal(self, goal: Goal) -> Self:
        """Return the results with the front, the nearest misses and the fallbacks of the candidates for `goal`."""
        front, nearest_misses = find_front_or_misses(self.candidates, goal)
        fallbacks = find_fallbacks(self.candidates, front, goal)
        return replace(self, goal=goal, front=front, nearest_misses=nearest_misses, fallbacks=fallbacks)

    def admit_drop(self, drop: float) -> Self:
        """Return the results without the goal's limit on the drop, if that is below `drop`."""
        if self.goal.max_drop is None or drop <= self.goal.max_drop:
            return self
        return self.apply_goal(self.goal.replace_limits(None, self.goal.min_speedup))

    def admit_speedup(self, speedup: float) -> Self:
        """Return the results without the goal's minimum speedup, if that is above `speedup`."""
        if self.goal.min_speedup is None or speedup >= self.goal.min_speedup:
            return self
        return self.apply_goal(self.goal.replace_limits(self.goal.max_drop, None))

    @property
    def baseline(self) -> Point | None:
        return self.trials[0] if self.trials else None

    @property
    def dense_int8(self) -> Point | None:
        return find_dense_int8(self.trials)

    @property
    def reference(self) -> Point | None:
        """The run's best dense model."""
        return self.get_point(self.trials[0].reference_trial) if self.trials else None

    @property
    def reported(self) -> list[Point]:
        """All that a selector can choose or the nearest misses, with the dense models to compare them with."""
        points = (self.baseline, self.reference, self.dense_int8, *self.front, *self.fallbacks, *self.nearest_misses)
        return sorted({point.trial: point for point in points if point}.values(), key=lambda point: point.speedup)

    def get_point(self, trial: int) -> Point:
        if found := next((point for point in self.trials if point.trial == trial), None):
            return found
        raise InputError(
            f"Trial {trial} has not been measured. `search front {self.directory.path} --all` lists those that have."
        )

    def get_exportable_point(self, trial: int) -> Point:
        if (point := self.get_point(trial)).has_weights:
            return point
        raise InputError(
            f"Trial {trial} is far from the front, so its weights were removed. `{self.format_command(point)}` "
            f"trains its plan again on {point.train_images:,} images, as a new trial that can be exported."
        )

    def format_command(self, point: Point) -> str:
        """Return the command that exports a point, or that trains it again if it has no weights."""
        path = os.path.relpath(self.directory.path)
        if path.startswith("-"):
            path = f"./{path}"
        arguments = f"{shlex.quote(path)} --trial {point.trial}"
        return f"search export {arguments} --to exported" if point.has_weights else f"search train {arguments}"

    def find_fastest_within(self, drop: float) -> Point | None:
        """Return the fastest point that meets a limit on the drop, allowing for noise. It overrides the goal's."""
        results = self.admit_drop(drop)
        points = [point for point in (*results.front, *results.fallbacks) if point.min_drop_limit <= drop]
        return max(points, key=lambda point: point.speedup, default=None)

    def needs_test_score(self, point: Point) -> bool:
        """Return whether the point lacks a test drop from the current reference."""
        return point.test_accuracy is None or point.test_reference_trial != point.reference_trial

    def load_module(self, point: Point | int, model: "nn.Module | None" = None) -> "nn.Module":
        """Return a point or a trial as a torch module in eval mode.

        `model` is the original architecture. Without it, the study's code builds that, if it has run on this machine.
        """
        from search.config.model_factory import build_model
        from search.storage.trusted_projects import load_model_project
        from spaces.transforms.serialization import load_student

        point = self.get_exportable_point(point.trial if isinstance(point, Point) else point)
        if model is None:
            config, project = self.directory.read_config(), load_model_project(self.directory)
            model = build_model(config, project, plan_arguments=point.plan.get("arguments"))
        return load_student(self.directory.get_trial_path(point.trial), model)

    def load_compiled(self, point: Point | int, threads: int = 1, engine: str | None = None) -> "Runner":
        """Return a point or a trial as `layers.load` returns its export, by default on its fastest engine."""
        from layers.ir.serialization import read_graph
        from layers.loader import open_graph

        point = self.get_exportable_point(point.trial if isinstance(point, Point) else point)
        return open_graph(read_graph(self.directory.get_trial_path(point.trial)), threads, engine or point.engine)

    def dataframe(self) -> "pandas.DataFrame":
        """Return a row for each measured trial."""
        import pandas

        front = {point.trial for point in self.front}
        rows = [vars(point) | {"summary": point.summary, "on_front": point.trial in front} for point in self.trials]
        return pandas.DataFrame(rows, columns=[*Point.__annotations__, "summary", "on_front"]).set_index("trial")

    def study(self, name: Literal["search", "front"] = "search") -> "optuna.Study":
        """Return a copy of the Optuna study of every trial, or of the final front."""
        from search.storage.optuna_study import open_study

        violations = {point.trial: self.goal.compute_violations(point) for point in self.trials}
        return open_study(self.directory, name, self.goal, violations if name == "search" else {})

    def by_family(self) -> dict[str, list[Point]]:
        """Return a front for each family, width and resolution, among the first-rung plans that use nothing else."""
        points_by_kind: dict[str, list[Point]] = {}
        for point in self.trials:
            kinds = [*point.kinds, "resolution"] if point.resolution else list(point.kinds)
            if point.parent is None and point.source != "promoted" and len(kinds) == 1:
                [kind] = kinds
                points_by_kind.setdefault(kind, []).append(point)
        return {kind: find_pareto_front(points, self.goal) for kind, points in sorted(points_by_kind.items())}

    def as_dict(self, everything: bool = False) -> dict[str, Any]:
        """Return the content of `search front --json`, or with `everything` that of `--all`."""
        content: dict[str, Any] = {
            "baseline": asdict(self.baseline) if self.baseline else None,
            "front": [asdict(point) for point in self.front],
            "nearest_misses": [asdict(point) for point in self.nearest_misses],
        }
        if everything:
            content["trials"] = [asdict(point) for point in self.trials]
            content["failed"] = [{"trial": trial, "cause": cause} for trial, cause in self.failures.items()]
            content["stopped"] = self.stopped
        return content


def find_dense_int8(points: list[Point]) -> Point | None:
    return next((point for point in points if point.is_dense and point.precision == "int8"), None)


def find_pareto_front(points: list[Point], goal: Goal) -> list[Point]:
    """Return the non-dominated points, slowest first. Those that lose a class count only where all do."""
    points = [point for point in points if not point.lost_classes] or points
    scores = build_objective_matrix(points, goal.objectives)
    return sorted(compress(points, compute_nondominated_mask(scores, scores)), key=lambda point: point.speedup)


def find_front_or_misses(points: list[Point], goal: Goal) -> tuple[list[Point], list[Point]]:
    """Return the front of the feasible points and, if there are none, the nearest infeasible ones."""
    points = _filter_selectable(points)
    front = find_pareto_front([point for point in points if not goal.sum_violations(point)], goal)
    if front:
        return front, []
    return [], sorted(points, key=goal.sum_violations)[:_MAX_NEAREST_MISSES]


def find_fallbacks(points: list[Point], front: list[Point], goal: Goal) -> list[Point]:
    """Return the points that join the front once `min_drop_limit` replaces accuracy."""
    points = [point for point in _filter_selectable(points) if not goal.sum_violations(point)]
    cost_scores = build_objective_matrix(points, [name for name in goal.objectives if name != "accuracy"])
    scores = np.column_stack([[-point.min_drop_limit for point in points], cost_scores])
    front_trials = {point.trial for point in front}
    nondominated = compress(points, compute_nondominated_mask(scores, scores))
    return [point for point in nondominated if point.trial not in front_trials]


def _filter_selectable(points: list[Point]) -> list[Point]:
    return [point for point in points if point.has_weights and not point.lost_classes]
