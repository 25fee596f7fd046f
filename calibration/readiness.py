"""The conclusion that ends every set of figures: ready, or what is missing."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from calibration.error_rates import ErrorCounts, GroundTruth
from calibration.observations import compute_pass_scores, decide_verdicts
from calibration.stats.binomial import count_required_trials
from edge_runtime.common.images import format_path
from edge_runtime.datasets.annotation import format_list
from edge_runtime.inspection.verdicts import Observation
from edge_runtime.model.model_file import Metadata

DEFAULT_MAX_ESCAPE, MAX_FALSE_REJECT_RATE = 0.05, 0.02
MAX_LISTED_IMAGES = 10


def assess_readiness(
    counts: ErrorCounts,
    metadata: Metadata,
    max_escape: float | None = None,
    causes: Sequence[str] = (),
    counts_as_labelled: ErrorCounts | None = None,
) -> list[str]:
    """Return the conclusion, followed by `causes` if there are too many errors.

    Where `counts` rest on audited labels, `counts_as_labelled` must be within the limits too.
    """
    if metadata.good is None:
        return ["The model has no good class, so it only sorts defects and passes nothing."]
    max_escape = max_escape or DEFAULT_MAX_ESCAPE
    limit = f"{100 * max_escape:g}%"
    missing = []
    if failures := _list_failures(counts, max_escape):
        return [f"The model is not ready: {', and '.join(failures)}.", *causes]
    if (
        shortfall := count_required_trials(max_escape, counts.escapes) - counts.defective_parts
    ) > 0:
        missing.append(f"{shortfall} more defective parts, to show at most {limit} escapes")
    if (shortfall := round(1 / MAX_FALSE_REJECT_RATE) - counts.good_parts) > 0:
        missing.append(f"{shortfall} more good parts, to measure the false rejects")
    if missing:
        return [f"Not yet proven. Try the model on {', and '.join(missing)}."]
    labelled = counts_as_labelled or counts
    is_unbounded = count_required_trials(max_escape, labelled.escapes) > labelled.defective_parts
    if is_unbounded or _list_failures(labelled, max_escape):
        return [
            "Not yet proven: the limits are met only if the audit is right. Check the labels that "
            "it overruled, and train again with --corrections."
        ]
    return [
        f"Ready: on parts like these, at most {limit} of the defective ones escape, and at most "
        f"{MAX_FALSE_REJECT_RATE:.0%} of the good ones were stopped."
    ]


def _list_failures(counts: ErrorCounts, max_escape: float) -> list[str]:
    failures = []
    if counts.escapes > max_escape * counts.defective_parts:
        failures.append(f"over {100 * max_escape:g}% of the defective parts escape")
    # One false reject in 10 to 50 parts is no failure yet: the novelty limit alone expects 1%.
    max_count = max(min(1, counts.good_parts // 10), MAX_FALSE_REJECT_RATE * counts.good_parts)
    if counts.false_reject_count > max_count:
        failures.append(f"over {MAX_FALSE_REJECT_RATE:.0%} of the good parts do not pass")
    return failures


def explain_errors(
    observations: Sequence[Observation],
    truth: GroundTruth,
    metadata: Metadata,
    paths: Sequence[Path],
) -> list[str]:
    """Return the causes of escapes and false rejects, each with its remedy."""
    causes, scores = [], compute_pass_scores(observations, metadata)
    verdicts, reasons = decide_verdicts(observations, metadata)
    is_stopped_good = truth.is_good & (verdicts != "pass")
    lowest_score = scores[is_stopped_good & (scores > 0)].min(initial=np.inf)
    overlaps_good = (verdicts == "pass") | (scores >= lowest_score)
    is_hard = truth.must_not_pass & overlaps_good
    if is_hard.any():
        labels = np.array(truth.labels)
        class_counts = ", ".join(
            f"{truth.count_parts(is_hard & (labels == name))} {name}"
            for name in np.unique(labels[is_hard])
        )
        causes += list_images(
            f"Defective parts that score like good ones: {class_counts}. Check their labels, "
            "then train on more parts of these classes, with masks that mark the defects:",
            paths,
            sorted(np.flatnonzero(is_hard).tolist(), key=lambda row: -scores[row]),
            truth.labels,
        )
    is_unusable = is_stopped_good & ((reasons == "unfamiliar") | (verdicts == "fault"))
    if part_count := truth.count_parts(is_unusable):
        causes.append(
            f"Good parts that are unfamiliar or give a fault: {part_count}. Steady the fixture "
            "and the light, or train on good parts that vary as these do."
        )
    is_misread = is_stopped_good & ~is_unusable & ((scores == 0) | ~is_hard.any())
    if part_count := truth.count_parts(is_misread):
        causes.append(
            f"Good parts that score like defective ones: {part_count}. Check their labels, then "
            "train on more good parts."
        )
    return causes


def list_images(
    title: str, paths: Sequence[Path], rows: Sequence[int], notes: Sequence[str]
) -> list[str]:
    """Return one paragraph that lists the first of `rows`; none if there are no rows."""
    entries = [f"  {format_path(paths[row])}: {notes[row]}" for row in rows]
    return [title + format_list(entries, MAX_LISTED_IMAGES)] if entries else []
