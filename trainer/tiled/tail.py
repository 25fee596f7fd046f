"""An exponential model of the upper tail of good parts' scores (peaks over threshold)."""

import math

import numpy as np

from calibration.stats.arrays import Floats

TAIL_FRACTION = 0.2


def estimate_tail_scale(scores: Floats) -> float:
    """Return the mean excess of the top TAIL_FRACTION of `scores`.

    A frame of n times the area has n times as many cells to exceed a level, so each quantile in
    the tail rises by this scale times log n.
    """
    start = np.quantile(scores, 1 - TAIL_FRACTION)
    return float(np.maximum(scores - start, 0).mean() / TAIL_FRACTION)


def estimate_tail_level(scores: Floats, exceedance: float) -> float:
    """Return the level that a fraction `exceedance` of good parts exceeds.

    It is the higher of the empirical quantile and the model's, which few `scores` can support.
    """
    start, empirical = np.quantile(scores, [1 - TAIL_FRACTION, 1 - exceedance])
    modelled = start + estimate_tail_scale(scores) * math.log(TAIL_FRACTION / exceedance)
    return float(max(empirical, modelled))
