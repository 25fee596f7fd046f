"""Fitting the limits of the image quality checks to a product's training images."""

from collections.abc import Iterable

import numpy as np

from edge_runtime.common.images import Image
from edge_runtime.errors import UserError
from edge_runtime.inspection.image_quality import QualityLimits, QualityMetrics, measure_quality

NOISE_CLARITY = 0.32
"""Noise alone stays below this, whatever the resize, so no higher limit is ever needed."""


def fit_quality_limits(tiles: Iterable[Image]) -> QualityLimits:
    """Take uint8 tiles (H, W, C) in one pass, keeping a few numbers of each.

    Each limit lies well beyond the training images' range. That range excludes the outer
    2%, or three images of a small set, so that a few blank ones do not widen it.
    """
    rows = [metrics for metrics in map(measure_quality, tiles) if metrics.contrast]
    if not rows:
        raise UserError("Every training image is one single colour. Check the camera's images.")
    ordered = np.sort(rows, axis=0)
    outlier_count = max(len(rows) // 50, min(3, len(rows) // 20))
    low, typical, high = (
        QualityMetrics(*ordered[i].tolist())
        for i in (outlier_count, len(rows) // 2, -1 - outlier_count)
    )
    return QualityLimits(
        low=low,
        typical=typical,
        high=high,
        min_brightness=low.brightness / 4,
        max_clipped=high.clipped + 0.55 * (1 - high.clipped),
        min_structure=0.6 * low.structure,
        min_medium=0.55 * low.medium,
        min_fine=0.6 * low.fine,
        min_clarity=min(0.8 * low.clarity, NOISE_CLARITY),
        max_blank=high.blank + 2 * (high.blank - low.blank),
    )
