"""Temperature scaling, which makes a model's confidence match its accuracy."""

import numpy as np

from calibration.stats.arrays import Floats, Ints, normalize_rows

TEMPERATURES = np.geomspace(1 / 8, 8, 85)
PRIOR_STD = 0.5
"""Of the prior on the log temperature. Without one, an error-free sample would give zero."""
FLIP_RATES = np.linspace(0, 0.95, 20)
MIN_FLIP_EVIDENCE = 2.0
"""The gain in log likelihood below which errors are attributed to the model, not the labels."""
BIN_COUNT = 15


def softmax(logits: Floats) -> Floats:
    return normalize_rows(np.exp(logits - logits.max(-1, keepdims=True)))


def fit_temperature(logits: Floats, labels: Ints, verified: bool) -> float:
    """Return the MAP temperature for logits (N, K) of a model trained on balanced classes.

    Unless the labels are `verified`, a fraction of them may have been drawn at random. Such errors
    are independent of the model's confidence, which separates them from the model's own.
    """
    class_count, rows = logits.shape[1], np.arange(len(labels))
    counts = np.bincount(labels, minlength=class_count)
    weights = len(labels) / np.count_nonzero(counts) / counts[labels]
    flip_rates = np.array([1e-4]) if verified else FLIP_RATES + 1e-4

    def compute_loss(temperature: float) -> float:
        probabilities = softmax(logits / temperature)[rows, labels]
        likelihoods = np.outer(1 - flip_rates, probabilities) + flip_rates[:, None] / class_count
        log_likelihoods = np.log(likelihoods) @ weights
        log_likelihoods[1:] -= MIN_FLIP_EVIDENCE
        return float((np.log(temperature) / PRIOR_STD) ** 2 / 2 - log_likelihoods.max())

    return float(min(TEMPERATURES, key=compute_loss))


def compute_reliability(probabilities: Floats, labels: Ints) -> tuple[Floats, Floats, Floats]:
    """Return the mean confidence, accuracy and image count of each non-empty bin."""
    confidence, is_correct = probabilities.max(1), probabilities.argmax(1) == labels
    bins = np.minimum((confidence * BIN_COUNT).astype(int), BIN_COUNT - 1)
    sums = np.array([np.bincount(bins, w) for w in (confidence, is_correct, np.ones(len(bins)))])
    confidence_sums, correct_counts, counts = sums[:, sums[2] > 0]
    return confidence_sums / counts, correct_counts / counts, counts


def compute_calibration_error(probabilities: Floats, labels: Ints) -> float:
    """Return the expected calibration error."""
    confidence, accuracy, counts = compute_reliability(probabilities, labels)
    return float(np.abs(confidence - accuracy) @ counts / counts.sum())
