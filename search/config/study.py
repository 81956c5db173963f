"""The typed model of a study file. Pydantic publishes class docstrings in the JSON Schema, so sections have none."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, PlainValidator, TypeAdapter, model_validator

from layers.error_context import convert_validation_errors, error_key, error_location
from layers.errors import InputError, StorageError
from layers.ir.call_validation import MAX_THREADS
from layers.options import Strength, StrictModel, is_percent, omit_if_default, parse_number
from search.config.kinds import ChannelOrder, CropMode, OutputKind, TaskType
from search.config.objectives import Goal
from search.config.units import Distinct, Listed, parse_seconds
from spaces.definition.distributions import Categorical, Distribution, read_distribution
from spaces.definition.resolution import parse_image_size, parse_resolution

Count = Annotated[int, Field(ge=1, le=10**9)]
Rate = Annotated[float, Field(gt=0, le=10)]
Temperature = Annotated[float, Field(gt=0, le=100)]
Names = Annotated[tuple[Annotated[str, BeforeValidator(str)], ...], Field(min_length=1)]

DIGEST_KEYS = ("files", "classes", "source")  # the keys of a run's identity that are not part of the study
SEARCHABLE_TRAIN_KEYS = ("learning_rate", "distillation", "temperature")
# What a stored run without these keys was trained with, where that is not their default.
_VALUES_OF_EARLIER_RUNS: dict[str, dict[str, Any]] = {"train": {"features": 0}}
_RUNG_GROWTH_FACTOR = 3  # of the training images, from one rung to the next


def _create_distribution_validator(value_type: Any) -> PlainValidator:
    """Return a validator that converts a value, a list or a range of `value_type` to a canonical form."""

    def normalize_distribution(value: Any) -> Any:
        with convert_validation_errors():
            distribution = read_distribution(value, TypeAdapter(value_type).validate_python)
        if isinstance(distribution, Categorical):
            return list(distribution.values)
        return {"min": distribution.low, "max": distribution.high, "log": distribution.log, "step": distribution.step}

    return PlainValidator(normalize_distribution)


def _normalize_resolution(value: Any) -> Any:
    """Return a value, a list or a range of resolutions in a canonical form."""
    if value is None:
        return None
    with convert_validation_errors():
        distribution = read_distribution(value, parse_resolution)
    if isinstance(distribution, Categorical):
        return list(distribution.values)
    low, high = distribution.endpoints
    step = distribution.get_value(distribution.step) if distribution.step else None
    return {"min": low, "max": high, "log": distribution.log, "step": step}


def _parse_crop(value: Any) -> float:
    fraction = parse_number(value)
    if not 0.1 <= fraction <= 1:
        raise InputError(f"must be the fraction of the image that is kept, such as 0.875 or 87.5%, got {value}.")
    return fraction


def _check_mask_value(value: Any) -> int | str:
    is_color = isinstance(value, str) and re.fullmatch("#[0-9a-fA-F]{6}", value)
    if not is_color and (isinstance(value, bool) or not re.fullmatch(r"-?[0-9]{1,7}", str(value))):
        raise InputError(f'a mask value must be an integer, or a colour in quotes such as "#ff0000", got {value}.')
    return value.lower() if is_color else int(value)


def _parse_mask_values(mapping: Any) -> dict[str, str]:
    """Return class names by mask value. The keys are strings, as they are in a stored run's JSON."""
    if not isinstance(mapping, dict) or not mapping or None in mapping.values():
        raise InputError(f"must give a class name for each mask value, such as {{1: animal}}, got {mapping}.")
    return {str(_check_mask_value(value)): str(name) for value, name in mapping.items()}


def _check_labels(value: Any) -> Any:
    if not isinstance(value, bool | str) or value == "":
        raise InputError(f"must be the path of a CSV file, false or none, got {value}.")
    return value


def _check_boxes(value: Any) -> Any:
    if isinstance(value, dict):
        value = {"validation" if key in ("val", "valid") else key: path for key, path in value.items()}
        has_paths = all(isinstance(path, str) for path in value.values())
        if value and has_paths and value.keys() <= {"train", "validation", "test"}:
            return value
    elif isinstance(value, str) and value:
        return value
    raise InputError(f"must be a path, or a COCO file for each of train, validation and test, got {value}.")


def _check_scalar(value: Any) -> Any:
    if isinstance(value, list | dict):
        raise InputError(f"must be a number or a word, got {value}.")
    return value


MaskValue = Annotated[int | str, BeforeValidator(_check_mask_value)]


