"""From a tiled model's heatmap to separate defects with sizes, in the inspected image's pixels."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.common.images import Image
from edge_runtime.inspection.heatmap import Heatmap
from edge_runtime.inspection.spots import Spot, find_spots
from edge_runtime.model.input_spec import Tiling
from edge_runtime.protocol.messages import Box

MAX_DEFECT_COUNT = 32
CONTEXT_PX = 8
MAX_SPOT_WIDTH_PX, MAX_SPOT_SEARCH_PIXELS = 50, 512**2
LABEL_MARGIN = 2.2
"""A class within this many log odds (9 to 1) of the best one is also plausible."""
MIN_ERROR_PX, RELATIVE_ERROR = 2.0, 0.2
MAP_ERROR_PX, MAP_RELATIVE_ERROR = 4.0, 0.4


class _MapAccuracy(NamedTuple):
    """How closely a kind of heatmap follows a defect. Lengths are in the model's input pixels."""

    core_fraction: float
    """The core of a region is what exceeds this fraction of its peak."""
    blur_px: float
    """How much longer than its defect a core is, at least."""
    slack_px: float
    """How far a core may extend beyond the spots that explain it."""
    halo_px: float
    """How far from a defect its evidence is discounted, if a rule tolerates it."""


OUTLINED, COARSE = _MapAccuracy(0, 4, 6, 16), _MapAccuracy(0.5, 16, 56, 32)


class Size(NamedTuple):
    """A measurement, and the interval that the true value is taken to lie in."""

    value: float
    low: float
    high: float


class Blob(NamedTuple):
    """One defect."""

    box: Box
    mask: Image
    """uint8, of the size of `box`."""
    labels: list[str]
    """The plausible classes, most probable first."""
    score: float
    cells: tuple[slice, slice]
    """The rows and columns of the heatmap that it accounts for, with its halo."""
    length_px: Size
    area_px: Size

    @property
    def is_measured(self) -> bool:
        """Whether its size has an upper bound."""
        return math.isfinite(self.length_px.high)


def find_blobs(
    heatmap: Heatmap,
    evidence: Mapping[str, Heatmap],
    coverage: tuple[float, float],
    image: Image,
    tiling: Tiling,
) -> list[Blob]:
    """Return the defects where `heatmap` is positive, strongest first.

    `evidence` has the map of each defect class, and `coverage` the size of the maps relative to
    `image`. At most one more than MAX_DEFECT_COUNT is returned, which marks an overflow.
    """
    accuracy = OUTLINED if tiling.has_outlines is True else COARSE
    cell_height, cell_width = (coverage[i] * image.shape[i] / heatmap.shape[i] for i in (0, 1))
    positive = (heatmap > 0).view(np.uint8)
    contours = cv2.findContours(positive, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]

    def get_peak(contour: Image) -> float:
        return float(heatmap[_to_slices(cv2.boundingRect(contour))].max())

    blobs: list[Blob] = []
    for contour in sorted(contours, key=get_peak, reverse=True):
        if len(blobs) > MAX_DEFECT_COUNT:
            break
        box, region_heat = _upsample_region(
            heatmap, contour, (cell_height, cell_width), image.shape
        )
        for spot, length, area in _measure_region(
            image[_to_slices(box)], region_heat, accuracy, tiling.scale
        ):
            left, top, width, height = inner = cv2.boundingRect(spot.mask)
            x, y, mask = box[0] + spot.x + left, box[1] + spot.y + top, spot.mask[_to_slices(inner)]
            cells, halo_cells = (
                (_to_cells(y, height, pad, cell_height), _to_cells(x, width, pad, cell_width))
                for pad in (0, accuracy.halo_px / tiling.scale)
            )
            labels = _rank_labels({label: plane[cells] for label, plane in evidence.items()})
            score = float(heatmap[cells].max())
            blobs.append(Blob((x, y, width, height), mask, labels, score, halo_cells, length, area))
    blobs.sort(key=lambda blob: -blob.score)
    return blobs[: MAX_DEFECT_COUNT + 1]


def _rank_labels(evidence: Mapping[str, Heatmap]) -> list[str]:
    """Return the classes that are plausible at a defect's peak, or prevail in a part of it."""
    peaks = {label: float(cells.max()) for label, cells in evidence.items()}
    best, *others = sorted(peaks, key=peaks.__getitem__, reverse=True)
    return [best] + [
        label
        for label in others
        if peaks[label] > peaks[best] - LABEL_MARGIN
        or (evidence[label] > evidence[best].clip(min=0) + LABEL_MARGIN).any()
    ]


def _to_cells(start: int, length: int, pad: float, cell_size: float) -> slice:
    return slice(
        max(0, int((start - pad) / cell_size)), math.ceil((start + length + pad) / cell_size)
    )


def _to_slices(box: Sequence[int]) -> tuple[slice, slice]:
    return slice(box[1], box[1] + box[3]), slice(box[0], box[0] + box[2])


