"""A run as it is at another input size."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from layers.ir.graph import INPUT
from layers.ir.serialization import read_graph
from search.storage.run_directory import RunDirectory


@dataclass(frozen=True)
class ResizedRun(RunDirectory):
    """The record and the images of the run at `path`, with trials that have been rebuilt in `trials_directory`."""

    trials_directory: Path

    def get_trial_path(self, number: int) -> Path:
        return self.trials_directory / f"{number:d}"

    @cached_property
    def input_shape(self) -> tuple[int, ...]:
        return read_graph(self.original).values[INPUT].shape

    @property
    def input_size(self) -> tuple[int, ...]:
        return self.input_shape[1:]
