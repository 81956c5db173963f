"""Measures what a fit alone keeps of ImageNet ResNet-18, with its 3x3 layers as sparse lookups and no training.

    python -m benchmarks.fits PHOTOGRAPHS [--size 224] [--precision int8] [--effort quick]

PHOTOGRAPHS is searched recursively for JPEG and PNG files. It needs no labels, since the reference is the original.
"""

import random
import resource
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

import spaces
from benchmarks.networks import MODELS
from search.data.preprocessing import Preprocessing

_SUFFIXES = (".jpg", ".jpeg", ".png")


def load_photographs(directory: Path, count: int, size: int) -> Tensor:
    """Return a fixed random sample of the photographs, preprocessed as for ImageNet."""
    paths = sorted(path for path in directory.rglob("*") if path.suffix.lower() in _SUFFIXES)
    if len(paths) < count:
        raise typer.BadParameter(f"{directory} must hold at least {count} JPEG or PNG files, and has {len(paths)}")
    random.Random(0).shuffle(paths)
    preprocessing = Preprocessing((3, size, size), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 0.95, "bicubic")
    pixels = [preprocessing.load_pixels(path) for path in paths[:count]]
    return torch.from_numpy(preprocessing.normalize(np.stack(pixels)))


@torch.no_grad()
def compute_log_probabilities(model: nn.Module, images: Tensor) -> Tensor:
    batches = images.contiguous(memory_format=torch.channels_last).split(8)
    return torch.cat([model(batch).log_softmax(1) for batch in batches])


def main(
    photographs: Annotated[Path, typer.Argument(exists=True, file_okay=False)],
    size: int = 224,
    sparsity: float = 0.75,
    precision: Annotated[
        str, typer.Option(help="int8 prunes in blocks of four. Scores are without rounding.")
    ] = "fp32",
    effort: str = "thorough",
    calibration_images: int = 250,
    test_images: int = 500,
) -> None:
    images = load_photographs(photographs, calibration_images + test_images, size)
    model = MODELS["resnet18"]().eval()
    names = [name for name, module in model.named_modules() if getattr(module, "kernel_size", None) == (3, 3)]
    config = {"family": "lcnn", "dictionary": "100%", "sparsity": sparsity}
    plan = {"precision": precision, "layers": dict.fromkeys(names, config)}
    start_time = time.process_time()
    student = spaces.apply(model, plan, images[:calibration_images], effort=effort)
    cpu_seconds = time.process_time() - start_time
    expected = compute_log_probabilities(model, images[calibration_images:])
    actual = compute_log_probabilities(student, images[calibration_images:])
    agreement = (actual.argmax(1) == expected.argmax(1)).float().mean()
    divergence = F.kl_div(actual, expected, reduction="batchmean", log_target=True)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(
        f"Top-1 agreement {agreement:.1%}, KL divergence {divergence:.3f}, "
        f"fitted in {cpu_seconds:.0f} CPU seconds, peak memory {peak_gigabytes:.1f} GB"
    )


if __name__ == "__main__":
    typer.run(main)
