"""Labelled images from the line, grouped into parts, without the parts that the model has seen."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from calibration.manifest import (
    MANIFEST_FILE,
    compute_group_digest,
    compute_pixel_digest,
    read_manifest,
)
from calibration.stats.arrays import Flags, Floats, Ints, l2_normalize_rows
from edge_runtime.camera.correction import Correction
from edge_runtime.common.images import Image, read_image
from edge_runtime.common.thread_map import map_in_threads
from edge_runtime.datasets.dataset import Dataset, get_given_labels, load_labelled
from edge_runtime.errors import FrameError, UserError
from edge_runtime.model.frame_spec import read_camera_stamp
from edge_runtime.model.input_spec import resize_image
from edge_runtime.model.model_file import Model

log = logging.getLogger(__name__)

FINGERPRINT_SIDE = 48
MIN_SIMILARITY = 0.9
"""Sensor noise and exposure leave two frames of one part more similar than this."""
CHUNK_ROWS = 512
KEY_LENGTH = 12


@dataclass(frozen=True)
class PartAssignment:
    parts: Ints
    """(N,) each image's part index."""
    declared_parts: Ints
    """(N,) the same by `group` and identical pixels alone, before similar images were merged."""
    is_seen: Flags
    """(N,) whether the model was fitted on an image of this image's part."""
    seen_part_count: int | None
    """None if the model has no manifest and no part is known to be seen."""
    keys: list[set[str]]
    """For each image, the shortened digests of its pixels and of its group."""


def compute_fingerprint(image: Image, side: int = FINGERPRINT_SIDE) -> Floats:
    """Return a unit vector of an image's detail, which exposure and compression hardly change."""
    thumbnail = np.atleast_3d(resize_image(image, side, side)).mean(2, dtype=np.float32)
    detail = np.asarray(thumbnail - cv2.GaussianBlur(thumbnail, (0, 0), 1.5), np.float32)
    return l2_normalize_rows(detail.reshape(1, -1)).ravel()


def assign_parts(
    dataset: Dataset, model: Model, with_calibration: bool, correction: Correction | None
) -> PartAssignment:
    """Join images by `group`, by identical pixels and, without a group, by similarity.

    A part is seen if `model` was trained on it or, `with_calibration`, calibrated on it.
    """
    identities = map_in_threads(lambda path: _identify_image(path, correction), dataset.paths)
    digests, fingerprints = zip(*identities, strict=True)
    declared_parts = np.arange(len(digests))
    for identifiers in (digests, dataset.groups):
        first_rows: dict[str, int] = {}
        for row, key in enumerate(identifiers):
            if key and first_rows.setdefault(key, row) != row:
                _merge_parts(declared_parts, [row, first_rows[key]])
    has_group = np.array([bool(group) for group in dataset.groups])
    is_unreadable = np.array([not digest for digest in digests])
    labels = np.where(has_group | is_unreadable, -1, get_given_labels(dataset.label_counts))
    parts = merge_similar_parts(
        declared_parts, np.stack(fingerprints), labels, model.metadata.good_index
    )
    if merged_count := len(np.unique(declared_parts)) - len(np.unique(parts)):
        log.warning(
            "%d images look like further frames of a part, and do not count as parts. "
            "If they are different parts, give each its own `group`.",
            merged_count,
        )
    keys = [
        _create_keys(digest, compute_group_digest(group))
        for digest, group in zip(digests, dataset.groups, strict=True)
    ]
    has_manifest = (model.path.parent / MANIFEST_FILE).exists()
    if not has_manifest:
        log.warning("Without %s, training images in the data cannot be detected.", MANIFEST_FILE)
    records = read_manifest(model.path.parent).images if has_manifest else []
    splits = ("train", "choose", "calibrate") if with_calibration else ("train", "choose")
    seen_keys = {
        key for r in records if r.split in splits for key in _create_keys(r.digest, r.group_digest)
    }
    if with_calibration:
        seen_keys.update((model.metadata.calibration or {}).get("sample_keys", ()))
    seen_parts = np.unique(parts[[not seen_keys.isdisjoint(image_keys) for image_keys in keys]])
    seen_count = len(seen_parts) if has_manifest else len(seen_parts) or None
    return PartAssignment(parts, declared_parts, np.isin(parts, seen_parts), seen_count, keys)


def _create_keys(*digests: str | None) -> set[str]:
    return {digest[:KEY_LENGTH] for digest in digests if digest}


def load_unseen_parts(
    data: Path, model: Model, with_calibration: bool, correction: Correction | None
) -> tuple[Dataset, list[str], PartAssignment]:
    """Return the unseen images of `data`, their labels and their parts.

    A label that is not among the classes of a model with a good class is a defect.
    """
    metadata = model.metadata
    dataset = load_labelled(data, metadata.names, bool(metadata.good), good=metadata.good)
    if unknown_classes := dataset.classes[len(metadata.names) :]:
        log.info("Counted as defects, with no class in the model: %s.", ", ".join(unknown_classes))
    assignment = assign_parts(dataset, model, with_calibration, correction)
    use = "train or calibrate" if with_calibration else "train"
    if count := assignment.seen_part_count:
        log.warning("%d parts were used to %s the model, and are left out.", count, use)
    if not len(rows := np.flatnonzero(~assignment.is_seen)):
        raise UserError(
            f"Every part in {data} has an image or a `group` that was used to {use} the model. "
            "Take new parts, and give them new group names."
        )
    dataset = dataset.select_rows(rows)
    label_indices = get_given_labels(dataset.label_counts, metadata.good_index)
    unseen = PartAssignment(
        assignment.parts[rows],
        assignment.declared_parts[rows],
        assignment.is_seen[rows],
        count,
        [assignment.keys[row] for row in rows.tolist()],
    )
    return dataset, [dataset.classes[index] for index in label_indices], unseen


def merge_similar_parts(
    parts: Ints, fingerprints: Floats, labels: Ints, good_label: int | None
) -> Ints:
    """Merge the parts of similar images that have the same label; label -1 is never merged.

    Clusters have no size limit: counting too few parts only widens an interval.
    """
    parts = parts.copy()
    for label in np.unique(labels[labels >= 0]):
        rows = np.flatnonzero(labels == label)
        # What images have in common does not identify a part, and good parts can be identical.
        mean = fingerprints[rows].mean(0) if label == good_label else fingerprints.mean(0)
        vectors = l2_normalize_rows(fingerprints[rows] - mean)
        for start in range(0, len(rows), CHUNK_ROWS):
            is_similar = vectors[start : start + CHUNK_ROWS] @ vectors.T > MIN_SIMILARITY
            for row_mask in is_similar[is_similar.sum(1) > 1]:
                _merge_parts(parts, rows[row_mask].tolist())
    return parts


def _merge_parts(parts: Ints, rows: Sequence[int]) -> None:
    parts[np.isin(parts, parts[list(rows)])] = parts[rows[0]]


def _identify_image(path: Path, correction: Correction | None) -> tuple[str, Floats]:
    """A raw image is corrected first, as the training images were."""
    try:
        image = read_image(path)
        if correction and correction.stamp != read_camera_stamp(path):
            image = correction.apply(image)
    except FrameError:  # The inspector reports the file, and gives it the verdict `fault`.
        return "", np.zeros(FINGERPRINT_SIDE**2, np.float32)
    return compute_pixel_digest(image), compute_fingerprint(image)
