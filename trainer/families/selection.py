"""Selecting the model family from the data."""

import logging
from dataclasses import dataclass
from typing import Any

from edge_runtime.errors import UserError
from trainer.data.prepared_dataset import PreparedDataset
from trainer.data.splits import TEST, TRAIN
from trainer.families.anomaly.family import AnomalyFamily
from trainer.families.base import Candidate, ModelFamily
from trainer.families.classifier.family import ClassifierFamily
from trainer.families.comparison import compute_balanced_accuracy, is_accurate, is_better
from trainer.families.dense.family import DenseFamily
from trainer.settings import Settings
from trainer.tiled.preparation import (
    add_anomaly_class,
    count_defective_parts,
    count_parts,
    merge_calibration_split,
)
from trainer.training.feature_cache import FeatureCache

log = logging.getLogger(__name__)

MAX_SCARCE_PART_COUNT, MIN_GOOD_RATIO = 60, 3
"""So few defects among so many good parts cannot be assumed to show every kind of defect."""


@dataclass(frozen=True)
class Selection:
    data: PreparedDataset
    """The data set as `family` needs it, which may have other classes than the input."""
    family: ModelFamily[Any]
    candidate: Candidate


def select_family(data: PreparedDataset, settings: Settings, cache: FeatureCache) -> Selection:
    """Select by --evidence, else by the number of defects and masks, else by cross-validation."""
    anomaly, dense = AnomalyFamily(settings, cache), DenseFamily(settings, cache)
    merged = merge_calibration_split(data)
    defect_count, good_count = count_defective_parts(merged), count_parts(merged, [data.good or 0])
    counts = f"{good_count} good and {defect_count} defective parts to train on"
    is_forced = settings.evidence is not None
    is_good_only = set(data.given_labels[data.split != TEST].tolist()) <= {-1, data.good}
    if settings.evidence == "anomaly" or (not is_forced and is_good_only):
        return _select(anomaly, add_anomaly_class(merged), "anomaly", counts)
    if settings.evidence == "frame" or (not is_forced and anomaly.find_unmet_requirement(data)):
        return _select(ClassifierFamily(settings, cache), data, "classifier")
    if not is_forced and dense.find_unmet_requirement(merged):
        return _select(anomaly, add_anomaly_class(merged), "anomaly", counts)

    is_scarce = defect_count <= min(MAX_SCARCE_PART_COUNT, good_count / MIN_GOOD_RATIO)
    if is_scarce and data.good is not None and not (settings.ordinal or settings.order):
        return _select(dense, add_anomaly_class(merged), "dense", counts)
    if is_forced:
        return _select(dense, merged, "dense", "--evidence patches")
    defect_rows = (data.split == TRAIN) & (data.given_labels != data.good)
    if any(data.dataset.masks[row] for row in defect_rows.nonzero()[0]):
        return _select(dense, merged, "dense", "the defects have masks")
    return _compare_families(data, ClassifierFamily(settings, cache), dense)


def _select(
    family: ModelFamily[Any], data: PreparedDataset, name: str, reason: str | None = None
) -> Selection:
    if requirement := family.find_unmet_requirement(data):
        raise UserError(requirement)
    log.info("Model family: %s%s.", name, f" ({reason})" if reason else "")
    return Selection(data, family, family.cross_validate(data))


def _compare_families(
    data: PreparedDataset, classifier: ClassifierFamily, dense: DenseFamily
) -> Selection:
    if requirement := classifier.find_unmet_requirement(data):
        raise UserError(requirement)
    baseline = classifier.cross_validate(data)
    accuracy = compute_balanced_accuracy(baseline, baseline.targets)
    log.info("Whole frames give a balanced accuracy of %.1f%% out of fold.", 100 * accuracy)
    if not is_accurate(baseline, baseline.targets):
        candidate = dense.cross_validate(merged := merge_calibration_split(data))
        accuracy = compute_balanced_accuracy(candidate, candidate.audit.targets[candidate.rows])
        log.info("Local evidence gives %.1f%%.", 100 * accuracy)
        if is_better(data, candidate, baseline):
            log.info("Model family: dense (it predicts the labels of held-out parts better).")
            return Selection(merged, dense, candidate)
    log.info("Model family: classifier.")
    return Selection(data, classifier, baseline)
