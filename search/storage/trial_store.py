"""Writes a run's Optuna database, in the one process that runs the search.

The study `search` holds every trial with its first measurement, and a promotion is a trial that names its parent.
Optuna cannot change a finished trial, so later measurements are an attribute of that study. The study `front` is
written anew from both, for the dashboard.
"""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from types import SimpleNamespace
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from search.config.objectives import DROP_LIMIT
from search.storage.optuna_study import create_study, open_storage
from search.storage.reader import DETAILS_PREFIX, SEARCH_STUDY, UPDATES_KEY, assemble_results, read_run
from search.storage.records import (
    HoldoutResult,
    LatencyResult,
    Measurement,
    TrialRecord,
    TrialSpec,
    dump_record,
    parse_record,
)
from search.storage.results import Results
from search.storage.run_directory import RunDirectory
from search.system.atomic import atomic_write

_FRONT_STUDY = "front"
_SPEC_KEY = "job"
_ELAPSED_KEY = "seconds"
_SEARCH_START_KEY = "search_start"
_FINAL_COUNT_KEY = "final_trials"
_EXHAUSTED_TRIALS_KEY = "exhausted_trials"
_FINAL_LIMITS_KEY = "final_limits"
_DASHBOARD_COLUMNS = ("macs", "parameters", "train_images")

optuna.logging.set_verbosity(optuna.logging.ERROR)


