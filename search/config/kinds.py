"""The enumerated values that a study, a run and an export share."""

from typing import Literal

OutputKind = Literal["logits", "probabilities", "log-probabilities", "binary-logit", "binary-probability"]
CropMode = Literal["center", "squash", "border"]
ChannelOrder = Literal["rgb", "bgr"]
TargetKind = Literal["classes", "multi-label", "masks", "boxes", "arrays", "records", "none"]
TaskType = Literal["classification", "multi-label", "segmentation", "detection", "regression"]
AccuracyKind = Literal["top-1", "balanced", "metric", "miou", "f1", "map", "map50", "agreement"]

CLASS_TASK_TYPES = ("classification", "multi-label", "segmentation")
"""The tasks whose main output has a score for each class."""
