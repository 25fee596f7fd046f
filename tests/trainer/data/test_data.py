import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calibration.stats.arrays import l2_normalize_rows
from edge_runtime import UserError
from examples.synthetic import draw_surface
from trainer.data.classes import find_good, find_grades
from trainer.data.splits import (
    CALIBRATE,
    TEST,
    TRAIN,
    VALIDATION,
    compute_fingerprint,
    find_parts,
    split_parts,
)
from trainer.labels import neighbours


def test_good_class_and_grades():
    assert find_good(["dent", "OK"], None) == 1
    assert find_good(["dent", "Free"], None) is None
    assert find_good(["dent", "Free"], "free") == 1
    with pytest.raises(UserError, match="--good"):
        find_good(["good", "ok"], None)
    assert find_grades(["grade-2", "grade-10", "empty", "0,5"], []) == [2, 10, None, 0.5]
    assert find_grades(["high", "low"], ["Low", "high"]) == [2, 1]


def parts_of(images, groups=None):
    prints = np.stack([compute_fingerprint(image[..., None]) for image in images])
    digests = [str(hash(image.tobytes())) for image in images]
    return find_parts(prints, digests, groups or [""] * len(images))


def test_copies_and_other_exposures_are_one_part():
    random = np.random.default_rng(0)
    images = [draw_surface("pits", random) for _ in range(30)]
    jpeg = cv2.imencode(".jpg", (images[1] * 0.7).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 60])
    images += [images[0].copy(), cv2.imdecode(jpeg[1], 0), cv2.resize(images[2], (90, 90))]
    parts, pictures = parts_of(images)
    assert parts[30:].tolist() == parts[:3].tolist()
    assert len(set(parts)) == 30
    assert pictures[30] == pictures[0]
    grouped, _ = parts_of(images, [str(number // 2) for number in range(33)])
    assert grouped[4] == grouped[5] != grouped[6]
    assert grouped[30] == grouped[0]


def test_different_parts_in_one_fixture_stay_different():
    random = np.random.default_rng(0)
    fixtures = np.kron(random.integers(0, 2, (2, 8, 8)), np.full((16, 16), 200))
    images = [
        (fixtures[n % 2] + draw_surface("good", random) // 5).astype(np.uint8) for n in range(80)
    ]
    assert len(set(parts_of(images)[0])) == 80


@given(
    st.lists(
        st.tuples(st.integers(0, 40), st.integers(-1, 3), st.sampled_from(["", "", "", "test"])),
        min_size=1,
        max_size=150,
    ),
    st.integers(0, 9),
)
def test_no_part_straddles_a_split_and_every_class_is_trained(images, seed):
    parts, labels, subsets = (np.array(column) for column in zip(*images, strict=True))
    split = split_parts(parts, labels, subsets.tolist(), seed)
    assert all(len(set(split[parts == part])) == 1 for part in parts)
    assert (split[subsets == "test"] == TEST).all()
    assert set(labels[split != TEST]) - {-1} <= set(labels[split == TRAIN])


def test_the_split_is_stratified_unless_val_says_otherwise():
    parts, labels = np.arange(200), np.arange(200) % 2
    split = split_parts(parts, labels, [""] * 200, 0)
    assert np.bincount(split[labels == 1]).tolist() == [80, 10, 10]
    split = split_parts(parts, labels, ["val"] * 40 + [""] * 160, 0)
    assert set(split[:40]) == {VALIDATION, CALIBRATE}
    assert set(split[40:]) == {TRAIN}


def test_the_search_for_large_sets_finds_nearly_the_same_neighbours(monkeypatch):
    random = np.random.default_rng(0)
    vectors = l2_normalize_rows(random.normal(size=(6000, 6)).astype(np.float32))
    parts = np.arange(6000) // 2
    exact, _ = neighbours.find_nearest(vectors, parts, 5)
    monkeypatch.setattr(neighbours, "MAX_CANDIDATES", 3000)
    near, _ = neighbours.find_nearest(vectors, parts, 5)
    assert (parts[near] != parts[:, None]).all()
    assert np.mean([len(set(a) & set(b)) for a, b in zip(exact, near, strict=True)]) > 4.5
