"""Opens image files of any size and bit depth with Pillow. Imports no torch."""

import threading
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from layers.errors import InputError
from search.data.geometry import orient_size

IMAGE_SUFFIXES = frozenset(
    (".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
)
MAX_JPEG_PIXELS = 1_000_000_000
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")  # Pillow runs external programs for some others
_OPPOSITE_BYTE_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B" if np.little_endian else "16L"}
_open_lock = threading.Lock()  # Pillow's size limit and the warning filters are global


def open_image(path: str | Path) -> ImageFile.ImageFile:
    """Open a file without decoding it. Raise InputError if it is not an image, or has too many pixels."""
    with _open_lock, warnings.catch_warnings(action="ignore"):
        try:
            return Image.open(path, formats=_FORMATS)
        except UnidentifiedImageError:
            raise InputError("it is not an image, or is damaged") from None
        except Image.DecompressionBombError:
            return _open_large_jpeg(path)


def _open_large_jpeg(path: str | Path) -> ImageFile.ImageFile:
    """Open a file above Pillow's size limit. Only JPEG can be decoded at a reduced size."""
    # Pillow raises above twice this setting.
    previous_setting = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = MAX_JPEG_PIXELS // 2
    try:
        return Image.open(path, formats=("JPEG",))
    except UnidentifiedImageError:
        limit = 2 * (previous_setting or 0)
        raise InputError(f"it has more than {limit:,} pixels. Reduce it, or save it as JPEG") from None
    except Image.DecompressionBombError:
        raise InputError(f"it has more than {MAX_JPEG_PIXELS:,} pixels. Reduce it") from None
    finally:
        Image.MAX_IMAGE_PIXELS = previous_setting


def read_upright_size(path: str | Path) -> tuple[int, ...]:
    """Return the height and width after the EXIF rotation, without decoding a JPEG."""
    with open_image(path) as file:
        if isinstance(file, JpegImageFile):
            return orient_size((file.height, file.width), get_orientation(file))
        ImageOps.exif_transpose(file, in_place=True)
        return file.height, file.width


def get_orientation(image: Image.Image) -> int:
    """Return the EXIF orientation, which is 1 for an upright image."""
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    return orientation if isinstance(orientation, int) else 1


def read_16_bit_samples(image: Image.Image) -> NDArray[Any] | None:
    """Return the HWC samples of an image with more than 8 bits per channel, or None for any other image.

    A colour image must be a file that is not loaded yet: Pillow keeps only the high byte of each sample.
    """
    if image.mode.startswith("I"):
        return np.atleast_3d(np.asarray(image))
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or not image.filename:
        return None
    raw_mode = _get_raw_mode(image.tile[0].args)
    bands, _, byte_order = raw_mode.partition(";")
    if bands == "LA" and byte_order == "16B":
        return _decode_as(image.filename, "RGBA").view(">u2")  # the pixel's four bytes, unchanged
    if bands not in ("RGB", "RGBA", "RGBX") or byte_order not in _OPPOSITE_BYTE_ORDER:
        return None
    high_bytes = _decode_as(image.filename, raw_mode)
    low_bytes = _decode_as(image.filename, f"{bands};{_OPPOSITE_BYTE_ORDER[byte_order]}")
    return high_bytes.astype(np.uint16) << 8 | low_bytes


def _get_raw_mode(decoder_arguments: Any) -> str:
    return str(decoder_arguments[0] if isinstance(decoder_arguments, tuple) else decoder_arguments)


def _decode_as(path: Any, raw_mode: str) -> NDArray[Any]:
    """Decode a PNG or TIFF file with another of Pillow's unpackers."""
    with open_image(path) as file:
        file.tile = [
            tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
            for tile in file.tile
        ]
        ImageOps.exif_transpose(file, in_place=True)
        return np.array(file)
