"""Predicts a plan's costs and drop from the tables, corrected by the trials so far.

Costs add up over layers, and shrink with their channels and the resolution. Sensitivity adds up over groups. How much
accuracy it costs after training is learned from the trials, for each family and group, for width and for resolution.
"""

import statistics
from dataclasses import dataclass, replace

import numpy as np

from layers.families import FAMILIES
from search.algorithms.features import (
    KINDS,
    MACS,
    MS,
    PARAMETERS,
    Array,
    FeatureEncoder,
    LayerSparsities,
    PlanFeatures,
    get_cost_row,
)
from search.storage.records import Params, TrialSpec
from search.storage.results import Point
from spaces.definition.space import Space
from spaces.sensitivity import SensitivityTables

# The prior weights of the latency terms: each kind's time, the part of it that a narrower input does not save in
# dense layers and in others, the rest of the network, and the part that a lower resolution does not save.
_LATENCY_PRIOR = np.array([*[1.0] * len(KINDS), 0.0, 0.2, 1.0, 0.0])
_LATENCY_NOISE = 0.05
_SHARED_WEIGHT_STD = 0.3
_INDEPENDENT_WEIGHT_STD = 0.2
# The priors of the points of accuracy that a unit of sensitivity costs after a first training.
_DROP_PER_SENSITIVITY = 16.0
_DROP_PER_WIDTH_SENSITIVITY = 6.0
_DROP_PER_RESOLUTION_SENSITIVITY = 10.0
_POSTERIOR_SAMPLE_COUNT = 4000


@dataclass(frozen=True)
class _Observation:
    point: Point
    latency_terms: Array
    sensitivity_terms: Array


