"""Proposes the next new plan. The ladder, the planner and the sampler take turns, and no plan comes twice."""

import json
from collections.abc import Iterator
from dataclasses import replace
from random import Random
from typing import Any

from layers.families import DENSE, FAMILIES
from search.algorithms.features import PlanFeatures
from search.algorithms.optuna_sampler import OptunaDistributions, Sampler, to_optuna_distribution
from search.algorithms.planner import Planner
from search.algorithms.surrogate import SurrogateModel
from search.algorithms.warm_start import find_warm_start
from search.config.study import StudyConfig
from search.storage.records import Params, ProposalSource, TrialSpec
from search.storage.results import Results, count_layer_kinds
from search.storage.trial_store import TrialStore
from spaces.definition.distributions import Distribution
from spaces.definition.grid import enumerate_params
from spaces.definition.initial_plans import generate_initial_plans
from spaces.definition.plan import Plan
from spaces.definition.space import Space, Suggest, pick_value
from spaces.sensitivity import SensitivityTables

# The first cycle repeats once for each family of the space, and the second from then on.
_OPENING_CYCLE: tuple[ProposalSource, ...] = ("planner", "planner", "planner", "ladder")
_MAIN_CYCLE: tuple[ProposalSource, ...] = (
    "planner",
    "planner",
    "planner",
    "sampler",
    "planner",
    "planner",
    "sampler",
    "ladder",
)
_MAX_RANDOM_DRAWS = 200
_PRUNING_FACTOR = 2.0  # times the divergence of a network that is as fast, past which a plan is not trained


