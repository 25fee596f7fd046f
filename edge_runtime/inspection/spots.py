"""Outlining spots of clear contrast in an image crop, more finely than a heatmap can."""

from functools import reduce
from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.common.images import Image

NOISE_SIGMAS, PEAK_SIGMAS = 3.5, 7.0
"""A spot is what exceeds the first multiple of the noise, and peaks above the second."""
MAX_CANDIDATE_COUNT = 48
RING_PX = 3
RING_KERNEL = np.ones((2 * RING_PX + 1,) * 2, np.uint8)
MAX_OPEN_FRACTION = 0.1
"""How much of the ring around a spot may look like the spot. A part's corner has more."""


class Spot(NamedTuple):
    """Masks are uint8, with their top left pixel at (`x`, `y`) in the crop."""

    x: int
    y: int
    mask: Image
    """At half the peak contrast."""
    faint_mask: Image
    """Everything above the noise."""
    is_clipped: bool
    """Whether it continues beyond the crop."""

    @property
    def box(self) -> tuple[int, int, int, int]:
        return self.x, self.y, self.mask.shape[1], self.mask.shape[0]


def find_spots(crop: Image, seeds: Image, max_width: int) -> list[Spot]:
    """Return the dark and bright spots narrower than `max_width` that peak in the mask `seeds`.

    The top-hat transforms that reveal them are zero at a straight edge of the part.
    """
    smooth = cv2.GaussianBlur(crop, (3, 3), 0.7)
    pad = max_width // 2
    padded = cv2.copyMakeBorder(smooth, pad, pad, pad, pad, cv2.BORDER_REPLICATE)
    kernel, spots = np.ones((2 * pad + 1,) * 2, np.uint8), []
    for operation, sign in (cv2.MORPH_BLACKHAT, -1), (cv2.MORPH_TOPHAT, 1):
        planes = cv2.split(cv2.morphologyEx(padded, operation, kernel)[pad:-pad, pad:-pad])
        contrast = reduce(np.maximum, planes)
        samples = contrast[::3, ::3].astype(np.float32)
        level = _get_median(samples)
        sigma = max(1.48 * _get_median(np.abs(samples - level)), 1.0)
        candidates = contrast * seeds
        faint = (contrast > level + NOISE_SIGMAS * sigma).view(np.uint8)
        for _ in range(MAX_CANDIDATE_COUNT):
            _, peak, _, seed = cv2.minMaxLoc(candidates)
            if peak < level + PEAK_SIGMAS * sigma:
                break
            x, y, width, height = cv2.floodFill(faint, None, seed, [2], flags=8)[3]
            is_clipped = not (0 < x < crop.shape[1] - width and 0 < y < crop.shape[0] - height)
            left, top = max(0, x - RING_PX), max(0, y - RING_PX)
            window = np.s_[top : y + height + RING_PX, left : x + width + RING_PX]
            faint_mask = (faint[window] == 2).view(np.uint8)
            faint[window] *= 1 - faint_mask
            candidates[window] *= 1 - faint_mask
            channel = max(range(len(planes)), key=lambda index: planes[index][seed[::-1]])
            values = np.atleast_3d(smooth[window])[..., channel] * np.float32(sign)
            mask = _threshold_spot(values, faint_mask, PEAK_SIGMAS * sigma / 2)
            if mask is not None:
                spots.append(Spot(left, top, mask, faint_mask, is_clipped))
    return spots


def _threshold_spot(values: Image, faint_mask: Image, min_contrast: float) -> Image | None:
    """Return the part of `faint_mask` above half its peak; None unless lower values enclose it."""
    ring = values[cv2.dilate(faint_mask, RING_KERNEL) > faint_mask]
    if not ring.size:
        return None
    background, peak = _get_median(ring), cv2.minMaxLoc(values, faint_mask)[1]
    threshold = (background + peak) / 2
    is_open = np.count_nonzero(ring > threshold) > MAX_OPEN_FRACTION * ring.size
    return (
        None if is_open or peak - background < min_contrast else (values > threshold) * faint_mask
    )


def _get_median(values: Image) -> float:
    """Several times faster than np.median on a few hundred values."""
    return float(np.sort(values, axis=None)[values.size // 2])
