"""Fitting a model's temperature and thresholds to its observations of labelled parts."""

from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec.structs import replace

from calibration import thresholds
from calibration.error_rates import GroundTruth, count_errors
from calibration.observations import (
    compute_pass_scores,
    decide_verdicts,
    get_deciding_logits,
    replace_thresholds,
    stack_probabilities,
)
from calibration.readiness import DEFAULT_MAX_ESCAPE
from calibration.record import CalibrationRecord
from calibration.request import Request
from calibration.sample import Sample
from calibration.stats.arrays import Flags
from calibration.stats.binomial import count_allowed_events, count_required_trials, estimate_rate
from calibration.stats.temperature import fit_temperature
from calibration.thresholds import DEFAULT_PASS_THRESHOLD, max_by_part
from edge_runtime.inspection.verdicts import Observation
from edge_runtime.model.model_file import Metadata

DEFAULT_REVIEW_BUDGET = 0.03
GOOD_PART_STOP_RATE = 0.01
"""The fraction of good parts that a tiled model stops, to catch defects that it has not seen."""
MIN_DEFECTIVE_PARTS = 10
"""With fewer, the good parts alone set a tiled model's lowest `pass_at`."""


def fit_metadata(
    metadata: Metadata, observations: Sequence[Observation], sample: Sample, request: Request
) -> tuple[Metadata, CalibrationRecord]:
    """Fit each limit on the verdicts that the station's own function gives under the others."""
    is_faulted = np.array([bool(observation.fault_reason) for observation in observations])
    truth = sample.build_truth(metadata).without_faulted_defects(is_faulted)
    is_familiar = ~is_faulted & ~sample.is_suspect & np.isin(sample.labels, metadata.names)
    previous = metadata if _must_not_loosen(metadata, sample, truth, request) else None
    budget = request.review_budget or DEFAULT_REVIEW_BUDGET

    rows = np.flatnonzero(is_familiar).tolist()
    labels = np.array([metadata.names.index(sample.labels[row]) for row in rows])
    # On one class the likelihood always prefers a lower temperature. A kept limit needs its own.
    if len(set(labels)) > 1 and not previous:
        logits = np.array([get_deciding_logits(observations[row]) for row in rows])
        metadata = replace(metadata, temperature=fit_temperature(logits, labels, request.verified))
    alarm_rate = min(_get_novelty_alarm_rate(metadata), (request.review_budget or 1) / 2)
    limit = _fit_novelty_limit(observations, sample, truth, is_familiar, alarm_rate)
    if previous and previous.thresholds.novelty_limit is not None:
        limit = min(limit, previous.thresholds.novelty_limit)
    metadata = replace_thresholds(metadata, novelty_limit=limit, reject_at=1)
    pass_at = _fit_pass_threshold(
        observations, truth, metadata, request.max_escape, sample.is_suspect
    )
    pass_at = max(pass_at, previous.thresholds.pass_at) if previous else pass_at
    metadata = replace_thresholds(metadata, pass_at=pass_at)
    reject_at = _fit_reject_threshold(observations, truth, metadata, budget)
    metadata = replace_thresholds(metadata, reject_at=reject_at)

    record = _build_record(observations, truth, metadata, sample, request)
    if previous:
        keys = sorted({*record.sample_keys, *(previous.calibration or {}).get("sample_keys", ())})
        record = replace(
            record, threshold_parts=count_threshold_parts(previous) or 0, sample_keys=keys
        )
    return replace(metadata, calibration=msgspec.to_builtins(record)), record


def count_threshold_parts(metadata: Metadata) -> int | None:
    """Return how many defective parts the thresholds rest on; None without a calibration."""
    record = metadata.calibration or {}
    count: int | None = record.get("threshold_parts", record.get("defective_parts"))
    return count


def _must_not_loosen(
    metadata: Metadata, sample: Sample, truth: GroundTruth, request: Request
) -> bool:
    """Too few defects to bound the escapes must not release those that earlier ones stopped."""
    required_count = count_required_trials(request.max_escape or DEFAULT_MAX_ESCAPE)
    required_count = min(required_count, count_threshold_parts(metadata) or 0)
    has_too_few = truth.count_parts(truth.is_defective) < required_count
    return sample.on_site and metadata.good is not None and has_too_few


def _get_novelty_alarm_rate(metadata: Metadata) -> float:
    """With a good class an alarm is a false reject, of which a tiled model's floor makes more."""
    if metadata.good is None:
        return 0.025
    return 0.005 if metadata.input.tiling else 0.01


