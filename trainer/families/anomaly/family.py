"""The anomaly family: a patch is defective as far as it is distant from all good patches."""

from dataclasses import dataclass

import msgspec
import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor, nn

from calibration.sample import OutOfFoldOutputs
from calibration.stats.arrays import Flags, Floats, Ints, normalize_rows
from edge_runtime.errors import UserError
from edge_runtime.inspection.verdicts import is_empty_class
from trainer.data.prepared_dataset import PreparedDataset
from trainer.families.base import Candidate, TrainedModel
from trainer.labels.audit import Audit
from trainer.settings import Settings
from trainer.tiled import preparation
from trainer.tiled.feature_store import FeatureStore
from trainer.tiled.geometry import CELL, PATCH, describe_tiling, list_scales, upsample
from trainer.tiled.memory_bank import (
    MemoryBank,
    create_convolution,
    fit_memory_bank,
    pool_distances,
)
from trainer.tiled.network import TiledNetwork
from trainer.tiled.tail import estimate_tail_level, estimate_tail_scale
from trainer.tiled.trunk import FeatureMaps
from trainer.training.feature_cache import FeatureCache

MAX_PIXEL_COUNT = 2048 * 1536
EXCEEDANCE = 0.005
"""The fraction of good parts whose anomaly logit is above zero."""
MEDIAN_LOGIT = -6.0
"""The anomaly logit of the median good part."""
UNUSED_LOGIT = -100.0
"""The logit of a class that this family cannot name."""


class AnomalyScorer(nn.Module):
    """Maps features to evidence (N, K, h, w). The novelty is zero: the evidence is the novelty."""

    def __init__(self, bank: MemoryBank, slopes: Floats, intercepts: Floats) -> None:
        super().__init__()
        self.bank = bank
        weights, bias = (torch.tensor(values).float() for values in (slopes[:, None], intercepts))
        self.projection = create_convolution(weights, bias)

    def forward(self, features: FeatureMaps, extent: Tensor) -> tuple[Tensor, Tensor]:
        distances = self.bank(features, extent)
        return upsample(self.projection(distances), PATCH // CELL), distances * 0


@dataclass(frozen=True, kw_only=True)
class AnomalyCandidate(Candidate):
    audit: Audit
    store: FeatureStore
    scorer: AnomalyScorer
    growth: float


class AnomalyFamily:
    """Needs the data set from `add_anomaly_class`. Labelled defects only inform the thresholds."""

    def __init__(self, settings: Settings, cache: FeatureCache) -> None:
        self._settings, self._device = settings, cache.device

    def find_unmet_requirement(self, data: PreparedDataset) -> str | None:
        return preparation.find_unmet_requirement(data, self._settings)

    def cross_validate(self, data: PreparedDataset) -> AnomalyCandidate:
        settings, classes, good = self._settings, data.dataset.classes, data.good or 0
        if empty_class := next(filter(is_empty_class, classes), None):
            raise UserError(
                f"An anomaly model cannot learn the class {empty_class!r}, and its images would "
                "distort the thresholds. Remove them, or add at least 3 defective parts."
            )
        scale = list_scales(data.sizes, MAX_PIXEL_COUNT)[0]
        store = preparation.create_store(data, settings, scale, self._device)
        folds = preparation.assign_training_folds(data, settings.seed)
        is_good, all_rows = data.given_labels == good, np.arange(len(folds))
        good_rows = np.flatnonzero(is_good & (folds >= 0))
        fitted = fit_memory_bank(store, good_rows, all_rows, folds, settings.seed)
        distances = np.array(
            [pool_distances(fitted.distance_maps[row]) for row in all_rows.tolist()]
        )
        is_outlier = is_good & (distances > fitted.outlier_limit)

        inliers = distances[good_rows[~is_outlier[good_rows]]]
        median = float(np.median(inliers))
        level = max(estimate_tail_level(inliers, EXCEEDANCE), 1.1 * median + 1e-3)
        slope, anomaly = (
            MEDIAN_LOGIT / (median - level),
            preparation.find_anomaly_class(classes) or 0,
        )
        slopes, intercepts = np.zeros(len(classes)), np.full(len(classes), UNUSED_LOGIT)
        slopes[anomaly], intercepts[anomaly], intercepts[good] = slope, -slope * level, 0
        logits = distances[:, None] * slopes + intercepts
        return AnomalyCandidate(
            rows=np.flatnonzero(folds >= 0),
            logits=logits[folds >= 0],
            audit=audit_good_labels(data, logits, is_outlier & ~data.dataset.trusted, anomaly),
            store=store,
            scorer=AnomalyScorer(fitted.bank, slopes, intercepts),
            growth=slope * estimate_tail_scale(inliers),
        )

    def train_model(self, data: PreparedDataset, candidate: AnomalyCandidate) -> TrainedModel:
        offsets, rows = (0.0,) * len(data.dataset.classes), candidate.rows
        input_spec = candidate.store.input_spec
        tiling = input_spec.tiling and msgspec.structs.replace(
            input_spec.tiling, growth=candidate.growth, offsets=offsets, has_outlines=False
        )
        return TrainedModel(
            network=TiledNetwork(candidate.store.trunk, candidate.scorer, offsets),
            input_spec=msgspec.structs.replace(input_spec, tiling=tiling),
            backbone_name=self._settings.get_backbone_name(preparation.DEFAULT_BACKBONE),
            description=f"anomaly model {describe_tiling(input_spec)}",
            audit=candidate.audit,
            out_of_fold=OutOfFoldOutputs(rows, candidate.logits, np.zeros(len(rows))),
        )


def audit_good_labels(
    data: PreparedDataset, logits: Floats, is_suspect: Flags, anomaly: int
) -> Audit:
    """Return an audit in which only the labels of the `is_suspect` images are overruled."""
    counts, is_labelled = data.dataset.label_counts, data.given_labels >= 0
    probabilities = softmax(logits, axis=1)
    posteriors = np.where(
        (is_labelled & ~is_suspect)[:, None], normalize_rows(counts), probabilities
    )
    labels: Ints = np.where(is_labelled, data.given_labels, probabilities.argmax(1))
    return Audit(
        posteriors=posteriors,
        targets=posteriors * is_labelled[:, None],
        predicted_labels=np.where(is_suspect, anomaly, labels),
        transition=np.eye(counts.shape[1]),
        separate=np.zeros(counts.shape[1], bool),
        density=np.ones(len(counts)),
        ease=probabilities[np.arange(len(labels)), labels] - is_suspect,
    )
