"""COCO's mean average precision, from pycocotools."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

MAX_DETECTIONS = 100  # of one image, as in COCO

Boxes = dict[str, NDArray[Any]]
"""One image's `boxes` as xyxy and `labels`, with `scores` for detections and optionally `iscrowd` for targets."""


class AveragePrecision:
    """Matches the detections once, so that any resample of the images only accumulates the matches."""

    def __init__(self, detections: Sequence[Boxes], targets: Sequence[Boxes], is_strict: bool) -> None:
        """With `is_strict` the IoU thresholds are 0.5 to 0.95, and otherwise only 0.5."""
        self._labels = sorted({label for target in targets for label in target["labels"].tolist()})
        with redirect_stdout(io.StringIO()):
            self._evaluation = COCOeval(self._index_boxes(targets), self._index_boxes(detections), "bbox")
            parameters = self._evaluation.params
            parameters.areaRng, parameters.maxDets = [[0, np.inf]], [MAX_DETECTIONS]
            if not is_strict:
                parameters.iouThrs = np.array([0.5])
            self._evaluation.evaluate()
        self._matches = np.array(self._evaluation.evalImgs, object).reshape(len(self._labels), len(targets))

    def compute_by_class(self, rows: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return the AP of each label on as many `rows` as there are images. It is NaN for a label without a box."""
        by_class = np.full(max(self._labels, default=0) + 1, np.nan)
        self._evaluation.evalImgs = self._matches[:, rows].ravel().tolist()
        if self._labels:
            with redirect_stdout(io.StringIO()):
                self._evaluation.accumulate()
            precisions = self._evaluation.eval["precision"].mean((0, 1, 3, 4))
            by_class[self._labels] = np.where(precisions < 0, np.nan, precisions)
        return by_class

    def _index_boxes(self, images: Sequence[Boxes]) -> COCO:
        annotations: list[dict[str, Any]] = []
        for image_id, image in enumerate(images):
            for index, (left, top, right, bottom) in enumerate(image["boxes"].tolist()):
                annotations.append(
                    {
                        "id": len(annotations) + 1,  # 0 stands for no match
                        "image_id": image_id,
                        "category_id": int(image["labels"][index]),
                        "bbox": [left, top, right - left, bottom - top],
                        "area": abs((right - left) * (bottom - top)),
                        "iscrowd": int(image["iscrowd"][index]) if "iscrowd" in image else 0,
                        "score": float(image["scores"][index]) if "scores" in image else 1,
                    }
                )
        coco = COCO()
        coco.dataset = {
            "images": [{"id": image_id} for image_id in range(len(images))],
            "categories": [{"id": label} for label in self._labels],
            "annotations": annotations,
        }
        coco.createIndex()
        return coco
