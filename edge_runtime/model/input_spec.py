"""Converting an image to a model input, identically for training, export and the station."""

import math
from typing import Annotated, Literal

import cv2
import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from edge_runtime.common.images import Image
from edge_runtime.common.limits import MAX_PIXELS, MAX_TILED_PIXELS
from edge_runtime.errors import FrameError

Side = Annotated[int, msgspec.Meta(ge=1, le=4096)]


class Tiling(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How a tiled model takes a frame: at its own aspect ratio, in as many tiles as it needs."""

    scale: Annotated[float, msgspec.Meta(gt=0, le=1)]
    patch: Side
    """The stride of the evidence, in pixels of the model input."""
    margin: Side
    strongest: Side
    """A class's logit is the mean evidence of this many cells."""
    largest: Annotated[int, msgspec.Meta(ge=1)] = MAX_PIXELS
    """The pixel count of the largest model input in training."""
    growth: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    """The slope of a good part's defect logit against the logarithm of its area."""
    offsets: tuple[float, ...] | UnsetType = UNSET
    """Added to the pooled logit of each class."""
    novelty_growth: Annotated[float, msgspec.Meta(ge=0)] | UnsetType = UNSET
    """The relative slope of a good part's novelty against the logarithm of its area."""
    has_outlines: bool | UnsetType = UNSET
    """Whether the zero contour of the evidence was trained, on masks, to be a defect's outline."""


class InputSpec(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    height: Side
    width: Side
    channels: Literal[1, 3]
    bits: Annotated[int, msgspec.Meta(ge=8, le=16)] | None = None
    """Bits in use in 16-bit images; None if the model was trained on 8-bit images alone."""
    tiling: Tiling | None = None
    """None if the whole frame is resized to one tile."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    def get_scaled_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the size of the model input for a frame of `height` and `width`."""
        if self.tiling is None:
            return self.height, self.width
        return math.ceil(height * self.tiling.scale), math.ceil(width * self.tiling.scale)


def to_model_input(image: Image, input_spec: InputSpec) -> Image:
    """Return the whole image, never cropped, as uint8 (H, W, C) at its scale, grey or RGB."""
    if image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,)) or image.size == 0:
        raise FrameError("pixel_format", f"Got pixels of shape {image.shape}; need grey or BGR.")
    if input_spec.tiling and image.shape[0] * image.shape[1] > MAX_TILED_PIXELS:
        raise FrameError(
            "resolution",
            f"The frame has {image.shape[1]}×{image.shape[0]} pixels; a tiled model takes at most "
            f"{MAX_TILED_PIXELS:,}. Set a region in the camera file, or shorten the strip.",
        )
    height, width = input_spec.get_scaled_size(*image.shape[:2])
    image = _to_eight_bits(image, input_spec.bits)
    is_colour = image.shape[2:] == (3,)
    if is_colour and input_spec.channels == 1:
        image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    image = resize_image(image, height, width)
    if input_spec.channels == 3:
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB if is_colour else cv2.COLOR_GRAY2RGB)
    return image.reshape(height, width, input_spec.channels)


def resize_image(image: Image, height: int, width: int) -> Image:
    """Resize by area, so that every pixel counts and a one-pixel scratch is never dropped."""
    # OpenCV halves several times faster than it shrinks by any other factor.
    while image.shape[0] >= 2 * height and image.shape[1] >= 2 * width:
        odd_rows, odd_columns = image.shape[0] % 2, image.shape[1] % 2
        if odd_rows or odd_columns:
            image = cv2.copyMakeBorder(image, 0, odd_rows, 0, odd_columns, cv2.BORDER_REPLICATE)
        image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    rows, columns = image.shape[:2]
    # INTER_AREA averages only when neither side grows, so shrinking and growing are two steps.
    image = cv2.resize(
        image, (min(width, columns), min(height, rows)), interpolation=cv2.INTER_AREA
    )
    if rows < height or columns < width:
        image = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
    return image


def _to_eight_bits(image: Image, bits: int | None) -> Image:
    if image.dtype == np.uint8:
        return image
    if image.dtype != np.uint16 or bits is None:
        expected = "uint8" if bits is None else "uint8 or uint16"
        raise FrameError(
            "pixel_format",
            f"Got {image.dtype} pixels, but the model takes {expected}. "
            "Use the pixel format of the training images.",
        )
    full_scale = 2**bits - 1
    if (max_value := int(image.max())) > full_scale:
        raise FrameError(
            "pixel_format",
            f"Got a pixel of {max_value}, but the model takes {bits}-bit images (at most "
            f"{full_scale}). Use the pixel format of the training images, or train with --bits.",
        )
    return cv2.convertScaleAbs(image, alpha=255 / full_scale)
