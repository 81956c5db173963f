"""Runs a model over a split, and reduces each batch's outputs to predictions in the form of the task's targets."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from operator import itemgetter
from typing import Any, assert_never

import numpy as np
import torch
from numpy.typing import NDArray

from layers.backends.registry import Runner
from layers.error_context import error_key
from layers.errors import InputError
from layers.ir.output_structure import concatenate_outputs, flatten_outputs, map_leaves
from search.data.splits import Split, get_array_path
from search.metrics.detection import MAX_DETECTIONS, Boxes
from search.storage.validation_data import ORIGINAL_PREDICTIONS
from search.system.atomic import atomic_write
from search.training.losses import resize_logits
from search.training.task import Task, convert_to_tensors

_MAX_CHUNK_IMAGES = 128
_MAX_CHUNK_BYTES = 32 * 2**20  # of outputs
_SAMPLED_VALUE_COUNT = 512  # of each output of an image, in a regression
_DETECTION_KEYS = ("boxes", "scores", "labels")


def iterate_outputs(run: Runner, split: Split, batch_size: int, thread_count: int) -> Iterator[tuple[slice, Any]]:
    """Yield consecutive rows and their outputs, a bounded amount at a time. Every call gets `batch_size` images."""

    def compute_chunk(rows: slice) -> Any:
        row_count = rows.stop - rows.start
        padded_rows = np.arange(rows.start, rows.stop + -row_count % batch_size) % len(split)
        images = split.read_images(padded_rows).numpy()
        batches = [run(batch) for batch in images.reshape(-1, batch_size, *images.shape[1:])]
        return map_leaves(itemgetter(slice(row_count)), concatenate_outputs(batches, np.concatenate))

    first_rows = slice(0, min(batch_size, len(split)))
    outputs = compute_chunk(first_rows)
    image_bytes = sum(output[:1].nbytes for output in flatten_outputs(outputs)[0])
    yield first_rows, outputs
    chunk_size = batch_size * max(1, min(_MAX_CHUNK_IMAGES, _MAX_CHUNK_BYTES // image_bytes) // batch_size)
    starts = range(first_rows.stop, len(split), chunk_size)
    chunks = [slice(start, min(start + chunk_size, len(split))) for start in starts]
    with ThreadPoolExecutor(thread_count) as pool:
        for start in range(0, len(chunks), thread_count):
            group = chunks[start : start + thread_count]
            # No thread runs while the caller does, since the user's functions change the working directory.
            yield from zip(group, list(pool.map(compute_chunk, group)), strict=True)


def predict_targets(task: Task, outputs: Any, split: Split) -> Any:
    """Return classes, rows of 0 and 1, masks, a list of detections, or values sampled as [image, output, value]."""
    size = split.inputs.pixel_size
    match task.type:
        case "classification":
            return task.predict_classes(outputs)
        case "multi-label" | "segmentation":
            logits = task.get_logits(torch.tensor(task.layout.get_main(outputs)))
            if task.type == "segmentation":
                logits = resize_logits(logits, size)
            return logits.max(1).indices.numpy().astype(np.min_scalar_type(logits.shape[1] - 1))
        case "detection":
            scale = np.tile(np.divide(size, split.inputs.shape[1:])[::-1], 2)
            return [image | {"boxes": image["boxes"] * scale} for image in detect_objects(task, outputs)]
        case "regression":
            return np.stack([_sample_values(output) for output in task.layout.list_leaves(outputs)], 1)
        case _:
            assert_never(task.type)


def _sample_values(output: NDArray[Any]) -> NDArray[Any]:
    values = output.reshape(len(output), -1)
    # Cyclic, so that a small output has all of its values.
    return values[:, np.resize(np.random.default_rng(0).permutation(values.shape[1]), _SAMPLED_VALUE_COUNT)]


def postprocess_outputs(task: Task, outputs: Any) -> Any:
    """Return what the user's metric takes for a batch, with arrays in place of tensors."""
    selected = task.select_outputs(outputs)
    if not task.postprocess:
        return selected
    with error_key("task.postprocess"), torch.no_grad():
        result = task.postprocess(convert_to_tensors(selected))
    # A copy, since a view would keep the batch's outputs in memory.
    return map_leaves(lambda leaf: leaf.cpu().numpy().copy() if isinstance(leaf, torch.Tensor) else leaf, result)


def detect_objects(task: Task, outputs: Any) -> list[Boxes]:
    """Return each image's best detections, in the pixels of the model's input."""
    images = postprocess_outputs(task, outputs)
    rule = "must return a dict of boxes (K, 4), scores (K,) and labels (K,) for each image"
    if not isinstance(images, Sequence) or len(images) != len(task.layout.get_main(outputs)):
        raise InputError(f"{rule}, got {images!r:.60}.", key="task.postprocess")
    detections = []
    for image in images:
        if not isinstance(image, Mapping):
            raise InputError(f"{rule}, got a {type(image).__name__} for one.", key="task.postprocess")
        shapes = {key: np.shape(value) for key, value in image.items()}
        length = shapes.get("boxes", ())[:1]
        if [shapes.get(key) for key in _DETECTION_KEYS] != [(*length, 4), length, length]:
            raise InputError(f"{rule}, got the shapes {shapes}.", key="task.postprocess")
        best = np.argsort(-np.asarray(image["scores"]), kind="stable")[:MAX_DETECTIONS]
        detections.append({key: np.asarray(image[key])[best] for key in _DETECTION_KEYS})
    return detections


def write_original_predictions(task: Task, run: Runner, split: Split, batch_size: int) -> None:
    """Store the predictions of the original, `run`, with which agreement is measured."""
    with (
        atomic_write(get_array_path(split.directory, split.name, ORIGINAL_PREDICTIONS)) as path,
        path.open("wb") as file,
    ):
        for rows, outputs in iterate_outputs(run, split, batch_size, 1):
            predictions = predict_targets(task, outputs, split)
            array = _pad_detections(predictions) if task.type == "detection" else np.ascontiguousarray(predictions)
            if not rows.start:
                header = np.lib.format.header_data_from_array_1_0(array) | {"shape": (len(split), *array.shape[1:])}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(array.data)


def _pad_detections(detections: list[Boxes]) -> NDArray[np.float32]:
    rows = np.full((len(detections), MAX_DETECTIONS, 6), np.nan, np.float32)
    for image_rows, image in zip(rows, detections, strict=True):
        image_rows[: len(image["boxes"])] = np.column_stack([image[key] for key in _DETECTION_KEYS])
    return rows


def read_expected(task: Task, split: Split, rows: slice) -> Any:
    """Return the targets of those rows or, for agreement, the original's predictions."""
    if task.accuracy_kind != "agreement":
        return split.read_targets(rows)
    stored = split.read_rows(ORIGINAL_PREDICTIONS, rows)
    if task.type != "detection":
        return stored
    # Detectors differ in their scores' scale, so the confident boxes are those above half of the highest score.
    min_score = np.nan_to_num(stored[..., 4]).max() / 2
    confident = [image[image[:, 4] >= min_score] for image in stored]
    return [{"boxes": image[:, :4], "labels": image[:, 5].astype(np.int64)} for image in confident]
