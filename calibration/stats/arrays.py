"""Array types and the few operations that the algorithms have in common.

Shapes are written with N images, K classes and D features.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Flags = NDArray[np.bool_]


def normalize_rows(counts: NDArray[Any]) -> Floats:
    """Scale each row to a sum of one. A row of zeros is unchanged."""
    scaled: Floats = counts / np.maximum(counts.sum(-1, keepdims=True), 1e-300, dtype=float)
    return scaled


def l2_normalize_rows(vectors: Floats) -> Floats:
    scaled: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return scaled


def balance_classes(targets: Floats) -> Floats:
    """Reweight targets (N, K) so that every class has the same mass, and all sum to one."""
    balanced = normalize_rows(targets.T).T
    total: float = balanced.sum()
    return balanced / total


def assign_folds(parts: Ints, labels: Ints, fold_count: int, seed: int) -> Ints:
    """Return fold indices (N,), stratified by `labels` and grouped by `parts`.

    Unlike scikit-learn's splitters, this accepts classes with fewer parts than folds.
    """
    _, first_rows, inverse = np.unique(parts, return_index=True, return_inverse=True)
    order = np.lexsort((np.random.default_rng(seed).random(len(first_rows)), labels[first_rows]))
    folds = np.empty(len(first_rows), int)
    folds[order] = np.arange(len(first_rows)) % fold_count
    return folds[inverse]


def sum_by_part(values: Floats, parts: Ints) -> Floats:
    """Sum rows of `values` over the images of each part, which are not independent evidence."""
    part_ids, inverse = np.unique(parts, return_inverse=True)
    sums = np.zeros((len(part_ids), *values.shape[1:]))
    np.add.at(sums, inverse, values)
    return sums


def compute_paired_gain(differences: Floats, weights: Floats, parts: Ints) -> tuple[float, float]:
    """Return the weighted mean of per-image differences and its standard error over parts."""
    weights = weights / weights.sum()
    mean = float(weights @ differences)
    return mean, float(np.linalg.norm(sum_by_part(weights * (differences - mean), parts)))
