"""Measures how often calibrated int8 gives the float model's top-1 class, for our quantizer and the rivals' own.

    python -m benchmarks.agreement PHOTOGRAPHS [--model TIMM_NAME ...] [--cache DIRECTORY]

Every quantizer is calibrated on the same images of PHOTOGRAPHS/train, and scored on images of PHOTOGRAPHS/test.
"""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from numpy.typing import NDArray
from torch import Tensor

import layers
from benchmarks.deployed_networks import load_pretrained_model
from benchmarks.images import load_images
from benchmarks.rival_cache import DEFAULT_CACHE, create_cache_entry, open_exported_graph
from benchmarks.rivals import FP32_FILE, list_rivals, open_rival
from layers.ir.graph import compute_fingerprint
from search.benchmarking.host_info import get_host_info
from search.system.atomic import atomic_write

DEFAULT_MODELS = ("mobilenetv2_100.ra_in1k", "mobilenetv3_small_100.lamb_in1k")
IMAGE_SIZE = 224
CALIBRATION_IMAGE_COUNT = 128
TEST_IMAGE_COUNT = 500

Classes = NDArray[np.int64]


@torch.no_grad()
def predict_classes(runner: Callable[[Any], Any], images: Any) -> Classes:
    """Return the top-1 class of each image. `images` is a tensor or an array, whichever `runner` takes."""
    return np.array([int(runner(image[None]).argmax()) for image in images])


def _load_or_predict(path: Path, open_runner: Callable[[], Any], images: Any) -> Classes:
    if not path.exists():
        with atomic_write(path) as temporary_path:
            np.save(temporary_path, predict_classes(open_runner(), images))
    return np.load(path)


def _print_agreement(name: str, classes: Classes, expected: Classes) -> None:
    fraction = float(np.mean(classes == expected))
    standard_error = math.sqrt(fraction * (1 - fraction) / len(expected))
    print(f"  {name:32}{fraction:6.1%} +- {standard_error:.1%}", flush=True)


def report_model(name: str, calibration_images: Tensor, test_images: Tensor, cache: Path, rivals_only: bool) -> None:
    print(f"\n{name}: top-1 agreement with the float model on {len(test_images)} images", flush=True)
    model = load_pretrained_model(name)
    test_array = test_images.numpy()
    key = compute_fingerprint(calibration_images.numpy()) + compute_fingerprint(test_array)
    entry = create_cache_entry(cache, name.replace("/", "-"), model, calibration_images, key=key)
    expected = _load_or_predict(entry.get_result_path("torch", ".npy"), lambda: model, test_images)
    for rival in list_rivals():
        if rival.file_name == FP32_FILE:
            continue
        if failure := entry.prepare_rival(rival):
            print(f"  {rival.name:32}FAILED: {failure}")
            continue
        open_runner = partial(open_rival, rival, entry.directory, thread_count=1)
        classes = _load_or_predict(entry.get_result_path(rival.name, ".npy"), open_runner, test_array)
        _print_agreement(rival.name, classes, expected)
    if rivals_only:
        return

    compiled = layers.compile(model, calibration_images, 1, "int8")
    _print_agreement("ours", predict_classes(compiled, test_array), expected)
    exports = open_exported_graph(compiled.graph, test_images[:1], thread_count=1)
    for export_name, runner in exports.runners.items():
        _print_agreement(export_name, predict_classes(runner, test_array), expected)
    for export_name, failure in exports.failures.items():
        print(f"  {export_name:32}FAILED: {failure}")


def main(
    photographs: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="Has train and test directories.")],
    models: Annotated[list[str] | None, typer.Option("--model", help="A pretrained model's name in timm.")] = None,
    cache: Annotated[Path, typer.Option(help="The directory for the rivals' files and predictions.")] = DEFAULT_CACHE,
    rivals_only: Annotated[bool, typer.Option("--rivals-only", help="Omit our quantizer.")] = False,
) -> None:
    print(get_host_info())
    calibration_images = load_images(IMAGE_SIZE, CALIBRATION_IMAGE_COUNT, directory=photographs / "train")
    test_images = load_images(IMAGE_SIZE, TEST_IMAGE_COUNT, directory=photographs / "test")
    for name in models or DEFAULT_MODELS:
        report_model(name, calibration_images, test_images, cache, rivals_only)


if __name__ == "__main__":
    typer.run(main)
