"""Expectation-maximization of clean classes, for data whose classes form clusters."""

import numpy as np
from scipy.special import softmax

from calibration.stats.arrays import Flags, Floats, balance_classes, normalize_rows
from trainer.labels.noise_model import (
    NoiseModel,
    calibrate_scores,
    compute_information,
    compute_posteriors,
    estimate_transition,
)
from trainer.labels.out_of_fold import OutOfFoldPredictors

RIDGE_PENALTY = 0.01
DIFFUSION_WEIGHT = 0.3
INVERSE_TEMPERATURES = np.geomspace(6, 20, 12)
"""One for each round. A fitted temperature would let classes blur into the transition matrix."""
MIN_EVIDENCE = 1e-4
"""A floor on class probabilities, so that several equal labels can outweigh the features."""
EARLY_ROUNDS, RELAXATION_ROUNDS = 8, 4
INFORMATION_TOLERANCE = 10.0
"""In nats. Runs whose log likelihoods differ by less than this get similar weights."""


def fit_clustered_model(predictors: OutOfFoldPredictors, label_counts: Floats) -> NoiseModel:
    """Average several EM runs by likelihood, since a run can misassign a whole subcluster."""
    labels = normalize_rows(label_counts)
    linear = predictors.regress_labels(labels, RIDGE_PENALTY)
    local = predictors.diffuse_labels(labels, 0.9)
    runs = [  # Initial scores, class-balancing exponent, weighted labels of the neighbourhood.
        (linear, 1.0, 0 * local),
        (linear, 0.6, 0 * local),
        (linear, 1.0, 8 * local),
        (local, 0.6, 3 * local),
    ]
    models = [_run_annealed_em(predictors, label_counts, *run) for run in runs]
    information = np.array([compute_information(model, label_counts) for model in models])
    weights = softmax(information / INFORMATION_TOLERANCE)
    evidence = np.tensordot(weights, [model.evidence for model in models], 1)
    return _fit_transition(normalize_rows(evidence + MIN_EVIDENCE), label_counts)


def relax_model(
    model: NoiseModel, predictors: OutOfFoldPredictors, label_counts: Floats
) -> NoiseModel:
    """Continue EM with calibrated probabilities, so that classes may overlap."""
    for _ in range(RELAXATION_ROUNDS):
        posteriors = compute_posteriors(model, label_counts)
        balanced = balance_classes(posteriors)
        scores = [predictors.regress_labels(balanced, f * RIDGE_PENALTY) for f in (0.2, 2)]
        stacked = np.stack([*scores, predictors.diffuse_labels(posteriors, 0.7)], axis=2)
        for _ in range(2):
            model = calibrate_scores(stacked, label_counts, model.transition)[1]
            model = _fit_transition(model.evidence, label_counts)
    return model


def merge_unnamed_clusters(model: NoiseModel, label_counts: Floats) -> tuple[NoiseModel, Flags]:
    """Return the merged model, and the classes (K,) that kept a cluster.

    EM finds a cluster for every class, even for one that the features do not separate. A cluster
    in which another label is significantly more frequent is merged into that label's class.
    """
    identity = np.eye(label_counts.shape[1])
    counts = identity[model.evidence.argmax(1)].T @ label_counts
    own, top = counts.diagonal(), counts.max(1)
    is_named = (own > 0) & (top - own <= 2 * np.sqrt(top + own))
    if is_named.all():
        return model, is_named
    destinations = np.where(is_named, np.arange(len(own)), counts.argmax(1))
    return _fit_transition(model.evidence @ identity[destinations], label_counts), is_named


def compute_cohesion(model: NoiseModel, predictors: OutOfFoldPredictors) -> float:
    """Return the mean, over clusters, of neighbour agreement: 0 at chance level, 1 if isolated."""
    clusters = model.evidence.argmax(1)
    membership = np.eye(model.evidence.shape[1])[clusters]
    agreement = normalize_rows(membership.T) @ predictors.compute_agreement(membership, clusters)
    baseline = membership.mean(0)
    return float(((agreement - baseline) / (1 - baseline + 1e-9))[baseline > 0].mean())


def _run_annealed_em(
    predictors: OutOfFoldPredictors,
    label_counts: Floats,
    scores: Floats,
    balancing_exponent: float,
    neighbour_counts: Floats,
) -> NoiseModel:
    """`neighbour_counts` (N, K) act as further labels of each image in the early rounds."""
    centred, baseline = scores - scores.mean(0), 1 / scores.shape[1]
    evidence = softmax(2 * centred / (centred.std() + 1e-12), axis=1)
    model = _fit_transition(evidence, label_counts, rounds=0)
    for index, inverse_temperature in enumerate(INVERSE_TEMPERATURES):
        posteriors = compute_posteriors(model, label_counts)
        # Without class balancing, a frequent class absorbs its rare neighbour.
        weighted = posteriors / (posteriors.sum(0) + 1e-9) ** balancing_exponent
        linear = predictors.regress_labels(weighted, RIDGE_PENALTY)
        # Undoing the ridge shrinkage gives the temperature the same meaning on any data.
        own_score = (balance_classes(posteriors) * linear).sum()
        linear /= max((own_score - baseline) / (1 - baseline), 0.3)
        local = predictors.diffuse_labels(posteriors, 0.5)
        logits = inverse_temperature * (DIFFUSION_WEIGHT * local + (1 - DIFFUSION_WEIGHT) * linear)
        if index < EARLY_ROUNDS:
            logits += neighbour_counts @ np.log(model.transition).T
        model = _fit_transition(softmax(logits, axis=1), label_counts)
    return model


def _fit_transition(evidence: Floats, label_counts: Floats, rounds: int = 3) -> NoiseModel:
    model = NoiseModel(evidence, estimate_transition(evidence.T @ label_counts))
    for _ in range(rounds):
        counts = compute_posteriors(model, label_counts).T @ label_counts
        model = NoiseModel(evidence, estimate_transition(counts))
    return model
