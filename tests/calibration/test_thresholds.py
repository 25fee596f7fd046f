import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from calibration import thresholds
from calibration.error_rates import build_ground_truth, count_errors
from calibration.metadata_fitting import fit_metadata
from calibration.readiness import assess_readiness
from calibration.request import Request
from calibration.sample import Sample
from calibration.stats.binomial import (
    compute_upper_limit,
    count_allowed_events,
    count_required_trials,
    estimate_rate,
)
from calibration.stats.temperature import compute_calibration_error, fit_temperature, softmax
from edge_runtime.inspection.verdicts import Observation, decide_verdict
from edge_runtime.model.input_spec import InputSpec, Tiling
from edge_runtime.model.model_file import ClassInfo
from tests.support.tiny_model import build_tiny_metadata


def draw_logits(count, distance, seed=0):
    """Logits of three classes whose softmax is the true probability."""
    random = np.random.default_rng(seed)
    labels = random.integers(3, size=count)
    return distance * (distance * np.eye(3)[labels] + random.normal(size=(count, 3))), labels


def test_clopper_pearson_matches_tables():
    estimate = estimate_rate(5, 20)
    assert (estimate.low, estimate.high) == pytest.approx((0.0866, 0.4910), abs=1e-4)
    assert [count_required_trials(rate) for rate in (0.2, 0.05, 0.01, 0.001)] == [14, 59, 299, 2995]
    assert [count_allowed_events(count, 0.05) for count in (0, 58, 59, 92, 93)] == [-1, -1, 0, 0, 1]


@given(st.integers(1, 400), st.floats(0.005, 0.6))
def test_allowed_event_count_is_maximal(trials, rate):
    allowed = count_allowed_events(trials, rate)
    assert allowed < 0 or compute_upper_limit(allowed, trials) <= rate + 1e-9
    assert compute_upper_limit(allowed + 1, trials) > rate - 1e-9
    assert count_required_trials(rate, allowed + 1) > trials
    assert allowed < 0 or count_required_trials(rate, allowed) <= trials


def test_bound_has_nominal_coverage():
    scores = np.random.default_rng(0).uniform(size=(2000, 93))
    escapes = np.array([1 - thresholds.fit_bounded_pass_threshold(row, 0.05) for row in scores])
    assert 0.935 <= np.mean(escapes <= 0.05) <= 0.965


@given(st.floats(0, 1), st.lists(st.floats(0, 1)).map(np.array))
def test_free_margin_loosens_nothing_and_stops_no_good_image(limit, good):
    raised = thresholds.add_free_margin(limit, good)
    assert raised >= limit
    assert ((good > raised) == (good > limit)).all()


def test_max_escape_keeps_default_threshold_if_classes_separate():
    logits, labels = draw_logits(400, 10)
    metadata, _, _ = fit_logits(logits, labels, np.arange(400), Request(0.05, verified=True))
    assert metadata.thresholds.pass_at == thresholds.DEFAULT_PASS_THRESHOLD


@pytest.mark.parametrize("flip_rate", [0, 0.5])
@pytest.mark.parametrize("distortion", [0.4, 2.5])
def test_temperature_is_recovered_despite_label_noise(flip_rate, distortion):
    logits, true_labels = draw_logits(4000, 2.5)
    random = np.random.default_rng(1)
    labels = np.where(
        random.random(4000) < flip_rate,
        (true_labels + random.integers(1, 3, 4000)) % 3,
        true_labels,
    )
    temperature = fit_temperature(logits * distortion, labels, verified=not flip_rate)
    before, after = (softmax(logits * distortion / t) for t in (1, temperature))
    assert (
        compute_calibration_error(after, true_labels)
        < 0.035
        < compute_calibration_error(before, true_labels)
    )


def fit_logits(logits, labels, parts, request, relabelled_rows=(), **changes):
    novelty = np.random.default_rng(0).uniform(size=len(labels))
    observations = [Observation(*pair) for pair in zip(logits.tolist(), novelty, strict=True)]
    metadata = build_tiny_metadata(**changes)
    sample = Sample([], [metadata.names[label] for label in labels], parts, relabelled_rows)
    metadata, record = fit_metadata(metadata, observations, sample, request)
    return metadata, record, np.array([decide_verdict(o, metadata).verdict for o in observations])


def test_claim_counts_parts_not_images():
    logits, labels = draw_logits(900, 2)
    request = Request(max_escape=0.05, verified=True)
    assert fit_logits(logits, labels, np.arange(900), request)[1].claim == "bound"
    assert (
        fit_logits(logits, labels, np.arange(900), replace(request, verified=False))[1].claim
        == "estimate"
    )
    _, record, _ = fit_logits(logits, labels, labels * 10 + np.arange(900) % 10, request)
    assert record.claim is None
    assert "at least 59 defective parts, and there are 20" in record.find_unmet_request()


def test_verdicts_match_allowed_escapes_and_review_budget():
    logits, labels = draw_logits(900, 1.5)
    _, record, verdicts = fit_logits(logits, labels, np.arange(900), Request(0.05, 0.04, True))
    assert np.sum(verdicts[labels > 0] == "pass") == count_allowed_events(np.sum(labels > 0), 0.05)
    assert record.escape.value == np.mean(verdicts[labels > 0] == "pass")
    assert record.overkill.value == np.mean(verdicts[labels == 0] == "reject")
    assert np.mean(verdicts == "review") == record.review.value <= 0.04
    assert 0.035 < np.mean(verdicts[labels == 0] == "review") <= 0.04


