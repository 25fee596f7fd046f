"""The targets, tiers and loss function of each `--method`."""

from dataclasses import dataclass, replace

import numpy as np
from torch import nn

from calibration.stats.arrays import Floats, Ints, normalize_rows
from edge_runtime.datasets.dataset import get_given_labels
from trainer.labels.audit import Audit, assign_tiers
from trainer.labels.density_peaks import assign_density_tiers
from trainer.labels.pca import fit_projection
from trainer.training.losses import TotalVariationLoss

MIN_PSEUDO_LABEL_PROBABILITY = 0.95


@dataclass(frozen=True)
class Curriculum:
    """All arrays are over labelled training images. Stage s trains on tiers 0 to s."""

    targets: Floats
    tiers: Ints
    loss_function: nn.Module
    assumed_transition: Floats | None = None
    starts_from_first_tier: bool = False
    """Whether the initial head is also fitted on the easiest tier alone."""

    def get_transition(self) -> Floats:
        if isinstance(self.loss_function, TotalVariationLoss):
            return self.loss_function.get_transition().detach().cpu().numpy()
        if self.assumed_transition is None:
            return np.eye(self.targets.shape[1])
        return self.assumed_transition


def build_plain_curriculum(label_counts: Floats) -> Curriculum:
    tiers = np.zeros(len(label_counts), int)
    return Curriculum(normalize_rows(label_counts), tiers, nn.CrossEntropyLoss())


def build_total_variation_curriculum(label_counts: Floats) -> Curriculum:
    tiers, class_count = np.zeros(len(label_counts), int), label_counts.shape[1]
    return Curriculum(normalize_rows(label_counts), tiers, TotalVariationLoss(class_count))


def build_density_curriculum(label_counts: Floats, features: Floats, tier_count: int) -> Curriculum:
    embeddings = fit_projection(features, 256, standardize=False)(features)
    tiers = assign_density_tiers(embeddings, get_given_labels(label_counts), tier_count)
    targets = normalize_rows(label_counts)
    return Curriculum(targets, tiers, nn.CrossEntropyLoss(), starts_from_first_tier=True)


def build_progressive_curriculum(audit: Audit, tier_count: int) -> Curriculum:
    labelled = audit.targets.any(1)
    tiers = assign_tiers(audit.ease[labelled], audit.predicted_labels[labelled], tier_count)
    return Curriculum(audit.targets[labelled], tiers, nn.CrossEntropyLoss(), audit.transition)


def add_pseudo_labels(
    curriculum: Curriculum, audit: Audit, good: int | None
) -> tuple[Curriculum, Ints]:
    """Append confidently classified unlabelled images to the last tier; return their indices too.

    None is taught as `good`: an unlabelled image may show a defect of a new kind.
    """
    predicted = audit.predicted_labels
    is_confident = audit.posteriors.max(1) >= MIN_PSEUDO_LABEL_PROBABILITY
    is_usable = is_confident & audit.separate[predicted] & (predicted != good)
    indices = np.flatnonzero(is_usable & ~audit.targets.any(1))
    targets = np.r_[curriculum.targets, audit.posteriors[indices]]
    tiers = np.r_[curriculum.tiers, np.full(len(indices), curriculum.tiers.max())]
    return replace(curriculum, targets=targets, tiers=tiers), indices
