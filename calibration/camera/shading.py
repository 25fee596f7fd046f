"""Measuring how unevenly a region is lit, from frames of a plain sheet."""

from collections.abc import Iterable

import cv2
import numpy as np

from edge_runtime.camera.correction import MAX_GAIN
from edge_runtime.common.images import Image
from edge_runtime.errors import UserError
from edge_runtime.inspection.image_quality import CLIPPED_FROM
from edge_runtime.model.input_spec import resize_image

CELL_COUNT = 64
"""Along each side. So coarse a map holds the light, and not the sheet's own grain."""
MIN_LEVEL = 20 / 255
MAX_CLIPPED = 0.01
MAX_MARK = 0.1
"""How far a cell may differ from those local_mean it. A mark would be printed onto every part."""


def fit_shading(blanks: Iterable[Image], bits: int) -> Image:
    """Return the light as uint16, each channel's brightest area white, so that no hue shifts."""
    white = 2**bits - 1
    maps = []
    for blank in blanks:
        if (clipped := np.mean(blank >= white * CLIPPED_FROM / 255)) > MAX_CLIPPED:
            raise UserError(
                f"{clipped:.0%} of a blank frame is pure white, which hides how the light falls "
                "off. Use a greyer sheet, or less exposure."
            )
        cells = (min(CELL_COUNT, side) for side in blank.shape[:2])
        maps.append(np.atleast_3d(resize_image(blank.astype(np.float32) / white, *cells)))
    light = np.mean(np.broadcast_arrays(*maps), axis=0)
    if np.ptp(light, axis=2).max() < 1e-6:  # A grey camera's three channels are one.
        light = light[..., :1]
    if (peaks := light.max(axis=(0, 1))).min() < MIN_LEVEL:
        raise UserError(
            "The blank frames are too dark. Use a white or grey sheet, lit as parts are."
        )
    light /= peaks
    if light.min() < 1 / MAX_GAIN:
        raise UserError(
            f"The darkest area of the blank frames has {light.min():.0%} of the light of the "
            f"brightest, and {1 / MAX_GAIN:.0%} is needed. Even out the light, or give a "
            "smaller --roi."
        )
    if (mark := _measure_strongest_mark(light)) > MAX_MARK:
        raise UserError(
            f"The blank frames show a mark or an edge, {mark:.0%} off its surroundings. Fill the "
            "region with a clean, plain sheet, and move it between frames."
        )
    shading: Image = np.round(65535 * light).astype(np.uint16)
    return shading


def _measure_strongest_mark(light: Image) -> float:
    # Continued as a slope, light that falls off towards the border is no mark.
    padded = np.pad(light, ((4, 4), (4, 4), (0, 0)), "reflect", reflect_type="odd")
    local_mean = np.atleast_3d(cv2.blur(padded, (9, 9)))[4:-4, 4:-4]
    return float(np.abs(light / local_mean - 1).max())
