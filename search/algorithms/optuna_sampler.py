"""Optuna's sampler. It learns in memory, from first-rung trials only, since longer ones are not comparable."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from search.config.objectives import Goal
from search.storage.optuna_study import create_study
from search.storage.records import Params
from search.storage.results import Point
from spaces.definition.distributions import Categorical, Distribution
from spaces.definition.space import Suggest

OptunaDistributions = dict[str, BaseDistribution]

_STARTUP_TRIALS = 8  # the ladder's and the planner's count among them; also NSGA-II's population
_SAMPLERS: dict[str, Callable[..., optuna.samplers.BaseSampler]] = {
    "tpe": partial(optuna.samplers.TPESampler, n_startup_trials=_STARTUP_TRIALS),
    "nsga2": partial(optuna.samplers.NSGAIISampler, population_size=_STARTUP_TRIALS),
    "gp": partial(optuna.samplers.GPSampler, n_startup_trials=_STARTUP_TRIALS, warn_independent_sampling=False),
    "random": optuna.samplers.RandomSampler,
}


def to_optuna_distribution(distribution: Distribution) -> BaseDistribution:
    if isinstance(distribution, Categorical):
        return CategoricalDistribution(distribution.values)
    low, high = distribution.low, distribution.high
    if distribution.is_integer:
        return IntDistribution(int(low), int(high), distribution.log, int(distribution.step or 1))
    return FloatDistribution(low, high, distribution.log, distribution.step)


def suggest_value(trial: optuna.Trial, name: str, distribution: Distribution) -> Any:
    if isinstance(distribution, Categorical):
        return trial.suggest_categorical(name, distribution.values)
    low, high = distribution.low, distribution.high
    if distribution.is_integer:
        return trial.suggest_int(name, int(low), int(high), step=int(distribution.step or 1), log=distribution.log)
    return trial.suggest_float(name, low, high, step=distribution.step, log=distribution.log)


class Sampler:
    def __init__(self, name: str, goal: Goal, seed: int) -> None:
        self._goal = goal
        self._study = create_study(goal)
        self._study.sampler = _SAMPLERS[name](seed=seed)

    def sample_params(self, define_space: Callable[[Suggest], Any]) -> Params:
        """Return the parameters that `define_space` asks for. Their result comes back through `add_result`."""
        trial = self._study.ask()
        define_space(partial(suggest_value, trial))
        self._study.tell(trial, state=TrialState.FAIL)
        return trial.params

    def add_result(self, params: Params, distributions: OptunaDistributions, point: Point | None) -> None:
        """Record a trial from any source. A pruned one has no point."""
        study = self._study
        constraints = None
        if point:  # a dense model with more training would make every first training infeasible
            constraints = self._goal.compute_violations(replace(point, drop=point.equal_training_drop))
        study.add_trial(
            create_trial(state=TrialState.RUNNING, params=params, distributions=distributions, constraints=constraints)
        )
        trial = study.get_trials(deepcopy=False)[-1]
        if isinstance(study.sampler, optuna.samplers.BaseGASampler):
            study.sampler.get_trial_generation(study, trial)  # it ignores trials that have none
        if point:
            study.tell(trial.number, self._goal.get_values(point))
        else:
            study.tell(trial.number, state=TrialState.PRUNED)
