"""Draws where a trained network's gates are open."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from layers.convolutions import GatedConv2d
from layers.modules.state import eval_mode, forward_hooks
from search.storage.run_directory import GATE_MAPS_FILE

_IMAGE_COUNT = 4
_MAX_GATE_COUNT = 7
_TILE_PIXELS = 80
_GAP_PIXELS = 2


def draw_gate_maps(model: nn.Module, images: Tensor, directory: Path) -> list[str]:
    """Write a sheet with a row for each image: the image, then the fraction of open gates at each pixel by layer.

    Return the names of those layers.
    """
    layer_names = {
        module: name.rpartition(".")[0] for name, module in model.named_modules() if isinstance(module, GatedConv2d)
    }
    if not layer_names:
        return []
    shown_layers = list(layer_names)[:: math.ceil(len(layer_names) / _MAX_GATE_COUNT)]
    images = images[:_IMAGE_COUNT]
    gate_maps: dict[str, Tensor] = {}

    def record_gates(conv: Any, inputs: Any, _: Tensor) -> None:
        gate_maps[layer_names[conv]] = (inputs[1] > 0).float().mean(1, keepdim=True)

    with eval_mode(model), forward_hooks(shown_layers, record_gates):
        model(images.clone())
    scaled = (images - images.min()) / (images.max() - images.min() + 1e-12)
    if images.shape[1] != 3:
        scaled = scaled.mean(1, keepdim=True)
    tiles = [_draw_tiles(column) for column in (scaled, *gate_maps.values())]
    sheet = torch.cat(tiles, 3).permute(0, 2, 3, 1).flatten(0, 1)
    Image.fromarray(np.uint8(255 * sheet.cpu().numpy())).save(directory / GATE_MAPS_FILE)
    return list(gate_maps)


def _draw_tiles(maps: Tensor) -> Tensor:
    resized = F.interpolate(maps, (_TILE_PIXELS, _TILE_PIXELS)).expand(-1, 3, -1, -1)
    return F.pad(resized, [_GAP_PIXELS] * 4, value=0.5)
