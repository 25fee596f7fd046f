"""Mask images as labelling tools export them: binary, soft, indexed, coloured or transparent."""

from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

Flags = NDArray[np.bool_]
IGNORE_INDEX, IGNORE_COLOUR = 255, 0xE0E0C0
"""Pascal VOC's value for the outline around an object, and its colour in that palette."""
MAX_DISCRETE_VALUES = 16
"""A mask with more values than this was anti-aliased or compressed."""
RINGING_WINDOW = np.ones((33, 33), np.uint8)
"""JPEG's ringing stays within a block of 16 pixels."""
NEIGHBOURHOOD = np.ones((3, 3), np.uint8)


def read_mask_pixels(file: Path | BinaryIO) -> NDArray[np.int32]:
    """Return palette indices or grey levels (H, W); of a colour image, `pack_colours` of it."""
    image = _open_image(file)
    if len(image.getbands()) == 1:
        return np.asarray(image).astype(np.int32)
    return pack_colours(np.asarray(image.convert("RGB")))


def pack_colours(colours: NDArray[Any]) -> NDArray[np.int32]:
    """Return 0xRRGGBB for each colour (..., 3)."""
    red, green, blue = np.moveaxis(colours.astype(np.int32), -1, 0)
    packed: NDArray[np.int32] = red << 16 | green << 8 | blue
    return packed


def decode_mask_image(path: Path) -> Flags:
    """Return every pixel (H, W) that the file marks as a defect, whatever its class."""
    image = _open_image(path)
    if image.mode in ("1", "L", "I", "I;16", "F") and "transparency" not in image.info:
        levels = np.asarray(image).astype(np.float32)
        return _find_foreground(levels, levels, levels == IGNORE_INDEX)
    pixels = np.asarray(image.convert("RGBA"))
    colours, alpha = pack_colours(pixels[..., :3]), pixels[..., 3]
    is_visible: Flags = alpha > _find_local_maximum(alpha) / 2
    if not is_visible.all() and len(np.unique(colours[is_visible])) <= 1:
        return is_visible
    colours, levels = colours * is_visible, pixels[..., :3].max(2) * is_visible
    return _find_foreground(colours, levels, np.isin(colours, (IGNORE_COLOUR, 0xFFFFFF)))


def _open_image(file: Path | BinaryIO) -> Image.Image:
    try:
        with Image.open(file) as image:
            return ImageOps.exif_transpose(image)
    except (Image.DecompressionBombError, SyntaxError, OSError) as error:
        raise ValueError(error) from error


def _find_foreground(values: NDArray[Any], levels: NDArray[Any], is_ignore: Flags) -> Flags:
    """`values` identify each pixel's class or colour, and `levels` are its brightness."""
    foreground: Flags = values != 0
    border = np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
    if border[0] and (border == border[0]).all() and 0.5 < (values == border[0]).mean() < 1:
        foreground = values != border[0]  # The background is white, or a colour.
    elif len(np.unique(values[foreground])) > MAX_DISCRETE_VALUES and levels.max() >= 128:
        foreground = levels > _find_local_maximum(levels) / 2
    else:
        foreground &= ~_find_outline(foreground & ~is_ignore, is_ignore)
    return foreground


def _find_local_maximum(levels: NDArray[Any]) -> NDArray[Any]:
    return cv2.dilate(np.ascontiguousarray(levels), RINGING_WINDOW)


def _find_outline(objects: Flags, is_ignore: Flags) -> Flags:
    """Return the ignore pixels that enclose objects. Any others are a class of their own."""
    ring = cv2.dilate(objects.view(np.uint8), NEIGHBOURHOOD).view(bool) & ~objects
    if not ring.any() or is_ignore[ring].mean() < 0.5:
        return np.zeros_like(objects)
    components = cv2.connectedComponents(is_ignore.view(np.uint8))[1]
    return np.isin(components, components[ring & is_ignore])
