import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.datasets import corrupt, corrupt_hardest
from trainer.labels.audit import assign_tiers, audit_labels
from trainer.training.curriculum import add_pseudo_labels, build_progressive_curriculum


def make_blobs(sizes, distance, seed=0):
    """Classes around centres about `distance` standard deviations apart."""
    random = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(sizes)), sizes)
    points = np.eye(len(sizes), 12)[labels] * distance / 2**0.5 + random.normal(
        size=(len(labels), 12)
    )
    return (points @ random.normal(size=(12, 64))).astype(np.float32), labels


def run_audit(features, labels, parts=None, **options):
    votes = np.eye(labels.max() + 1)[labels] * (labels >= 0)[:, None]
    parts = np.arange(len(labels)) if parts is None else parts
    return audit_labels(features, votes, parts, **options)


@pytest.mark.parametrize("noise", ["clean", "symmetric-50", "pair-35", "dirichlet-35"])
def test_audit_recovers_planted_labels_and_transition(noise):
    features, true = make_blobs([200] * 4, 9)
    noisy, matrix = corrupt(true, noise, 0)
    result = run_audit(features, noisy)
    assert np.mean(result.predicted_labels == true) >= 0.99
    assert np.abs(result.transition - matrix).sum(1).mean() / 2 < 0.06
    tiers = assign_tiers(result.ease, result.predicted_labels, 3)
    assert np.mean(noisy[tiers < 2] == true[tiers < 2]) >= 0.99
    assert set(true[tiers == 0]) == {0, 1, 2, 3}


@pytest.mark.parametrize("noise", ["pair-40", "symmetric-50"])
def test_rare_class_is_not_absorbed_by_frequent_class(noise):
    features, true = make_blobs([300, 100, 40, 150, 200], 7)
    result = run_audit(features, corrupt(true, noise, 0)[0])
    assert result.separate.all()
    assert np.mean(result.predicted_labels[true == 2] == 2) >= 0.9


def test_instance_dependent_flips_are_corrected_except_to_good():
    features, true = make_blobs([150] * 4, 9)
    noisy = corrupt_hardest(true, features, 0.2)
    assert np.mean(run_audit(features, noisy).predicted_labels == true) >= 0.98
    # The same labels could mark faint defects, which must not be taught as good.
    assert np.mean(run_audit(features, noisy, good=0).predicted_labels[noisy > 0] == 0) <= 0.01


def test_clusters_unrelated_to_labels_overrule_nothing():
    features, _ = make_blobs([150] * 3, 9)
    labels = np.random.default_rng(0).integers(3, size=450)
    assert np.mean(run_audit(features, labels).predicted_labels != labels) <= 0.01


@pytest.mark.parametrize("seed", range(3))
def test_rare_defects_are_recovered_among_many_good_parts(seed):
    features, true = make_blobs([1800, 80, 50, 30], 9, seed)
    noisy = corrupt(true, "symmetric-20", seed)[0]
    result = run_audit(features, noisy, good=0)
    assert np.mean(result.predicted_labels == true) >= 0.98
    assert np.mean(result.predicted_labels[true > 0] == true[true > 0]) >= 0.95
    assert result.predicted_labels[(true > 0) & (noisy > 0)].all()


@pytest.mark.parametrize("distance", [0, 1, 2, 3, 4])
@pytest.mark.parametrize("sizes", [[600, 60, 20], [200, 200, 200], [40, 40]])
def test_audit_keeps_clean_labels_of_overlapping_classes(sizes, distance):
    sets = [make_blobs(sizes, distance, seed) for seed in range(1 if sum(sizes) > 100 else 5)]
    predicted = np.concatenate(
        [run_audit(features, true, good=0).predicted_labels for features, true in sets]
    )
    true = np.concatenate([true for _, true in sets])
    assert np.mean(predicted != true) <= 0.03
    assert np.mean(predicted[true > 0] == 0) <= 0.03


def test_audit_keeps_labels_of_inseparable_defect():
    features, true = make_blobs([400, 150, 150], 9)
    labels = corrupt(true, "symmetric-20", 0)[0]
    labels[:25] = 3
    result = run_audit(features, labels, good=0)
    assert (result.predicted_labels[:25] == 3).all()
    assert not result.targets[:25, 0].any()
    assert np.mean(result.predicted_labels[400:] == true[400:]) >= 0.98


def test_audit_ignores_labels_of_same_part():
    features, true = make_blobs([40, 40, 40], 9)
    labels = corrupt(true, "symmetric-20", 0)[0]
    parts = np.arange(len(true)).repeat(15)
    jitter = np.random.default_rng(0).normal(0, 0.05, (len(parts), 64)).astype(np.float32)
    result = run_audit(features[parts] + jitter, labels[parts], parts)
    assert np.mean(result.predicted_labels == true[parts]) >= 0.98


def test_trusted_and_repeated_labels_outweigh_features():
    features, true = make_blobs([150, 150], 9)
    votes = np.eye(2)[corrupt(true, "symmetric-10", 0)[0]]
    votes[:3] = [0, 1], [0, 1], [0, 12]
    result = audit_labels(features, votes, np.arange(300), trusted=np.arange(300) == 1)
    assert result.predicted_labels[:3].tolist() == [0, 1, 1]


def test_unlabelled_images_get_pseudo_labels_except_good():
    features, true = make_blobs([400] * 3, 9)
    labels = np.where(np.arange(1200) % 8, -1, corrupt(true, "symmetric-30", 0)[0])
    result = run_audit(features, labels)
    assert np.mean(result.predicted_labels == true) >= 0.99
    assert not result.targets[labels < 0].any()
    curriculum, indices = add_pseudo_labels(build_progressive_curriculum(result, 3), result, good=0)
    assert len(indices) >= 0.95 * np.sum((labels < 0) & (true > 0))
    assert true[indices].all()
    assert np.mean(curriculum.targets[150:].argmax(1) == true[indices]) >= 0.99
    assert set(curriculum.tiers[150:]) == {2}


@settings(max_examples=20)
@given(st.lists(st.integers(1, 12), min_size=2, max_size=4), st.integers(0, 9), st.integers(1, 4))
def test_audit_never_empties_class(sizes, distance, per_part):
    features, labels = make_blobs(sizes, distance)
    result = run_audit(
        features * bool(distance), labels, np.arange(len(labels)) // per_part, good=0
    )
    assert np.isfinite(result.targets).all()
    assert (
        np.bincount(result.predicted_labels[result.predicted_labels == labels])
        >= np.minimum(sizes, 3)
    ).all()
