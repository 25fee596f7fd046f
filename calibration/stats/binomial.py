"""Clopper-Pearson bounds, the toolkit's one interval method. Stations have no SciPy."""

import math

import msgspec
import numpy as np

from calibration.stats.arrays import Floats

ALPHA = 0.05
"""The probability that a stated bound or interval does not hold."""


class Estimate(msgspec.Struct, frozen=True):
    """A rate with its two-sided 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%})"


def estimate_rate(event_count: int, trial_count: int) -> Estimate | None:
    if not trial_count:
        return None
    low = 1 - compute_upper_limit(trial_count - event_count, trial_count, ALPHA / 2)
    high = compute_upper_limit(event_count, trial_count, ALPHA / 2)
    return Estimate(event_count / trial_count, low, high)


def compute_upper_limit(event_count: int, trial_count: int, alpha: float = ALPHA) -> float:
    """Return the one-sided upper confidence limit of a rate, by bisection."""
    low, high = 0.0, 1.0
    for _ in range(40 * (event_count < trial_count)):
        middle = (low + high) / 2
        is_too_low = _compute_cdf(trial_count, middle, event_count)[-1] > alpha
        low, high = (middle, high) if is_too_low else (low, middle)
    return high


def count_allowed_events(trial_count: int, rate: float) -> int:
    """Return the largest event count that proves a rate of at most `rate`; -1 if none does."""
    return int(np.count_nonzero(_compute_cdf(trial_count, rate, trial_count) <= ALPHA)) - 1


def count_required_trials(rate: float, event_count: int = 0) -> int:
    """Return the smallest trial count in which `event_count` events prove at most `rate`."""
    low, high = event_count, math.ceil(4 * (event_count + 1) / rate)
    while high - low > 1:
        middle = (low + high) // 2
        is_proven = _compute_cdf(middle, rate, event_count)[-1] <= ALPHA
        low, high = (low, middle) if is_proven else (middle, high)
    return high


def _compute_cdf(trial_count: int, probability: float, max_event_count: int) -> Floats:
    """Return the probabilities of at most 0, 1, ... `max_event_count` events."""
    events = np.arange(max_event_count + 1, dtype=float)
    log_coefficients = np.r_[0, np.log((trial_count - events[:-1]) / events[1:]).cumsum()]
    log_powers = events * math.log(probability) + (trial_count - events) * math.log1p(-probability)
    cdf: Floats = np.exp(log_coefficients + log_powers).cumsum()
    return cdf
