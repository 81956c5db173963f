"""Renders a study file that trains one point's plan and no other."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from layers.ir.output_structure import map_leaves
from search.config.study import ModelSection
from search.config.user_code import UserProject, is_code_reference
from search.storage.results import Point
from spaces.definition.plan import read_plan
from spaces.definition.rules import convert_plan_to_rules

_HEADER = """\
# Trains the plan of this export, and no other, for as long as it was trained. Paths are relative to this file.
# It has no data.limit. For other data or longer training:
#   search run study.yaml --set data.name=DIRECTORY --set train.images=1000000
"""
_PATH_KEYS = {
    "model": ("name", "weights"),
    "data": ("name", "labels", "masks", "boxes"),
    "task": ("loss", "metric", "postprocess"),
    "train": ("source",),
}


def render_study(identity: dict[str, Any], point: Point, project: UserProject | None, directory: Path) -> str:
    """Return the YAML text of a study for `point`, from its run's `identity`.

    If the run's `project` is known, paths of the user's files are made relative to `directory`.
    """
    plan = read_plan(point.plan)
    study: dict[str, Any] = {key: _drop_empty_values(identity[key]) for key in ("model", "data", "task", "teacher")}
    study["data"].pop("limit", None)
    arguments = ModelSection.model_validate(identity["model"]).original_arguments | plan.arguments
    if arguments:
        study["model"]["arguments"] = arguments
    train = _drop_empty_values(identity["train"])
    if train["start"] != "few-shot":  # which has no space
        study["space"] = convert_plan_to_rules(plan) or [{"layers": "*", "dense": {}}]
    study["train"] = train | point.recipe | {"images": point.train_images or 1, "rungs": 1}
    study["target"] = {key: identity["target"][key] for key in ("threads", "batch", "engines")}
    study["target"]["precision"] = point.precision
    if plan.resolution:
        study["target"]["resolution"] = min(plan.resolution)
    study |= {"planner": False, "budget": {"trials": 1, "workers": 1}, "seed": identity["seed"]}
    if project:
        _rewrite_paths(study, partial(_rebase_reference, project=project, directory=directory))
    content = _drop_empty_values(study)
    return _HEADER + yaml.safe_dump(content, sort_keys=False, default_flow_style=None, allow_unicode=True, width=120)


def _rewrite_paths(study: dict[str, Any], rewrite: Callable[[str], str]) -> None:
    """Apply `rewrite` to each value of `study` that may name a file."""

    def rewrite_text(value: Any) -> Any:
        return rewrite(value) if isinstance(value, str) else value

    for section, keys in _PATH_KEYS.items():
        for key in keys:
            if key in study[section]:
                study[section][key] = map_leaves(rewrite_text, study[section][key])
    if "files" in study["model"]:
        study["model"]["files"] = [rewrite(name) for name in study["model"]["files"]]


def _rebase_reference(reference: str, project: UserProject, directory: Path) -> str:
    """Return a relative FILE or FILE.py:NAME as seen from `directory`, and any other reference unchanged."""
    file = reference.rpartition(":")[0] if is_code_reference(reference) else reference
    if file.startswith("~") or Path(file).is_absolute() or not project.resolve_path(file).exists():
        return reference
    relative_path = Path(os.path.relpath(project.resolve_path(file).resolve(), directory.resolve()))
    return relative_path.as_posix() + reference.removeprefix(file)


def _drop_empty_values(section: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value not in (None, {}, [])}
