"""A class-balanced linear classifier on frozen features, regularised by cross-validation."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from calibration.stats.arrays import Floats, Ints, assign_folds, balance_classes
from trainer.labels.blas import limit_blas_threads
from trainer.labels.pca import fit_projection

PENALTIES = (3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
FOLD_COUNT = 5


@dataclass(frozen=True)
class Probe:
    """Its logits are `(features - mean) / std @ weights + bias`."""

    mean: Floats
    std: Floats
    weights: Floats
    bias: Floats
    penalty: float
    out_of_fold: Floats
    """(N, K) log probabilities of the training images, out of fold."""


@limit_blas_threads
def fit_probe(features: Floats, targets: Floats, parts: Ints, seed: int) -> Probe:
    """Fit soft `targets` (N, K) at the penalty with the lowest out-of-fold log loss."""
    projection = fit_projection(features)
    design = np.c_[projection(features), np.ones(len(features))].astype(np.float32)
    weights = balance_classes(targets)
    folds = assign_folds(parts, targets.argmax(1), FOLD_COUNT, seed)
    solutions: list[Floats] = [np.zeros((design.shape[1], targets.shape[1]))] * FOLD_COUNT
    trials: list[tuple[float, float, Floats]] = []
    for penalty in PENALTIES:
        out_of_fold: Floats = np.empty(targets.shape)
        for fold in range(FOLD_COUNT):
            is_held_out = folds == fold
            solutions[fold] = _solve_regression(
                design[~is_held_out], targets[~is_held_out], penalty, solutions[fold]
            )
            out_of_fold[is_held_out] = log_softmax(design[is_held_out] @ solutions[fold], axis=1)
        trials.append((-float((weights * out_of_fold).sum()), penalty, out_of_fold))
        if len(trials) > 1 and trials[-1][0] > trials[-2][0]:
            break
    _, penalty, out_of_fold = min(trials, key=lambda trial: trial[0])
    solution = _solve_regression(design, targets, penalty, np.mean(solutions, axis=0))
    coefficients = projection.axes @ solution[:-1]
    return Probe(projection.mean, projection.std, coefficients, solution[-1], penalty, out_of_fold)


def _solve_regression(design: Floats, targets: Floats, penalty: float, start: Floats) -> Floats:
    if not targets.any():
        return start
    mass = balance_classes(targets).astype(np.float32)
    row_mass = mass.sum(1, keepdims=True)
    penalties = np.r_[np.full(design.shape[1] - 1, penalty), 1e-3][:, None]
    # Principal components are uncorrelated, so scaling each by its curvature speeds L-BFGS up.
    scale = (0.1 * (design**2).mean(0)[:, None] + penalties) ** -0.5

    def compute_loss(values: Floats) -> tuple[float, Floats]:
        solution = values.reshape(start.shape) * scale
        log_probabilities = log_softmax(design @ solution.astype(np.float32), axis=1)
        gradient = design.T @ (np.exp(log_probabilities) * row_mass - mass) + penalties * solution
        loss = (penalties * solution**2).sum() / 2 - (mass * log_probabilities).sum()
        return float(loss), (gradient * scale).ravel()

    options = {"maxiter": 50, "ftol": 1e-5}
    result = minimize(
        compute_loss, (start / scale).ravel(), jac=True, method="L-BFGS-B", options=options
    )
    solution: Floats = result.x.reshape(start.shape) * scale
    return solution