class ModelSection(StrictModel):
    name: str
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    weights: str | None = None
    weights_key: str | None = None  # selects one of several state dicts in the checkpoint
    files: Annotated[tuple[str, ...], Listed] = ()
    pretrained: bool = True
    trained: bool | None = None
    output_kind: OutputKind | None = None
    output: Annotated[str, BeforeValidator(str)] | None = omit_if_default(None)  # a key or an index; dots nest them

    @property
    def distributions(self) -> dict[str, Distribution]:
        """The distribution of each argument that is searched."""
        distributions = {}
        for key, value in self.arguments.items():
            with error_key(f"arguments.{key}"):
                distribution = self._read_argument_distribution(value)
            if distribution is not None:
                distributions[key] = distribution
        return distributions

    @property
    def original_arguments(self) -> dict[str, Any]:
        """The arguments of the original model, which has the largest value of each that is searched."""
        return self.arguments | {key: distribution.largest for key, distribution in self.distributions.items()}

    def _read_argument_distribution(self, value: Any) -> Distribution | None:
        """Return the distribution that an argument's `value` describes, or None if it is a constant."""
        # A user's model may take a list as one argument, but none of the reference networks does.
        if isinstance(value, list) and self.name.startswith("cifar/"):
            return read_distribution(value, _check_scalar)
        if not isinstance(value, dict):
            return None
        if value.keys() == {"choices"}:
            return read_distribution(value["choices"], _check_scalar)
        if "min" in value and "max" in value:
            is_discrete = all(isinstance(bound, int) or is_percent(bound) for bound in (value["min"], value["max"]))
            return read_distribution(value, _check_scalar if is_discrete else parse_number)
        return None

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.distributions and self.weights:
            raise InputError("fit one architecture, so no argument can be a range.", key="weights")
        return self


class DataSection(StrictModel):
    name: str
    arguments: dict[str, JsonValue] = Field(default_factory=dict)
    size: Annotated[tuple[int, int], BeforeValidator(parse_image_size)] | None = None
    crop: Annotated[float, BeforeValidator(_parse_crop)] | None = None
    crop_mode: CropMode | None = None
    channel_order: ChannelOrder | None = None
    max_value: Annotated[int, Field(ge=1, le=65535)] | None = None  # of a pixel in 16-bit files
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] | None = None
    mean: Annotated[tuple[Annotated[float, Field(allow_inf_nan=False)], ...], Listed] | None = None
    std: Annotated[tuple[Annotated[float, Field(gt=0, allow_inf_nan=False)], ...], Listed] | None = None
    classes: Names | None = None
    # A CSV file; false withholds the training split's labels, and "none" reads no labels at all.
    labels: Annotated[bool | str, BeforeValidator(_check_labels)] = omit_if_default(True)
    label_columns: Annotated[Names, Listed] | None = omit_if_default(None)
    label_separator: Annotated[str, Field(min_length=1)] | None = omit_if_default(None)
    boxes: Annotated[str | dict[str, str], BeforeValidator(_check_boxes)] | None = omit_if_default(None)
    masks: str | None = omit_if_default(None)
    mask_values: Annotated[dict[str, str], BeforeValidator(_parse_mask_values)] | None = omit_if_default(None)
    ignore_index: Annotated[tuple[MaskValue, ...], Field(min_length=1), Listed] | None = omit_if_default(None)
    validation: Annotated[int, Field(ge=2)] | None = None
    limit: Annotated[int, Field(ge=10)] | None = None
    shots: Count | None = None
    flip: bool | None = None
    shift: bool | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0

    @property
    def annotation_keys(self) -> list[str]:
        """Those of `labels`, `masks` and `boxes` that name a path."""
        return [key for key in ("labels", "masks", "boxes") if getattr(self, key) not in (None, True, False, "none")]

    @model_validator(mode="before")
    @classmethod
    def _expand_class_mapping(cls, section: Any) -> Any:
        """Move a mapping in `classes` to `mask_values`, so that `classes` is always the list of names."""
        if not isinstance(section, dict):
            return section
        key = "classes" if isinstance(section.get("classes"), dict) else "mask_values"
        if section.get(key) is None or (key == "mask_values" and section.get("classes")):
            return section
        with error_key(key):
            mask_values = _parse_mask_values(section[key])
        return section | {"classes": list(dict.fromkeys(mask_values.values())), "mask_values": mask_values}

    @model_validator(mode="after")
    def _check_targets(self) -> Self:
        if len(self.annotation_keys) > 1:
            raise InputError(f"takes one kind of target, got {' and '.join(self.annotation_keys)}.")
        for value, name in (self.mask_values or {}).items():
            if name not in (self.classes or ()):
                raise InputError(f"must hold every class of mask_values, and lacks {name}.", key="classes")
            if value in map(str, self.ignore_index or ()):
                raise InputError(f"has {value}, which is also the class {name}.", key="ignore_index")
        return self

    @model_validator(mode="after")
    def _check_normalization(self) -> Self:
        if (self.mean is None) != (self.std is None):
            raise InputError("needs both mean and std, or neither.")
        return self


class TaskSection(StrictModel):
    loss: str | None = None
    metric: str | None = None
    better: Literal["higher", "lower"] | None = None
    accuracy: Literal["top-1", "balanced", "map50"] = "top-1"
    type: TaskType | None = omit_if_default(None)
    postprocess: str | None = omit_if_default(None)

    @model_validator(mode="after")
    def _check_metric_direction(self) -> Self:
        if (self.metric is None) != (self.better is None):
            raise InputError("needs both a metric and `better: higher` or `better: lower`, or neither.")
        return self


class TeacherSection(StrictModel):
    images: Count = 20_000
    learning_rate: Rate = 0.02


