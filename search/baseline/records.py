"""The results of inferring or restoring a study's baseline."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from layers.errors import InputError
from search.data.preprocessing import Preprocessing
from search.data.source import DatasetSource
from search.storage.schemas import BaselineConfig

StatusCallback = Callable[[str], None]  # receives "stage: detail", or only the detail within a stage

STATED_EVIDENCE = "stated in the study"


@dataclass(frozen=True)
class Decision:
    key: str  # the study key that overrides it
    value: Any  # in the form that the key accepts
    evidence: str


@dataclass(frozen=True)
class Baseline:
    """A model and a split data set, with the same classes and input shape."""

    model: nn.Module  # normalized
    source: DatasetSource
    inputs: Preprocessing
    config: BaselineConfig
    decisions: tuple[Decision, ...] = ()
    notes: tuple[str, ...] = ()
    error: InputError | None = None  # why the weights may be neither used nor retrained
    needs_download: bool = False  # `model` does not have its published weights yet