class TrialStore:
    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self._stored_study = directory.read_record().study
        self.goal = self._stored_study.goal
        if not directory.database.exists():
            with atomic_write(directory.database) as path:
                storage = open_storage(path)
                create_study(self.goal, storage, SEARCH_STUDY)
                storage.engine.dispose()
        # This names any damage, where Optuna would raise errors of its own.
        self._records = read_run(directory)[1]
        self._storage = open_storage(directory.database)
        self._study = optuna.load_study(study_name=SEARCH_STUDY, storage=self._storage)
        self._results: Results | None = None
        self._search_start_seconds: float | None = self._study.user_attrs.get(_SEARCH_START_KEY)
        self.specs = [parse_record(TrialSpec, trial.user_attrs[_SPEC_KEY]) for trial in self._get_trials()]
        self.unfinished = {trial.number for trial in self._get_trials(TrialState.RUNNING)}

    def get_results(self) -> Results:
        if self._results is None:
            records = dict(sorted(self._records.items()))
            updates = self._study.user_attrs.get(UPDATES_KEY, {})
            self._results = assemble_results(self.directory, self._stored_study, records, updates)
        return self._results

    def start_trial(self, spec: TrialSpec, distributions: dict[str, BaseDistribution] | None = None) -> TrialSpec:
        """Record a trial as running, and return its numbered spec. A promotion has its parent's distributions."""
        spec = replace(spec, number=len(self.specs))
        if distributions is None:
            distributions = {} if spec.parent is None else self._get_trials()[spec.parent].distributions
        trial = create_trial(
            state=TrialState.RUNNING,
            user_attrs={_SPEC_KEY: dump_record(spec)},
            params=spec.params,
            distributions={name: distributions[name] for name in spec.params},
        )
        self._study.add_trial(trial)
        self.specs.append(spec)
        self.unfinished.add(spec.number)
        return spec

    def complete_trial(self, spec: TrialSpec, measurement: Measurement, ended_seconds: float = 0.0) -> None:
        measured = measurement.to_stored() | {"ended_seconds": ended_seconds}
        attributes = {key: measured[key] for key in _DASHBOARD_COLUMNS}
        attributes["details"] = measured.pop("details")  # separate, so that a front is read without them
        metrics = SimpleNamespace(**measured)
        trial_id = self._get_trial_id(spec)
        if spec.pruning:
            attributes[_SPEC_KEY] = dump_record(self._record_sparsities(spec, measurement))
        # The drop changes with each better dense model, and a finished trial cannot, so `Results.study` adds it.
        # A search that was killed at this step may have left constraints, or a cause.
        with warnings.catch_warnings(action="ignore"):
            for name, violation in self.goal.compute_violations(metrics, ignored=(DROP_LIMIT,)).items():
                optuna.Trial(self._study, trial_id).set_constraint(name, violation)
        if "cause" in self._storage.get_trial_user_attrs(trial_id):
            attributes["cause"] = ""
        attributes["measured"] = measured
        self._end_trial(spec, attributes, TrialState.COMPLETE, self.goal.get_values(metrics))

    def prune_trial(self, spec: TrialSpec, divergence: float) -> None:
        self._end_trial(spec, {"stitched_divergence": divergence}, TrialState.PRUNED)

    def fail_trial(self, spec: TrialSpec, cause: str) -> None:
        self._end_trial(spec, {"cause": cause}, TrialState.FAIL)

    @property
    def elapsed_seconds(self) -> float:
        """The wall time that all commands have spent on the search."""
        return float(self._study.user_attrs.get(_ELAPSED_KEY, 0))

    @elapsed_seconds.setter
    def elapsed_seconds(self, seconds: float) -> None:
        self._study.set_user_attr(_ELAPSED_KEY, seconds)

    @property
    def exhausted_trial_limit(self) -> int | None:
        """The `budget.trials` for which a search with no time limit has run to its end."""
        return self._study.user_attrs.get(_EXHAUSTED_TRIALS_KEY)

    @exhausted_trial_limit.setter
    def exhausted_trial_limit(self, trial_count: int) -> None:
        self._study.set_user_attr(_EXHAUSTED_TRIALS_KEY, trial_count)

    def record_search_start(self, elapsed_seconds: float) -> float:
        """Return the elapsed time at which trials began. The first call for a run sets it."""
        if self._search_start_seconds is None:
            self._study.set_user_attr(_SEARCH_START_KEY, elapsed_seconds)
            self._search_start_seconds = elapsed_seconds
        return self._search_start_seconds

    def update_latencies(self, latencies: Mapping[int, LatencyResult]) -> None:
        self._write_updates({number: dump_record(latency) for number, latency in latencies.items()})

    def update_holdout(self, number: int, holdout: HoldoutResult) -> None:
        self._write_updates({number: dump_record(holdout)})

    def replace_measurements(self, measurements: Mapping[int, Measurement]) -> None:
        """Replace the trials' measurements in one write. Their test figures go, since the engine may have changed."""
        self._study.set_user_attr(_FINAL_COUNT_KEY, None)
        updates = {}
        for number, measurement in measurements.items():
            updates[number] = measurement.to_stored() | dump_record(HoldoutResult())
            self._study.set_user_attr(f"{DETAILS_PREFIX}{number}", updates[number].pop("details"))
        self._write_updates(updates)

    def mark_weights_evicted(self, numbers: Iterable[int]) -> None:
        self._write_updates({number: {"has_weights": False} for number in numbers})

    @property
    def is_final(self) -> bool:
        attributes = self._study.user_attrs
        if attributes.get(_FINAL_LIMITS_KEY, [None, None]) != [self.goal.max_drop, self.goal.min_speedup]:
            return False
        return bool(attributes.get(_FINAL_COUNT_KEY) == len(self.get_results().trials))

    def mark_final(self) -> None:
        """Write the study `front`, and mark the run as final until another trial completes or a limit changes."""
        if _FRONT_STUDY in optuna.get_all_study_names(self._storage):
            optuna.delete_study(study_name=_FRONT_STUDY, storage=self._storage)
        front_study = create_study(self.goal, self._storage, _FRONT_STUDY)
        trials = self._get_trials()
        for point in self.get_results().front:
            trial = create_trial(
                values=self.goal.get_values(point),
                user_attrs=asdict(point),
                params=trials[point.trial].params,
                distributions=trials[point.trial].distributions,
            )
            front_study.add_trial(trial)
        self._study.set_user_attr(_FINAL_LIMITS_KEY, [self.goal.max_drop, self.goal.min_speedup])
        self._study.set_user_attr(_FINAL_COUNT_KEY, len(self.get_results().trials))

    def _record_sparsities(self, spec: TrialSpec, measurement: Measurement) -> TrialSpec:
        """Give a running trial the parameters that it has learned, and return its final spec."""
        assert spec.pruning
        final_spec = self.specs[spec.number] = spec.record_sparsities(measurement.training.sparsity)
        trial_id = self._get_trial_id(spec)
        stored_params = self._storage.get_trial_params(trial_id)
        for name, layer in {layer.parameter: layer for layer in spec.pruning.layers.values()}.items():
            if name not in stored_params:
                distribution = FloatDistribution(layer.min_sparsity, layer.max_sparsity)
                sparsity: Any = final_spec.params[name]
                self._storage.set_trial_param(trial_id, name, sparsity, distribution)
        return final_spec

    def _write_updates(self, updates: Mapping[int, dict[str, Any]]) -> None:
        stored = dict(self._study.user_attrs.get(UPDATES_KEY, {}))
        for number, fields in updates.items():
            stored[str(number)] = stored.get(str(number), {}) | fields
        self._study.set_user_attr(UPDATES_KEY, stored)
        self._results = None

    def _get_trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=states or None)

    def _get_trial_id(self, spec: TrialSpec) -> int:
        study_id = self._storage.get_study_id_from_name(SEARCH_STUDY)
        return self._storage.get_trial_id_from_study_id_trial_number(study_id, spec.number)

    def _end_trial(
        self, spec: TrialSpec, attributes: dict[str, Any], state: TrialState, values: list[float] | None = None
    ) -> None:
        trial_id = self._get_trial_id(spec)
        for key, value in attributes.items():
            self._storage.set_trial_user_attr(trial_id, key, value)
        self._study.tell(spec.number, values, state)
        self._records[spec.number] = parse_record(TrialRecord, self._storage.get_trial_user_attrs(trial_id))
        self.unfinished.remove(spec.number)
        self._results = None
