"""Comparing cross-validated candidates on labels that may be wrong."""

import numpy as np

from calibration.stats.arrays import Floats, balance_classes, compute_paired_gain, normalize_rows
from trainer.data.prepared_dataset import PreparedDataset
from trainer.families.base import Candidate
from trainer.labels.noise_model import fit_overlapping_model

SUFFICIENT_ACCURACY = 0.97
"""At this balanced accuracy nothing slower is tried."""
MIN_GAIN = 0.02


def compute_balanced_accuracy(candidate: Candidate, targets: Floats) -> float:
    """`targets` (n, K) are the audited labels of `candidate.rows`."""
    predictions = candidate.logits.argmax(1)
    return float(balance_classes(targets)[np.arange(len(targets)), predictions].sum())


def is_accurate(candidate: Candidate, targets: Floats) -> bool:
    return compute_balanced_accuracy(candidate, targets) >= SUFFICIENT_ACCURACY


def is_better(data: PreparedDataset, candidate: Candidate, baseline: Candidate) -> bool:
    """Whether the log likelihood of the labels gains MIN_GAIN and half a standard error."""
    rows, *indices = np.intersect1d(candidate.rows, baseline.rows, return_indices=True)
    labels = normalize_rows(data.dataset.label_counts[rows])
    new, old = (
        _compute_log_likelihoods(scored.logits[index], labels)
        for scored, index in zip((candidate, baseline), indices, strict=True)
    )
    gain, error = compute_paired_gain(new - old, np.ones(len(rows)), data.parts[rows])
    return gain > max(MIN_GAIN, error / 2)


def _compute_log_likelihoods(logits: Floats, labels: Floats) -> Floats:
    """Unlike accuracy, the likelihood under a noise model is not capped by wrong labels."""
    noise_model = fit_overlapping_model(logits[..., None], labels)
    likelihoods: Floats = (labels * np.log(noise_model.evidence @ noise_model.transition)).sum(1)
    return likelihoods
