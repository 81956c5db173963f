"""The typed records of a trial. An alias pins a stored key that differs from its field's name."""

import statistics
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, Field, TypeAdapter

from search.storage.run_directory import BASELINE_TRIAL
from search.storage.schemas import HostInfo, NonNegativeInt, Positive, Real, StoredPlanLayer
from spaces.definition.plan_schema import PlanDict

RecordT = TypeVar("RecordT")
ProposalSource = Literal["original", "dense", "ladder", "planner", "sampler", "descent", "promoted"]
Params = dict[str, Any]
"""A trial's Optuna parameters, by name."""


@cache
def _get_adapter(record_type: type) -> TypeAdapter[Any]:
    return TypeAdapter(record_type)


def parse_record(record_type: type[RecordT], content: Any) -> RecordT:
    """Return the validated record for its stored JSON form. Other keys are ignored."""
    record: RecordT = _get_adapter(record_type).validate_python(content)  # type: ignore[arg-type]
    return record


def dump_record(record: Any) -> dict[str, Any]:
    """Return a record's stored JSON form."""
    return dict(_get_adapter(type(record)).dump_python(record, by_alias=True, warnings=False))  # type: ignore[arg-type]


def _check_plan_layers(plan: PlanDict) -> PlanDict:
    for layer in plan["layers"].values():
        StoredPlanLayer.model_validate(layer)
    return plan


@dataclass(frozen=True)
class LayerPruning:
    parameter: str  # the Optuna parameter that the learned sparsity is recorded under
    min_sparsity: Real
    max_sparsity: Real
    block_cost: Positive  # as a fraction of the original's latency
    block_count: NonNegativeInt


@dataclass(frozen=True)
class PruningSpec:
    """The time that a trial is to save by pruning, and the layers over which it may spread the zeros."""

    layers: dict[str, LayerPruning]
    saved_cost: Real  # as a fraction of the original's latency

    def sum_block_costs(self, plan: PlanDict) -> float:
        """Return the time of the non-zero weights that `plan` has in these layers."""
        return float(
            sum(
                layer.block_cost * layer.block_count * (1 - plan["layers"][name]["sparsity"])
                for name, layer in self.layers.items()
            )
        )


@dataclass(frozen=True)
class TrialSpec:
    """What one trial is asked to do. It is the Optuna attribute `job`."""

    source: ProposalSource
    plan: Annotated[PlanDict, AfterValidator(_check_plan_layers)]
    hyperparameters: Annotated[dict[str, Real], Field(alias="recipe")]  # learning rate, distillation and temperature
    image_count: Annotated[NonNegativeInt, Field(alias="images")] = 0  # that this trial trains on
    parent: NonNegativeInt | None = None  # the trial whose weights it starts from, in place of a fit
    parent_image_count: Annotated[NonNegativeInt, Field(alias="earlier_images")] = 0
    params: Annotated[dict[str, bool | int | Real | str | None], Field(alias="choices")] = field(default_factory=dict)
    predicted_speedup: float | None = None
    # By layer: the divergence when its group's configuration is the only change.
    sensitivity: Annotated[dict[str, Real], Field(alias="damage")] = field(default_factory=dict)
    # A plan that diverges further from the original after its fit is pruned.
    max_divergence: Annotated[float | None, Field(alias="most_divergence")] = None
    weights_evictable: Annotated[bool, Field(alias="expendable")] = False  # if it ends far from the front
    parent_accuracy: Real | None = field(default=None, compare=False)  # which the trial must not fall below
    pruning: PruningSpec | None = None  # `plan` and `params` get the sparsities that were reached when it ends
    number: int = -1

    @property
    def total_image_count(self) -> int:
        return self.parent_image_count + self.image_count

    @property
    def is_new_plan(self) -> bool:
        """Whether it counts against `budget.trials`. Dense models and promotions do not."""
        return self.source in ("ladder", "planner", "sampler", "descent")

    @property
    def is_fitted(self) -> bool:
        """Whether its layers are initialized anew, from the original or from its parent."""
        return self.parent is None or (self.is_new_plan and not self.pruning)

    def record_sparsities(self, sparsities: dict[str, dict[str, float]]) -> Self:
        """Return the spec with the learned sparsities: each layer's in the plan, and each group's mean in `params`."""
        if not self.pruning:
            return self
        layers = dict(self.plan["layers"])
        by_parameter = defaultdict(list)
        for name, layer in self.pruning.layers.items():
            sparsity = min(max(sparsities[name]["trained"], layer.min_sparsity), layer.max_sparsity)
            layers[name] = layers[name] | {"sparsity": sparsity}
            by_parameter[layer.parameter].append(sparsity)
        means = {name: statistics.mean(values) for name, values in by_parameter.items()}
        plan = self.plan.copy()
        plan["layers"] = layers
        return replace(self, plan=plan, params=self.params | means)


