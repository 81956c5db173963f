"""Low-cost collaborative layer (Dong, Huang, Yang and Yan, CVPR 2017).

`G * conv(x)` with the gate `G = ReLU(BN(cheap(x)))`. A shared gate is one filter, and skips a pixel in all
channels. A pointwise gate is a 1x1 convolution, and skips single values.

The paper's gate grows with the input, so the layer is quadratic in it. A stack of them put into a trained network
overflows, and so by default the ReLU is capped at 1: a fully open gate leaves the layer's output unchanged.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn

from layers.convolutions import GatedConv2d, build_like, get_padding
from layers.errors import InputError
from layers.family import Family, LayerKind
from layers.fitting.calibration import CalibrationData
from layers.fitting.linalg import approximate_ridge
from layers.fitting.step_hook import StepHook
from layers.options import Sparsity, SpeedDirection, Strength, StrictModel, omit_if_default

_SCORE_SAMPLE_SIZE = 20_000
_OPEN_THRESHOLD = -8.0  # in standard deviations; it leaves every gate open and near 1
_SENSITIVITY_PER_SPARSITY = 0.5  # a prior, since gates close only in training; trials correct it


class GateOptions(StrictModel):
    gate: Literal["shared", "pointwise"] = "shared"
    sparsity: Annotated[Sparsity, SpeedDirection(+1)] = 0.4
    activation: Literal["capped", "relu"] = "capped"
    reads: Literal["after", "before"] = omit_if_default("after")
    norm: Literal["steered", "learned", "none"] = omit_if_default("steered")
    l1: Annotated[Strength, SpeedDirection(+1)] = omit_if_default(0.0)
    l2: Annotated[Strength, SpeedDirection(+1)] = omit_if_default(0.0)


class CollaborativeConv2d(Family):
    Options = GateOptions
    TRAINING_ONLY = ("sparsity", "l1", "l2")
    HAS_MEASURED_SENSITIVITY = False
    NORM_INPUT_OPTION = "reads"

    options: GateOptions

    def __init__(self, conv: nn.Conv2d, options: GateOptions) -> None:
        super().__init__(conv, options)
        self.conv = build_like(conv, GatedConv2d, conv.in_channels, conv.out_channels, bias=conv.bias is not None)
        has_norm = options.norm != "none"
        if options.gate == "pointwise":
            stride: Any = conv.stride
            self.cheap = nn.Conv2d(conv.in_channels, conv.out_channels, 1, stride, bias=not has_norm)
        else:
            self.cheap = build_like(conv, nn.Conv2d, conv.in_channels, 1, bias=not has_norm)
        self.norm: Any = nn.BatchNorm2d(self.cheap.out_channels) if has_norm else nn.Identity()
        # A steered norm's scale and shift follow from the target sparsity, and not from gradients.
        self.norm.requires_grad_(options.norm != "steered")
        self.activation = nn.Hardtanh(0, 1) if options.activation == "capped" else nn.ReLU()
        self._scores: Tensor | None = None  # a sample of the last training batch's normalised responses
        self._penalty: Tensor | None = None
        self._norm_inputs: list[Tensor] = []  # from `capture_norm_input`, until this layer runs

    def forward(self, x: Tensor) -> Tensor:
        options = self.options
        gate_input = self._norm_inputs.pop() if self.reads_before_norm(options) else x
        gate = self.norm(self.cheap(gate_input))
        if self.training and options.norm == "steered":
            step = gate.numel() // _SCORE_SAMPLE_SIZE | 1  # odd, so that it does not alias with the map's size
            sample = gate.detach().flatten()[::step].float()
            self._scores = (sample - self.norm.bias[0]) / self.norm.weight[0]
        gate = self.activation(gate)
        if self.training and (options.l1 or options.l2):
            by_image = gate.float().flatten(1)
            self._penalty = (options.l2 * by_image.norm(dim=1) + options.l1 * by_image.sum(1)).mean()
        return self.conv(x, gate)

    @staticmethod
    def resolve_options(conv: nn.Conv2d, options: GateOptions) -> GateOptions:
        extents = [dilation * (size - 1) for size, dilation in zip(conv.kernel_size, conv.dilation, strict=True)]
        (left, right, top, bottom), _ = get_padding(conv)
        if options.gate == "pointwise" and extents != [top + bottom, left + right]:
            raise InputError("pointwise needs a layer whose padding keeps the map's size. Use shared.", key="gate")
        return options

    @staticmethod
    def reads_before_norm(options: GateOptions) -> bool:
        return options.reads == "before"

    def capture_norm_input(self, norm: nn.Module, inputs: tuple[Tensor]) -> None:
        self._norm_inputs[:] = inputs

    @torch.no_grad()
    def fit(self, calibration: CalibrationData, block_size: int, seed: int) -> None:
        """Fit the gate to the magnitude of the layer's output. It stays open, since closing it needs training."""
        self.conv.load_state_dict(calibration.conv.state_dict())
        contribution = calibration.outputs * calibration.importance
        if self.reads_before_norm(self.options) and calibration.collect_norm_inputs:
            calibration = replace(calibration, inputs=calibration.collect_norm_inputs())
        if self.options.gate == "shared":
            features = calibration.sample_patches()
            magnitudes = contribution.norm(dim=1, keepdim=True)
        else:
            row_stride, column_stride = self.cheap.stride
            features = calibration.sample_pixels(calibration.inputs[:, :, ::row_stride, ::column_stride])
            magnitudes = contribution.abs()
        weight = approximate_ridge(features, magnitudes)
        self.cheap.weight.copy_(weight.view(self.cheap.weight.shape))
        responses = features @ weight.T
        mean = responses.mean(0)
        variance = responses.var(0, correction=0)
        if self.cheap.bias is None:
            self.norm.running_mean = mean
            self.norm.running_var = variance
            self._set_threshold(_OPEN_THRESHOLD, -_OPEN_THRESHOLD)
        else:
            scale = (variance + 1e-5).rsqrt() / -_OPEN_THRESHOLD
            self.cheap.weight.mul_(scale.view(-1, 1, 1, 1))
            self.cheap.bias.copy_(1 - mean * scale)

    @torch.no_grad()
    def randomize(self, conv: Any, block_size: int, seed: int) -> None:
        self.conv.load_state_dict(conv.state_dict())
        weight = self.cheap.weight
        generator = torch.Generator().manual_seed(seed)
        weight.copy_(torch.randn(weight.shape, generator=generator) / math.sqrt(weight[0].numel()))
        if self.cheap.bias is not None:
            self.cheap.bias.zero_()
        elif self.options.norm == "steered":
            self._set_threshold(_OPEN_THRESHOLD, -_OPEN_THRESHOLD)
        elif self.options.activation == "relu":
            self._set_threshold(-2, 4)  # at full gain, a stack of quadratic layers never starts to learn

    def get_sparsity(self) -> float:
        return 1 - self.conv.get_density()

    def create_step_hook(self, block_size: int) -> StepHook:
        return lambda progress, previous_progress: self._update_threshold(progress)

    def compute_penalty(self) -> Tensor | None:
        penalty = self._penalty
        self._penalty = None
        return penalty

    @staticmethod
    def get_default_space(kind: LayerKind) -> dict[str, Any] | None:
        return {"sparsity": {"min": 0.2, "max": 0.6}} if kind in ("narrow", "wide") else None

    @staticmethod
    def estimate_prior_sensitivity(options: Mapping[str, Any]) -> float:
        return float(_SENSITIVITY_PER_SPARSITY * options.get("sparsity", 0.5))

    def apply_target_sparsity(self, run_network: Callable[[], object]) -> None:
        self.training = True  # only this module, so that it samples its scores and no batch norm is updated
        run_network()
        self._update_threshold(1)
        self.training = False

    @staticmethod
    def predict_trained_sparsity(options: Mapping[str, Any], sparsity: float, rate: float) -> float:
        return sparsity * rate

    @staticmethod
    def estimate_sparsity_rate(options: Mapping[str, Any], fitted: float, trained: float) -> float | None:
        target = options.get("sparsity")
        return trained / target if target else None

    def _update_threshold(self, progress: float) -> None:
        """Move the threshold to the last batch's quantile, and keep the gate's mean, before any cap, at 1."""
        scores = self._scores
        if scores is None:
            return
        self._scores = None
        sparsity = self.options.sparsity
        threshold = scores.quantile(sparsity * progress) if sparsity else _OPEN_THRESHOLD
        self._set_threshold(threshold, (scores - threshold).relu().mean() + 1e-3)

    def _set_threshold(self, threshold: Tensor | float, mean: Tensor | float) -> None:
        """Take tensors as they are, since reading one synchronizes a GPU."""
        self.norm.weight.fill_(1 / mean)
        self.norm.bias.fill_(-threshold / mean)
