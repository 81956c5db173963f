"""Runs an export on image files, with its study's preprocessing. Imports no torch."""

import math
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import layers
from layers.backends.registry import Runner
from layers.errors import InputError
from layers.ir.export_directory import MANIFEST_FILE
from layers.ir.graph import INPUT, Graph
from layers.ir.output_structure import flatten_outputs, map_leaves
from search.config.kinds import CLASS_TASK_TYPES, OutputKind
from search.data.image_directory import list_image_files
from search.data.preprocessing import Preprocessing
from search.deployment.manifest import read_manifest
from search.deployment.mask_files import list_mask_paths, write_mask
from search.storage.schemas import ExportManifest

_BATCH_SIZE = 32
_MAX_DECODING_THREADS = 8


def predict_files(directory: Path, paths: Iterable[Path], top: int, mask_directory: Path) -> list[dict[str, Any]]:
    """Return the prediction for each image: a classifier's `top` classes, a segmenter's mask, or the raw output."""
    manifest, preprocessing = read_manifest(directory)
    files = collect_image_files(paths)
    if top < 1:
        raise InputError(f"top must be 1 or more, got {top}.")
    mask_paths = list_mask_paths(files, mask_directory) if manifest.task == "segmentation" else []
    model = open_checked_export(directory)
    predictions: list[dict[str, Any]] = []
    for batch in iterate_image_batches(files, preprocessing):
        # A batch of masks' scores can be hundreds of times its images' size.
        for images in np.split(batch, len(batch) if mask_paths else 1):
            outputs = model(images)
            for row in range(len(images)):
                index = len(predictions)
                output = map_leaves(itemgetter(row), outputs)
                if mask_paths:
                    scores = flatten_outputs(output)[0][manifest.main_output]
                    prediction = write_mask(scores, files[index], mask_paths[index], manifest, preprocessing)
                else:
                    prediction = _describe_output(output, manifest, top)
                predictions.append({"file": files[index]} | prediction)
    return predictions


def open_checked_export(directory: Path) -> Runner:
    model: Any = layers.load(directory)
    check_graph_matches_manifest(directory, model.graph)
    return model


def check_graph_matches_manifest(directory: Path, graph: Graph) -> None:
    """Raise InputError unless an export's graph has the input shape and the classes of its manifest."""
    manifest, preprocessing = read_manifest(directory)
    if graph.values[INPUT].shape != preprocessing.shape or not _matches_classes(graph, manifest):
        raise InputError(f"{directory / MANIFEST_FILE} has other inputs or classes than the model beside it.")


def _matches_classes(graph: Graph, manifest: ExportManifest) -> bool:
    if manifest.main_output >= len(graph.outputs):
        return False
    output_shape = graph.values[graph.outputs[manifest.main_output]].shape
    if manifest.task == "multi-label":
        return math.prod(output_shape) == len(manifest.classes)
    if not manifest.classifies:
        return manifest.task != "segmentation" or len(output_shape) >= 2
    if manifest.output_kind.startswith("binary-"):
        return len(manifest.classes) == 2 and math.prod(output_shape) == 1
    return output_shape == (len(manifest.classes),)


def collect_image_files(paths: Iterable[Path]) -> list[str]:
    """Return the files among `paths`, and the images under the directories among them."""
    files = []
    for path in paths:
        if path.is_dir():
            images = list_image_files(path)
            if not images:
                raise InputError(f"{path} holds no images.")
            files += images
        elif path.is_file():
            files.append(str(path))
        else:
            raise InputError(f"There is no file {path}.")
    return files


def iterate_image_batches(files: list[str], preprocessing: Preprocessing) -> Iterator[NDArray[np.float32]]:
    """Yield the preprocessed images in order, decoding a bounded number of batches ahead."""
    if preprocessing.ready:
        raise InputError(
            "This model was fed by its data set's own transform, which the export does not hold. "
            "Apply that in Python, and call layers.load(DIR) on the result."
        )
    # Each thread decodes a whole batch, since a small image is less work than handing it to a thread.
    file_batches = [files[start : start + _BATCH_SIZE] for start in range(0, len(files), _BATCH_SIZE)]
    thread_count = min(_MAX_DECODING_THREADS, os.cpu_count() or 1)
    with ThreadPoolExecutor(thread_count) as pool:
        for start in range(0, len(file_batches), thread_count):
            yield from pool.map(partial(_load_batch, preprocessing), file_batches[start : start + thread_count])


def _load_batch(preprocessing: Preprocessing, files: list[str]) -> NDArray[np.float32]:
    images = []
    for file in files:
        try:
            images.append(preprocessing.load_pixels(file))
        except Exception as error:  # Pillow's decoders have no common exception class
            raise InputError(f"{file} cannot be read: {error}") from None
    return preprocessing.normalize(np.stack(images))


def _describe_output(outputs: Any, manifest: ExportManifest, top: int) -> dict[str, Any]:
    if manifest.task not in CLASS_TASK_TYPES:
        return {"output": map_leaves(lambda output: output.tolist(), outputs)}
    output = flatten_outputs(outputs)[0][manifest.main_output]
    if manifest.task == "multi-label":
        probabilities = np.array([compute_probabilities(score, manifest.output_kind)[1] for score in output.ravel()])
        label_count = int((probabilities > 0.5).sum())
        likeliest = _select_top_classes(probabilities, manifest.classes, max(top, label_count))
        return {"labels": list(likeliest)[:label_count], "probabilities": likeliest}
    top_classes = _select_top_classes(compute_probabilities(output, manifest.output_kind), manifest.classes, top)
    return {"label": next(iter(top_classes)), "probabilities": top_classes}


def compute_probabilities(output: NDArray[Any], kind: OutputKind) -> NDArray[np.float64]:
    """Return each class's probability from a classifier's output for one image."""
    scores = np.ravel(output).astype(np.float64)
    if kind == "probabilities":
        return scores
    if kind == "binary-probability":
        return np.array([1 - scores[0], scores[0]])
    if kind == "binary-logit":
        scores = np.array([0, scores[0]])
    odds = np.exp(scores - scores.max())
    return np.asarray(odds / odds.sum())


def _select_top_classes(probabilities: NDArray[Any], classes: list[str], count: int) -> dict[str, float]:
    """Return the `count` largest probabilities by class name, in descending order."""
    top_classes: dict[str, float] = {}
    for index in np.argsort(-probabilities, kind="stable")[:count]:
        name = classes[index]
        while name in top_classes:  # two classes may have one name, as ImageNet's cranes do
            name = f"{name} (class {index})"
        top_classes[name] = round(float(probabilities[index]), 4)
    return top_classes