class SurrogateModel:
    def __init__(self, space: Space, tables: SensitivityTables) -> None:
        self.space = space
        self.tables = tables
        self.encoder = FeatureEncoder(space, tables)
        group_indices = self.encoder.group_indices
        # [layer, group]: multiplying by it averages over each group's layers.
        self._group_means = (group_indices[:, None] == np.arange(len(space.cost_groups))) / np.bincount(group_indices)
        self._latency_weights = dict.fromkeys(space.precisions, _LATENCY_PRIOR)
        self._sparsity_rates = dict.fromkeys(FAMILIES, 1.0)
        self._bytes_per_parameter = 4.0
        self._observations: dict[int, _Observation] = {}

    def encode_plan(self, params: Params, sparsities: LayerSparsities | None = None) -> PlanFeatures:
        """Return one plan's features. `sparsities` are those that its layers reached, if it has trained."""
        return self.encoder.encode_params(params, self._sparsity_rates, sparsities)

    def predict_costs(self, plans: PlanFeatures, precision: str) -> dict[str, Array]:
        """Return an array over the plans for each of a `Point`'s cost fields."""
        counts = np.einsum("plc,pl->pc", plans.costs, plans.input_fractions * plans.output_fractions)
        counts += get_cost_row(self.tables.rest, precision)
        counts *= plans.resolution_fractions
        latencies_ms = self._compute_latency_terms(plans, precision) @ self._latency_weights[precision]
        return {
            "latency_ms": np.maximum(latencies_ms, 1e-4),
            "macs": counts[:, MACS],
            "parameters": counts[:, PARAMETERS],
            "size_bytes": counts[:, PARAMETERS] * self._bytes_per_parameter,
        }

    def compute_sensitivity_terms(self, plans: PlanFeatures) -> Array:
        """Return [plan, term]: a term for each kind and group, and a last one for the resolution.

        Dense layers lose nothing, so the first kind stands for width.
        """
        # A narrower layer has less redundancy.
        sensitivity = plans.sensitivity / np.sqrt(plans.input_fractions * plans.output_fractions @ self._group_means)
        terms = (plans.kinds[:, None] == np.arange(len(KINDS))[:, None]) * sensitivity[:, None]
        terms[:, 0] = plans.width_sensitivity
        return np.column_stack([terms.reshape(len(terms), -1), plans.resolution_sensitivity])

    def sample_drop_weights(self, generator: np.random.Generator) -> Array:
        """Return a posterior sample of the drop per sensitivity term. Its variance makes the planner explore."""
        samples = self._sample_prior(generator)
        observations = [observation for observation in self._observations.values() if not observation.point.is_dense]
        if not observations:
            # A conservative first plan is useful on any data, and an aggressive one may be wasted.
            return np.quantile(samples, 0.8, 0)
        drops = np.array([observation.point.equal_training_drop for observation in observations])
        predicted_drops = samples @ np.array([observation.sensitivity_terms for observation in observations]).T
        # Accuracy is noisy near the dense model and bounded far from it, so errors are taken on a soft logarithm.
        errors = np.arcsinh(predicted_drops / 2) - np.arcsinh(drops / 2)
        log_likelihoods = -2.5 * np.log1p((errors / 0.25) ** 2 / 4).sum(1)  # Student's t, for trials that collapse
        return samples[np.argmax(log_likelihoods + generator.gumbel(size=_POSTERIOR_SAMPLE_COUNT))]

    def fit_trials(self, trials: list[tuple[TrialSpec, Point]], baseline_ms: float) -> None:
        """Update the model with first-rung trials. Speedups are used, since they hold when the machine slows down."""
        rates = {family: [rate] for family, rate in self._sparsity_rates.items()}
        for spec, point in trials:
            if point.trial in self._observations:
                self._observations[point.trial] = replace(self._observations[point.trial], point=point)
                continue
            features = self.encode_plan(spec.params, point.sparsity)
            latency_terms = self._compute_latency_terms(features, point.precision)[0]
            sensitivity_terms = self.compute_sensitivity_terms(features)[0]
            self._observations[point.trial] = _Observation(point, latency_terms, sensitivity_terms)
            for family, rate in _list_sparsity_rates(point):
                rates[family].append(rate)
        self._sparsity_rates = {family: statistics.fmean(values) for family, values in rates.items()}
        for precision in self.space.precisions:
            self._fit_costs(precision, baseline_ms)

    def _fit_costs(self, precision: str, baseline_ms: float) -> None:
        """Update the latency weights by Bayesian linear regression on relative errors, and the size per parameter."""
        observations = [
            observation for observation in self._observations.values() if observation.point.precision == precision
        ]
        if not observations:
            return
        prior_covariance = _SHARED_WEIGHT_STD**2 * np.outer(_LATENCY_PRIOR, _LATENCY_PRIOR)
        prior_covariance += _INDEPENDENT_WEIGHT_STD**2 * np.eye(len(_LATENCY_PRIOR))
        rows = np.array(
            [observation.latency_terms * observation.point.speedup / baseline_ms for observation in observations]
        )
        gram = rows.T @ rows + _LATENCY_NOISE**2 * np.linalg.inv(prior_covariance)
        residuals = 1 - rows @ _LATENCY_PRIOR
        self._latency_weights[precision] = _LATENCY_PRIOR + np.linalg.solve(gram, rows.T @ residuals)
        if precision == self.tables.precision:
            points = [observation.point for observation in observations]
            self._bytes_per_parameter = statistics.median(point.size_bytes / point.parameters for point in points)

    def _sample_prior(self, generator: np.random.Generator) -> Array:
        """Return log-normal samples with a common factor, one for each kind, and one for each kind and group."""
        kind_count = len(KINDS)
        factors = ((0.7, (1, 1)), (0.5, (kind_count, 1)), (0.3, (kind_count, len(self.encoder.groups))))
        log_factors = [generator.normal(0, std, (_POSTERIOR_SAMPLE_COUNT, *shape)) for std, shape in factors]
        medians = np.array([_DROP_PER_WIDTH_SENSITIVITY, *[_DROP_PER_SENSITIVITY] * (kind_count - 1)])
        layer_weights = (medians[:, None] * np.exp(sum(log_factors))).reshape(_POSTERIOR_SAMPLE_COUNT, -1)
        resolution_scales = np.exp(generator.normal(log_factors[0].ravel(), 0.6))
        return np.column_stack([layer_weights, _DROP_PER_RESOLUTION_SENSITIVITY * resolution_scales])

    def _compute_latency_terms(self, plans: PlanFeatures, precision: str) -> Array:
        ms = plans.costs[:, :, MS]
        kinds = plans.kinds[:, self.encoder.group_indices]
        scaled_ms = ms * plans.input_fractions * plans.output_fractions
        input_savings_ms = ms * plans.output_fractions * (1 - plans.input_fractions)
        terms = [scaled_ms * (kinds == kind) for kind in range(len(KINDS))]
        terms += [input_savings_ms * (kinds == 0), input_savings_ms * (kinds > 0)]
        rest_ms = np.full(len(ms), self.tables.rest.ms[precision])
        time_fractions = plans.resolution_fractions[:, MS]
        resolution_savings_ms = (scaled_ms.sum(1) + rest_ms) * (1 - time_fractions)
        full_size_terms = np.column_stack([*(term.sum(1) for term in terms), rest_ms])
        return np.column_stack([full_size_terms * time_fractions[:, None], resolution_savings_ms])


def _list_sparsity_rates(point: Point) -> list[tuple[str, float]]:
    """Return how fast training made each of the point's layers sparser, with the layer's family."""
    rates = []
    for name, options in point.plan["layers"].items():
        family = options["family"]
        if family in FAMILIES and (sparsity := point.sparsity.get(name)):
            rate = FAMILIES[family].estimate_sparsity_rate(options, sparsity["fitted"], sparsity["trained"])
            if rate is not None:
                rates.append((family, rate))
    return rates
