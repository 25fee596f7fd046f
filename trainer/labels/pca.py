"""Standardizing features and reducing them by PCA."""

from dataclasses import dataclass

import numpy as np
from sklearn.decomposition import PCA

from calibration.stats.arrays import Floats

MAX_SAMPLE_SIZE = 10_000
CHUNK_SIZE = 4096


@dataclass(frozen=True)
class Projection:
    mean: Floats
    std: Floats
    axes: Floats
    """(D, components), the axis of greatest variance first."""

    def __call__(self, features: Floats) -> Floats:
        chunks = np.array_split(features, len(features) // CHUNK_SIZE + 1)
        return np.concatenate([(chunk - self.mean) / self.std @ self.axes for chunk in chunks])


def fit_projection(features: Floats, components: int = 256, standardize: bool = True) -> Projection:
    """Keep at most `components` axes, and none without variance."""
    rows = np.random.default_rng(0).permutation(len(features))[:MAX_SAMPLE_SIZE]
    sample = features[np.sort(rows)].astype(np.float32)
    mean, std = sample.mean(0), sample.std(0)
    # The floor keeps a rarely active channel from being amplified into noise.
    std = std + 0.1 * std.mean() + 1e-12 if standardize else np.ones_like(std)
    pca = PCA(min(components, *sample.shape), iterated_power=2, random_state=0)
    with np.errstate(invalid="ignore", divide="ignore"):  # Constant features have no variance.
        pca.fit((sample - mean) / std)
    rank = max(1, int((pca.singular_values_ > 1e-3 * pca.singular_values_[0]).sum()))
    return Projection(mean, std, np.ascontiguousarray(pca.components_[:rank].T))
