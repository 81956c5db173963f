"""Creates and opens Optuna studies."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import optuna

from search.config.objectives import METRICS, Goal
from search.storage.run_directory import RunDirectory


def open_storage(path: Path) -> optuna.storages.RDBStorage:
    return optuna.storages.RDBStorage(f"sqlite:///{quote(str(path.resolve()))}")


def create_study(goal: Goal, storage: Any = None, name: str | None = None) -> optuna.Study:
    directions: Any = ["maximize" if METRICS[objective].sign > 0 else "minimize" for objective in goal.objectives]
    study = optuna.create_study(storage=storage, study_name=name, directions=directions)
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        study.set_metric_names([METRICS[objective].field for objective in goal.objectives])
    return study


def open_study(
    directory: RunDirectory, name: str, goal: Goal, violations: Mapping[int, dict[str, float]]
) -> optuna.Study:
    """Return an in-memory copy of a study, so that no change to it reaches the run.

    `violations` replace the constraints of those trial numbers, which were stored as each trial ended.
    """
    stored = optuna.load_study(study_name=name, storage=open_storage(directory.database))
    copy = create_study(goal, name=name)
    for key, value in stored.user_attrs.items():
        copy.set_user_attr(key, value)
    for trial in stored.get_trials():
        if trial.number in violations:
            attributes = trial.system_attrs.items()
            trial.system_attrs = {key: value for key, value in attributes if not key.startswith("constraints")}
            for constraint, violation in violations[trial.number].items():
                trial.set_constraint(constraint, violation)
        copy.add_trial(trial)
    return copy
