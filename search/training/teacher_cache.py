"""The original model's outputs on the training images, which trials distill.

Each row is computed when a trial first needs it, into a file that the workers share. So a large data set costs only
as much as is seen of it. Only a single vector is stored. For maps or several outputs, training runs the teacher itself.
"""

from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from filelock import FileLock
from numpy.lib.format import open_memmap
from numpy.typing import NDArray
from torch import Tensor, nn

from layers.fitting.mixed_precision import run_inference, sample_outputs
from layers.ir.output_structure import concatenate_outputs, map_leaves
from search.data.splits import Split
from search.system.atomic import atomic_write

TEACHER_OUTPUTS_FILE = "outputs.npy"
_FLOAT_BYTES = 4


class TeacherCache:
    def __init__(self, model: nn.Module, split: Split, directory: Path) -> None:
        self.model = model
        self._split = split
        self._path = directory / TEACHER_OUTPUTS_FILE
        self._samples: dict[int, Any] = {}  # by row, where the outputs are not stored
        outputs = run_inference(model, split.read_images(slice(1)))
        self.stores_outputs = isinstance(outputs, Tensor) and outputs.ndim <= 2
        if not self.stores_outputs:
            return
        self._output_shape = outputs.shape[1:]
        self._output_size = self._output_shape.numel()
        with FileLock(directory / ".lock"):
            if not self._path.exists():
                with atomic_write(self._path) as path:
                    # The last column flags a computed row. The file is sparse, so other rows take no disk space.
                    open_memmap(path, "w+", np.float32, (len(split), self._output_size + 1))
        self._header_bytes = np.load(self._path, mmap_mode="r").offset

    def sample_outputs(self, indices: NDArray[Any]) -> Any:
        """Return `sample_outputs` of those rows. They stay in memory, so the rows must be from a small set."""
        if self.stores_outputs:
            return self(indices)
        if missing_indices := [index for index in indices.tolist() if index not in self._samples]:
            outputs = sample_outputs(self.model, self._split.read_images(missing_indices))
            for position, index in enumerate(missing_indices):
                self._samples[index] = map_leaves(itemgetter(slice(position, position + 1)), outputs)
        return concatenate_outputs([self._samples[index] for index in indices.tolist()], torch.cat)

    def __call__(self, indices: NDArray[Any]) -> Tensor:
        # Not memory-mapped, so that a full disk is an error rather than a signal.
        with self._path.open("r+b", buffering=0) as file:
            # The flag is read first, since another worker may be writing that row.
            is_cached = [any(self._read_floats(file, index, self._output_size, 1)) for index in indices]
            missing_indices = indices[~np.array(is_cached)]
            if len(missing_indices):
                self._compute_rows(file, missing_indices)
            content = bytearray().join(self._read_floats(file, index, 0, self._output_size) for index in indices)
        return torch.from_numpy(np.frombuffer(content, np.float32)).view(-1, *self._output_shape)

    def _compute_rows(self, file: BinaryIO, indices: NDArray[Any]) -> None:
        outputs = run_inference(self.model, self._split.read_images(indices)).numpy()
        for index, row in zip(indices, outputs, strict=True):
            self._seek_cell(file, index, 0)
            file.write(row.tobytes())
            file.write(np.float32(1).tobytes())

    def _read_floats(self, file: BinaryIO, row: int, column: int, count: int) -> bytes:
        self._seek_cell(file, row, column)
        return file.read(_FLOAT_BYTES * count)

    def _seek_cell(self, file: BinaryIO, row: int, column: int) -> None:
        file.seek(self._header_bytes + _FLOAT_BYTES * (int(row) * (self._output_size + 1) + column))