class Proposer:
    def __init__(self, space: Space, config: StudyConfig, store: TrialStore) -> None:
        self.is_exhausted = False
        self._space = space
        self._store = store
        self._train = config.train
        self._max_plan_count = config.budget.trials
        # With the seed of an earlier command, a resumed run would only repeat its proposals.
        self._seed = config.seed + len(store.specs)
        self._random = Random(self._seed)
        self._grid = enumerate_params(self._define_trial)
        self._sampler = None if config.sampler == "grid" else Sampler(config.sampler, config.goal, self._seed)
        self._surrogate: SurrogateModel | None = None
        self._planner: Planner | None = None
        self._initial_plans = generate_initial_plans(space)
        self.family_count = sum(any(family in group.families for group in space.groups) for family in FAMILIES)
        self._tried_keys = {_get_trial_key(spec) for spec in store.specs if spec.is_new_plan}
        for precision in ("fp32", "int8"):  # every study has its dense models anyway
            dense_spec = TrialSpec("dense", Plan(precision).as_dict(), self._train.default_hyperparameters)
            self._tried_keys.add(_get_trial_key(dense_spec))
        self._features: dict[int, PlanFeatures] = {}  # by trial
        self._in_space: dict[int, bool] = {}
        self._sampler_trials: set[int] = set()

    @property
    def plan_count(self) -> int:
        """The new plans that have been started."""
        return sum(spec.is_new_plan for spec in self._store.specs)

    @property
    def _proposal_count(self) -> int:
        """The new plans, apart from the later steps of descents. A first step stands for its family's ladder trial."""
        return sum(spec.is_new_plan and spec.is_fitted for spec in self._store.specs)

    @property
    def untried_family_count(self) -> int:
        """The families that have yet to get their reserved trial."""
        ladder_count = sum(spec.source == "ladder" for spec in self._store.specs)
        return self.family_count - ladder_count - len(self._list_descent_families())

    @property
    def is_waiting_for_tables(self) -> bool:
        """Whether the plans that are worth training without the planner have all been started."""
        return self._proposal_count >= max(1, self.family_count, self._max_plan_count // 10)

    def use_tables(self, tables: SensitivityTables) -> None:
        """Let the planner take its turns from now on."""
        self._surrogate = SurrogateModel(self._space, tables)
        self._planner = Planner(self._surrogate, self._store.goal, self._seed)

    def propose_trial(self) -> TrialSpec | None:
        """Start a trial in the store and return it, unless the space has no new plan left."""
        results = self._store.get_results()
        self._update_models(results)
        first_source = self._select_source()
        if first_source == "planner" and not self._planner:
            first_source = "ladder"
        sources: list[ProposalSource] = [first_source, "sampler"]
        for source in sources:
            for params in self._iterate_candidates(source, results):
                spec, distributions = self.build_spec(source, params)
                if (key := _get_trial_key(spec)) not in self._tried_keys:
                    self._tried_keys.add(key)
                    spec = self._add_predictions(spec, results)
                    if parent := find_warm_start(spec, results):
                        spec = replace(spec, parent=parent.trial, parent_image_count=parent.train_images)
                    return self._store.start_trial(spec, distributions)
        self.is_exhausted = True
        return None

    def build_spec(self, source: ProposalSource, candidate: Params) -> tuple[TrialSpec, OptunaDistributions]:
        """Return the spec of a candidate's parameters, with the median for each that it lacks."""
        params = {}
        distributions = {}

        def suggest_value(name: str, distribution: Distribution) -> Any:
            distributions[name] = to_optuna_distribution(distribution)
            params[name] = candidate[name] if name in candidate else distribution.get_quantile(0.5)
            return params[name]

        plan, hyperparameters = self._define_trial(suggest_value)
        image_count = self._train.rung_images[0]
        spec = TrialSpec(source, plan.as_dict(), hyperparameters, image_count, params=params, weights_evictable=True)
        return spec, distributions

    def _select_source(self) -> ProposalSource:
        """Return whose turn it is. Each family gets an early ladder trial, however few trials there are."""
        opening = _OPENING_CYCLE * self.family_count
        turn = self._proposal_count
        if self.untried_family_count > 0 and self._list_descent_families():  # which leave time for few other plans
            return "ladder"
        if turn >= len(opening):
            return _MAIN_CYCLE[(turn - len(opening)) % len(_MAIN_CYCLE)]
        untried_count = self.untried_family_count
        if untried_count <= 0:
            return "planner"
        return "ladder" if untried_count >= self._max_plan_count - self.plan_count else opening[turn]

    def _list_descent_families(self) -> set[str]:
        specs = self._store.specs
        return {spec.plan["layers"][name]["family"] for spec in specs if spec.pruning for name in spec.pruning.layers}

    def _iterate_candidates(self, source: ProposalSource, results: Results) -> Iterator[Params]:
        if source == "ladder":
            # A descent covers its family's whole range.
            covered = self._list_descent_families()
            yield from (params for params in self._initial_plans if covered.isdisjoint(params.values()))
        elif source == "planner" and self._planner and results.baseline:
            yield from self._planner.rank_plans(self._list_tried_features(), results.baseline)
        elif source == "sampler":
            if self._sampler:
                yield self._sampler.sample_params(self._define_trial)
                # In a small space the sampler repeats itself. Random draws, and then the grid, find what is left.
                for _ in range(_MAX_RANDOM_DRAWS):
                    yield self._space.sample_params(self._random)
            while (params := next(self._grid, None)) is not None:  # `yield from` would close the grid with us
                yield params

    def _define_trial(self, suggest: Suggest) -> tuple[Plan, dict[str, float]]:
        plan = self._space.build_plan(suggest)
        distributions = self._train.distributions
        return plan, {key: pick_value(suggest, f"train.{key}", distributions[key]) for key in distributions}

    def _add_predictions(self, spec: TrialSpec, results: Results) -> TrialSpec:
        if not self._surrogate or not results.baseline:
            return spec
        features = self._surrogate.encode_plan(spec.params)
        latency_ms = self._surrogate.predict_costs(features, spec.plan["precision"])["latency_ms"][0]
        speedup = float(results.baseline.latency_ms / latency_ms)
        encoder = self._surrogate.encoder
        values = (features.sensitivity + features.width_sensitivity)[0, encoder.group_indices].round(4).tolist()
        layer_sensitivity = dict(zip(encoder.layer_names, values, strict=True))
        sensitivity = {
            name: layer_sensitivity[name]
            for name, layer in spec.plan["layers"].items()
            if layer_sensitivity.get(name)
            and (layer["family"] == DENSE or FAMILIES[layer["family"]].HAS_MEASURED_SENSITIVITY)
        }
        max_divergence = _compute_max_divergence(spec, speedup, results)
        return replace(spec, predicted_speedup=speedup, sensitivity=sensitivity, max_divergence=max_divergence)

    def _list_tried_features(self) -> list[PlanFeatures]:
        assert self._surrogate
        for spec in self._store.specs:
            is_comparable = self._is_in_space(spec) and spec.plan["precision"] == self._surrogate.tables.precision
            if is_comparable and spec.number not in self._features:
                self._features[spec.number] = self._surrogate.encode_plan(spec.params)
        return list(self._features.values())

    def _is_in_space(self, spec: TrialSpec) -> bool:
        """Return whether a trial is a new plan with this space's parameters. An earlier release may have others."""
        if spec.pruning and spec.number in self._store.unfinished:  # it has yet to learn its parameters
            return False
        if spec.number not in self._in_space:
            is_in_space = spec.is_new_plan and self.build_spec(spec.source, spec.params)[0].params == spec.params
            self._in_space[spec.number] = is_in_space
        return self._in_space[spec.number]

    def _update_models(self, results: Results) -> None:
        """Give the surrogate model and the sampler the first-rung trials that were timed on this machine."""
        specs = self._store.specs
        trials = [
            (specs[point.trial], point)
            for point in results.trials
            if point.was_timed_on(results.trials[0].machine) and self._is_in_space(specs[point.trial])
        ]
        # A descent loses far less to its sparsity than a plan that is fitted to it.
        trials = [(spec, point) for spec, point in trials if not spec.pruning]
        if self._surrogate and results.baseline:
            self._surrogate.fit_trials(trials, results.baseline.latency_ms)
        if not self._sampler:
            return
        pruned_trials = [(specs[number], None) for number in results.stopped if self._is_in_space(specs[number])]
        for spec, point in [*trials, *pruned_trials]:
            if spec.number not in self._sampler_trials:
                self._sampler_trials.add(spec.number)
                self._sampler.add_result(spec.params, self.build_spec(spec.source, spec.params)[1], point)


def _compute_max_divergence(spec: TrialSpec, speedup: float, results: Results) -> float | None:
    """Return the divergence past which a fitted plan is pruned, or None if it is trained in any case."""
    if spec.source == "ladder" or not set(results.goal.costs) <= {"speedup", "latency"}:
        return None
    # Training recovers lost width far better than the rest, so plans with and without it are compared separately.
    is_narrow = "narrow" in count_layer_kinds(spec.plan)
    divergences = [
        point.stitched_divergence
        for point in results.trials
        if point.stitched_divergence is not None and point.speedup >= speedup and ("narrow" in point.kinds) == is_narrow
    ]
    return _PRUNING_FACTOR * min(divergences) + 0.02 if divergences else None


def _get_trial_key(spec: TrialSpec) -> str:
    return json.dumps([spec.plan, spec.hyperparameters], sort_keys=True)
