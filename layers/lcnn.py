"""Lookup-based convolution (Bagherinezhad, Rastegari and Farhadi, CVPR 2017).

Each filter's vector at a kernel position is a sum of a few rows of a shared dictionary D. So the input is
multiplied by D once, and the rest is a convolution of those responses with a sparse tensor P.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from layers.convolutions import Sparse, SparseConv2d, SparseLinear, build_like, get_padding
from layers.errors import InputError
from layers.family import Family, LayerKind
from layers.fitting import lookup_pruning
from layers.fitting.block_masks import compute_top_s_mask
from layers.fitting.calibration import CalibrationData
from layers.fitting.lookup_fit import LookupProblem
from layers.fitting.step_hook import StepHook
from layers.options import Size, Sparsity, SpeedDirection, Strength, StrictModel, omit_if_default, resolve_size

# The dictionary sizes, and the least and the most sparsity. Thin layers must be free to keep all their weights.
_DEFAULT_SPACES: dict[LayerKind, tuple[tuple[str, ...], float, float]] = {
    "stem": (("100%",), 0, 0.9),
    "pointwise": (("100%",), 0, 0.97),
    "narrow": (("50%", "100%"), 0.25, 0.98),
    "wide": (("50%", "100%"), 0.5, 0.99),
}


class LookupOptions(StrictModel):
    dictionary: Annotated[Size, SpeedDirection(-1)] = "50%"
    sparsity: Annotated[Sparsity, SpeedDirection(+1)] = 0.9
    penalty: Annotated[Strength, SpeedDirection(+1), Field(alias="lambda")] = 0.0
    pruning: Literal["fade", "top-s", "threshold"] = omit_if_default("fade")
    s: Annotated[Size, SpeedDirection(-1)] = omit_if_default(None)
    epsilon: Annotated[Strength, SpeedDirection(+1)] = omit_if_default(0.001)

    @model_validator(mode="before")
    @classmethod
    def _infer_pruning(cls, raw: Any) -> Any:
        """Select the pruning rule that `s` or `epsilon` implies, and drop the options that the rule ignores."""
        if not isinstance(raw, dict):
            return raw
        options = dict(raw)
        if "s" in options:
            options.setdefault("pruning", "top-s")
        elif "epsilon" in options:
            options.setdefault("pruning", "threshold")
        pruning = options.setdefault("pruning", "fade")
        if pruning == "fade":
            options.pop("s", None)
            options.pop("epsilon", None)
        elif pruning == "threshold":
            options.pop("s", None)
            options.setdefault("sparsity", 0)
        return options


class LookupLayer(Family):
    Options = LookupOptions
    TRAINING_ONLY = ("lambda", "epsilon")
    INPUT_SIZES = ("dictionary", "s")
    INITIAL_QUANTILES = (0.5, 0.25, 0.75, 0.0, 1.0)
    IS_TRANSFERABLE = True
    CAN_BE_HEAD = True
    HAS_DENSE_FORM = True

    options: LookupOptions
    has_frozen_indices = False
    """If set, training changes only the coefficients that are not zero."""

    def __init__(self, conv: nn.Conv2d | nn.Linear, options: LookupOptions) -> None:
        super().__init__(conv, options)
        filter_count, channel_count = conv.weight.shape[:2]
        row_count = resolve_size(options.dictionary, channel_count)
        self.dictionary: nn.Conv2d | nn.Linear | nn.Identity = nn.Identity()
        # A full dictionary spans all inputs, so it is the identity except under the paper's rules, which learn it.
        has_dictionary = row_count != channel_count or options.pruning != "fade"
        if isinstance(conv, nn.Linear):
            if has_dictionary:
                self.dictionary = nn.Linear(channel_count, row_count, bias=False)
            self.lookup: SparseConv2d | SparseLinear = SparseLinear(row_count, filter_count)
            return
        stride: Any = conv.stride
        if has_dictionary:
            # A strided 1x1 convolution never reads most pixels, so their responses are not computed.
            if conv.kernel_size == (1, 1) and not any(get_padding(conv)[0]):
                self.dictionary = nn.Conv2d(channel_count, row_count, 1, stride, bias=False)
                stride = 1
            else:
                self.dictionary = nn.Conv2d(channel_count, row_count, 1, bias=False)
        self.lookup = build_like(conv, SparseConv2d, row_count, filter_count, stride=stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.lookup(self.dictionary(x))

    @staticmethod
    def get_unsupported_reason(layer: nn.Conv2d | nn.Linear) -> str | None:
        return None if type(layer) is nn.Linear else Family.get_unsupported_reason(layer)

    @staticmethod
    def resolve_options(conv: nn.Conv2d, options: LookupOptions) -> LookupOptions:
        row_count = resolve_size(options.dictionary, conv.in_channels)
        update: dict[str, Any] = {"dictionary": row_count}
        if options.pruning == "top-s":
            requested = options.s or f"{100 * (1 - options.sparsity)}%"
            s = min(row_count, resolve_size(requested, row_count))
            update |= {"s": s, "sparsity": round(1 - s / row_count, 12)}
        return options.model_copy(update=update)

    @staticmethod
    def check_fit(conv: nn.Conv2d, options: LookupOptions) -> None:
        if resolve_size(options.dictionary, conv.in_channels) > conv.in_channels:
            raise InputError(
                f"must be at most the layer's {conv.in_channels} input channels, got {options.dictionary}. "
                "A larger one cannot be fitted from the trained weights, and needs `train.start: scratch`.",
                key="dictionary",
            )

    @torch.no_grad()
    def fit(self, calibration: CalibrationData, block_size: int, seed: int) -> None:
        key = (LookupProblem, self._row_count)
        if key not in calibration.cache:
            calibration.cache[key] = LookupProblem(calibration, self._row_count)
        problem = calibration.cache[key]
        for dictionary in self.dictionary.parameters():
            dictionary.copy_(problem.dictionary.view(dictionary.shape))
        weight, bias = problem.solve(self.options.sparsity, block_size, is_top_s=self.options.pruning == "top-s")
        self.lookup.load_state_dict({"weight": weight.view(self.lookup.weight.shape), "bias": bias})

    @torch.no_grad()
    def randomize(self, conv: Any, block_size: int, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        for dictionary in self.dictionary.parameters():
            dictionary.copy_(torch.randn(dictionary.shape, generator=generator) / math.sqrt(dictionary.shape[1]))
        self._randomize_lookups(block_size, generator)

    def get_sparsity(self) -> float:
        return 1 - self.lookup.get_density()

    def create_step_hook(self, block_size: int) -> StepHook:
        weight = self.lookup.weight.detach()
        options = self.options
        if self.has_frozen_indices:
            return lookup_pruning.create_fixed_mask_hook(weight)
        if options.pruning == "top-s":
            return lookup_pruning.create_top_s_hook(weight, block_size, self._lookups_per_tap)
        if options.pruning == "threshold":
            threshold = options.epsilon * self._glorot_std
            return lookup_pruning.create_threshold_hook(weight, block_size, options.sparsity, threshold)
        return lookup_pruning.create_fade_hook(weight, block_size, options.sparsity, options.penalty)

    @staticmethod
    def can_learn_sparsity(options: LookupOptions) -> bool:
        return options.pruning == "fade"

    def get_sparse_layer(self) -> Sparse | None:
        return None if self.options.pruning == "top-s" and not self.has_frozen_indices else self.lookup

    @torch.no_grad()
    def convert_to_dense(self) -> nn.Module:
        weight = self.lookup.weight
        for dictionary in self.dictionary.parameters():
            weight = torch.einsum("fr...,rc->fc...", weight, dictionary.flatten(1))
        filter_count, channel_count = weight.shape[:2]
        dense: nn.Module
        if isinstance(self.lookup, nn.Linear):
            dense = nn.Linear(channel_count, filter_count)
        else:
            dense = build_like(self.lookup, nn.Conv2d, channel_count, filter_count, stride=self.stride)
        dense.load_state_dict({"weight": weight, "bias": self.lookup.bias})
        return dense.to(weight.device)

    def compute_penalty(self) -> Tensor | None:
        """Return the paper's L1 penalty, whose strength is `lambda` times the threshold."""
        if self.options.pruning == "fade" or not self.options.penalty or self.has_frozen_indices:
            return None
        return self.options.penalty * self.options.epsilon * self._glorot_std * self.lookup.weight.abs().sum()

    @staticmethod
    def get_default_space(kind: LayerKind) -> dict[str, Any] | None:
        sizes, min_sparsity, max_sparsity = _DEFAULT_SPACES[kind]
        dictionary = sizes[0] if len(sizes) == 1 else list(sizes)
        return {"dictionary": dictionary, "sparsity": {"min": min_sparsity, "max": max_sparsity}}

    @staticmethod
    def predict_trained_sparsity(options: Mapping[str, Any], sparsity: float, rate: float) -> float:
        return 1 - (1 - sparsity) * math.exp(-rate * options.get("lambda", 0))

    @staticmethod
    def estimate_sparsity_rate(options: Mapping[str, Any], fitted: float, trained: float) -> float | None:
        strength: float = options.get("lambda", 0)
        if not strength or trained >= 1:
            return None
        return math.log((1 - fitted) / (1 - trained)) / strength

    def get_dictionaries(self) -> dict[str, nn.Parameter]:
        return dict(self.dictionary.named_parameters("dictionary"))

    def prepare_few_shot(self, is_head: bool) -> None:
        self.has_frozen_indices = not is_head
        self.dictionary.requires_grad_(False)
        self.lookup.weight.requires_grad_()

    def reset_outputs(self, output_count: int, block_size: int, seed: int) -> None:
        """Replace the lookups by untrained ones, over the same dictionary."""
        device = self.lookup.weight.device
        if isinstance(self.lookup, nn.Linear):
            self.lookup = SparseLinear(self._row_count, output_count).to(device)
        else:
            self.lookup = build_like(self.lookup, SparseConv2d, self._row_count, output_count).to(device)
        self._randomize_lookups(block_size, torch.Generator().manual_seed(seed))

    def lookups(self) -> tuple[Tensor, Tensor]:
        """Return P as the paper's indices I and coefficients C, each [filter, lookup, *kernel]. Padding has C = 0."""
        weight = self.lookup.weight.detach()
        lookup_count = int(weight.count_nonzero(1).max())
        indices = (weight == 0).byte().argsort(dim=1, stable=True)[:, :lookup_count]
        return indices, weight.gather(1, indices)

    @torch.no_grad()
    def set_lookups(self, indices: Tensor, coefficients: Tensor) -> None:
        """Set P from the result of `lookups`. Coefficients with the same index are summed."""
        weight = self.lookup.weight
        has_valid_shape = (
            indices.shape == coefficients.shape
            and indices.shape[:1] == weight.shape[:1]
            and indices.shape[2:] == weight.shape[2:]
        )
        if not has_valid_shape or ((indices < 0) | (indices >= self._row_count)).any():
            raise InputError(
                f"indices and coefficients must have the shape {tuple(weight.shape)} but for axis 1, and indices must "
                f"be in [0, {self._row_count}), got shapes {tuple(indices.shape)} and {tuple(coefficients.shape)}"
            )
        weight.copy_(torch.zeros_like(weight).scatter_add_(1, indices.long(), coefficients.to(weight.dtype)))

    @property
    def _row_count(self) -> int:
        return self.lookup.weight.shape[1]

    @property
    def _lookups_per_tap(self) -> int:
        return resolve_size(self.options.s, self._row_count)

    @property
    def _glorot_std(self) -> float:
        weight = self.lookup.weight
        return math.sqrt(2 / (weight[0].numel() + weight[:, 0].numel()))

    def _randomize_lookups(self, block_size: int, generator: torch.Generator) -> None:
        weight = torch.randn(self.lookup.weight.shape, generator=generator) * self._glorot_std
        if self.options.pruning == "top-s":
            kept = weight * compute_top_s_mask(weight, self._lookups_per_tap, block_size)
            weight = kept * (weight.norm() / kept.norm())  # or a network without batch norms would start near zero
        self.lookup.load_state_dict({"weight": weight, "bias": torch.zeros(len(weight))})
