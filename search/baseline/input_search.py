"""Finds the preprocessing that a model was trained with, by successive halving over candidates.

A pretrained network is accurate at many sizes and normalizations, so its loss alone cannot tell them apart. The running
statistics of its batch norms can: they match the activations only for inputs like those that it was trained on. A
candidate's score adds the logarithms of that distance and of the loss to a penalty for being unconventional.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from operator import itemgetter

import torch
from torch import Tensor

from search.baseline.input_prior import (
    CONVENTIONAL_CROP,
    STRETCH,
    InputPrior,
    Normalization,
    Size,
    get_crop,
    get_normalization,
    replace_size,
)
from search.baseline.prober import Prober
from search.baseline.records import StatusCallback
from search.baseline.training_sample import RandomCrop
from search.data.preprocessing import Preprocessing

_FULL_CROPS = RandomCrop(min_area=0.08)
_MILD_CROPS = RandomCrop(min_area=0.5)
_PADDED_CROPS = RandomCrop(padding=1 / 8)
_MAX_PADDED_SIDE = 64
_AUGMENTATION_PENALTY = 0.05
_UNLISTED_PENALTY = 0.3

_COARSE_ROUNDS = 8, 32  # images for each candidate
_FINALIST_COUNT = 3
_MAX_SCORE_GAP = 1.0  # to the best candidate, beyond which a candidate is dropped
_MAX_REFINEMENTS = 3
_REFINED_NORMALIZATION_COUNT = 4
_FINALIST_BUDGET_MACS = 1.2e11
_MAX_IMAGE_MACS = 6e9  # sizes that cost more, and more than the default size does, are not tried
_SAMPLING_NOISE = 0.002
_SATURATION_DISTANCE = 0.1  # beyond it the statistics come from other data, as frozen ones do, and say little


@dataclass(frozen=True)
class Candidate:
    inputs: Preprocessing
    augmentation: RandomCrop | None = None  # assumed in training; the loss is always that of plain `inputs`


@dataclass(frozen=True)
class CandidateResult:
    image_count: int
    norm_distance: float | None
    relative_loss: float | None  # 1 is chance; None without targets

    def compute_score(self) -> float:
        """Return a score for which lower is better."""
        # The pseudocount keeps a few easy images from deciding.
        loss_score = math.log(
            (1 if self.relative_loss is None else min(self.relative_loss, 1)) + 0.02 + 2 / self.image_count
        )
        if self.norm_distance is None:
            return 1.5 * loss_score
        distance = self.norm_distance + _SAMPLING_NOISE
        return math.log(distance / (distance + _SATURATION_DISTANCE)) + 0.6 * loss_score

    def __str__(self) -> str:
        parts = [] if self.norm_distance is None else [f"batch-norm distance {self.norm_distance:.3f}"]
        if self.relative_loss is not None:
            parts.append(f"loss {self.relative_loss:.0%} of chance")
        return ", ".join(parts)


class InputSearch:
    def __init__(
        self,
        prior: InputPrior,
        prober: Prober,
        compute_relative_loss: Callable[[Tensor], float | None],
        may_crop: bool,
        report: StatusCallback,
    ) -> None:
        """`compute_relative_loss` takes the prober's summaries of a prefix of the sample."""
        self._prior = prior
        self._prober = prober
        self._compute_relative_loss = compute_relative_loss
        self._may_crop = may_crop
        self._report = report
        self._default = prior.defaults[0]
        self._tried: dict[Candidate, None] = {}
        pixels = prober.sample.read_pixels(self._default, range(min(64, len(prober.sample))))
        self._normalizations = prior.list_normalizations(pixels)

    def find_best(self) -> Candidate:
        """Narrow the normalization and the size coarsely, then refine one property at a time."""
        sizes = self._filter_sizes(self._prior.list_coarse_sizes())
        # The first layers reveal the normalization at any size, so a small one is used.
        start_size = self._default.shape[1:]
        if min(start_size) > 128 and (128, 128) in sizes:
            start_size = 128, 128
        start = self._resize(Candidate(self._default), start_size)
        variants = [_replace_normalization(start, normalization) for normalization in self._normalizations]
        ranking = self._rank("normalization", variants, _COARSE_ROUNDS)
        normalizations = [get_normalization(candidate.inputs) for candidate in ranking[:_REFINED_NORMALIZATION_COUNT]]
        best = self._rank("size", [self._resize(ranking[0], size) for size in sizes], _COARSE_ROUNDS)[0]

        # Size and crop both set the scale of objects, so they are varied together.
        size_penalties = self._prior.list_sizes()
        sizes = [size for size in self._list_near_sizes(best, 1.34) if size_penalties[size] < _UNLISTED_PENALTY]
        variants = [best]
        for size in sizes:
            variants += self._vary_crop(self._resize(best, size), is_coarse=True)
        best = self._rank("crop", variants, self._get_fine_rounds(best))[0]
        for _ in range(_MAX_REFINEMENTS):
            previous = best
            best = self._rank("details", self._list_neighbors(best, normalizations), self._get_fine_rounds(best))[0]
            if best.inputs == previous.inputs:
                break
        return best

    def describe_choice(self, best: Candidate, format_value: Callable[[Preprocessing], str]) -> str | None:
        """Compare `best` with the best tried candidate that has another value, if there was one."""
        alternatives = [
            candidate for candidate in self._tried if format_value(candidate.inputs) != format_value(best.inputs)
        ]
        if not alternatives:
            return None
        count = min(self._get_image_count(best), max(map(self._get_image_count, alternatives)))
        alternatives = [candidate for candidate in alternatives if self._get_image_count(candidate) >= count]
        runner_up = min(alternatives, key=lambda candidate: self._compute_score(candidate, count))
        best_result = self._measure(best, count)
        runner_up_result = self._measure(runner_up, count)
        text = f"on {count} images, {best_result}; {runner_up_result} for {format_value(runner_up.inputs)}"
        if best_result.compute_score() <= runner_up_result.compute_score():
            return text
        return f"{text}, which is less conventional"

    def _rank(self, stage: str, candidates: Iterable[Candidate], rounds: Iterable[int]) -> list[Candidate]:
        """Return the candidates, best first. Each round gives more images to the best third."""
        constrained = (replace(candidate, inputs=self._prior.constrain(candidate.inputs)) for candidate in candidates)
        remaining = list(dict.fromkeys(constrained))
        dropped: list[Candidate] = []
        for round_size in rounds:
            count = min(round_size, len(self._prober.sample))
            if len(remaining) == 1:
                break
            scores = {}
            for index, candidate in enumerate(remaining):
                self._report(f"{stage}, candidate {index + 1} of {len(remaining)} on {count} images")
                scores[candidate] = self._compute_score(candidate, count)
                self._tried[candidate] = None
            ranking = [candidate for candidate, _ in sorted(scores.items(), key=itemgetter(1))]
            kept = ranking[: max(_FINALIST_COUNT, math.ceil(len(ranking) / 3))]
            remaining = [candidate for candidate in kept if scores[candidate] <= scores[ranking[0]] + _MAX_SCORE_GAP]
            dropped = ranking[len(remaining) :] + dropped
        return remaining + dropped

    def _get_fine_rounds(self, best: Candidate) -> tuple[int, ...]:
        """Return the image count of each round, within the budget at the size of `best`."""
        affordable_count = _FINALIST_BUDGET_MACS / self._prober.estimate_cost(best.inputs.shape)
        if affordable_count < 48:
            return 8, 16, 48
        if affordable_count < 128:
            return 16, 32, 64
        return (16, 48, 128) if affordable_count < 1024 else (64, 128, 256)

    def _compute_score(self, candidate: Candidate, count: int) -> float:
        score = self._measure(candidate, count).compute_score() + self._compute_penalty(candidate)
        return score if math.isfinite(score) else math.inf

    def _measure(self, candidate: Candidate, count: int) -> CandidateResult:
        outputs = torch.cat(self._prober.record(candidate.inputs, count).outputs)[:count]
        recording = self._prober.record(candidate.inputs, count, candidate.augmentation)
        distance = recording.compute_norm_distance(self._prober.sample.compute_weights(count))
        return CandidateResult(count, distance, self._compute_relative_loss(outputs))

    def _get_image_count(self, candidate: Candidate) -> int:
        return self._prober.get_image_count(candidate.inputs, candidate.augmentation)

    def _compute_penalty(self, candidate: Candidate) -> float:
        inputs = candidate.inputs
        size = inputs.shape[1:]
        return (
            self._prior.list_sizes()[size]
            + self._prior.list_crops(size).get(get_crop(inputs), _UNLISTED_PENALTY)
            + self._prior.list_interpolations(size).get(inputs.interpolation, _UNLISTED_PENALTY)
            + self._normalizations[get_normalization(inputs)]
            + (_AUGMENTATION_PENALTY if candidate.augmentation else 0)
        )

    def _filter_sizes(self, sizes: Iterable[Size]) -> list[Size]:
        """Return the sizes that the model takes at a bounded cost."""
        default_cost = self._prober.estimate_cost(self._default.shape)
        max_cost = max(_MAX_IMAGE_MACS, default_cost)
        max_area = 2 * math.prod(self._default.shape[1:]) * max_cost / default_cost  # avoids the most expensive probes
        sizes = [size for size in sizes if math.prod(size) <= max_area]
        return [size for size in sizes if self._prober.estimate_cost((self._default.shape[0], *size)) <= max_cost]

    def _list_near_sizes(self, best: Candidate, max_ratio: float) -> list[Size]:
        area = math.prod(best.inputs.shape[1:])
        ratios = {size: math.sqrt(math.prod(size) / area) for size in self._prior.list_sizes()}
        return self._filter_sizes(size for size, ratio in ratios.items() if 1 / max_ratio <= ratio <= max_ratio)

    def _resize(self, candidate: Candidate, size: Size) -> Candidate:
        """Return the candidate at `size`, with the likeliest crop and interpolation there."""
        crops = self._prior.list_crops(size)
        crop = min(crops, key=lambda crop: crops[crop])
        if not self._may_crop:
            crop = next((get_crop(inputs) for inputs in self._prior.defaults if inputs.shape[1:] == size), STRETCH)
        interpolation = next(iter(self._prior.list_interpolations(size)))
        inputs = replace(replace_size(candidate.inputs, size), interpolation=interpolation)
        return Candidate(replace(inputs, crop=crop[0], crop_mode=crop[1]))

    def _vary_crop(self, candidate: Candidate, is_coarse: bool = False) -> list[Candidate]:
        """Return the crops at the candidate's size, each with the augmentations that usually go with it."""
        if not self._may_crop:
            return [candidate]
        size = candidate.inputs.shape[1:]
        penalties = self._prior.list_crops(size)
        crops = [crop for crop in penalties if not is_coarse or penalties[crop] < _UNLISTED_PENALTY]
        by_crop = {crop: replace(candidate.inputs, crop=crop[0], crop_mode=crop[1]) for crop in crops}
        variants = list(map(Candidate, by_crop.values()))
        if not self._prober.has_norms:
            return variants
        # Random crops say nothing about the crop for evaluation, so they count for the conventional one.
        partial_crops = [crop for crop in crops if crop[0]]
        conventional_crop = min(partial_crops, key=lambda crop: penalties[crop], default=CONVENTIONAL_CROP)
        if size == self._prior.image_size:
            conventional_crop = STRETCH
        augmentations = [_FULL_CROPS] if is_coarse else [_FULL_CROPS, _MILD_CROPS]
        variants += [Candidate(by_crop[conventional_crop], augmentation) for augmentation in augmentations]
        if max(size) <= _MAX_PADDED_SIDE:
            variants.append(Candidate(by_crop[STRETCH], _PADDED_CROPS))
        return variants

    def _list_neighbors(self, best: Candidate, normalizations: list[Normalization]) -> list[Candidate]:
        """Return `best`, and the candidates that differ from it in one property."""
        crop_variants = self._vary_crop(best)
        neighbors = [best, *crop_variants]
        for size in self._list_near_sizes(best, 1.2):
            neighbors.append(replace(best, inputs=replace_size(best.inputs, size)))
        for name in self._prior.list_interpolations(best.inputs.shape[1:]):
            neighbors.append(replace(best, inputs=replace(best.inputs, interpolation=name)))
        # Black padding and a smaller std both raise the variance, so these two are varied together.
        padded_variants = [variant for variant in crop_variants if variant.augmentation == _PADDED_CROPS]
        for candidate in [best, *padded_variants]:
            neighbors += [_replace_normalization(candidate, normalization) for normalization in normalizations]
        return neighbors


def _replace_normalization(candidate: Candidate, normalization: Normalization) -> Candidate:
    mean, std, channel_order = normalization
    return replace(candidate, inputs=replace(candidate.inputs, mean=mean, std=std, channel_order=channel_order))
