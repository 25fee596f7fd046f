"""Attribute agreement analysis of pass decisions, for parts that were imaged several times."""

import msgspec
import numpy as np

from calibration.stats.arrays import Flags, Ints
from calibration.stats.binomial import Estimate, estimate_rate


class Agreement(msgspec.Struct, kw_only=True):
    repeated_parts: int
    repeatability: Estimate | None
    """The fraction of the repeated parts whose images all get the same decision."""
    reference_agreement: Estimate | None
    """The fraction of the repeated parts whose images all get the decision that the label gives."""
    kappa: float | None
    """Cohen's kappa between decisions and labels, over all images."""


def measure_agreement(passed: Flags, should_pass: Flags, parts: Ints) -> Agreement:
    """All arrays are (N,). Images of one part with different labels are not repetitions."""
    views = np.unique(2 * parts + should_pass, return_inverse=True)[1]
    image_counts, pass_counts = np.bincount(views), np.bincount(views, passed)
    is_repeated = image_counts > 1
    is_consistent = is_repeated & ((pass_counts == 0) | (pass_counts == image_counts))
    is_correct = is_repeated & (np.bincount(views, passed != should_pass) == 0)
    repeated_count = int(is_repeated.sum())
    return Agreement(
        repeated_parts=repeated_count,
        repeatability=estimate_rate(int(is_consistent.sum()), repeated_count),
        reference_agreement=estimate_rate(int(is_correct.sum()), repeated_count),
        kappa=compute_kappa(passed, should_pass),
    )


def compute_kappa(first: Flags, second: Flags) -> float | None:
    """Return Cohen's kappa of two binary ratings; None if both have one and the same value."""
    expected = float(first.mean() * second.mean() + (1 - first.mean()) * (1 - second.mean()))
    return None if expected == 1 else (float(np.mean(first == second)) - expected) / (1 - expected)
