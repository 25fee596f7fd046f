"""Combining the supervised heads with the memory bank's distance into evidence and novelty."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import Tensor, nn
from torch.nn import functional

from calibration.stats.arrays import Flags, Floats, balance_classes
from trainer.tiled.geometry import CELL, PATCH, upsample
from trainer.tiled.memory_bank import MemoryBank
from trainer.tiled.tail import estimate_tail_level
from trainer.tiled.trunk import FeatureMaps

HALF_WEIGHT_PART_COUNT = 10
"""With this many defective parts, the heads have at most the weight of the memory bank."""
MAX_WEIGHT = 0.85
DETECTION_LOGIT = 2.0
EVIDENCE_RADIUS, NOVELTY_RADIUS = 2, 4
"""In patches: how far around a detected defect the distance is attributed to it."""
UNKNOWN_CLASS_BONUS = 10.0
MAX_FALSE_REJECTS, MAX_ESCAPES = 0.005, 0.05


@dataclass(frozen=True)
class Fusion:
    """evidence = weight × max(logit, floor) + distance_gain × max(distance - distance_floor, 0)."""

    weight: float
    """The heads' fraction of the score, after both terms are standardised on good parts."""
    floor: float
    distance_gain: float
    distance_floor: float
    novelty_gain: float
    unknown_label: int
    """The index among the defect classes for what only the distance detects, or -1."""


def fit_fusion(
    logits: Floats, distances: Floats, is_defect: Flags, part_count: int, unknown_label: int
) -> Fusion:
    """Fit to each image's pooled out-of-fold defect logit and distance, both (N,).

    `part_count` is the number of defective parts. With few, the heads' weight is limited and they
    are silent on most good parts, so that the result is no worse than the distance alone.
    """
    good_logits, good_distances = logits[~is_defect], distances[~is_defect]
    max_weight = min(MAX_WEIGHT, part_count / (part_count + HALF_WEIGHT_PART_COUNT))
    floor = min(-1.0, float(np.quantile(good_logits, 0.9 - max_weight)))
    logit_spread = max(1.0, float(np.diff(np.quantile(good_logits, [0.5, 0.9]))[0]))
    low, median, high, top = np.quantile(good_distances, [0.02, 0.5, 0.9, 0.98])
    distance_spread = max(high - median, 0.05 * median, 1e-3)

    def rate_weight(weight: float) -> float:
        scores = weight * logits.clip(floor) / logit_spread
        scores += (1 - weight) * distances / distance_spread
        quality = roc_auc_score(is_defect, scores) + average_precision_score(is_defect, scores)
        return float(quality + 0.01 * weight)

    weight = max(np.linspace(max_weight / 4, max_weight, 7).tolist(), key=rate_weight)
    distance_gain = (1 - weight) / weight * logit_spread / distance_spread
    # Where outlines matter, the distance of good parts must not lift the evidence above zero.
    distance_floor = max(low, top + floor / distance_gain) if weight >= 0.5 else low
    return Fusion(
        weight=weight,
        floor=floor,
        distance_gain=float(weight * distance_gain),
        distance_floor=float(distance_floor),
        novelty_gain=float(1 / max(median, 1e-3)),
        unknown_label=unknown_label,
    )


def fuse_maps(outputs: Tensor, distances: Tensor, fusion: Fusion) -> tuple[Tensor, Tensor]:
    """Return the evidence (N, C, h, w) of the defect classes, and the novelty (N, 1, h, w).

    `outputs` are the heads' and `distances` are at stride PATCH. The distance map is blurred, so
    around a defect that the heads detect it counts inside their outline only, and not as novelty.
    """
    logits, classes, factor = outputs[:, :1], outputs[:, 1:], PATCH // CELL
    detected = (logits / DETECTION_LOGIT).clamp(0, 1)
    patches, distances = functional.max_pool2d(detected, factor), upsample(distances, factor)
    unexplained, remote = (
        1 - upsample(functional.max_pool2d(patches, 2 * radius + 1, 1, radius), factor)
        for radius in (EVIDENCE_RADIUS, NOVELTY_RADIUS)
    )
    anomaly = fusion.distance_gain * (distances - fusion.distance_floor).relu()
    evidence = fusion.weight * logits.clamp(min=fusion.floor) + anomaly * (unexplained + detected)
    if fusion.unknown_label >= 0:
        is_unknown = torch.arange(int(classes.shape[1])) == fusion.unknown_label
        classes = classes + UNKNOWN_CLASS_BONUS * unexplained * is_unknown.float().view(1, -1, 1, 1)
    evidence = evidence + classes - classes.amax(1, keepdim=True)
    return evidence, fusion.novelty_gain * distances * remote


def fit_offsets(
    logits: Floats, targets: Floats, good: int, per_class: bool
) -> tuple[float, Floats]:
    """Return the scale and the class offsets (K,) for out-of-fold `logits` (N, K).

    They maximise the likelihood of `targets` with balanced classes. A part passes only if the good
    class is the likeliest, so the good class then gains as much as MAX_ESCAPES allows, until only
    MAX_FALSE_REJECTS of good parts have another class. Calibration can only be stricter than that.
    Without `per_class`, all defect classes get one offset.
    """
    if not per_class:
        pairs = np.column_stack([logits[:, good], np.delete(logits, good, 1).max(1)])
        pair_targets = np.column_stack([targets[:, good], np.delete(targets, good, 1).sum(1)])
        scale, offsets = fit_offsets(pairs, pair_targets, 0, True)
        return scale, offsets[1] * (np.arange(logits.shape[1]) != good)
    mass = balance_classes(targets)

    bounds = [(-1.0, 2.0)] + [(None, None)] * logits.shape[1]

    def compute_cost(values: Floats) -> float:
        likelihood = (mass * log_softmax(logits * np.exp(values[0]) + values[1:], axis=1)).sum()
        return float(0.01 * values[0] ** 2 + 0.001 * values[1:] @ values[1:] - likelihood)

    values = minimize(compute_cost, np.zeros(1 + logits.shape[1]), bounds=bounds).x
    scale, offsets = float(np.exp(values[0])), values[1:] - values[1 + good]
    scores = np.delete(logits * scale + offsets, good, 1).max(1)
    is_good = targets.argmax(1) == good
    level = estimate_tail_level(scores[is_good], MAX_FALSE_REJECTS)
    if (~is_good).sum() >= 1 / MAX_ESCAPES:
        level = min(level, float(np.quantile(scores[~is_good], MAX_ESCAPES)))
    return scale, offsets - max(level, 0.0) * (np.arange(len(offsets)) != good)


class DenseScorer(nn.Module):
    """Maps features to the evidence (N, K, h, w) of all classes, and the novelty."""

    def __init__(
        self, heads: nn.Module, bank: MemoryBank, fusion: Fusion, projection: nn.Conv2d
    ) -> None:
        """`projection` scales the evidence and inserts the good class's channel of zeros."""
        super().__init__()
        self.heads, self.bank, self.projection, self._fusion = heads, bank, projection, fusion

    def forward(self, features: FeatureMaps, extent: Tensor) -> tuple[Tensor, Tensor]:
        evidence, novelty = fuse_maps(
            self.heads(features), self.bank(features, extent), self._fusion
        )
        return self.projection(evidence), novelty
