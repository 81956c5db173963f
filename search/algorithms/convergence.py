"""Decides whether more training of a point is likely to be wasted."""

from search.storage.results import Point, Results

_MIN_GAIN = 0.1  # points of accuracy
_MIN_STALLED_IMAGES = 3000  # a shorter training ends before it can recover from restarting the optimizer
_MIN_STALLED_FRACTION = 1 / 3  # of all the point's training


def has_converged(point: Point, results: Results) -> bool:
    """Return whether the point makes no error, or its plan's latest training has brought no gain."""
    if point.metric is None and point.accuracy >= 100:
        return True
    points = {other.trial: other for other in results.trials}
    ancestor = point
    while ancestor.parent in points and points[ancestor.parent].plan == point.plan:
        ancestor = points[ancestor.parent]
        stalled_count = point.train_images - ancestor.train_images
        if stalled_count >= max(_MIN_STALLED_IMAGES, _MIN_STALLED_FRACTION * point.train_images):
            return point.accuracy - ancestor.accuracy < _MIN_GAIN
    return False
