"""Accuracy and per-class rates from an observed confusion matrix."""

import msgspec
import numpy as np

from calibration.stats.arrays import Floats, Ints, normalize_rows
from calibration.stats.binomial import Estimate, estimate_rate


class ClassScores(msgspec.Struct):
    """One class against the rest. A class without images has no rates."""

    images: float
    accuracy: Estimate | None
    sensitivity: Estimate | None
    specificity: Estimate | None
    false_positive_rate: Estimate | None


class Scores(msgspec.Struct):
    accuracy: Estimate
    balanced_accuracy: float
    """The mean sensitivity of the classes that have images."""
    classes: list[ClassScores]
    confusion: list[list[float]]
    """Images by label (K rows) and prediction. The last column counts those with no prediction."""


def compute_scores(label_counts: Floats, predictions: Ints, parts: Ints) -> Scores:
    """Score `predictions` (N,), where K means none, against `label_counts` (N, K).

    Rates are of images. Intervals are as wide as for one image of each part, because the images
    of one part are correlated.
    """
    class_count, targets = label_counts.shape[1], normalize_rows(label_counts)
    one_hot = np.eye(class_count + 1)[predictions]

    def estimate_weighted_rate(events: Floats, weights: Floats) -> Estimate | None:
        if not (part_count := len(np.unique(parts[weights > 0]))):
            return None
        rate = min(1.0, float(events @ weights / weights.sum()))
        interval = estimate_rate(round(rate * part_count), part_count)
        return interval and Estimate(rate, min(rate, interval.low), max(rate, interval.high))

    def score_class(target: Floats, predicted: Floats) -> ClassScores:
        if not target.any():
            return ClassScores(0.0, None, None, None, None)
        return ClassScores(
            images=float(target.sum()),
            accuracy=estimate_weighted_rate(1 - np.abs(target - predicted), np.ones(len(parts))),
            sensitivity=estimate_weighted_rate(predicted, target),
            specificity=estimate_weighted_rate(1 - predicted, 1 - target),
            false_positive_rate=estimate_weighted_rate(predicted, 1 - target),
        )

    classes = [score_class(targets[:, index], one_hot[:, index]) for index in range(class_count)]
    accuracy = estimate_weighted_rate((targets * one_hot[:, :-1]).sum(1), np.ones(len(parts)))
    if accuracy is None:
        raise ValueError("`predictions` is empty.")
    sensitivities = [scores.sensitivity.value for scores in classes if scores.sensitivity]
    confusion = (targets.T @ one_hot).round(3).tolist()
    return Scores(accuracy, float(np.mean(sensitivities)), classes, confusion)
