"""The probability of detection against defect size: a logistic model of hits in the log size."""

import math
from dataclasses import dataclass

import numpy as np

from calibration.stats.arrays import Flags, Floats

TARGET_PROBABILITY = 0.9
MIN_DEFECT_COUNT = 10
PRIOR_PRECISION = 0.01
"""A weak Gaussian prior keeps the fit finite where one size separates hits from misses."""


@dataclass(frozen=True)
class DetectionCurve:
    sizes: Floats
    is_detected: Flags
    intercept: float
    slope: float

    def predict_probability(self, sizes: Floats) -> Floats:
        probability: Floats = _compute_sigmoid(self.intercept + self.slope * np.log(sizes))
        return probability

    @property
    def min_detected_size(self) -> float | None:
        """The size from which 90% are detected, within the sizes tried; None if there is none."""
        extremes = np.array([self.sizes.min(), self.sizes.max()])
        is_smallest_detected, is_largest_detected = (
            self.predict_probability(extremes) >= TARGET_PROBABILITY
        )
        if not is_largest_detected:
            return None
        if is_smallest_detected:
            return float(extremes[0])
        log_odds = math.log(TARGET_PROBABILITY / (1 - TARGET_PROBABILITY))
        return math.exp((log_odds - self.intercept) / self.slope)


def fit_detection_curve(sizes: Floats, is_detected: Flags) -> DetectionCurve | None:
    """Fit by Newton's method; return None for fewer than MIN_DEFECT_COUNT defects."""
    if len(sizes) < MIN_DEFECT_COUNT:
        return None
    center = float(np.log(sizes).mean())
    design, weights = np.c_[np.ones(len(sizes)), np.log(sizes) - center], np.zeros(2)
    for _ in range(50):
        probability = _compute_sigmoid(design @ weights)
        gradient = design.T @ (is_detected - probability) - PRIOR_PRECISION * weights
        hessian = (design.T * probability * (1 - probability)) @ design
        weights += np.linalg.solve(hessian + PRIOR_PRECISION * np.eye(2), gradient)
    intercept, slope = weights.tolist()
    return DetectionCurve(sizes, is_detected, intercept - slope * center, slope)


def _compute_sigmoid(log_odds: Floats) -> Floats:
    probability: Floats = (1 + np.tanh(log_odds / 2)) / 2
    return probability
