"""Predictors of each image's class that use no label from the image's own part."""

import numpy as np
import scipy.sparse

from calibration.stats.arrays import Floats, Ints, assign_folds, l2_normalize_rows, normalize_rows
from trainer.labels.neighbours import find_nearest

FOLD_COUNT = 10
NEIGHBOUR_COUNT = 10


class OutOfFoldPredictors:
    """Label diffusion on a neighbour graph, and ridge regression, over one embedding.

    Both take `targets` (N, K), in which a row of zeros is an unlabelled image.
    """

    def __init__(self, embeddings: Floats, labels: Ints, parts: Ints, seed: int) -> None:
        self._folds = assign_folds(parts, labels, FOLD_COUNT, seed)
        self._fold_rows = [np.flatnonzero(self._folds == fold) for fold in range(FOLD_COUNT)]
        # Half whitening keeps brightness and contrast from dominating the distances.
        directions = l2_normalize_rows(embeddings / np.sqrt(embeddings.std(0) + 1e-12))
        # The large constant is an intercept that the ridge penalty hardly affects.
        design = np.c_[directions, np.full(len(directions), 10)].astype(np.float32)
        self._fold_designs = [design[rows] for rows in self._fold_rows]

        self._neighbours, similarity = find_nearest(directions, parts, NEIGHBOUR_COUNT)
        self.edge_weights: Floats = np.where(np.isinf(similarity), 0, similarity.clip(0.01) ** 3)
        size, count = self._neighbours.shape
        edges = self.edge_weights.ravel(), self._neighbours.ravel(), np.arange(size + 1) * count
        graph = scipy.sparse.csr_array(edges, shape=(size, size))
        graph = graph + graph.T
        self._random_walk = scipy.sparse.diags_array(1 / (graph.sum(1) + 1e-12)) @ graph

    def diffuse_labels(self, targets: Floats, alpha: float) -> Floats:
        """Return the mean target along a random walk that continues with probability `alpha`."""
        scores = np.empty(targets.shape)
        for fold, rows in enumerate(self._fold_rows):
            state = seeds = (targets * (self._folds != fold)[:, None]).astype(np.float32)
            for _ in range(round(2 / (1 - alpha))):
                state = alpha * (self._random_walk @ state) + (1 - alpha) * seeds
            scores[rows] = state[rows]
        return normalize_rows(scores + 1e-9 * targets.mean(0))

    def regress_labels(self, targets: Floats, penalty: float) -> Floats:
        """Return ridge predictions of the normalized `targets`, weighting each row by its sum."""
        mass = (targets / targets.sum()).astype(np.float32)
        folds = list(zip(self._fold_designs, self._fold_rows, strict=True))
        grams = np.stack([(x * mass[rows].sum(1, keepdims=True)).T @ x for x, rows in folds])
        moments = np.stack([x.T @ mass[rows] for x, rows in folds])
        regularized = grams.sum(0) - grams + penalty * np.eye(grams.shape[1])
        solutions = np.linalg.solve(regularized, moments.sum(0) - moments)
        scores = np.empty(targets.shape)
        for (design, rows), solution in zip(folds, solutions, strict=True):
            scores[rows] = design @ solution
        return scores

    def compute_agreement(self, posteriors: Floats, classes: Ints) -> Floats:
        """Return the weighted fraction of each image's neighbours that are in its class."""
        in_class = posteriors[self._neighbours, classes[:, None]]
        agreement: Floats = (normalize_rows(self.edge_weights) * in_class).sum(1)
        return agreement
