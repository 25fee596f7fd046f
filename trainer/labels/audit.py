"""The label audit: each image's probable class, its training target and its difficulty."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

from calibration.stats.arrays import Flags, Floats, Ints, normalize_rows, sum_by_part
from edge_runtime.datasets.dataset import get_given_labels
from trainer.labels import clustering
from trainer.labels.blas import limit_blas_threads
from trainer.labels.noise_model import (
    NoiseModel,
    compute_information,
    compute_posteriors,
    estimate_transition,
    fit_noisiest_model,
    fit_overlapping_model,
)
from trainer.labels.out_of_fold import OutOfFoldPredictors
from trainer.labels.pca import fit_projection

COMPONENTS = 128
RIDGE_PENALTIES = (1e-3, 4e-3, 1.5e-2, 6e-2)
MIN_COHESION = 0.8
MIN_NAMED_FRACTION = 0.9
"""Of the labels, in classes that have a cluster."""
MIN_INFORMATION_PER_CLASS = 5.0
"""In nats. EM gains about this much on labels that are unrelated to the clusters."""
MIN_EXPLAINED, FULLY_EXPLAINED = 0.75, 0.95
"""The clusters' information about the labels, as a fraction of the overlapping model's."""
DISTILLATION_WEIGHT = 0.3
"""The weight of the auditor's prediction in the targets, where classes overlap."""
MIN_GOOD_PROBABILITY = 0.95
"""The posterior at which an image that is labelled as a defect may count as good."""
KEPT_FRACTION, MIN_KEPT_COUNT = 0.05, 3
"""The best supported labels of every class are never overruled."""


@dataclass(frozen=True)
class Audit:
    posteriors: Floats
    """(N, K) probability of each true class, given the image and its labels."""
    targets: Floats
    """(N, K) training targets. A row sums to the image's weight: zero if it has no label."""
    predicted_labels: Ints
    transition: Floats
    """(K, K) the fraction of each true class (row) that was given each label (column)."""
    separate: Flags
    """(K,) the classes that were shown to form separate clusters."""
    density: Floats
    ease: Floats
    """From 0 to 1, by density and neighbour agreement; below 0 where the label is overruled."""


@limit_blas_threads
def audit_labels(
    features: Floats,
    label_counts: Floats,
    parts: Ints,
    good: int | None = None,
    trusted: Flags | None = None,
    seed: int = 0,
) -> Audit:
    """Combine `label_counts` (N, K) with out-of-fold predictions from `features` (N, D).

    Unlabelled images join the neighbour graph. `trusted` labels are never overruled.
    """
    given, labels = get_given_labels(label_counts, good), normalize_rows(label_counts)
    labelled = given >= 0
    embeddings = fit_projection(features, COMPONENTS)(features)
    predictors = OutOfFoldPredictors(embeddings, given, parts, seed)
    linear = min(
        (predictors.regress_labels(labels, penalty) for penalty in RIDGE_PENALTIES),
        key=lambda scores: ((scores - labels)[labelled] ** 2).sum(),
    )
    scores = np.stack([predictors.diffuse_labels(labels, 0.9), linear], axis=2)
    overlapping = fit_overlapping_model(scores, label_counts)

    # Features may overrule a label only as far as they are shown to predict it.
    predictability = _compute_predictability(linear[labelled], labels[labelled], parts[labelled])
    weight = np.where(labelled, predictability[given], 1)[:, None]
    posteriors = weight * compute_posteriors(overlapping, label_counts) + (1 - weight) * labels
    clustered, applies, separate = _select_model(predictors, overlapping, label_counts, given, good)
    posteriors[applies] = compute_posteriors(clustered, label_counts)[applies]

    is_kept = _restore_kept_labels(posteriors, given, trusted)
    predicted = _withhold_good(posteriors, given, good).argmax(1)

    # Reporting a label as wrong needs proof. For training, overestimating the noise costs less
    # than underestimating it.
    noisiest = fit_noisiest_model(scores, label_counts)
    smoothed = (1 - DISTILLATION_WEIGHT) * compute_posteriors(noisiest, label_counts)
    smoothed += DISTILLATION_WEIGHT * noisiest.evidence
    smoothed = weight * smoothed + (1 - weight) * labels
    targets = np.where((applies | is_kept)[:, None], posteriors, smoothed)
    targets = _withhold_good(targets, given, good)
    density = predictors.edge_weights.mean(1)
    ease = predictors.compute_agreement(posteriors, predicted) + _rank_in_class(density, predicted)
    return _build_audit(
        label_counts, given, posteriors, predicted, targets, separate, density, ease / 2
    )


