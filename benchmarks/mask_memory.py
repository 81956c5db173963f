"""Peak memory and disk of a segmentation study with 21 classes at 512 px, for several numbers of images.

python -m benchmarks.mask_memory [COUNT ...]

Each study runs in a process of its own, with its trial inside that process.
"""

import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from PIL import Image
from torch import nn
from torch.utils.data import Dataset

import search
from search.execution.in_process import InProcessExecutor

CLASS_COUNT = 21
SIDE = 512
_SETTINGS = ["teacher.images=16", "train.images=16", "train.batch=4", "train.rungs=1", "planner=false"]
_SETTINGS += ["model.trained=false", "target.engines=[convsearch,onnxruntime]", "target.precision=int8"]
_SETTINGS += [f"data.size={SIDE}", "data.mean=0.5", "data.std=0.5"]


class _Patches(Dataset[tuple[Image.Image, Image.Image]]):
    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[Image.Image, Image.Image]:
        labels = np.random.default_rng(index).integers(CLASS_COUNT, size=(8, 8), dtype=np.uint8)
        mask = Image.fromarray(labels).resize((SIDE, SIDE), Image.Resampling.NEAREST)
        return mask.point(lambda label: 12 * label).convert("RGB"), mask


def measure_study(image_count: int) -> tuple[int, int, int]:
    """Return the bytes of peak memory, of the run's decoded images and masks, and of its other files."""
    model = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU())
    model.extend([nn.Conv2d(32, CLASS_COUNT, 1), nn.Upsample(scale_factor=8, mode="bilinear")])
    with TemporaryDirectory() as directory, patch("search.pipeline.runner.LocalExecutor", InProcessExecutor):
        results = search.optimize(model, _Patches(image_count), out=directory, time=None, trials=1, settings=_SETTINGS)
        assert not results.failures, results.failures
        sizes = {path: path.stat().st_blocks * 512 for path in Path(directory).rglob("*")}
        data_bytes = sum(size for path, size in sizes.items() if path.parent == results.directory.data)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, data_bytes, sum(sizes.values()) - data_bytes


def main() -> None:
    print("| Images | Their outputs, GB | Peak memory, GB | Images and masks on disk, MB | Other files, MB |")
    for image_count in map(int, sys.argv[1:] or (160, 640)):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            peak_bytes, data_bytes, other_bytes = pool.submit(measure_study, image_count).result()
        output_bytes = 4 * CLASS_COUNT * SIDE**2 * image_count
        print(
            f"| {image_count:,} | {output_bytes / 1e9:.1f} | {peak_bytes / 1e9:.1f} | {data_bytes / 1e6:.0f} "
            f"| {other_bytes / 1e6:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
