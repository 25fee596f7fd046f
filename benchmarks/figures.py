"""Scores, their paired intervals, and tables ready for the docs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from calibration.stats.arrays import Floats, Ints

RESAMPLE_COUNT = 2000


@dataclass(frozen=True)
class Answers:
    """The true labels of the pooled test images."""

    labels: Ints
    parts: Ints
    balanced: bool

    def score(self, predictions: Ints, weights: Floats | None = None) -> float:
        """Accuracy or balanced accuracy, in per cent."""
        weights = np.ones(len(predictions)) if weights is None else weights
        correct = np.bincount(self.labels, weights * (predictions == self.labels))
        total = np.bincount(self.labels, weights)
        if not self.balanced:
            return float(100 * correct.sum() / total.sum())
        return float(100 * np.mean(correct[total > 0] / total[total > 0]))


def paired_interval(truth: Answers, candidate: Ints, baseline: Ints) -> str:
    """The gain in points, with a 95% bootstrap interval over parts."""
    names, part = np.unique(truth.parts, return_inverse=True)
    random, gains = np.random.default_rng(0), []
    for _ in range(RESAMPLE_COUNT):
        sample_counts = np.bincount(
            random.integers(len(names), size=len(names)), minlength=len(names)
        )
        weights = sample_counts[part].astype(float)
        gains.append(truth.score(candidate, weights) - truth.score(baseline, weights))
    low, high = np.percentile(gains, [2.5, 97.5])
    return f"{truth.score(candidate) - truth.score(baseline):+.1f} ({low:+.1f} to {high:+.1f})"


def markdown(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n" + "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
