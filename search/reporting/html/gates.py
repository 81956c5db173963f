"""Prepares a trial's gate maps for the report, which may be shared with others."""

import base64
import io
import logging
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

logger = logging.getLogger(__name__)

# In pixels, as in the sheet that `draw_gate_maps` writes.
_TILE_SIDE = 84
_BORDER = 2
_COARSE_SIDE = 8
_MAX_TILE_COUNT = 64


def encode_gate_maps(path: Path, include_images: bool) -> str | None:
    """Return the sheet as a base64 PNG, or None if it is missing or damaged.

    The sheet has a row for each training image: the image, and then its maps. A map outlines its image, so without
    `include_images` only a coarse average of the rows' maps remains.
    """
    try:
        with Image.open(path, formats=["PNG"]) as file:
            if max(file.size) > _MAX_TILE_COUNT * _TILE_SIDE or any(side % _TILE_SIDE for side in file.size):
                logger.info("The report omits %s, whose size %s is invalid", path, file.size)
                return None
            sheet = file.convert("RGB")
    except (OSError, SyntaxError, UnidentifiedImageError, Image.DecompressionBombError) as error:
        logger.info("The report omits %s, which cannot be read: %s", path, error)
        return None
    if not include_images:
        if sheet.width == _TILE_SIDE:
            return None
        sheet = _average_maps(sheet)
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def _average_maps(sheet: Image.Image) -> Image.Image:
    """Return one row of tiles: each layer's maps, averaged over the images and pooled to `_COARSE_SIDE` cells."""
    maps = np.asarray(sheet.convert("L"))[:, _TILE_SIDE:]
    tiles = maps.reshape(-1, _TILE_SIDE, maps.shape[1] // _TILE_SIDE, _TILE_SIDE)
    inner = tiles[:, _BORDER:-_BORDER, :, _BORDER:-_BORDER].mean(0)
    cell_side = len(inner) // _COARSE_SIDE
    coarse = inner.reshape(_COARSE_SIDE, cell_side, -1, _COARSE_SIDE, cell_side).mean((1, 4))
    enlarged = coarse.repeat(cell_side, 0).repeat(cell_side, 2)
    bordered = np.pad(enlarged, ((_BORDER, _BORDER), (0, 0), (_BORDER, _BORDER)), constant_values=127)
    return Image.fromarray(bordered.reshape(_TILE_SIDE, -1).round().astype(np.uint8))