def _fit_novelty_limit(
    observations: Sequence[Observation],
    sample: Sample,
    truth: GroundTruth,
    is_familiar: Flags,
    alarm_rate: float,
) -> float:
    """The rate holds for the good parts by themselves too, as a line has few others."""
    novelty = np.array([observation.novelty for observation in observations])
    is_measured = is_familiar.copy()
    is_measured[[row for row, output in sample.out_of_fold.items() if not output.novelty]] = False
    return max(
        (
            thresholds.fit_novelty_limit(max_by_part(novelty[mask], truth.parts[mask]), alarm_rate)
            for mask in (is_measured, is_measured & truth.is_good)
            if mask.any()
        ),
        default=0.0,
    )


def _fit_pass_threshold(
    observations: Sequence[Observation],
    truth: GroundTruth,
    metadata: Metadata,
    max_escape: float | None,
    is_suspect: Flags,
) -> float:
    scores = compute_pass_scores(observations, metadata)
    part_scores = max_by_part(scores[truth.is_defective], truth.parts[truth.is_defective])
    empty_score = float(scores[truth.is_empty].max(initial=0))
    bounded = thresholds.fit_bounded_pass_threshold(part_scores, max_escape) if max_escape else None
    if bounded is not None:
        return thresholds.add_free_margin(max(bounded, empty_score), scores[truth.is_good])
    floor = _fit_pass_floor(observations, truth, metadata)
    return float(scores[truth.must_not_pass | is_suspect].max(initial=floor))


def _fit_pass_floor(
    observations: Sequence[Observation], truth: GroundTruth, metadata: Metadata
) -> float:
    """A tiled model's logits have no natural origin, so its good parts define one."""
    probabilities = stack_probabilities(observations, metadata)
    mask = truth.is_good & probabilities.any(1)
    if metadata.good_index is None or not metadata.input.tiling or not mask.any():
        return DEFAULT_PASS_THRESHOLD
    good = probabilities[mask, metadata.good_index]
    defect = np.delete(probabilities[mask], metadata.good_index, 1).sum(1)
    log_odds = max_by_part(np.log(defect + 1e-300) - np.log(good + 1e-300), truth.parts[mask])
    floor = thresholds.fit_good_part_threshold(log_odds, GOOD_PART_STOP_RATE)
    has_defects = truth.count_parts(truth.is_defective) >= MIN_DEFECTIVE_PARTS
    return min(floor, DEFAULT_PASS_THRESHOLD) if has_defects else floor


def _fit_reject_threshold(
    observations: Sequence[Observation], truth: GroundTruth, metadata: Metadata, budget: float
) -> float:
    """The budget holds for all parts, and for the good parts by themselves."""
    (verdicts, reasons), parts = decide_verdicts(observations, metadata), truth.parts
    is_always_reviewed = np.isin(parts, parts[(verdicts == "review") & (reasons != "unsure")])
    is_unsure = (reasons == "unsure") & ~is_always_reviewed
    probabilities, good_index = stack_probabilities(observations, metadata), metadata.good_index
    reject_scores = probabilities.max(1) if good_index is None else 1 - probabilities[:, good_index]

    def fit_on_subset(mask: Flags) -> float:
        capacity = int(budget * truth.count_parts(mask))
        capacity -= truth.count_parts(mask & is_always_reviewed)
        lowest_scores = -max_by_part(-reject_scores[mask & is_unsure], parts[mask & is_unsure])
        return thresholds.fit_reject_threshold(lowest_scores, capacity)

    return min(fit_on_subset(truth.is_good | truth.is_defective), fit_on_subset(truth.is_good))


def _build_record(
    observations: Sequence[Observation],
    truth: GroundTruth,
    metadata: Metadata,
    sample: Sample,
    request: Request,
) -> CalibrationRecord:
    verdicts = decide_verdicts(observations, metadata)[0]
    counts = count_errors(verdicts.tolist(), truth)
    is_relabelled = np.isin(np.arange(len(verdicts)), sample.relabelled_rows) & truth.is_good
    is_bounded = request.max_escape and counts.escapes <= count_allowed_events(
        counts.defective_parts, request.max_escape
    )
    # Out-of-fold scores come from other networks than the deployed one.
    is_exact = request.verified and not sample.out_of_fold
    return CalibrationRecord(
        request=request,
        claim=("bound" if is_exact else "estimate") if is_bounded else None,
        on_site=sample.on_site,
        defective_parts=counts.defective_parts,
        good_parts=counts.good_parts,
        escape=counts.escape_rate if metadata.good else None,
        overkill=estimate_rate(counts.false_rejects["reject"], counts.good_parts),
        held_back=counts.false_reject_rate,
        review=estimate_rate(counts.reviews, truth.count_parts(truth.is_good | truth.is_defective)),
        counts=counts,
        relabelled_parts=truth.count_parts(is_relabelled),
        relabelled_passes=truth.count_parts(is_relabelled & (verdicts == "pass")),
        suspect_parts=truth.count_parts(sample.is_suspect),
        suspect_stops=truth.count_parts(sample.is_suspect & (verdicts != "pass")),
        threshold_parts=counts.defective_parts,
        sample_keys=sorted(sample.keys),
    )
