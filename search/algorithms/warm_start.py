"""Chooses the trained point that a new plan is fitted to, so that training accumulates along the front."""

from layers.families import DENSE, FAMILIES
from search.storage.records import TrialSpec
from search.storage.results import Point, Results
from spaces.definition.plan_schema import PlanDict

_MAX_PARENT_DROP = 3.0  # a point that has lost more is a worse start than the original


def find_warm_start(spec: TrialSpec, results: Results) -> Point | None:
    """Return the fastest point of the front that is slower than the plan and has all that the plan keeps."""
    if spec.source == "ladder" or spec.predicted_speedup is None:  # the ladder compares families at equal training
        return None
    candidates = [
        point
        for point in results.front
        if point.speedup < spec.predicted_speedup
        and point.drop <= _MAX_PARENT_DROP
        and not point.is_dense
        and _can_derive(spec.plan, point.plan)
    ]
    return max(candidates, key=lambda point: point.speedup, default=None)


def _can_derive(plan: PlanDict, parent: PlanDict) -> bool:
    """Return whether `plan` keeps each of the parent's families, and none of the channels that it has removed."""
    if any(plan.get(key) != parent.get(key) for key in {*plan, *parent} - {"layers"}):
        return False
    for name, parent_layer in parent["layers"].items():
        layer = plan["layers"].get(name, {"family": DENSE})
        if "width" in parent_layer and not 0 < layer.get("width", 0) <= parent_layer["width"]:
            return False
        family = parent_layer["family"]
        if family != DENSE and (layer["family"] != family or not FAMILIES[family].HAS_DENSE_FORM):
            return False
    return True
