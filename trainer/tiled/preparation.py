"""From a prepared data set and the settings to what a tiled family trains on."""

from dataclasses import replace

import numpy as np
import torch

from calibration.stats.arrays import Ints, assign_folds
from edge_runtime.common.names import normalize_name
from edge_runtime.inspection.verdicts import is_empty_class
from trainer.data.prepared_dataset import PreparedDataset
from trainer.data.splits import CALIBRATE, TEST, TRAIN
from trainer.settings import AUTO, RANDOM, Settings
from trainer.tiled.feature_store import FeatureStore
from trainer.tiled.geometry import create_input_spec
from trainer.tiled.trunk import Trunk, find_stage_ends
from trainer.training.backbone import Backbone, load_backbone

DEFAULT_BACKBONE = "efficientnet_lite0.ra_in1k"
"""It has no squeeze-and-excitation, so a cell's features do not depend on the rest of its tile."""
ANOMALY_CLASS = "anomaly"
FOLD_COUNT = 4
MIN_GOOD_PART_COUNT = 2 * FOLD_COUNT


def count_parts(data: PreparedDataset, labels: list[int]) -> int:
    """Return the number of training parts with an image that has one of `labels`."""
    return len(np.unique(data.parts[(data.split == TRAIN) & np.isin(data.given_labels, labels)]))


def count_defective_parts(data: PreparedDataset) -> int:
    names = enumerate(data.dataset.classes)
    return count_parts(
        data, [i for i, name in names if i != data.good and not is_empty_class(name)]
    )


def find_unmet_requirement(data: PreparedDataset, settings: Settings) -> str | None:
    subject = "An anomaly or dense model needs"
    if data.good is None:
        return f"{subject} a good class. Name it with --good."
    if (count := count_parts(data, [data.good])) < MIN_GOOD_PART_COUNT:
        return f"{subject} {MIN_GOOD_PART_COUNT} good parts to train on; got {count}. Add parts."
    if settings.size or settings.blocks or settings.layers:
        return f"{subject} none of --size, --blocks and --layers. Leave them out."
    if settings.weights == RANDOM or settings.method not in ("progressive", "plain"):
        return f"{subject} pretrained --weights, and --method progressive or plain."
    if settings.backbone != AUTO and not find_stage_ends(_load_backbone(settings)):
        return f"{subject} a convolutional --backbone; got {settings.backbone}."
    return None


def _load_backbone(settings: Settings) -> Backbone:
    name = settings.get_backbone_name(DEFAULT_BACKBONE)
    return load_backbone(name, settings.weights, settings.seed)


def create_store(
    data: PreparedDataset, settings: Settings, scale: float, device: torch.device
) -> FeatureStore:
    input_spec = create_input_spec(next(iter(data.tiles)), data.sizes, scale)
    return FeatureStore(data.dataset.paths, input_spec, Trunk(_load_backbone(settings)), device)


def assign_training_folds(data: PreparedDataset, seed: int) -> Ints:
    """Return the fold (N,) of each labelled training image, and -1 for every other image."""
    rows, folds = data.get_labelled_subset(TRAIN).rows, np.full(len(data.parts), -1)
    folds[rows] = assign_folds(data.parts[rows], data.given_labels[rows], FOLD_COUNT, seed)
    return folds


def find_anomaly_class(classes: list[str]) -> int | None:
    return next(
        (i for i, name in enumerate(classes) if normalize_name(name) == ANOMALY_CLASS), None
    )


def add_anomaly_class(data: PreparedDataset) -> PreparedDataset:
    """Add the class for defects of unknown kind. Classes that occur only under test/ join it."""
    if data.good is None:
        return data
    classes, counts = data.dataset.classes, data.dataset.label_counts
    is_kept = counts[data.split != TEST].any(0)
    is_kept[data.good] = True
    names = [name for name, kept in zip(classes, is_kept, strict=True) if kept]
    kept_counts = counts[:, is_kept]
    if (index := find_anomaly_class(names)) is None:
        index, names = len(names), [*names, ANOMALY_CLASS]
        kept_counts = np.pad(kept_counts, [(0, 0), (0, 1)])
    kept_counts[:, index] += counts[:, ~is_kept].sum(1)
    dataset = replace(data.dataset, classes=names, label_counts=kept_counts)
    return replace(data, dataset=dataset, good=names.index(classes[data.good]))


def merge_calibration_split(data: PreparedDataset) -> PreparedDataset:
    """Train on the calibration parts too, as out-of-fold scores replace them; not on val/."""
    if "val" in data.dataset.subsets:
        return data
    return replace(data, split=np.where(data.split == CALIBRATE, TRAIN, data.split))