def audit_predictions(
    logits: Floats, label_counts: Floats, good: int | None, trusted: Flags
) -> Audit:
    """Combine `label_counts` with the `logits` (N, K) of models that never saw the image's part."""
    given = get_given_labels(label_counts, good)
    model = fit_overlapping_model(logits[..., None], label_counts)
    posteriors = compute_posteriors(model, label_counts)
    _restore_kept_labels(posteriors, given, trusted)
    targets = _withhold_good(posteriors, given, good)
    predicted, separate = targets.argmax(1), np.zeros(logits.shape[1], bool)
    density, ease = np.ones(len(given)), model.evidence[np.arange(len(given)), predicted]
    return _build_audit(
        label_counts, given, posteriors, predicted, targets, separate, density, ease
    )


def assign_tiers(ease: Floats, classes: Ints, tier_count: int) -> Ints:
    """Split each class into equal tiers, 0 the easiest. Overruled labels go to the last tier."""
    tiers = np.full(len(ease), tier_count - 1)
    is_upheld = ease >= 0
    tiers[is_upheld] = _rank_in_class(-ease[is_upheld], classes[is_upheld]) * tier_count
    return tiers


def _select_model(
    predictors: OutOfFoldPredictors,
    overlapping: NoiseModel,
    label_counts: Floats,
    given: Ints,
    good: int | None,
) -> tuple[NoiseModel, Flags, Flags]:
    """Return a clustered model, the images (N,) that it applies to, and the separate classes (K,).

    EM always finds cohesive clusters, so the labels must confirm that they are the classes.
    """
    unmerged = clustering.fit_clustered_model(predictors, label_counts)
    model, is_named = clustering.merge_unnamed_clusters(unmerged, label_counts)
    information = compute_information(model, label_counts)
    baseline = compute_information(overlapping, label_counts)
    min_information = MIN_INFORMATION_PER_CLASS * len(is_named)
    # Labels that the features predict better than the clusters do are either instance-dependent
    # noise or faint defects.
    is_explained = information >= FULLY_EXPLAINED * baseline
    if (
        information >= max(min_information, MIN_EXPLAINED * baseline)
        and (is_explained or is_named.all())
        and normalize_rows(label_counts.sum(0)) @ is_named >= MIN_NAMED_FRACTION
        and clustering.compute_cohesion(model, predictors) >= MIN_COHESION
    ):
        applies = is_named[given] | (given < 0)
        if not is_explained:
            applies &= model.evidence.argmax(1) != good
        return model, applies, is_named
    applies = np.zeros(len(given), bool)
    if is_named.all():
        model = clustering.relax_model(model, predictors, label_counts)
        applies |= compute_information(model, label_counts) >= baseline + min_information
    return model, applies, np.zeros_like(is_named)


def _compute_predictability(scores: Floats, labels: Floats, parts: Ints) -> Floats:
    """Return, for each class, 0 to 1 as the z-score of its label-score covariance goes 1 to 2."""
    sums = sum_by_part((labels - labels.mean(0)) * (scores - scores.mean(0)), parts)
    z_scores: Floats = sums.sum(0) / (sums.std(0) * np.sqrt(len(sums)) + 1e-12)
    return np.clip(z_scores - 1, 0, 1)


def _restore_kept_labels(posteriors: Floats, given: Ints, trusted: Flags | None) -> Flags:
    """Set trusted and best supported labels to probability 1, in place, and return their mask."""
    is_kept = np.zeros(len(given), bool) if trusted is None else trusted.copy()
    for label in range(posteriors.shape[1]):
        rows = np.flatnonzero(given == label)
        count = max(MIN_KEPT_COUNT, int(KEPT_FRACTION * posteriors[rows, label].sum()))
        is_kept[rows[np.argsort(-posteriors[rows, label], kind="stable")[:count]]] = True
    posteriors[is_kept] = np.eye(posteriors.shape[1])[given[is_kept]]
    return is_kept


def _withhold_good(probabilities: Floats, given: Ints, good: int | None) -> Floats:
    """Remove uncertain `good` mass from images that are labelled as defects: they lose weight."""
    result = probabilities.copy()
    if good is not None:
        is_uncertain = probabilities[:, good] < MIN_GOOD_PROBABILITY
        result[(given >= 0) & (given != good) & is_uncertain, good] = 0
    return result


def _build_audit(
    label_counts: Floats,
    given: Ints,
    posteriors: Floats,
    predicted: Ints,
    targets: Floats,
    separate: Flags,
    density: Floats,
    ease: Floats,
) -> Audit:
    return Audit(
        posteriors=posteriors,
        targets=targets * (given >= 0)[:, None],
        predicted_labels=predicted,
        transition=estimate_transition(posteriors.T @ label_counts),
        separate=separate,
        density=density,
        ease=ease - ((given >= 0) & (predicted != given)),
    )


def _rank_in_class(values: Floats, classes: Ints) -> Floats:
    """Return each value's quantile within its class, in [0, 1)."""
    ranks = np.empty(len(values))
    for label in np.unique(classes):
        mask = classes == label
        ranks[mask] = (rankdata(values[mask], "ordinal") - 1) / mask.sum()
    return ranks
