"""A data set that is ready for training: decoded, grouped into parts and split."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calibration.stats.arrays import Floats, Ints
from edge_runtime.datasets.annotation import format_list
from edge_runtime.datasets.dataset import Dataset, get_given_labels
from edge_runtime.datasets.masks import read_mask
from edge_runtime.errors import UserError
from edge_runtime.model.input_spec import InputSpec
from trainer.data.classes import check_classes, find_good
from trainer.data.input_sizes import SizePolicy
from trainer.data.model_inputs import ModelInputs
from trainer.data.row_file import RowFile, compute_cache_key
from trainer.data.splits import compute_fingerprint, find_parts, split_parts
from trainer.data.tile_cache import DecodedImages, decode_images
from trainer.labels.audit import Audit, audit_labels, audit_predictions
from trainer.settings import Settings
from trainer.training.distributed import first_process_first

log = logging.getLogger(__name__)

CACHE_FORMAT = 2
MIN_PART_COUNT = 2


@dataclass(frozen=True)
class Subset:
    """Row indices, with the label counts and the part of each row."""

    rows: Ints
    label_counts: Floats
    parts: Ints


@dataclass(frozen=True)
class PreparedDataset:
    dataset: Dataset
    digests: list[str]
    tiles: dict[InputSpec, RowFile]
    """Whole frames at each candidate input size, largest first."""
    sizes: Ints
    """(N, 2) each image's height and width."""
    read_errors: list[str]
    good: int | None
    parts: Ints
    duplicate_ids: Ints
    split: Ints

    @property
    def largest_tiles(self) -> RowFile:
        return next(iter(self.tiles.values()))

    @property
    def given_labels(self) -> Ints:
        return get_given_labels(self.dataset.label_counts, self.good)

    def get_labelled_subset(self, split: int) -> Subset:
        return self.get_subset(np.flatnonzero((self.split == split) & (self.given_labels >= 0)))

    def get_subset(self, rows: Ints) -> Subset:
        return Subset(rows, self.dataset.label_counts[rows], self.parts[rows])

    def get_model_inputs(self, input_spec: InputSpec, rows: Ints) -> ModelInputs:
        return ModelInputs(input_spec, self.dataset.paths, self.tiles.get(input_spec), rows)

    def audit_features(self, features: Floats, rows: Ints, seed: int) -> Audit:
        """Audit the labels of `rows`, given their `features`."""
        label_counts, trusted = self.dataset.label_counts[rows], self.dataset.trusted[rows]
        return audit_labels(features, label_counts, self.parts[rows], self.good, trusted, seed)

    def audit_predictions(self, logits: Floats, rows: Ints) -> Audit:
        """Audit the labels of `rows`, given their out-of-fold `logits`."""
        label_counts, trusted = self.dataset.label_counts[rows], self.dataset.trusted[rows]
        return audit_predictions(logits, label_counts, self.good, trusted)


def prepare_dataset(
    dataset: Dataset, size_policy: SizePolicy, settings: Settings, cache_directory: Path
) -> PreparedDataset:
    """Decode `dataset` into a subdirectory of `cache_directory`, and split it by part."""
    versions = [(path, path.exists() and _get_file_version(path)) for path in dataset.paths]
    key = compute_cache_key(CACHE_FORMAT, versions, size_policy, settings.bits)
    with first_process_first():
        decoded = decode_images(dataset.paths, size_policy, settings.bits, cache_directory / key)
    _log_decoding(decoded)
    dataset = dataset.select_rows(np.array(decoded.readable_rows))
    check_classes(dataset, settings.good)
    sizes = np.array([(info.height, info.width) for info in decoded.image_infos])
    for mask, size in zip(dataset.masks, sizes, strict=True):
        if mask:
            read_mask(mask, size)  # Raises for an invalid mask before training starts.

    digests = [info.digest for info in decoded.image_infos]
    smallest = list(decoded.tiles.values())[-1]
    fingerprints = [compute_fingerprint(smallest[row][0]) for row in np.c_[: len(digests)]]
    parts, duplicate_ids = find_parts(np.stack(fingerprints), digests, dataset.groups)
    if len(np.unique(parts[dataset.label_counts.any(1)])) < MIN_PART_COUNT:
        raise UserError("All the images show one part. Check the group column, or add images.")
    good = find_good(dataset.classes, settings.good)
    labels = get_given_labels(dataset.label_counts, good)
    counts = zip(dataset.classes, dataset.label_counts.sum(0), strict=True)
    summary = ", ".join(f"{count:.0f} {name}" for name, count in counts)
    log.info("%d images of %d parts. Labels: %s.", len(parts), parts.max() + 1, summary)
    return PreparedDataset(
        dataset=dataset,
        digests=digests,
        tiles=decoded.tiles,
        sizes=sizes,
        read_errors=decoded.read_errors,
        good=good,
        parts=parts,
        duplicate_ids=duplicate_ids,
        split=split_parts(parts, labels, dataset.subsets, settings.seed),
    )


def _get_file_version(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _log_decoding(decoded: DecodedImages) -> None:
    if errors := decoded.read_errors:
        log.warning("%d unreadable files are skipped:%s", len(errors), format_list(errors, 200))
    if bits := next(iter(decoded.tiles)).bits:
        log.info("16-bit images are assumed to use %d bits; --bits overrides that.", bits)
        maxima = (info.max_value or 2**bits for info in decoded.image_infos)
        if dark_count := sum(value < 2 ** (bits - 4) for value in maxima):
            log.warning("%d images are nearly black at %d bits. Check --bits.", dark_count, bits)
