"""Grouping images into physical parts, and assigning parts to splits."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from calibration.stats.arrays import Flags, Floats, Ints, assign_folds, l2_normalize_rows
from edge_runtime.common.images import Image
from edge_runtime.model.input_spec import resize_image
from trainer.labels.neighbours import find_nearest

TRAIN, VALIDATION, CALIBRATE, TEST = range(4)
SPLIT_NAMES = ("train", "choose", "calibrate", "test")
FOLD_SPLITS = (TRAIN,) * 3 + (VALIDATION,) + (TRAIN,) * 4 + (CALIBRATE, TRAIN)

FINGERPRINT_SIDE = 24
SAME_PART_SIMILARITIES = (0.98, 0.96, 0.93, 0.89, 0.85)
MAX_EXPOSURES = 12
"""The maximum number of images that a low similarity may join into one part."""
DUPLICATE_SIMILARITY = 0.995


def compute_fingerprint(tile: Image) -> Floats:
    """A thumbnail of the image's detail, which exposure and compression hardly change."""
    small = resize_image(tile.mean(2, dtype=np.float32), FINGERPRINT_SIDE, FINGERPRINT_SIDE)
    detail = np.asarray(small - cv2.GaussianBlur(small, (0, 0), 1.5), np.float32)
    return l2_normalize_rows(detail.reshape(1, -1)).ravel()


def find_parts(
    fingerprints: Floats, digests: Sequence[str], groups: Sequence[str]
) -> tuple[Ints, Ints]:
    """Return a part ID and a duplicate ID for each image.

    Duplicates have both in common. Otherwise `groups` decide the part, and where an image has
    none, similarity does.
    """
    size = len(digests)
    # Content common to all images, such as a fixture, does not identify a part.
    neighbours, similarities = find_nearest(
        l2_normalize_rows(fingerprints - fingerprints.mean(0)), np.arange(size), 8
    )
    pairs = np.stack([np.arange(size).repeat(neighbours.shape[1]), neighbours.ravel()])
    similarities = similarities.ravel()
    copy_links, grouped = _link_equal_keys(digests), np.array([bool(group) for group in groups])

    def add_links(links_so_far: Ints, allowed: Flags, threshold: float, max_size: int) -> Ints:
        """Similar parts would chain into one, so components above `max_size` are ignored."""
        links = pairs[:, allowed & (similarities > threshold)]
        component_ids = _label_components(size, np.c_[links_so_far, links])
        return np.hstack(
            [
                links_so_far,
                links[:, np.bincount(component_ids)[component_ids[links[0]]] <= max_size],
            ]
        )

    max_burst = max(MAX_EXPOSURES, size // 20)
    links = add_links(copy_links, np.ones(len(similarities), bool), DUPLICATE_SIMILARITY, max_burst)
    duplicate_ids = _label_components(size, links)
    links, ungrouped = (
        np.hstack([links, _link_equal_keys(groups)]),
        ~(grouped[pairs[0]] & grouped[pairs[1]]),
    )
    for threshold in SAME_PART_SIMILARITIES:
        links = add_links(
            links,
            ungrouped,
            threshold,
            max_burst if threshold >= SAME_PART_SIMILARITIES[0] else MAX_EXPOSURES,
        )
    return _label_components(size, links), duplicate_ids


def split_parts(parts: Ints, labels: Ints, subsets: Sequence[str], seed: int) -> Ints:
    """Assign each part to one split: 80% to TRAIN, unless there is a val/ directory.

    `labels` is -1 for unlabelled images. Each class keeps a training part if it has one.
    """
    is_test, is_validation = (
        np.isin(parts, parts[np.array(subsets) == s]) for s in ("test", "val")
    )
    split = np.where(is_test, TEST, TRAIN)
    is_eligible = ~is_test & (labels >= 0)
    fold_splits = (VALIDATION, CALIBRATE) if is_validation.any() else FOLD_SPLITS
    is_assigned = is_eligible & is_validation if is_validation.any() else is_eligible
    part_splits = np.full(parts.max() + 1, TRAIN)
    part_splits[parts[is_assigned]] = np.take(
        fold_splits, assign_folds(parts[is_assigned], labels[is_assigned], len(fold_splits), seed)
    )
    for label in np.unique(labels[is_eligible]):
        class_parts = parts[is_eligible & (labels == label)]
        if len(np.unique(class_parts)) <= 2 or TRAIN not in part_splits[class_parts]:
            part_splits[class_parts[~is_validation[is_eligible & (labels == label)]]] = TRAIN
    split[~is_test] = part_splits[parts[~is_test]]
    return split


def sample_evenly(targets: Floats, count: int, seed: int) -> Ints:
    """Return at most `count` rows with a target, taken round-robin from the classes."""
    order = np.random.default_rng(seed).permutation(np.flatnonzero(targets.any(1)))
    labels = targets[order].argmax(1)
    counts = np.eye(targets.shape[1], dtype=np.int32)[labels].cumsum(0)
    rank_in_class = counts[np.arange(len(order)), labels]
    return np.sort(order[np.argsort(rank_in_class, kind="stable")[:count]])


def _link_equal_keys(keys: Sequence[str]) -> Ints:
    first: dict[str, int] = {}
    links = [(row, first.setdefault(key, row)) for row, key in enumerate(keys) if key]
    return np.array(links, int).reshape(-1, 2).T


def _label_components(size: int, links: Ints) -> Ints:
    graph = coo_array((np.ones(links.shape[1]), tuple(links)), shape=(size, size))
    component_ids: Ints = connected_components(graph, directed=False)[1]
    return component_ids
