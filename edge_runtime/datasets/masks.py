"""Defect regions, whether boxes, polygons, run lengths or images, and their pixels."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as run_lengths

from edge_runtime.common.names import normalize_name
from edge_runtime.datasets.mask_images import decode_mask_image, read_mask_pixels
from edge_runtime.errors import UserError

Size = tuple[int, int]
"""Height and width."""
Flags = NDArray[np.bool_]
RELATIVE: Size = (1, 1)
"""The canvas of coordinates that are fractions of the image's size."""
MAX_OVERHANG = 2
"""How far a point may lie outside the image, as a multiple of the image's size."""


@dataclass(frozen=True, slots=True)
class Polygon:
    """It covers the pixels whose centres it encloses. (0, 0) is the image's top left corner."""

    coordinates: tuple[float, ...]
    """x, y, x, y and so on."""
    canvas: Size | None = None
    """The image size that the annotation file states."""

    @classmethod
    def from_box(cls, corners: Sequence[float], canvas: Size | None) -> "Polygon":
        left, top, right, bottom = corners
        return cls((left, top, right, top, right, bottom, left, bottom), canvas)


@dataclass(frozen=True, slots=True)
class RunLength:
    """COCO's run-length encoding, compressed or not."""

    counts: str | tuple[int, ...]
    canvas: Size


@dataclass(frozen=True, slots=True)
class MaskFile:
    path: Path
    value: int | None = None
    """The one index or packed RGB colour to take; None takes every defect in the file."""


@dataclass(frozen=True, slots=True)
class Bitmap:
    """An encoded image whose top left pixel lies at (x, y)."""

    content: bytes
    x: int
    y: int


Shape = Polygon | RunLength | MaskFile | Bitmap


@dataclass(frozen=True, slots=True)
class Region:
    label: str
    shape: Shape | None
    """None for a tag on the whole image."""
    source: Path
    """The annotation file, for error messages."""


Mask = tuple[Region, ...]


def read_mask(mask: Mask, size: Sequence[int] | NDArray[Any]) -> Flags:
    """Return the pixels (H, W) that any region covers, in an image of this height and width."""
    shape = int(size[0]), int(size[1])
    pixels = np.zeros(shape, bool, order="F")  # The order in which pycocotools decodes.
    polygons = []
    for region in mask:
        try:
            if isinstance(region.shape, Polygon):
                polygons.append(_encode_polygon(region.shape, shape))
            elif region.shape:
                pixels |= _decode_raster(region.shape, shape)
        except (OSError, ValueError, OverflowError) as error:
            raise UserError(
                f"Cannot read a {region.label!r} mask of {region.source}: {error}. "
                "Export the annotations again, with the images that they were drawn on."
            ) from error
    if polygons:
        pixels |= _decode_run_length(run_lengths.merge(polygons))
    return cv2.transpose(pixels.T.view(np.uint8)).view(bool)


def read_class_mask(
    mask: Mask, size: Sequence[int] | NDArray[Any], classes: Sequence[str]
) -> NDArray[np.int16]:
    """Return each pixel's index in `classes`, or -1 where no region of those classes lies."""
    indices = np.full((size[0], size[1]), -1, np.int16)
    for index, name in enumerate(classes):
        if regions := select_regions(mask, name):
            indices[read_mask(regions, size)] = index
    return indices


def select_regions(mask: Mask, label: str) -> Mask:
    key = normalize_name(label)
    return tuple(region for region in mask if normalize_name(region.label) == key)


def _encode_polygon(polygon: Polygon, size: Size) -> Any:
    height, width = size
    canvas_height, canvas_width = polygon.canvas or size
    scale = width / canvas_width, height / canvas_height
    # Images that were resized in proportion keep their annotations.
    if polygon.canvas != RELATIVE and abs(scale[0] / scale[1] - 1) > 0.02:
        raise _create_size_error((canvas_height, canvas_width), size)
    points = np.reshape(polygon.coordinates, (-1, 2)) * scale
    if len(points) < 3 or not np.abs(points).max() <= (1 + MAX_OVERHANG) * max(size):
        raise ValueError(f"the points {polygon.coordinates[:8]} are no polygon within the image")
    [encoded] = run_lengths.frPyObjects([points.ravel().tolist()], height, width)
    if run_lengths.area(encoded):
        return encoded
    # A defect that is thinner than a pixel encloses no pixel's centre.
    outline = np.zeros(size, np.uint8)
    cv2.polylines(outline, [points.clip(0, (width - 1, height - 1)).astype(np.int32)], True, (1,))
    return run_lengths.encode(np.asfortranarray(outline))


def _decode_raster(shape: RunLength | MaskFile | Bitmap, size: Size) -> Flags:
    if isinstance(shape, Bitmap):
        patch = read_mask_pixels(io.BytesIO(shape.content)).astype(bool).view(np.uint8)
        shift = np.array([[1.0, 0, shape.x], [0, 1, shape.y]])
        return cv2.warpAffine(patch, shift, size[::-1], flags=cv2.INTER_NEAREST).astype(bool)
    if isinstance(shape, MaskFile):
        pixels = (
            decode_mask_image(shape.path)
            if shape.value is None
            else read_mask_pixels(shape.path) == shape.value
        )
        if pixels.shape != size:
            raise _create_size_error(pixels.shape, size)
        return pixels
    if shape.canvas != size:
        raise _create_size_error(shape.canvas, size)
    if isinstance(shape.counts, str):
        return _decode_run_length({"size": size, "counts": shape.counts})
    if sum(shape.counts) != size[0] * size[1]:
        raise ValueError(f"its runs have {sum(shape.counts)} pixels, not {size[0] * size[1]}")
    return np.repeat(np.arange(len(shape.counts)) % 2 == 1, shape.counts).reshape(size, order="F")


def _decode_run_length(encoded: Any) -> Flags:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Its own use of NumPy's protocol.
        pixels: Flags = run_lengths.decode(encoded).view(bool)
    return pixels


def _create_size_error(actual: Sequence[int], expected: Size) -> ValueError:
    return ValueError(
        f"it is for {actual[1]}×{actual[0]} pixels, and its image has {expected[1]}×{expected[0]}"
    )
