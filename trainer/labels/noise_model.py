"""A model of label noise: an image of class y is labelled g with probability transition[y, g].

`label_counts` (N, K) holds how often each image was given each label. `scores` (N, K, S) are the
out-of-fold class scores of S predictors.
"""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import gammaln, logsumexp, softmax

from calibration.stats.arrays import Floats, normalize_rows

MIN_FLIP_RATE = 1e-3
MIN_FLIP_EVIDENCE = 2.0
"""The gain in log likelihood that is required before any label flips are assumed."""


@dataclass(frozen=True)
class NoiseModel:
    evidence: Floats
    """(N, K) class probabilities from the image alone, out of fold."""
    transition: Floats


def compute_posteriors(model: NoiseModel, label_counts: Floats) -> Floats:
    likelihoods = softmax(label_counts @ np.log(model.transition).T, axis=1)
    return normalize_rows(model.evidence * likelihoods)


def compute_information(model: NoiseModel, label_counts: Floats) -> float:
    """Return the log likelihood of the labels, less that under the label frequencies alone."""
    log_joint = np.log(model.evidence + 1e-12) + label_counts @ np.log(model.transition).T
    totals = label_counts.sum(0)
    return float(
        logsumexp(log_joint, axis=1).sum() - totals @ np.log(normalize_rows(totals + 1e-9))
    )


def fit_overlapping_model(scores: Floats, label_counts: Floats) -> NoiseModel:
    """Calibrate `scores` under a uniform flip rate, which is zero unless the labels show one.

    Class overlap also puts labels on unlikely images. Flips differ in that their rate does not
    fall as the image becomes less likely.
    """
    rates = np.linspace(0, _estimate_max_flip_rate(scores, label_counts), 5)
    fits = [_calibrate_at_rate(scores, label_counts, rate) for rate in rates]
    loss, best = min(fits, key=lambda fit: fit[0])
    return best if loss < fits[0][0] - MIN_FLIP_EVIDENCE else fits[0][1]


def fit_noisiest_model(scores: Floats, label_counts: Floats) -> NoiseModel:
    """Calibrate `scores` under the highest uniform flip rate that the labels allow."""
    return _calibrate_at_rate(scores, label_counts, _estimate_max_flip_rate(scores, label_counts))[
        1
    ]


def calibrate_scores(
    scores: Floats, label_counts: Floats, transition: Floats
) -> tuple[float, NoiseModel]:
    """Fit predictor weights and class biases under `transition`. Return the loss and the model."""
    labelled, (_, class_count, predictor_count) = label_counts.any(1), scores.shape
    inputs, log_likelihoods = scores[labelled], label_counts[labelled] @ np.log(transition).T
    likelihoods = softmax(log_likelihoods, axis=1)
    penalties = np.r_[np.full(predictor_count, 0.01), np.full(class_count, 0.3)]

    def predict_classes(inputs: Floats, parameters: Floats) -> Floats:
        weights, biases = np.split(parameters, [predictor_count])
        probabilities: Floats = softmax(inputs @ weights + biases, axis=1)
        return probabilities

    def compute_loss(parameters: Floats) -> tuple[float, Floats]:
        evidence = predict_classes(inputs, parameters)
        joint = evidence * likelihoods
        residuals = evidence - normalize_rows(joint)
        gradient = np.r_[np.einsum("nk,nks->s", residuals, inputs), residuals.sum(0)]
        loss = penalties @ parameters**2 / 2 - np.log(joint.sum(1) + 1e-300).sum()
        return loss, penalties * parameters + gradient

    start = np.r_[np.ones(predictor_count), np.zeros(class_count)]
    bounds = [(0, None)] * predictor_count + [(None, None)] * class_count
    result = minimize(compute_loss, start, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-6)
    model = NoiseModel(predict_classes(scores, result.x), transition)
    return result.fun - logsumexp(log_likelihoods, axis=1).sum(), model


def estimate_transition(counts: Floats) -> Floats:
    """Estimate the matrix from `counts` (K, K), shrunk towards uniform flips.

    The Dirichlet prior's concentration maximizes the marginal likelihood of `counts`, so that
    sampling noise is not reported as a systematic confusion.
    """
    accuracy, identity = (counts.trace() + 0.1) / (counts.sum() + 0.101), np.eye(len(counts))
    uniform = accuracy * identity + (1 - accuracy) * (1 - identity) / max(len(counts) - 1, 1)
    concentrations = np.geomspace(0.1, 3000, 28)[:, None]
    priors = concentrations[..., None] * uniform
    cell_terms = (gammaln(counts + priors) - gammaln(priors)).sum((1, 2))
    row_terms = (gammaln(counts.sum(1) + concentrations) - gammaln(concentrations)).sum(1)
    return normalize_rows(counts + priors[np.argmax(cell_terms - row_terms)])


def _calibrate_at_rate(
    scores: Floats, label_counts: Floats, rate: float
) -> tuple[float, NoiseModel]:
    class_count = label_counts.shape[1]
    rate = max(rate, MIN_FLIP_RATE / class_count)
    transition = rate + (1 - class_count * rate) * np.eye(class_count)
    return calibrate_scores(scores, label_counts, transition)


def _estimate_max_flip_rate(scores: Floats, label_counts: Floats) -> float:
    """Return the minimum, over classes, of a label's rate among the images least like its class."""
    labelled = label_counts.any(1)
    means, label_counts = scores[labelled].mean(2), label_counts[labelled]
    is_dissimilar = means <= np.quantile(means, 0.4, axis=0)
    rates = (label_counts * is_dissimilar).sum(0) / (label_counts.sum(1) @ is_dissimilar)
    return float(min(rates.min(), 0.9 / len(rates)))
