"""The papers' networks that torchvision lacks, by name and arguments."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field
from torch import nn

from layers.error_context import convert_validation_errors
from layers.errors import InputError
from layers.lbc import BinaryOptions
from layers.options import Size, Sparsity, StrictModel
from spaces.architectures.lbc_networks import build_lbcnn, build_original_alexnet
from spaces.architectures.resnet import BasicBlock, PreActivationBlock, PreActivationBottleneck, SmallResNet

SOURCES = ("cifar", "imagenet")
_VALID_NAMES = "cifar/resnetN, cifar/preact-resnetN, cifar/wrnN-K, cifar/lbcnn or imagenet/alexnet"
_RESNET_PATTERN = re.compile(r"cifar/(resnet|preact-resnet|wrn)(?:-?(?P<depth>\d{1,9})(?:-(?P<widen>\d{1,9}))?)?")
_MIN_BOTTLENECK_DEPTH = 164  # of pre-activation ResNets


def _check_odd(kernel: int) -> int:
    if kernel % 2 == 0:
        raise InputError(f"must be odd, got {kernel}.")
    return kernel


Depth = Annotated[int, Field(ge=1, le=10_000)]
Channels = Annotated[int, Field(ge=1, le=4096)]
Kernel = Annotated[int, Field(ge=1, le=13), AfterValidator(_check_odd)]


class _ResNetArguments(StrictModel):
    depth: Depth = 20
    width: Channels | None = None  # of the first stage
    kernel: Kernel = 3


class _WideResNetArguments(StrictModel):
    depth: Depth = 16
    widen: Annotated[int, Field(ge=1, le=64)] = 4
    kernel: Kernel = 3


class _LbcnnArguments(BinaryOptions):
    depth: Depth = 10  # in blocks
    width: Channels = 16
    kernel: Kernel = 3
    hidden: Channels = 512
    anchors: Size = 512
    sparsity: Sparsity = 0.9
    learned: bool = False


def is_reference_network(name: str) -> bool:
    return name in ("imagenet/alexnet", "cifar/lbcnn") or bool(_RESNET_PATTERN.fullmatch(name))


def build_reference_network(name: str, classes: int, **arguments: Any) -> nn.Module:
    """Return the network with random weights. Numbers in a name such as `cifar/wrn16-4` abbreviate arguments."""
    with convert_validation_errors():
        model = _build_network(name, classes, arguments)
    side = 227 if name.startswith("imagenet/") else 32
    model.pretrained_cfg = {"input_size": (3, side, side)}  # type: ignore[assignment]
    return model


def _build_network(name: str, class_count: int, arguments: dict[str, Any]) -> nn.Module:
    if name == "imagenet/alexnet":
        StrictModel.model_validate(arguments)  # it takes none
        return build_original_alexnet(class_count)
    if name == "cifar/lbcnn":
        parsed = _LbcnnArguments.model_validate(arguments)
        return build_lbcnn(
            parsed.depth, parsed.width, parsed.kernel, parsed.hidden, parsed, parsed.learned, class_count
        )
    match = _RESNET_PATTERN.fullmatch(name)
    if not match:
        raise InputError(f"must be {_VALID_NAMES}, got {name}.")
    arguments = {key: int(digits) for key, digits in match.groupdict().items() if digits} | arguments
    if match[1] == "wrn":
        return _build_wide_resnet(_WideResNetArguments.model_validate(arguments), class_count)
    block = BasicBlock if match[1] == "resnet" else PreActivationBlock
    return _build_resnet(block, _ResNetArguments.model_validate(arguments), class_count)


def _build_wide_resnet(arguments: _WideResNetArguments, class_count: int) -> nn.Module:
    stage_widths = [16 * arguments.widen * 2**stage for stage in range(3)]
    block_count = _count_blocks_per_stage(arguments.depth, base_depth=4, depth_step=6)
    return SmallResNet(PreActivationBlock, block_count, [16, *stage_widths], arguments.kernel, class_count)


def _build_resnet(block: type[nn.Module], arguments: _ResNetArguments, class_count: int) -> nn.Module:
    stage_count = 4 if arguments.depth in (10, 18) else 3
    stem_width = arguments.width or (64 if stage_count == 4 else 16)
    stage_widths = [stem_width * 2**stage for stage in range(stage_count)]
    layers_per_block = 2
    if block is PreActivationBlock and arguments.depth >= _MIN_BOTTLENECK_DEPTH:
        block = PreActivationBottleneck
        stage_widths = [4 * width for width in stage_widths]
        layers_per_block = 3
    block_count = _count_blocks_per_stage(arguments.depth, base_depth=2, depth_step=layers_per_block * stage_count)
    return SmallResNet(block, block_count, [stem_width, *stage_widths], arguments.kernel, class_count)


def _count_blocks_per_stage(depth: int, base_depth: int, depth_step: int) -> int:
    """Solve `depth = base_depth + depth_step * count`, or raise InputError with some valid depths."""
    count, remainder = divmod(depth - base_depth, depth_step)
    if count < 1 or remainder:
        examples = ", ".join(str(base_depth + depth_step * (max(1, count) + extra)) for extra in range(3))
        raise InputError(
            f"must be {base_depth} more than a multiple of {depth_step}, such as {examples}, got {depth}.", key="depth"
        )
    return count
