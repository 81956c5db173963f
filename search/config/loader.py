"""Reads a study file and its command-line overrides."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from layers.backends.registry import list_installed_engines
from layers.error_context import error_key, error_location
from layers.errors import InputError
from search.config.study import StudyConfig
from search.config.units import parse_drop, parse_ratio
from search.config.user_code import UserProject
from search.config.yaml_parser import NAMED_SECTIONS, LineNumbers, add_line_numbers, apply_override, read_yaml
from spaces.definition.rules import Rule, read_rules

logger = logging.getLogger(__name__)

MAPPING_PATH = Path("study")  # stands for the file of a study that is given as a mapping


@dataclass(frozen=True)
class Study:
    path: Path
    settings: StudyConfig
    rules: list[Rule]
    project: UserProject
    line_numbers: LineNumbers
    stated_keys: frozenset[str] = frozenset()  # such as train.images; all other keys have defaults
    datasets: Mapping[str, Any] | None = None  # by split name; they replace `data.name`

    def locate_errors(self) -> AbstractContextManager[None]:
        """Add the study's path, and the line of each problem's key, to an InputError of the block."""
        return add_line_numbers(self.path, self.line_numbers)


def read_study(source: Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> Study:
    """Read and validate a study file, or a mapping whose paths are relative to the working directory.

    Each of `overrides` is a `key=value`, as `--set` takes it.
    """
    path = source if isinstance(source, Path) else MAPPING_PATH
    if isinstance(source, Path) and not path.is_file():
        raise InputError("there is no such study file. `search init` writes one.", location=str(path))
    logger.info("Reading the study %s, with the overrides %s", path, list(overrides))
    with error_location(str(path)):
        document, line_numbers = read_yaml(path) if isinstance(source, Path) else (_copy_mapping(source), {})
        if not isinstance(document, dict):
            raise InputError("must be a mapping with the keys model and data. `search init` writes an example.")
        document = _expand_sections(document)
        for override in overrides:
            apply_override(document, line_numbers, override)
    with add_line_numbers(path, line_numbers):
        config = _resolve_engines(_validate_config(document))
        rules = read_rules(config.space or [])
    return Study(path, config, rules, UserProject(path.absolute().parent), line_numbers, list_keys(document))


def apply_limits(study: Study, max_drop: str | float | None, min_speedup: str | float | None) -> Study:
    """Return `study` with each limit that is not None in place of the goal's `drop.max` or `speedup.min`."""
    if max_drop is None and min_speedup is None:
        return study
    goal = study.settings.goal
    with error_key("max-drop"):
        max_drop = goal.max_drop if max_drop is None else parse_drop(max_drop)
    with error_key("min-speedup"):
        min_speedup = goal.min_speedup if min_speedup is None else parse_ratio(min_speedup)
    config = study.settings.model_copy(update={"goal": goal.replace_limits(max_drop, min_speedup)})
    return replace(study, settings=config, stated_keys=study.stated_keys | {"goal.constraints"})


def list_keys(config: dict[str, Any]) -> frozenset[str]:
    """Return the dotted names of the keys in a study mapping, one level deep."""
    keys: set[str] = set()
    for name, section in config.items():
        if isinstance(section, dict):
            keys.update(f"{name}.{key}" for key in section)
        else:
            keys.add(name)
    return frozenset(keys)


def _copy_mapping(study: Mapping[str, Any]) -> Any:
    """Return the study as its file would give it: with lists for tuples, and text for paths."""

    def convert_value(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: convert_value(part) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return list(map(convert_value, value))
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if callable(value):
            raise InputError(f"names code as in my_model.py:build, got {value!r:.40}. search.optimize takes objects.")
        return value

    return convert_value(study)


def _expand_sections(document: dict[str, Any]) -> dict[str, Any]:
    """Return `document` without its empty sections, and with `data: NAME` and `model: NAME` as mappings."""
    expanded = {}
    for key, value in document.items():
        if value is None and key in StudyConfig.get_key_names():
            continue  # all of the section's keys are commented out
        is_short_form = key in NAMED_SECTIONS and isinstance(value, str)
        expanded[key] = {"name": value} if is_short_form else value
    return expanded


def _validate_config(document: dict[str, Any]) -> StudyConfig:
    """Validate `document`. A study that searches the model's arguments trains from scratch."""
    config = StudyConfig.model_validate(document)
    if not config.model.distributions or config.train.start == "scratch":
        return config
    if "start" in config.train.model_fields_set:
        raise InputError(
            f"must be scratch where model.arguments has a range, got {config.train.start}.", key="train.start"
        )
    # Validated again, because the section's other defaults depend on `start`.
    train = document.get("train", {}) | {"start": "scratch"}
    return StudyConfig.model_validate(document | {"train": train})


def _resolve_engines(config: StudyConfig) -> StudyConfig:
    """Return `config` with explicit engines, so that installing another later cannot change a run's baseline."""
    installed_engines = list_installed_engines()
    for engine in config.target.engines:
        if engine not in installed_engines:
            raise InputError(f"{engine} is not installed. `pip install {engine}` adds it.", key="target.engines")
    target = config.target.model_copy(update={"engines": config.target.engines or tuple(installed_engines)})
    return config.model_copy(update={"target": target})
