import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from layers.errors import InputError
from layers.modules.output_adapter import OutputLayout
from search.baseline.spatial_invariance import infer_spatial_augmentation
from search.data.preprocessing import Preprocessing
from search.data.splits import Split
from search.training.augmentation import draw_transform
from search.training.predictions import detect_objects, write_original_predictions
from search.training.scoring import compute_score
from search.training.task import Task
from search.training.teacher_cache import TeacherCache

PAIR = OutputLayout({"small": 0, "large": 1})


def write_split(directory, image_count, side, labels=None):
    pixels = np.random.default_rng(0).integers(256, size=(image_count, side, side, 1), dtype=np.uint8)
    np.save(directory / "validation-pixels.npy", pixels)
    np.save(directory / "validation-labels.npy", np.zeros(image_count, int) if labels is None else labels(pixels))
    return Split(directory, "validation", Preprocessing((1, side, side), (0,), (1,)))


def test_each_output_is_distilled_relative_to_its_own_scale():
    task = Task("regression", loss=None, layout=PAIR)
    teacher = {"small": 1e-3 * torch.randn(64, 2, 4, 4), "large": 1e3 * torch.randn(64, 50) + 1e4}
    for key, unit in (("small", 1e-3), ("large", 1e3)):
        outputs = teacher | {key: teacher[key] + 0.5 * unit}
        assert float(task.compute_distillation_loss(outputs, teacher, 2)) == pytest.approx(0.5**2 / 2, rel=0.1)


def test_a_segmenters_divergence_is_that_of_one_pixel():
    teacher, outputs = torch.randn(2, 8, 5)
    maps = (scores[:, :, None, None].expand(-1, -1, 6, 7) for scores in (teacher, outputs))
    expected = Task().compute_divergence(teacher, outputs)
    assert Task("segmentation").compute_divergence(*maps) == pytest.approx(expected, rel=1e-4)


def test_masks_and_boxes_move_with_their_images():
    pixels = torch.zeros(32, 32, 48, 1, dtype=torch.uint8)
    pixels[:, 5:12, 6:20] = 1
    boxes = [{"boxes": torch.tensor([[6.0, 5, 20, 12]]), "labels": torch.tensor([1])}] * len(pixels)
    transform = draw_transform(pixels, True, True, torch.Generator().manual_seed(0))

    moved = transform.move_pixels(pixels)[..., 0]

    assert len(moved.unique(dim=0)) > 16
    assert torch.equal(transform.move_targets(pixels[..., 0], "masks"), moved)
    for image, target in zip(moved, transform.move_targets(boxes, "boxes"), strict=True):
        y, x = image.nonzero().T
        assert target["boxes"].tolist() == [[x.min(), y.min(), x.max() + 1, y.max() + 1]]


@pytest.mark.parametrize(("max_left", "is_flipped"), [(28, True), (8, False)])
def test_flips_are_off_for_a_class_that_keeps_to_one_side(max_left, is_flipped):
    masks = np.zeros((64, 8, 32), np.uint8)
    for mask, left in zip(masks, np.random.default_rng(0).integers(max_left + 1, size=64), strict=True):
        mask[:, left : left + 4] = 1
    assert infer_spatial_augmentation(masks, 32, ["road", "kerb"]).flip == is_flipped


def test_scoring_masks_and_distilling_them_hold_no_output_of_every_image(tmp_path):
    split = write_split(tmp_path, 256, 128, labels=lambda pixels: pixels[..., 0] // 13)
    task = Task("segmentation", accuracy_kind="miou")

    def segment(images):
        return (np.rint(255 * images) // 13 == np.arange(21)[:, None, None]).astype(np.float32)

    tracemalloc.start()
    score = compute_score(task, segment, split, 1, 1, spread=True)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert (score.metric, score.accuracy, score.margin) == (1, 100, 0)
    assert peak_bytes < 256 * 21 * 128**2 * 4 / 3
    files = set(tmp_path.iterdir())
    assert not TeacherCache(nn.Conv2d(1, 21, 1), split, tmp_path).stores_outputs
    assert set(tmp_path.iterdir()) == files


def test_agreement_of_values_is_the_mean_fraction_of_variance_that_is_reproduced(tmp_path):
    split = write_split(tmp_path, 200, 8)
    task = Task("regression", accuracy_kind="agreement", layout=PAIR)
    write_original_predictions(task, lambda images: {"small": images, "large": 1e3 * images}, split, 8)

    # An engine gives a flat sequence.
    score = compute_score(task, lambda images: (images, 1e3 * (images + 0.5 * 12**-0.5)), split, 1, 2, spread=True)

    assert score.accuracy == pytest.approx(100 * (1 + 0.75) / 2, abs=0.5)
    assert score.metric is None


def test_a_users_metric_gets_the_postprocessed_results_of_all_images(tmp_path):
    split = write_split(tmp_path, 300, 4, labels=lambda pixels: pixels.sum((1, 2, 3)) / np.float32(255))
    task = Task("regression", postprocess=lambda outputs: [{"sum": image.sum()} for image in outputs["large"]])

    def count_matches(results, targets):
        return sum(abs(result["sum"] - target) < 1e-3 for result, target in zip(results, targets, strict=True))

    task = replace(task, layout=PAIR, user_metric=count_matches)
    assert compute_score(task, lambda images: (-images, images), split, 7, 2).metric == 300


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ({"boxes": torch.zeros(1, 4)}, "for each image, got {"),
        ([(torch.zeros(1, 4), torch.zeros(1))], "got a tuple for one"),
        ([{"boxes": torch.zeros(2, 4), "scores": torch.zeros(2, 1), "labels": torch.zeros(2)}], r"'scores': \(2, 1\)"),
    ],
)
def test_detections_of_another_form_are_named(result, message):
    with pytest.raises(InputError, match=rf"task\.postprocess: must return .*{message}"):
        detect_objects(Task("detection", postprocess=lambda _: result), np.zeros((1, 3)))
