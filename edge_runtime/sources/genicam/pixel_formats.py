"""Converts GenICam pixel formats to 8-bit grey or BGR."""

import re
from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.common.images import Image
from edge_runtime.errors import UserError
from edge_runtime.sources.genicam.device import Buffer

# OpenCV names a Bayer pattern by the second row and column, GenICam by the first.
LAYOUTS: dict[str, tuple[int, int | None]] = {
    "Mono": (1, None),
    "BayerRG": (1, cv2.COLOR_BayerBG2BGR),
    "BayerBG": (1, cv2.COLOR_BayerRG2BGR),
    "BayerGR": (1, cv2.COLOR_BayerGB2BGR),
    "BayerGB": (1, cv2.COLOR_BayerGR2BGR),
    "RGB": (3, cv2.COLOR_RGB2BGR),
    "BGR": (3, None),
    "RGBa": (4, cv2.COLOR_RGBA2BGR),
    "BGRa": (4, cv2.COLOR_BGRA2BGR),
}
"""The channel count and the conversion to BGR of each layout."""


class PixelFormat(NamedTuple):
    bit_depth: int
    channel_count: int
    conversion: int | None


def parse_pixel_format(name: str) -> PixelFormat:
    # `Packed` means interleaved on an RGB format, but bit-packed on Mono and Bayer formats.
    match = re.fullmatch(r"([a-z]+)(8|10|12|14|16)(packed)?", name.lower())
    layouts = {layout.lower(): value for layout, value in LAYOUTS.items()}
    if not match or match[1] not in layouts or (match[3] and layouts[match[1]][0] == 1):
        raise UserError(
            f"the pixel format {name} is not supported; set one of {', '.join(LAYOUTS)} with 8 to "
            "16 unpacked bits, as in `edge-calibrate camera --pixel-format Mono12`"
        )
    return PixelFormat(int(match[2]), *layouts[match[1]])


def decode_buffer(buffer: Buffer, pixel_format: PixelFormat) -> Image | None:
    """Return uint8 pixels scaled by the format's bit depth, or None for an incomplete buffer."""
    bit_depth, channel_count, conversion = pixel_format
    dtype = np.dtype("u1" if bit_depth == 8 else "<u2")
    pixel_bytes = channel_count * dtype.itemsize
    row_bytes = buffer.width * pixel_bytes + buffer.row_padding
    if buffer.data is None or not 0 < buffer.height * row_bytes <= len(buffer.data):
        return None
    shape = buffer.height, buffer.width, channel_count
    image: Image = np.ndarray(
        shape, dtype, buffer.data, 0, (row_bytes, pixel_bytes, dtype.itemsize)
    )
    if conversion is not None:
        image = cv2.cvtColor(image, conversion)
    if bit_depth > 8:
        image = cv2.convertScaleAbs(image, alpha=255 / (2**bit_depth - 1))
    return np.ascontiguousarray(image[..., 0] if image.shape[2:] == (1,) else image)
