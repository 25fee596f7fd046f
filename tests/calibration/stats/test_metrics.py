import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibration.stats.agreement import compute_kappa, measure_agreement
from calibration.stats.binomial import estimate_rate
from calibration.stats.detection import fit_detection_curve
from calibration.stats.metrics import compute_scores


def test_scores_are_observed_counts_with_clopper_pearson_intervals():
    labels = np.repeat([0, 1], [100, 10])
    predictions = np.repeat([0, 1, 0, 1, 3], [90, 10, 2, 6, 2])
    scores = compute_scores(np.eye(3)[labels], predictions, np.arange(110))
    assert scores.confusion == [[90, 10, 0, 0], [2, 6, 0, 2], [0, 0, 0, 0]]
    assert (scores.accuracy, scores.balanced_accuracy) == (estimate_rate(96, 110), 0.75)
    rare, absent = scores.classes[1:]
    assert rare.sensitivity == estimate_rate(6, 10)
    assert (rare.specificity.value, rare.false_positive_rate.value) == (0.9, 0.1)
    assert (absent.accuracy, absent.sensitivity, absent.specificity) == (None, None, None)


def test_intervals_count_parts_not_images():
    labels = np.arange(200) % 2
    scores = compute_scores(np.eye(2)[labels], labels, np.arange(200) % 20)
    assert scores.accuracy == estimate_rate(20, 20)


@given(st.integers(1, 20_000), st.floats(0, 1))
def test_interval_equals_scipy(trial_count, rate):
    stats, event_count = pytest.importorskip("scipy.stats"), round(rate * trial_count)
    expected = stats.binomtest(event_count, trial_count).proportion_ci()
    actual = estimate_rate(event_count, trial_count)
    assert (actual.low, actual.high) == pytest.approx(tuple(expected), abs=1e-8)


def test_kappa_equals_scikit_learn():
    metrics, random = pytest.importorskip("sklearn.metrics"), np.random.default_rng(0)
    reference = random.random(200) < 0.8
    decisions = reference ^ (random.random(200) < 0.1)
    expected = metrics.cohen_kappa_score(decisions, reference)
    assert compute_kappa(decisions, reference) == pytest.approx(expected)


def test_agreement_counts_repeated_parts():
    parts, should_pass = np.array([0, 0, 1, 1, 2, 2, 3]), np.arange(7) < 4
    agreement = measure_agreement(np.array([1, 1, 1, 0, 1, 1, 0], bool), should_pass, parts)
    assert agreement.repeatability == estimate_rate(2, 3)
    assert agreement.reference_agreement == estimate_rate(1, 3)


def test_detection_curve_recovers_size_at_90_percent():
    random = np.random.default_rng(0)
    sizes = np.geomspace(2, 200, 3000)
    is_detected = random.random(3000) < 1 / (1 + (20 / sizes) ** 3 / 9)
    assert fit_detection_curve(sizes, is_detected).min_detected_size == pytest.approx(20, rel=0.1)
    assert fit_detection_curve(sizes, sizes > 20).min_detected_size == pytest.approx(20, rel=0.1)
    assert fit_detection_curve(sizes, sizes > 0).min_detected_size == 2
    assert fit_detection_curve(sizes, random.random(3000) < 0.5).min_detected_size is None
