"""Rounds of training. Between them, out-of-fold maps locate defects and hard negatives anew."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch

from calibration.stats.arrays import Floats, Ints, normalize_rows
from edge_runtime.common.images import Image
from edge_runtime.datasets.masks import read_mask
from edge_runtime.inspection.tiles import pool_evidence
from edge_runtime.inspection.verdicts import is_empty_class
from edge_runtime.model.input_spec import resize_image
from trainer.data.prepared_dataset import PreparedDataset
from trainer.families.dense.crops import CropSampler, Peaks, find_peaks
from trainer.families.dense.training import FoldHeads, create_heads, train_heads
from trainer.output.progress import track_progress
from trainer.settings import Settings
from trainer.tiled.feature_store import FeatureStore
from trainer.tiled.geometry import CELL, PATCH, TOP_CELL_COUNT, upsample
from trainer.tiled.memory_bank import FittedBank, pool_distances
from trainer.tiled.preparation import FOLD_COUNT, find_anomaly_class
from trainer.training.checkpoint import HistoryEntry, TrainingState

STEP_COUNT = 1000
ROUND_ENDS = (0.2, 0.5, 1.0)
"""As fractions of the steps."""
HARD_FRACTION = 0.05
"""A good image is drawn as a hard negative with weight 1 / (rank + HARD_FRACTION × count)."""
MASK_CACHE_SIZE = 512


@dataclass(frozen=True)
class Task:
    data: PreparedDataset
    store: FeatureStore
    bank: FittedBank
    folds: Ints
    """(N,) -1 for an image that is not trained on."""

    @property
    def good(self) -> int:
        return self.data.good or 0

    @property
    def defect_classes(self) -> list[str]:
        return [name for index, name in enumerate(self.data.dataset.classes) if index != self.good]

    @property
    def unknown_label(self) -> int:
        """The index of the anomaly class among `defect_classes`, or -1."""
        index = find_anomaly_class(self.defect_classes)
        return -1 if index is None else index

    def pool_evidence(self, evidence: Floats, row: int) -> Floats:
        """Return the logits (K,) from the evidence (C, h, w) of the defect classes."""
        size = self.store.input_spec.get_scaled_size(*self.data.sizes[row].tolist())
        height, width = (math.ceil(side / CELL) for side in size)
        logits = pool_evidence(evidence[:, :height, :width], TOP_CELL_COUNT, self.defect_classes)
        return np.insert(logits, self.good, 0)

    def read_mask(self, row: int) -> Image | None:
        """Return the mask of a defect image at the model's scale, or None if it marks nothing."""
        dataset, size = self.data.dataset, self.data.sizes[row]
        scaled_size = self.store.input_spec.get_scaled_size(*size.tolist())
        if is_empty_class(dataset.classes[self.data.given_labels[row]]):
            return np.full(scaled_size, 255, np.uint8)
        if not (mask := dataset.masks[row]):
            return None
        scaled = resize_image(read_mask(mask, size) * np.uint8(255), *scaled_size)
        return scaled if scaled.any() else None


@dataclass(frozen=True)
class TrainedHeads:
    """Arrays have one entry for each training image, in the order of their rows."""

    heads: FoldHeads
    scores: Floats
    """The pooled defect logit, out of fold."""
    targets: Floats
    """(n, K) the audited labels."""
    has_masks: bool
    history: TrainingState


def train_with_mining(task: Task, settings: Settings) -> TrainedHeads:
    """Train the heads. At first the anomaly distance alone says where to crop."""
    data, rows, step_count = (
        task.data,
        np.flatnonzero(task.folds >= 0),
        settings.steps or STEP_COUNT,
    )
    targets = normalize_rows(data.dataset.label_counts[rows])
    distances = np.array([pool_distances(task.bank.distance_maps[row]) for row in rows.tolist()])
    is_good = data.given_labels[rows] == task.good
    median, high = np.quantile(distances[is_good], [0.5, 0.9])

    def standardise_distances(row: int) -> Floats:
        maps = upsample(torch.from_numpy(task.bank.distance_maps[row])[None], PATCH // CELL)
        deviations: Floats = (maps[0, 0].numpy() - median) / max(high - median, 0.05 * median, 1e-3)
        return deviations.clip(-3)

    get_mask = lru_cache(MASK_CACHE_SIZE)(task.read_mask)
    create_sampler = partial(_create_sampler, task, get_mask, settings.flips)
    heads = create_heads(task.store, FOLD_COUNT, len(task.defect_classes), settings.seed)
    peaks = {row: find_peaks(2 * standardise_distances(row)) for row in rows.tolist()}
    # Until the first audit, an outlier among the good images may be a defect with a wrong label.
    is_trusted = ~is_good | (distances <= task.bank.outlier_limit)
    sampler, history = create_sampler(peaks, targets * is_trusted[:, None]), TrainingState()
    for index, end in enumerate(sorted({math.ceil(step_count * end) for end in ROUND_ENDS})):
        steps, title = range(history.step, end), f"Training round {index + 1}"
        loss = train_heads(heads, task.store, sampler, steps, settings.seed, title)
        history.step = end
        history.entries.append(HistoryEntry(end, index, loss, None, None))
        scores, logits = [], []
        for row in track_progress(rows.tolist(), "Locating hard examples", len(rows)):
            outputs = heads.compute_map(task.store, row, int(task.folds[row]))
            fused, classes = outputs[0] + standardise_distances(row), outputs[1:]
            peaks[row] = find_peaks(fused)
            scores.append(np.sort(outputs[0], None)[-TOP_CELL_COUNT:].mean())
            logits.append(task.pool_evidence(fused + classes - classes.max(0), row))
        if settings.method == "progressive":
            targets = data.audit_predictions(np.array(logits), rows).targets
        sampler = create_sampler(peaks, targets)
    is_empty = np.array([is_empty_class(name) for name in data.dataset.classes])
    defect_rows = rows[~is_good & ~is_empty[data.given_labels[rows]]].tolist()
    has_masks = any(get_mask(row) is not None for row in defect_rows)
    return TrainedHeads(heads.eval(), np.array(scores), targets, has_masks, history)


def _create_sampler(
    task: Task,
    get_mask: Callable[[int], Image | None],
    flips: bool,
    peaks: dict[int, Peaks],
    training_targets: Floats,
) -> CropSampler:
    rows = np.flatnonzero(task.folds >= 0)
    targets = np.zeros((len(task.folds), training_targets.shape[1]))
    targets[rows] = training_targets
    good_weights = targets[:, task.good] * (targets.argmax(1) == task.good)
    defect_targets = np.delete(targets, task.good, 1) * (good_weights == 0)[:, None]
    labels = defect_targets.argmax(1)
    # Between uniform over the images and uniform over the classes.
    defect_weights = defect_targets.sum(1) / np.sqrt(defect_targets.sum(0)[labels] + 1e-9)
    good_rows, hard_weights = np.flatnonzero(good_weights), np.zeros(len(targets))
    ranks = np.argsort(np.argsort([-peaks[row].scores[0] for row in good_rows.tolist()]))
    hard_weights[good_rows] = good_weights[good_rows] / (ranks + HARD_FRACTION * len(ranks) + 1)
    return CropSampler(
        get_image=task.store.get_image,
        get_mask=get_mask,
        peaks=dict(peaks),
        folds=task.folds,
        labels=labels,
        defect_weights=defect_weights,
        good_weights=good_weights,
        hard_weights=hard_weights,
        synthetic_label=task.unknown_label,
        flips=flips,
    )
