import numpy as np
import pytest

from search.metrics.detection import AveragePrecision
from search.metrics.overlap import compute_f1, compute_iou, count_labels, count_pixels

NEAR_BOX, FAR_BOX = [0, 0, 10, 10], [50, 50, 60, 60]


def create_boxes(boxes, labels, **others):
    arrays = {key: np.array(values) for key, values in others.items()}
    return {"boxes": np.array(boxes, float).reshape(-1, 4), "labels": np.array(labels, int)} | arrays


def test_iou_equals_that_of_the_whole_split_without_ignored_pixels_and_absent_classes():
    predicted, expected = np.random.default_rng(0).integers(3, size=(2, 6, 9, 7)).astype(np.uint8)
    expected[:, :2] = 255
    predicted[:, -1] = 3  # a class that no mask has

    iou = compute_iou(count_pixels(predicted, expected, 4))

    for label in range(3):
        is_predicted, is_expected = predicted[:, 2:] == label, expected[:, 2:] == label
        assert iou[label] == pytest.approx((is_predicted & is_expected).sum() / (is_predicted | is_expected).sum())
    assert np.isnan(iou[3])


def test_f1_is_the_harmonic_mean_of_precision_and_recall():
    counts = count_labels(np.array([[1], [1], [1], [1], [0]]), np.array([[1], [0], [0], [0], [1]]))
    assert compute_f1(counts) == pytest.approx([2 / (1 / 0.25 + 1 / 0.5)])


def test_a_false_detection_above_a_true_one_halves_the_precision_unless_a_resample_lacks_it():
    targets = [create_boxes([NEAR_BOX], [2]), create_boxes([], [])]
    detections = [create_boxes([NEAR_BOX], [2], scores=[0.5]), create_boxes([FAR_BOX], [2], scores=[0.9])]
    precision = AveragePrecision(detections, targets, is_strict=True)

    np.testing.assert_allclose(precision.compute_by_class(np.array([0, 1])), [np.nan, np.nan, 0.5])
    assert precision.compute_by_class(np.array([0, 0]))[2] == pytest.approx(1)
    assert np.isnan(precision.compute_by_class(np.array([1, 1]))).all()


@pytest.mark.parametrize(("is_strict", "expected"), [(False, 1), (True, 0.5)])
def test_a_box_with_an_iou_of_072_meets_five_of_the_ten_thresholds(is_strict, expected):
    detections = [create_boxes([[0, 0, 10, 7.2]], [0], scores=[1])]
    precision = AveragePrecision(detections, [create_boxes([NEAR_BOX], [0])], is_strict)
    assert precision.compute_by_class(np.array([0])) == pytest.approx([expected])


def test_a_detection_in_a_crowd_is_ignored_and_no_detection_scores_zero():
    targets = [create_boxes([NEAR_BOX, FAR_BOX], [0, 0], iscrowd=[0, 1])]
    for detections, expected in (([FAR_BOX, NEAR_BOX], 1), ([], 0)):
        found = [create_boxes(detections, [0] * len(detections), scores=[0.9, 0.5][: len(detections)])]
        assert AveragePrecision(found, targets, True).compute_by_class(np.array([0])) == pytest.approx([expected])
