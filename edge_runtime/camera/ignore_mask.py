"""Hiding what must not be inspected."""

import cv2
import numpy as np

from edge_runtime.common.images import Image

GRID_SIDE = 48
BORDER_PX = 8


class IgnoreMask:
    """Replaces the nonzero pixels of `mask` by a smooth interpolation of their surroundings.

    A constant fill would add edges, which get a blank or blurred frame past the quality checks.
    """

    def __init__(self, mask: Image) -> None:
        x, y, width, height = cv2.boundingRect(mask)
        self._step = step = max(1, max(width, height) // GRID_SIDE)
        pad = BORDER_PX + step
        self._slices = np.s_[max(0, y - pad) : y + height + pad, max(0, x - pad) : x + width + pad]
        self._mask = np.ascontiguousarray(mask[self._slices])
        self._weights = (self._mask[::step, ::step] == 0).astype(np.float32)

    def apply(self, image: Image) -> Image:
        """Return a copy of `image` that does not depend on its masked pixels."""
        filled = image.copy()
        crop = filled[self._slices]
        samples = crop[:: self._step, :: self._step].astype(np.float32)
        weights = cv2.merge([self._weights] * 3) if samples.shape[2:] == (3,) else self._weights
        smooth = _interpolate(samples.reshape(weights.shape) * weights, weights)
        fill = cv2.resize(smooth.round().astype(image.dtype), self._mask.shape[::-1])
        crop[...] = cv2.copyTo(fill, self._mask, crop.copy()).reshape(crop.shape)
        return filled


def _interpolate(weighted: Image, weights: Image) -> Image:
    """Fill the gaps, where `weights` is below 1, from coarser levels (pull-push; Gortler, 1996)."""
    height, width = weights.shape[:2]
    if max(height, width) == 1:
        mean: Image = weighted / np.maximum(weights, 1e-12)
        return mean
    coarse = _interpolate(cv2.pyrDown(weighted), cv2.pyrDown(weights))
    filled: Image = weighted + (1 - weights) * cv2.resize(coarse, (width, height))
    return filled
