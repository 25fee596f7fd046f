"""Nearest neighbours, without an N×N matrix."""

import numpy as np

from calibration.stats.arrays import Floats, Ints

MAX_CANDIDATES = 12_000
"""Up to this many vectors the search is exact; beyond, each is compared with about this many."""
CELL_SIZE = 500


def find_nearest(vectors: Floats, parts: Ints, count: int) -> tuple[Ints, Floats]:
    """Return indices and similarities (N, count) of the nearest unit vectors of other parts.

    Where there are too few such vectors, the similarity is -inf.
    """
    count = min(count, len(vectors))
    indices = np.empty((len(vectors), count), int)
    similarities = np.empty((len(vectors), count), np.float32)
    for queries, candidates in _partition_vectors(vectors):
        pool = vectors[candidates].T
        for rows in np.array_split(queries, len(queries) // CELL_SIZE + 1):
            similarity = vectors[rows] @ pool
            similarity[parts[rows, None] == parts[candidates]] = -np.inf
            best = np.argpartition(similarity, -count, axis=1)[:, -count:]
            indices[rows] = candidates[best]
            similarities[rows] = np.take_along_axis(similarity, best, 1)
    return indices, similarities


def _partition_vectors(vectors: Floats) -> list[tuple[Ints, Ints]]:
    """Pair groups of close vectors with the candidates for their neighbours."""
    if len(vectors) <= MAX_CANDIDATES:
        return [(np.arange(len(vectors)), np.arange(len(vectors)))]
    from sklearn.cluster import MiniBatchKMeans  # Slow to import, and seldom needed.

    means = MiniBatchKMeans(len(vectors) // CELL_SIZE, random_state=0).fit(vectors)
    members = [np.flatnonzero(means.labels_ == cell) for cell in range(means.n_clusters)]
    sizes = np.array([len(cell) for cell in members])
    cells: list[tuple[Ints, Ints]] = []
    for cell, order in enumerate(means.transform(means.cluster_centers_).argsort(1)):
        nearby = order[: np.searchsorted(sizes[order].cumsum(), MAX_CANDIDATES) + 1]
        cells.append((members[cell], np.concatenate([members[other] for other in nearby])))
    return cells
