"""The order of the review queue: uncertainty sampling, discounted for redundancy."""

from collections import Counter
from collections.abc import Sequence

from edge_runtime.protocol.messages import Result

UNKNOWN_REASONS = "unfamiliar", "no_model"
MIN_UNCERTAINTY = 0.001
HALVING_COUNT = 4
"""This many reviewed images with the same prediction halve an image's priority."""
SAME_PART_S = 1.0
SAME_PART_WEIGHT = 0.1


def rank_views(pending: Sequence[Result], reviewed: Sequence[Result]) -> list[Result]:
    """Return `pending` in descending order of its expected value for training.

    Uncertainty alone would offer one failure mode until none of it is left, and in a free run many
    frames of one part. Ties go to the higher novelty.
    """
    prediction_counts = Counter(map(_get_prediction, reviewed))

    def compute_priority(view: Result) -> tuple[float, float]:
        is_unknown = view.reason in UNKNOWN_REASONS
        priority = 1.0 if is_unknown else max(1 - (view.confidence or 0), MIN_UNCERTAINTY)
        priority /= 1 + prediction_counts[_get_prediction(view)] / HALVING_COUNT
        if any(_is_same_part(view, other) for other in reviewed):
            priority *= SAME_PART_WEIGHT
        return priority, view.novelty or 0

    return sorted(pending, key=compute_priority, reverse=True)


def _get_prediction(view: Result) -> tuple[str | None, ...]:
    return view.product, view.camera, view.label, view.reason


def _is_same_part(view: Result, other: Result) -> bool:
    if view.serial or view.trigger_id is not None:
        return view.serial is not None and view.serial == other.serial
    return abs((view.captured_at - other.captured_at).total_seconds()) < SAME_PART_S
