import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_runtime.inspection.verdicts import compute_probabilities, decide_from_logits
from edge_runtime.model.model_file import ClassInfo, Thresholds
from tests.support.tiny_model import CLASSES, build_tiny_metadata

METADATA = build_tiny_metadata()
finite = st.floats(-8, 8) | st.floats(allow_nan=False, allow_infinity=False, width=32)
logits = st.lists(finite, min_size=3, max_size=3)


@given(logits, st.floats(0.51, 0.999), st.floats(0, 1))
def test_pass_requires_good_probability_above_threshold(values, pass_at, reject_at):
    finding = decide_from_logits(
        values, 1, build_tiny_metadata(thresholds=Thresholds(pass_at, reject_at))
    )
    odds = np.exp(np.array(values) - max(values))
    probabilities = odds / odds.sum()
    assert list(finding.probabilities.values()) == pytest.approx(probabilities, abs=1e-6)
    if not math.isclose(probabilities[0], pass_at):
        assert (finding.verdict == "pass") == (probabilities[0] > pass_at)


@given(logits, st.integers(0, 2), st.sampled_from([math.nan, math.inf, -math.inf]))
def test_non_finite_logit_is_a_fault(values, index, non_finite):
    values[index] = non_finite
    finding = decide_from_logits(values, 1, METADATA)
    assert (finding.verdict, finding.reason, finding.label) == ("fault", "bad_output", None)


@given(st.lists(finite, max_size=6).filter(lambda values: len(values) != 3))
def test_wrong_logit_count_is_a_fault(values):
    assert decide_from_logits(values, 1, METADATA).verdict == "fault"


@given(logits)
def test_nothing_passes_without_a_good_class(values):
    metadata = build_tiny_metadata(good=None, thresholds=Thresholds(0, 0))
    assert decide_from_logits(values, 1, metadata).verdict == "reject"


@pytest.mark.parametrize("values", [[1, 0, 0], [0, 0.1, 0]])
def test_low_confidence_gives_review(values):
    finding = decide_from_logits(values, 1, build_tiny_metadata(thresholds=Thresholds(0.9, 0.8)))
    assert (finding.verdict, finding.reason) == ("review", "unsure")


def test_tie_between_defects_rejects_only_with_a_good_class():
    thresholds = Thresholds(0.9, 0.8)
    assert (
        decide_from_logits([-9, 0, 0], 1, build_tiny_metadata(thresholds=thresholds)).verdict
        == "reject"
    )
    assert (
        decide_from_logits(
            [-9, 0, 0], 1, build_tiny_metadata(thresholds=thresholds, good=None)
        ).reason
        == "unsure"
    )


def test_pass_threshold_is_exclusive():
    probability = compute_probabilities([3, 0, 0], 0.7)[0]
    assert probability == pytest.approx(1 / (1 + 2 * math.exp(-3 / 0.7)))
    for pass_at, verdict in [(probability, "review"), (math.nextafter(probability, 0), "pass")]:
        metadata = build_tiny_metadata(temperature=0.7, thresholds=Thresholds(pass_at))
        assert decide_from_logits([3, 0, 0], 1, metadata).verdict == verdict


@pytest.mark.parametrize(("values", "label"), [([30, 0, 0], "good"), ([0, 30, 0], "rust")])
def test_high_novelty_gives_review_at_any_confidence(values, label):
    metadata = build_tiny_metadata(thresholds=Thresholds(novelty_limit=2))
    assert decide_from_logits(values, 2, metadata).reason is None
    finding = decide_from_logits(values, 2.1, metadata)
    assert (finding.verdict, finding.reason) == ("review", "unfamiliar")
    assert (finding.label, finding.novelty) == (label, 2.1)


@pytest.mark.parametrize("non_finite", [math.nan, math.inf, -math.inf])
def test_non_finite_novelty_is_a_fault(non_finite):
    assert decide_from_logits([30, 0, 0], non_finite, METADATA).reason == "bad_output"


def test_empty_class_is_a_fault_even_as_good_class():
    metadata = build_tiny_metadata(classes=[ClassInfo("Empty", 9), *CLASSES[1:]], good="Empty")
    finding = decide_from_logits([20, 0, 0], 1, metadata)
    assert (finding.verdict, finding.reason) == ("fault", "no_part")


def test_score_is_the_expected_grade():
    classes = [ClassInfo("good", 1, 0), ClassInfo("bad", 2, 4), ClassInfo("empty", 3)]
    assert decide_from_logits(
        [math.log(3), 0, 0], 1, build_tiny_metadata(classes=classes)
    ).score == pytest.approx(1)


def test_defect_score_ranks_parts_whose_probabilities_saturate():
    findings = [
        decide_from_logits([0, logit, -900], 1, METADATA) for logit in (-300, -200, 0, 200, 300)
    ]
    assert [finding.defect_score for finding in findings] == [-300, -200, 0, 200, 300]
    assert decide_from_logits([1, 1, 1], 1, METADATA).defect_score == pytest.approx(math.log(2))
    assert decide_from_logits([90, 0, 0], 1, build_tiny_metadata(good=None)).defect_score == 60
