"""The limits between pass, review and reject, as functions of one score for each part."""

import math

import numpy as np

from calibration.stats.arrays import Floats, Ints
from calibration.stats.binomial import count_allowed_events

DEFAULT_PASS_THRESHOLD = 0.9
MAX_REJECT_THRESHOLD = 0.8
NOVELTY_MARGIN = 1.25
MIN_PARTS_WITHOUT_MARGIN = 39
FENCE_FACTOR = 3.5
"""An exponential tail has 1% of its mass this many (80th - 50th percentile) beyond the 80th."""
MIN_DEFECT_LOG_ODDS = -30.0
"""Near -37 the probability of the good class rounds to 1, above which nothing passes."""


def max_by_part(values: Floats, parts: Ints) -> Floats:
    part_ids, inverse = np.unique(parts, return_inverse=True)
    maxima = np.full(len(part_ids), -np.inf)
    np.maximum.at(maxima, inverse, values)
    return maxima


def fit_bounded_pass_threshold(defective_scores: Floats, max_escape: float) -> float | None:
    """Return the lowest threshold that bounds escapes by `max_escape`; None with too few parts.

    `defective_scores` holds each defective part's highest pass score. A part passes above the
    threshold, so the threshold is the score of the first part that must not escape.
    """
    allowed_count = count_allowed_events(len(defective_scores), max_escape)
    return None if allowed_count < 0 else float(np.sort(defective_scores)[-1 - allowed_count])


def add_free_margin(threshold: float, good_scores: Floats) -> float:
    """Raise `threshold` towards the default for as long as that stops no further good image."""
    lowest_passing = good_scores[good_scores > threshold].min(initial=1)
    return max(threshold, min(DEFAULT_PASS_THRESHOLD, float(np.nextafter(lowest_passing, 0))))


def fit_good_part_threshold(defect_log_odds: Floats, false_reject_rate: float) -> float:
    """Return the `pass_at` that stops `false_reject_rate` of good parts, given their log odds."""
    limit = _fit_conformal_limit(defect_log_odds, false_reject_rate)
    # The offset lets the part at the limit pass, whatever the rounding.
    return 1 / (1 + math.exp(np.clip(limit + 1e-3, MIN_DEFECT_LOG_ODDS, 0)))


def fit_reject_threshold(reject_scores: Floats, max_review_count: int) -> float:
    """Return the highest threshold that sends at most `max_review_count` parts to review.

    `reject_scores` holds the lowest score of each part that neither passes nor is unfamiliar.
    """
    rejected_scores = np.sort(reject_scores)[max(max_review_count, 0) :]
    return float(rejected_scores.min(initial=MAX_REJECT_THRESHOLD))


def fit_novelty_limit(novelty: Floats, false_alarm_rate: float) -> float:
    """Return the limit that a new familiar part exceeds with probability `false_alarm_rate`."""
    return max(0.0, _fit_conformal_limit(novelty, false_alarm_rate, NOVELTY_MARGIN))


def _fit_conformal_limit(scores: Floats, tail_probability: float, margin: float = 0) -> float:
    """Return a conformal quantile of `scores`, without outliers such as mislabelled images.

    Outliers lie beyond a fence that depends on the lowest 80% alone. A sample too small for the
    quantile gets the fence as its limit, or `margin` times its maximum if that is lower.
    """
    ordered = np.sort(scores)
    bulk_max = ordered[-1 - max(len(ordered) // 5, min(3, len(ordered) // 3))]
    fence = bulk_max + FENCE_FACTOR * max(0, bulk_max - np.median(ordered))
    fence = max(fence, margin * bulk_max) if margin else fence
    inliers = ordered[ordered <= fence]
    if len(inliers) < MIN_PARTS_WITHOUT_MARGIN:
        return float(min(margin * inliers[-1], fence) if margin else fence)
    rank = math.ceil((len(inliers) + 1) * (1 - tail_probability))
    return float(inliers[min(rank, len(inliers)) - 1])
