"""Predicts how long a trial takes, from the trials so far."""

import statistics
from dataclasses import dataclass

from search.storage.records import TrialSpec
from search.storage.results import Point
from search.storage.trial_store import TrialStore


@dataclass(frozen=True)
class DurationModel:
    store: TrialStore
    prior_seconds_per_image: float = 0  # until a trial has been measured
    overhead_seconds: float = 0  # of a worker's first trial: fitting, calibration and storing

    def estimate_seconds_per_image(self, is_dense: bool) -> float:
        points = [point for point in self.store.get_results().trials if self.store.specs[point.trial].image_count]
        similar_points = [point for point in points if point.is_dense == is_dense] or points
        if not similar_points:
            return self.prior_seconds_per_image
        return statistics.median(map(self._get_seconds_per_image, similar_points))

    def estimate_training_seconds(self, spec: TrialSpec) -> float:
        """Return the duration of a trial's training, at its parent's speed if that is known."""
        parent = next((point for point in self.store.get_results().trials if point.trial == spec.parent), None)
        if parent:
            return spec.image_count * self.estimate_point_seconds_per_image(parent)
        return spec.image_count * self.estimate_seconds_per_image(spec.source == "dense")

    def estimate_point_seconds_per_image(self, point: Point) -> float:
        """Return the speed at which a point would train on."""
        return self._get_seconds_per_image(point) or self.estimate_seconds_per_image(point.is_dense)

    def estimate_running_seconds(self) -> float:
        """Return the work that is left in the unfinished trials, which are half done on average."""
        return sum(self.estimate_training_seconds(self.store.specs[number]) for number in self.store.unfinished) / 2

    def _get_seconds_per_image(self, point: Point) -> float:
        return point.train_seconds / max(1, self.store.specs[point.trial].image_count)