@dataclass(frozen=True)
class TrialTrained:
    """The trial's directory holds its trained model."""


@dataclass(frozen=True)
class TrialPruned:
    """The fitted network was too far from the original to be trained."""

    divergence: float


@dataclass(frozen=True)
class TrialFailed:
    cause: str  # one line
    traceback: str = ""  # for the run's log


@dataclass(frozen=True)
class InfrastructureFailure:
    """An interrupt or a full disk ended the trial, which stays unfinished."""

    cause: str


TrialOutcome = TrialTrained | TrialPruned | TrialFailed | InfrastructureFailure


@dataclass(frozen=True)
class TrialDetails:
    """Figures by layer and by class. The empty layer name stands for all other operations."""

    macs: dict[str, int | Real]
    gates: list[str] | None = None  # the layers in gates.png
    time_fractions: Annotated[dict[str, Real], Field(alias="time")] = field(default_factory=dict)
    class_accuracies: Annotated[list[Real | None] | None, Field(alias="by_class")] = None


@dataclass(frozen=True)
class TrainingSummary:
    """How a model was fitted and trained."""

    train_images: NonNegativeInt = 0  # including its parent's
    train_seconds: Real = 0.0
    trained_with_rounding: bool = False
    was_restored: bool = False  # the training made it worse, so it has the weights that it started with
    trained_on: str | None = None
    stitched_divergence: float | None = None
    sparsity: dict[str, dict[str, Real]] = field(default_factory=dict)  # by layer: `fitted` and `trained`


@dataclass(frozen=True, kw_only=True)
class TrainingResult(TrainingSummary):
    """The schema of a trial's trained.json."""

    macs: NonNegativeInt
    parameters: NonNegativeInt
    size_bytes: NonNegativeInt
    details: TrialDetails


@dataclass(frozen=True)
class LatencyResult:
    latency_ms: Positive
    speedup: Positive
    speedup_spread: Real
    machine: HostInfo
    disturbed: bool = False


@dataclass(frozen=True)
class EngineSelection:
    engine: str  # the fastest
    engines_ms: dict[str, Real]


@dataclass(frozen=True)
class EngineFailure:
    """An engine has crashed or hung on a model, and no longer runs it."""

    model: int | str  # a trial's number, or the description of another model
    engine: str
    cause: str  # such as "crashed with SIGSEGV"

    @staticmethod
    def describe_model(model: int | str) -> str:
        if model == BASELINE_TRIAL:
            return "the original model"
        return f"trial {model}" if isinstance(model, int) else model

    def __str__(self) -> str:
        text = f"{self.engine} {self.cause} on {self.describe_model(self.model)}, so it is not used for that model."
        if self.model == BASELINE_TRIAL:
            text += " Speedups are now against the original on its fastest remaining engine."
        return text


@dataclass(frozen=True)
class ValidationResult:
    accuracy: Real
    accuracy_margin: float | None = None
    metric: Real | None = None
    # The JSON form of a `StoredSample`. Runs of formats 1 and 2 have none.
    sample: Annotated[dict[str, Any] | None, Field(alias="validation_sample")] = None


@dataclass(frozen=True)
class HoldoutResult:
    """A point's figures on the test images. The defaults mean that it has not been scored."""

    test_accuracy: Real | None = None
    test_metric: Real | None = None
    test_drop: Real | None = None
    test_drop_margin: float | None = None
    test_agreement: Real | None = None
    test_reference_trial: NonNegativeInt | None = None


@dataclass(frozen=True)
class Measurement:
    """All that is known of a trained trial once it has been timed. Its `training.details` are complete."""

    training: TrainingResult
    selection: EngineSelection
    latency: LatencyResult
    validation: ValidationResult

    @classmethod
    def from_stored(cls, content: dict[str, Any]) -> Self:
        """Parse the Optuna attribute `measured`, with `details` as one more key."""
        return cls(
            parse_record(TrainingResult, content),
            parse_record(EngineSelection, content),
            parse_record(LatencyResult, content),
            parse_record(ValidationResult, content),
        )

    def to_stored(self) -> dict[str, Any]:
        content: dict[str, Any] = {}
        for part in (self.training, self.selection, self.latency, self.validation):
            content |= dump_record(part)
        if self.validation.sample is None:
            del content["validation_sample"]
        return content


@dataclass(frozen=True)
class TrialRecord:
    """The Optuna attributes of a trial that has ended. With neither a cause nor a measurement, it was pruned."""

    spec: Annotated[TrialSpec, Field(alias="job")]
    cause: str = ""
    measured: dict[str, Any] | None = None  # as first stored; a `Point` has the current values
    details: TrialDetails | None = None
