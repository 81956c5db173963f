"""Local binary convolution (Juefei-Xu, Boddeti and Savvides, CVPR 2017).

Fixed sparse anchor filters with entries in {-1, 0, +1}, then ReLU or sigmoid, then a learned 1x1 convolution.
"""

import math
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn

from layers.convolutions import Anchors, build_like
from layers.errors import InputError
from layers.family import GROUPED_REASON, Family, LayerKind
from layers.fitting.calibration import CalibrationData
from layers.fitting.linalg import solve_ridge
from layers.fitting.mixed_precision import run_inference
from layers.options import Size, Sparsity, SpeedDirection, StrictModel, omit_if_default, resolve_size


class BinaryOptions(StrictModel):
    anchors: Annotated[Size, SpeedDirection(-1)] = "100%"
    sparsity: Annotated[Sparsity, SpeedDirection(+1)] = 0.99
    activation: Literal["relu", "sigmoid"] = omit_if_default("relu")
    shared: bool = omit_if_default(False)


class LocalBinaryConv2d(Family):
    Options = BinaryOptions
    OUTPUT_SIZES = ("anchors",)
    INITIAL_QUANTILES = (1.0, 0.0)

    options: BinaryOptions

    def __init__(self, conv: nn.Conv2d, options: BinaryOptions) -> None:
        super().__init__(conv, options)
        anchor_count = resolve_size(options.anchors, conv.out_channels)
        self.anchors = build_like(conv, Anchors, conv.in_channels, anchor_count, bias=False).requires_grad_(False)
        self.activation = nn.ReLU() if options.activation == "relu" else nn.Sigmoid()
        self.mix = nn.Conv2d(anchor_count, conv.out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.mix(self.activation(self.anchors(x)))

    @staticmethod
    def get_unsupported_reason(layer: nn.Conv2d | nn.Linear) -> str | None:
        """Also accept a grouped convolution that is not depthwise, since anchors read all channels."""
        reason = Family.get_unsupported_reason(layer)
        if reason == GROUPED_REASON and layer.weight.shape[1] > 1:
            return None
        return reason

    @staticmethod
    def resolve_options(conv: nn.Conv2d, options: BinaryOptions) -> BinaryOptions:
        if conv.weight[0].numel() < 2:
            raise InputError("need room for a +1 and a -1, and this layer's filters have one weight.", key="anchors")
        return options.model_copy(update={"anchors": resolve_size(options.anchors, conv.out_channels)})

    @torch.no_grad()
    def fit(self, calibration: CalibrationData, block_size: int, seed: int) -> None:
        self.randomize(calibration.conv, block_size, seed)
        responses = self.activation(calibration.sample_pixels(run_inference(self.anchors, calibration.inputs)))
        weight, bias = solve_ridge(responses, calibration.outputs)
        self.mix.load_state_dict({"weight": weight[:, :, None, None], "bias": bias})

    @torch.no_grad()
    def randomize(self, conv: Any, block_size: int, seed: int) -> None:
        anchors = self.anchors.weight
        generator = torch.Generator().manual_seed(seed)
        if not self.anchors.is_shared:
            drawn = _draw_anchors(len(anchors), anchors[0].numel(), self.options.sparsity, generator)
            anchors.copy_(drawn.view(anchors.shape))
        # A sum of many signed inputs is large, unless a sigmoid bounds it.
        power = float(anchors.count_nonzero()) / 2 if self.options.activation == "relu" else len(anchors) / 4
        weight = torch.randn(self.mix.weight.shape, generator=generator) / math.sqrt(power)
        self.mix.load_state_dict({"weight": weight, "bias": torch.zeros(len(weight))})

    @property
    def shares_seed(self) -> bool:
        return self.options.shared

    @classmethod
    def tie_weights(cls, model: nn.Module) -> None:
        """Give each layer with `shared` anchors those of the first such layer of the same shape and sparsity."""
        owners: dict[tuple[torch.Size, float], Anchors] = {}
        for layer in model.modules():
            if isinstance(layer, cls) and layer.options.shared:
                owner = owners.setdefault((layer.anchors.weight.shape, layer.options.sparsity), layer.anchors)
                layer.anchors.weight = owner.weight
                layer.anchors.is_shared = owner is not layer.anchors

    def get_sparse_layer(self) -> Anchors:
        return self.anchors

    def get_sparsity(self) -> float:
        return 1 - self.anchors.get_density()

    @staticmethod
    def get_default_space(kind: LayerKind) -> dict[str, Any] | None:
        return {"anchors": ["100%", "200%"], "sparsity": 0.99} if kind in ("narrow", "wide") else None


@torch.no_grad()
def local_binary_pattern() -> nn.Module:
    """Return a module for the classic 3x3 code of a grey image with integer pixels.

    It has eight anchors of neighbour minus centre. A bit is set where its neighbour is at least the centre. Bit 0 is
    to the right, and the others follow anticlockwise.
    """
    anchors = Anchors(1, 8, 3, padding=1)
    mix = nn.Conv2d(8, 1, 1, bias=False)
    weight = torch.zeros(8, 9)
    weight[:, 4] = -1
    weight[range(8), [5, 2, 1, 0, 3, 6, 7, 8]] = 1
    # On integers, a bias of 1 and a clamp to [0, 1] are the step function.
    anchors.load_state_dict({"weight": weight.view(8, 1, 3, 3), "bias": torch.ones(8)})
    mix.weight.copy_(2.0 ** torch.arange(8).view(1, 8, 1, 1))
    return nn.Sequential(anchors, nn.Hardtanh(0, 1), mix).requires_grad_(False)


def _draw_anchors(anchor_count: int, length: int, sparsity: float, generator: torch.Generator) -> Tensor:
    """Return random anchors [anchor, weight].

    Signs alternate, so each anchor has both. With one sign, its response to a ReLU would be always zero or linear.
    """
    nonzero_count = max(2 * anchor_count, round((1 - sparsity) * anchor_count * length))
    counts = nonzero_count // anchor_count + (torch.arange(anchor_count) < nonzero_count % anchor_count)
    indices = torch.rand(anchor_count, length, generator=generator).topk(int(counts.max())).indices
    ranks = torch.arange(indices.shape[1])
    parities = torch.randint(2, (anchor_count, 1), generator=generator)
    signs = (1.0 - 2 * ((ranks + parities) % 2)) * (ranks < counts[:, None])
    return torch.zeros(anchor_count, length).scatter_(1, indices, signs)
