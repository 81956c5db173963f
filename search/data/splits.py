"""Reads a run's decoded splits."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layers.backends.registry import Runner
from search.config.kinds import TargetKind
from search.data.preprocessing import Preprocessing
from search.data.record_files import read_records
from search.storage.run_directory import RunDirectory

RECORD_KINDS = ("boxes", "records")  # their targets vary in length, so a batch of them is a list


@dataclass(frozen=True)
class Split:
    directory: Path
    name: str
    inputs: Preprocessing

    @cached_property
    def _count(self) -> int:
        return len(self._map_array("labels"))

    def __len__(self) -> int:
        return self._count

    @cached_property
    def target_kind(self) -> TargetKind:
        """The form that `read_targets` returns. It is "none" for a split without targets, even if others have them."""
        kind_file = get_kind_path(self.directory, self.name)
        if kind_file.exists():
            kind: TargetKind = json.loads(kind_file.read_bytes())["target_kind"]
            return kind
        # Earlier runs have only these two kinds, and no such file.
        labels = self._map_array("labels")
        return "classes" if labels.ndim == 1 and labels.dtype.kind == "i" else "arrays"

    @property
    def has_targets(self) -> bool:
        return self.target_kind != "none"

    @property
    def labels(self) -> NDArray[Any]:
        """The targets of all rows, or zeros for RECORD_KINDS. `read_targets` needs memory only for its rows."""
        return self.read_rows("labels", slice(None))

    @property
    def size_bytes(self) -> int:
        return get_array_path(self.directory, self.name, "pixels").stat().st_size

    def with_input_size(self, size: Sequence[int] | None) -> Self:
        """Return the split whose `read_images` gives that height and width, or for None the decoded size."""
        return replace(self, inputs=self.inputs.with_input_size(size))

    def with_runner_size(self, run: Runner) -> Self:
        """Return the split at the size of `run.input_shape`. For a runner without one, return it unchanged."""
        shape = getattr(run, "input_shape", None)
        return self.with_input_size(shape[1:]) if shape else self

    def read_rows(self, kind: str, index: Any) -> NDArray[Any]:
        """Return a copy of the rows at `index`. `kind` is "pixels", which are NHWC, or "labels"."""
        return np.array(self._map_array(kind)[index])

    def read_targets(self, index: Any) -> Any:
        """Return the targets of the rows at `index`: a list for RECORD_KINDS, and otherwise an array."""
        if self.target_kind not in RECORD_KINDS:
            return self.read_rows("labels", index)
        ranges = self.read_rows("ranges", index)
        records = read_records(self._map_array("records"), ranges.reshape(-1, 2))
        return records if ranges.ndim == 2 else records[0]

    def read_images(self, index: Any) -> Tensor:
        """Return the rows at `index` as a normalized NCHW batch."""
        return torch.from_numpy(self.inputs.normalize(self.read_rows("pixels", index)))

    def _map_array(self, kind: str) -> NDArray[Any]:
        # A persistent memory map would keep every page that was ever read resident in this process.
        return np.load(get_array_path(self.directory, self.name, kind), mmap_mode="r")


def get_array_path(directory: Path, split: str, kind: str) -> Path:
    return directory / f"{split}-{kind}.npy"


def get_kind_path(directory: Path, split: str) -> Path:
    return directory / f"{split}-targets.json"


def open_split(directory: Path, name: str) -> Split:
    """Return the split `name` of a run's data `directory`."""
    baseline_config = RunDirectory(directory.parent).read_baseline_config()
    return Split(directory, name, Preprocessing.from_stored(baseline_config))
