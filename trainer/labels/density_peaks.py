"""The tiers of "A Progressive Deep Neural Network Training Method for Image Classification with
Noisy Labels", section 3.4. Equation numbers are the paper's.

The distance matrix of equation 1 is made a block of rows at a time, and never held whole.
"""

from collections.abc import Iterator

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans

from calibration.stats.arrays import Floats, Ints

BLOCK_SIZE = 4_000_000
"""Distances held at one time."""
BIN_COUNT = 2**16


def iterate_distance_rows(embeddings: Floats) -> Iterator[tuple[slice, Floats]]:
    """Equation 1, as blocks of rows."""
    step = max(1, BLOCK_SIZE // len(embeddings))
    for start in range(0, len(embeddings), step):
        rows = slice(start, start + step)
        yield rows, cdist(embeddings[rows], embeddings)


def compute_cutoff(embeddings: Floats) -> float:
    """The exact median of the distance matrix: find its histogram bin, then sort only that."""
    max_distance = 2 * float(cdist(embeddings[:1], embeddings).max()) + 1e-12

    def iterate_bins() -> Iterator[tuple[Floats, Ints]]:
        for _, block in iterate_distance_rows(embeddings):
            yield block.ravel(), (block.ravel() * (BIN_COUNT / max_distance)).astype(int)

    cumulative_counts = np.cumsum(
        sum(np.bincount(bins, minlength=BIN_COUNT + 1) for _, bins in iterate_bins())
    )
    middle = np.array([(len(embeddings) ** 2 - 1) // 2, len(embeddings) ** 2 // 2])
    first, last = np.searchsorted(cumulative_counts, middle, side="right")
    candidates = np.concatenate(
        [values[(bins >= first) & (bins <= last)] for values, bins in iterate_bins()]
    )
    return float(
        np.sort(candidates)[middle - (cumulative_counts[first - 1] if first else 0)].mean()
    )


def compute_density(embeddings: Floats) -> Ints:
    """Equation 2: the number of embeddings, itself included, within the cutoff."""
    cutoff = compute_cutoff(embeddings)
    return np.concatenate(
        [(block < cutoff).sum(1) for _, block in iterate_distance_rows(embeddings)]
    )


def compute_distance_to_denser(embeddings: Floats, density: Ints) -> Floats:
    """Equation 3: the distance to the nearest denser point; for the densest, to the farthest."""
    distance = np.empty(len(embeddings))
    for rows, block in iterate_distance_rows(embeddings):
        denser = density > density[rows, None]
        closest = np.where(denser, block, np.inf).min(1)
        distance[rows] = np.where(denser.any(1), closest, block.max(1))
    return distance


def assign_class_tiers(embeddings: Floats, tier_count: int) -> Ints:
    """Steps 4 and 5 for one class: the tier of each point, 0 the easiest."""
    density = compute_density(embeddings)
    product = density * compute_distance_to_denser(embeddings, density)  # Equation 4.
    tier_count = min(tier_count, len(np.unique(embeddings, axis=0)))
    centres = embeddings[np.argsort(-product, kind="stable")[:tier_count]]
    clusters = KMeans(tier_count, init=centres, n_init=1).fit_predict(embeddings)
    min_densities = np.array(
        [density[clusters == cluster].min() for cluster in np.unique(clusters)]
    )
    tiers: Ints = (density[:, None] < min_densities).sum(1)
    return tiers


def assign_density_tiers(embeddings: Floats, labels: Ints, tier_count: int = 3) -> Ints:
    """Equation 5: tier t of the data set is the union of every class's tier t."""
    tiers = np.empty(len(embeddings), int)
    for label in np.unique(labels):
        tiers[labels == label] = assign_class_tiers(embeddings[labels == label], tier_count)
    return tiers