@pytest.mark.parametrize("distance", [1, 2, 3])
def test_default_threshold_passes_no_defective_part_and_keeps_review_budget(distance):
    logits, labels = draw_logits(900, distance)
    logits[np.flatnonzero(labels)[0]] = [2 * distance**2, 0, 0]
    _, record, verdicts = fit_logits(logits, labels, np.arange(900), Request())
    assert "pass" not in verdicts[labels > 0]
    assert np.mean(verdicts == "review") <= 0.03
    assert "not ready" in assess_readiness(record.counts, build_tiny_metadata())[0]


def test_readiness_needs_few_errors_and_enough_parts():
    def assess_sample(part_count):
        logits, labels = draw_logits(part_count, 5)
        metadata, record, _ = fit_logits(logits, labels, np.arange(part_count), Request())
        return assess_readiness(record.counts, metadata)[0]

    assert assess_sample(600).startswith("Ready")
    assert assess_sample(30).startswith("Not yet proven")


def test_empty_view_never_passes_and_does_not_dilute_escape_rate():
    logits, labels = draw_logits(300, 4)
    logits[np.flatnonzero(labels == 2)[0]] = [14, 0, 0]
    classes = [ClassInfo("good", 1), ClassInfo("rust", 2), ClassInfo("empty", 3)]
    _, record, verdicts = fit_logits(logits, labels, np.arange(300), Request(0.2), classes=classes)
    assert "pass" not in verdicts[labels == 2]
    assert record.defective_parts == np.sum(labels == 1)
    truth = build_ground_truth(["empty", "empty", "rust"], np.arange(3), build_tiny_metadata())
    counts = count_errors(["pass", "fault", "reject"], truth)
    assert (counts.escapes, counts.defective_parts, counts.empty_parts) == (1, 2, 2)


def test_relabelled_defects_are_counted():
    logits, labels = draw_logits(300, 5)
    rows = np.flatnonzero(labels == 0)[:4].tolist()
    metadata, record, _ = fit_logits(logits, labels, np.arange(300), Request(), rows)
    counts, labelled = record.counts, record.counts_as_labelled
    assert assess_readiness(counts, metadata, 0.03)[0].startswith("Ready")
    assert "only if the audit" in assess_readiness(counts, metadata, 0.03, (), labelled)[0]
    assert (record.relabelled_parts, record.relabelled_passes) == (4, 4)
    assert f"escapes are 4 of {np.sum(labels > 0) + 4} defective" in "".join(record.format_lines())


@given(st.integers(12, 400), st.floats(3, 1000), st.integers(0, 99))
def test_novelty_limit_ignores_three_outliers(part_count, outlier, seed):
    novelty = np.random.default_rng(seed).normal(1, 0.05, part_count)
    limit = thresholds.fit_novelty_limit(np.r_[novelty, [outlier] * 3], 0.01)
    assert limit <= 1.25 * novelty.max()
    assert np.mean(novelty > limit) <= 0.01


def test_model_without_good_class_passes_nothing():
    logits, labels = draw_logits(600, 2)
    metadata, record, verdicts = fit_logits(
        3 * logits, labels, np.arange(600), Request(), good=None
    )
    assert metadata.temperature > 2
    assert 0.95 < metadata.thresholds.novelty_limit < 1
    assert set(verdicts) == {"reject", "review"}
    assert record.escape is None


@pytest.mark.parametrize("offset", [-12, -4])
@pytest.mark.parametrize("contamination", [0, 0.05])
def test_good_only_threshold_stops_one_percent_despite_contamination(offset, contamination):
    random = np.random.default_rng(0)
    scores = random.normal(offset, 1, 2000)
    is_defective = np.arange(2000) < contamination * 2000
    logits = np.c_[np.zeros(2000), scores + 8 * is_defective, np.full(2000, -50)]
    spec = InputSpec(16, 16, 3, tiling=Tiling(scale=1, patch=4, margin=1, strongest=1))
    metadata, record, verdicts = fit_logits(
        logits, np.zeros(2000, int), np.arange(2000), Request(), input=spec
    )
    assert 0.01 <= np.mean(verdicts[~is_defective] != "pass") <= 0.02
    assert "pass" not in verdicts[is_defective]
    assert (metadata.temperature, record.escape) == (1, None)
    assert "Escapes: unknown" in record.format_lines()[0]


def test_review_budget_that_cannot_be_met_is_reported():
    logits, labels = draw_logits(90, 5)
    novelty = np.where(np.arange(90) == np.argmax(labels == 0), 9.0, 1.0)
    observations = [Observation(*pair) for pair in zip(logits.tolist(), novelty, strict=True)]
    metadata = build_tiny_metadata()
    sample = Sample([], [metadata.names[label] for label in labels], np.arange(90))
    record = fit_metadata(metadata, observations, sample, Request(review_budget=0.01))[1]
    assert "--review-budget 1% cannot be met" in record.find_unmet_request()
