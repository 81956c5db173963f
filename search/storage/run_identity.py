"""Decides whether a study is that of a stored run, across releases that add keys or change defaults."""

import json
from dataclasses import replace
from typing import Any

from search.config.loader import Study, list_keys
from search.config.objectives import Goal
from search.config.stored_objects import OBJECTS_FILE
from search.config.study import DIGEST_KEYS, StudyConfig
from search.storage.schemas import RunRecord
from spaces.definition.rules import read_rules

MUTABLE_KEYS = frozenset({"budget", "report", "sampler", "planner"})
"""The keys that may change between two commands on one run. They are not part of its identity."""

# Runs of formats 1 and 2 do not list the keys that their study stated, so any other value counts as stated.
_FORMAT_2_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "model.pretrained": (True,),
    "data.seed": (0,),
    "teacher.images": (20_000,),
    "teacher.learning_rate": (0.02,),
    "train.start": ("fitted",),
    "train.old_rate": (0.1,),
    "train.optimiser": ("adamw",),
    "train.schedule": ("linear",),
    "train.weight_decay": (0,),
    "train.images": (3200,),
    "train.rungs": (4,),
    "train.batch": (64,),
    "train.learning_rate": ([0.01], [0.05]),
    "train.distillation": ([0.7], [0]),
    "train.temperature": ([2],),
    "target.precision": (["fp32", "int8"],),
    "target.threads": (1,),
    "target.batch": (1,),
    "goal.objectives": (["accuracy", "speedup"],),
    "seed": (0,),
}
_DERIVED_KEYS = ("space", "target.engines")  # filled in from the model and the installation


def inherit_defaults(study: Study, record: RunRecord) -> Study:
    """Return `study` with the run's stored value for each key that is stated neither now nor then."""
    stored = _normalize_identity(record.identity)
    config = study.settings.model_dump(mode="json", exclude=set(MUTABLE_KEYS))
    for key in list_keys(config) - study.stated_keys - _get_stated_keys(record):
        section, _, name = key.partition(".")
        if name:
            config[section][name] = stored[section][name]
        else:
            config[section] = stored[section]
    inherited = StudyConfig.from_identity(config)
    settings = study.settings.model_copy(update={section: getattr(inherited, section) for section in config})
    return replace(study, settings=settings, rules=read_rules(settings.space or []))


def find_change(stored: dict[str, Any], current: dict[str, Any]) -> str | None:
    """Describe the first difference between two identities. A key that one of them lacks has its default.

    The limits on the drop and the speedup only steer the search and filter the front, so they may differ.
    """
    old, new = (_remove_limits(_normalize_identity(identity)) for identity in (stored, current))
    return _find_difference(old, new, "")


def _remove_limits(identity: dict[str, Any]) -> dict[str, Any]:
    goal = Goal.model_validate(identity["goal"]).replace_limits(None, None)
    return identity | {"goal": goal.model_dump(mode="json")}


def _normalize_identity(identity: dict[str, Any]) -> dict[str, Any]:
    config = StudyConfig.from_identity(identity).model_dump(mode="json", exclude=set(MUTABLE_KEYS))
    return config | {key: identity.get(key) for key in DIGEST_KEYS}


def _get_stated_keys(record: RunRecord) -> set[str]:
    if record.stated_keys is not None:
        return set(record.stated_keys)
    stated = set()
    for key in list_keys(record.identity).difference(_DERIVED_KEYS):
        section, _, name = key.partition(".")
        value = record.identity[section][name] if name else record.identity[section]
        if value not in (None, [], {}, *_FORMAT_2_DEFAULTS.get(key, ())):
            stated.add(key)
    return stated


def _find_difference(old: Any, new: Any, key: str) -> str | None:
    if old == new:
        return None
    if isinstance(old, dict) and isinstance(new, dict):
        parts = [(old.get(name), new.get(name), f"{key}.{name}") for name in old | new]
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        parts = [(*pair, f"{key}[{index}]") for index, pair in enumerate(zip(old, new, strict=True))]
    else:
        return _describe_change(old, new, key.removeprefix("."))
    return next(filter(None, (_find_difference(*part) for part in parts)), None)


def _describe_change(old: Any, new: Any, key: str) -> str:
    if key == "source":
        return "the export in train.source has changed"
    if key == "classes":
        return "the classes have changed"
    if key == f"files.{OBJECTS_FILE}":
        return "the model, its weights or one of the task's functions has changed"
    if key.startswith("files."):
        return f"{key.removeprefix('files.')} has changed"
    return f"{key} was {json.dumps(old)} and is now {json.dumps(new)}"
