"""Scores points on the test split. No selector reads these figures."""

from collections.abc import Callable
from operator import attrgetter

from search.benchmarking.target import MeasurementTarget
from search.storage.records import HoldoutResult
from search.storage.results import Point, Results
from search.storage.run_directory import BASELINE_TRIAL
from search.training.scoring import Score

_get_measured_engine = attrgetter("engine")


class HoldoutScorer:
    """Runs each model on the test images at most once."""

    def __init__(
        self, target: MeasurementTarget, results: Results, get_engine: Callable[[Point], str] = _get_measured_engine
    ) -> None:
        self._target = target
        self._results = results
        self._get_engine = get_engine
        self._scores: dict[int, Score] = {}

    def score_point(self, point: Point) -> HoldoutResult:
        """Return the point's score, its drop from the reference, and its agreement with the original."""
        score = self._get_score(point)
        drop, margin = score.compute_drop(self._get_score(self._results.get_point(point.reference_trial)))
        return HoldoutResult(
            test_accuracy=score.accuracy,
            test_metric=score.metric,
            test_drop=drop,
            test_drop_margin=margin,
            test_agreement=score.compute_agreement(self._get_score(self._results.get_point(BASELINE_TRIAL))),
            test_reference_trial=point.reference_trial,
        )

    def _get_score(self, point: Point) -> Score:
        if point.trial not in self._scores:
            self._scores[point.trial] = self._target.score_test_split(point.trial, self._get_engine(point))
        return self._scores[point.trial]