class TrainSection(StrictModel):
    start: Literal["fitted", "scratch", "few-shot"] = "fitted"
    source: str | None = None  # an export, for its dictionaries or, in few-shot learning, for all its weights
    old_rate: Strength = 0.1
    optimiser: Literal["adamw", "muon", "sgd"] = "muon"
    schedule: Literal["linear", "steps"] = "linear"
    weight_decay: Strength = 0.0
    features: Annotated[float, Field(ge=0, le=1000)] = 60.0
    echo: Annotated[int, Field(ge=1, le=8)] = 3
    images: Count = 3200
    rungs: Annotated[int, Field(ge=1, le=8)] = 4
    batch: Annotated[int, Field(ge=2, le=4096)] = 32
    learning_rate: Annotated[Any, _create_distribution_validator(Rate), Field(validate_default=True)] = 0.03
    adaptive_rate: bool = False  # the default is true with a fitted start and no stated learning_rate
    distillation: Annotated[Any, _create_distribution_validator(Strength), Field(validate_default=True)] = 0.7
    temperature: Annotated[Any, _create_distribution_validator(Temperature), Field(validate_default=True)] = 2.0

    @model_validator(mode="before")
    @classmethod
    def _apply_start_defaults(cls, section: Any) -> Any:
        """Turn distillation off for a start without a fit, whose dense reference has had no teacher either."""
        if not isinstance(section, dict):
            return section
        if section.get("start", "fitted") == "fitted":
            return {"adaptive_rate": "learning_rate" not in section} | section
        return {"distillation": 0, "learning_rate": 0.05, "optimiser": "adamw", "batch": 64} | section

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.start == "few-shot" and not self.source:
            raise InputError(
                "is required for few-shot learning. It is the export that is to learn new classes.", key="source"
            )
        if self.start == "fitted" and self.source:
            raise InputError("needs `start: scratch`, to take its dictionaries, or `start: few-shot`.", key="source")
        return self

    @property
    def distributions(self) -> dict[str, Distribution]:
        return {key: read_distribution(getattr(self, key), float) for key in SEARCHABLE_TRAIN_KEYS}

    @property
    def default_hyperparameters(self) -> dict[str, float]:
        """The median of each distribution, for the trials that do not sample it."""
        return {key: distribution.get_quantile(0.5) for key, distribution in self.distributions.items()}

    @property
    def rung_images(self) -> tuple[int, ...]:
        """The cumulative number of training images at each rung, in whole batches."""
        first_rung_images = math.ceil(self.images / self.batch) * self.batch
        return tuple(first_rung_images * _RUNG_GROWTH_FACTOR**rung for rung in range(self.rungs))


class TargetSection(StrictModel):
    precision: Annotated[tuple[Literal["fp32", "int8"], ...], Field(min_length=1), Listed, Distinct] = ("fp32", "int8")
    threads: Annotated[int, Field(ge=1, le=MAX_THREADS)] = 1
    batch: Annotated[int, Field(ge=1, le=1024)] = 1
    engines: Annotated[tuple[Literal["convsearch", "onnxruntime", "openvino"], ...], Listed, Distinct] = ()
    resolution: Annotated[Any, PlainValidator(_normalize_resolution)] = omit_if_default(None)

    @property
    def resolution_distribution(self) -> Distribution | None:
        return None if self.resolution is None else read_distribution(self.resolution, parse_resolution)


class BudgetSection(StrictModel):
    trials: Count = 40
    time: Annotated[float, BeforeValidator(parse_seconds)] | None = None
    workers: Count | None = None
    cpus: Count | None = None
    gpus: Annotated[int, Field(ge=0)] | None = None
    # In seconds. Study files, the JSON Schema and dumps know it only by its alias.
    stall_timeout: Annotated[float, BeforeValidator(parse_seconds), Field(le=10**6, alias="patience")] = 300
    keep: Annotated[int, Field(ge=0)] = 20


class ReportSection(StrictModel):
    images: bool = False  # embeds training images beside the gate maps


class StudyConfig(StrictModel):
    model: ModelSection
    data: DataSection
    task: TaskSection = TaskSection()
    space: Annotated[list[dict[str, Any]], Field(min_length=1)] | None = None
    teacher: TeacherSection = TeacherSection()
    train: TrainSection = TrainSection()
    target: TargetSection = TargetSection()
    goal: Goal = Goal()
    budget: BudgetSection = BudgetSection()
    report: ReportSection = ReportSection()
    sampler: Literal["tpe", "nsga2", "gp", "random", "grid"] = "tpe"
    planner: bool = True
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 0

    @classmethod
    def from_identity(cls, identity: dict[str, Any]) -> Self:
        """Return the configuration that a run's stored identity holds."""
        document = {key: value for key, value in identity.items() if key not in DIGEST_KEYS}
        for section, values in _VALUES_OF_EARLIER_RUNS.items():
            if isinstance(document.get(section), dict):
                document[section] = values | document[section]
        try:
            with error_location("run.json is damaged"):
                return cls.model_validate(document)
        except InputError as error:
            raise StorageError.from_problems(error.problems) from None
