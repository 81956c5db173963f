"""The schemas of run.json, inputs.json and manifest.json. A file may be damaged or untrusted, so it is validated."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from sqlite3 import DatabaseError
from typing import Annotated, Any, Literal, NotRequired, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator, with_config
from typing_extensions import TypedDict

from layers.errors import StorageError
from layers.options import omit_if_default
from search.config.kinds import ChannelOrder, CropMode, OutputKind, TaskType
from search.config.objectives import Goal

Real = Annotated[float, Field(gt=-1e30, lt=1e30)]
Positive = Annotated[float, Field(gt=1e-30, lt=1e30)]
NonNegativeInt = Annotated[int, Field(ge=0, lt=2**63)]
_Dimension = Annotated[int, Field(ge=1, le=2**14)]


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Raise StorageError for the errors that parsing a damaged file causes."""
    try:
        yield
    except StorageError:
        raise
    except ValidationError as error:
        problem = error.errors()[0]
        raise StorageError(f"{path} is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None
    except (DatabaseError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise StorageError(f"{path} is damaged: {error!r}") from None


@with_config(ConfigDict(extra="allow"))
class HostInfo(TypedDict):
    """The machine that made a measurement."""

    node: NotRequired[str]  # its name in a cluster
    cpu: str
    processor: NotRequired[str]
    cores: NotRequired[int | None]
    threads: NotRequired[int]  # of a device's benchmark program, which need not be the study's
    kernels: str
    system: NotRequired[str]
    versions: dict[str, str]


class _Schema(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True, serialize_by_alias=True)


class StoredModel(_Schema):
    name: str
    arguments: dict[str, Any]
    weights: str | None
    files: list[str]


class _StoredData(_Schema):
    name: str
    limit: int | None = None


class StoredTask(_Schema):
    loss: str | None = None
    metric: str | None = None
    better: str | None = None
    accuracy: str = "top-1"
    postprocess: str | None = None


class _TimingConfig(_Schema):
    threads: Annotated[int, Field(ge=1, le=256)]
    batch: Annotated[int, Field(ge=1, le=1024)]


class _StoredTarget(_TimingConfig):
    precision: list[str]
    engines: list[str]


class StoredStudy(_Schema):
    """The keys of a stored study that readers of results need. Unlike `StudyConfig`, it imports quickly."""

    model: StoredModel
    data: _StoredData
    task: StoredTask
    target: _StoredTarget
    goal: Goal
    files: dict[str, str]  # digests of the user's files, by path


class _StoredReport(_Schema):
    images: bool = False


class RunRecord(_Schema):
    """The schema of run.json. Formats 1 and 2 have only the first two keys."""

    format: int
    identity: dict[str, Any] = Field(alias="study")  # the study's settings, and digests of what they name
    stated_keys: list[str] | None = None
    budget: dict[str, Any] = Field(default_factory=dict)
    report: _StoredReport = Field(default_factory=_StoredReport)

    @cached_property
    def study(self) -> StoredStudy:
        return StoredStudy.model_validate(self.identity)


class StoredPlanLayer(_Schema):
    """The keys of a plan's layer that readers of results need."""

    family: str
    sparsity: Real = 0


class StoredPreprocessing(_Schema):
    shape: Annotated[list[_Dimension], Field(min_length=3, max_length=3)]
    mean: list[Real]
    std: list[Positive]
    crop: Annotated[float, Field(ge=0.1, le=1)] | None
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"]
    ready: bool  # the data set gives floats, which are neither resized nor scaled
    # The defaults describe runs of formats 1 and 2, and exports of format 1.
    crop_mode: CropMode = "center"
    channel_order: ChannelOrder = "rgb"
    max_value: Annotated[int, Field(ge=1, le=65535)] = 65535
    exact_resize: bool = False  # resized and cropped exactly as torchvision does
    # The height and width to which an image is resized, cropped and normalized, before it is reduced to `shape`.
    decoded_size: Annotated[list[_Dimension], Field(min_length=2, max_length=2)] | None = omit_if_default(None)

    @model_validator(mode="after")
    def _check_channel_counts(self) -> Self:
        if not len(self.mean) == len(self.std) in (1, self.shape[0]):
            raise ValueError("needs a mean and a deviation for each channel")
        return self


class StoredClasses(_Schema):
    classes: list[str]
    classifies: bool
    output_kind: OutputKind = "logits"
    task_type: TaskType | None = None  # runs of formats 1 and 2, and exports of format 1, have only `classifies`
    main_output: NonNegativeInt = 0  # an index among the flattened outputs

    @property
    def task(self) -> TaskType:
        return self.task_type or ("classification" if self.classifies else "regression")


class TaskConfig(StoredClasses):
    """The decisions from which a task is built."""

    flip: bool | None = None  # None: enabled for classifiers
    shift: bool | None = None
    output_structure: Any = 0  # as from `encode_structure`
    is_imitation: bool = False  # training has no targets, or no loss for them
    scores_agreement: bool = False  # with the original, since there are no targets or no metric for them


class BaselineConfig(StoredPreprocessing, TaskConfig):
    """The schema of data/inputs.json: all decisions about the model and the data that a resumed run reuses."""

    trained: bool = False  # the user's weights were used unchanged, so they may have seen the training images
    deduplicated: bool = False
    validation_seen: bool = False  # those images may have been seen in training or selection
    test_seen: bool = False


class _ExportMeasurement(_TimingConfig):
    model_config = ConfigDict(extra="allow")  # the other fields of a `Point`

    latency_ms: Positive
    engine: str
    machine: HostInfo


class ExportManifest(StoredClasses):
    """The keys of manifest.json that readers need."""

    input: StoredPreprocessing
    measured: _ExportMeasurement
    resized_from: dict[str, Any] | None = None  # in an export at another input size: the run's shape and figures