def _upsample_region(
    heatmap: Heatmap, contour: Image, cell_size: tuple[float, float], shape: tuple[int, ...]
) -> tuple[Box, Heatmap]:
    """Return a box around `contour`, and that region's heat alone at each pixel of the box."""
    (cell_height, cell_width), (x, y, columns, rows) = cell_size, cv2.boundingRect(contour)
    row, column = max(0, y - 1), max(0, x - 1)
    cells = heatmap[row : y + rows + 1, column : x + columns + 1]
    inside = np.zeros(cells.shape, np.uint8)
    cv2.fillPoly(inside, [contour], [1], offset=(-column, -row))
    cells = np.where(inside, cells, -np.abs(cells))
    left, top = (max(0, int(start) - CONTEXT_PX) for start in (x * cell_width, y * cell_height))
    right = min(shape[1], math.ceil((x + columns) * cell_width) + CONTEXT_PX)
    bottom = min(shape[0], math.ceil((y + rows) * cell_height) + CONTEXT_PX)
    to_cells = [
        [1 / cell_width, 0, (left + 0.5) / cell_width - 0.5 - column],
        [0, 1 / cell_height, (top + 0.5) / cell_height - 0.5 - row],
    ]
    size, flags = (right - left, bottom - top), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    heat = cv2.warpAffine(cells, np.array(to_cells), size, None, flags, cv2.BORDER_REPLICATE)
    return (left, top, *size), np.asarray(heat, np.float32)


def _measure_region(
    crop: Image, heat: Heatmap, accuracy: _MapAccuracy, scale: float
) -> list[tuple[Spot, Size, Size]]:
    """Return each defect of one region with its length and area: spots, or else the map's core."""
    peak = float(heat.max())
    core = (heat > accuracy.core_fraction * peak if peak > 0 else heat == peak).view(np.uint8)
    core_length, core_area = _measure_length(core), cv2.countNonZero(core)
    spots = []
    if heat.size <= MAX_SPOT_SEARCH_PIXELS:
        seeds = (heat > accuracy.core_fraction * peak / 3).view(np.uint8)
        spots = find_spots(crop, seeds, round(min(MAX_SPOT_WIDTH_PX / scale, core_length + 4)))
        if accuracy is COARSE:
            spots = [
                spot
                for spot in spots
                if max(spot.mask.shape) < MAX_SPOT_WIDTH_PX / scale
                or _has_uniform_evidence(spot, heat)
            ]
    # A distinct speck must not stand in for a larger, fainter defect.
    if spots and _are_sharp(spots) and _measure_gap(spots, core) <= accuracy.slack_px / scale:
        errors = MIN_ERROR_PX, RELATIVE_ERROR
    else:
        spots = [Spot(0, 0, core, core, False)]
        errors = MAP_ERROR_PX / scale, MAP_RELATIVE_ERROR if accuracy is OUTLINED else math.inf
    # The spots may be the visible pieces of one defect, which can be as large as the core.
    blur = accuracy.blur_px / scale
    bounds = core_length - blur, core_area - 1.5 * blur * core_length
    return [(spot, *_measure_spot(spot, *errors, *bounds)) for spot in spots]


def _has_uniform_evidence(spot: Spot, heat: Heatmap) -> bool:
    """Whether `heat` is high on all of `spot`. It is not on a narrow part around a defect."""
    values = heat[_to_slices(spot.box)][spot.mask > 0]
    return bool(values.mean() > 0.6 * values.max())


def _are_sharp(spots: Sequence[Spot]) -> bool:
    """Whether `spots` fade out within about two pixels, unlike the peaks of a diffuse defect."""
    fringe_area = sum(cv2.countNonZero(s.faint_mask) - cv2.countNonZero(s.mask) for s in spots)
    return fringe_area <= 7 * sum(_measure_length(spot.mask) for spot in spots)


def _measure_gap(spots: Sequence[Spot], core: Image) -> float:
    """Return the largest distance from a pixel of `core` to the nearest spot."""
    outside = np.ones_like(core)
    for spot in spots:
        outside[_to_slices(spot.box)] *= 1 - spot.faint_mask
    return cv2.minMaxLoc(cv2.distanceTransform(outside, cv2.DIST_L2, 3), core)[1]


def _measure_spot(
    spot: Spot, error_px: float, relative_error: float, core_length: float, core_area: float
) -> tuple[Size, Size]:
    """The upper bounds also hold the core, and `spot.faint_mask` less one pixel of blur."""
    length, area = _measure_length(spot.mask), float(cv2.countNonZero(spot.mask))
    length_error = max(error_px, relative_error * length)
    area_error = max(error_px * length / 2, 1.5 * relative_error * area)
    faint_length = math.inf if spot.is_clipped else _measure_length(spot.faint_mask)
    faint_area = (
        math.inf if spot.is_clipped else cv2.countNonZero(spot.faint_mask) - 2 * faint_length
    )
    return (
        Size(
            length, length - length_error, max(length + length_error, faint_length - 2, core_length)
        ),
        Size(area, area - area_error, max(area + area_error, faint_area, core_area)),
    )


def find_hull(mask: Image) -> Image:
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    return cv2.convexHull(np.concatenate(contours)).reshape(-1, 2)


def _measure_length(mask: Image) -> float:
    """Return the longest extent of the nonzero pixels of `mask`."""
    points = find_hull(mask).astype(np.float32).view(np.complex64)
    return float(np.abs(points - points.T).max()) + 1
