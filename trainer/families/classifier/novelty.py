"""How unlike the training images an image is, computed inside the exported graph."""

import numpy as np
import scipy.linalg
import torch
from torch import Tensor, nn

from calibration.stats.arrays import Floats, Ints, l2_normalize_rows, normalize_rows

MEMORY_SIZE = 1024
"""The number of training embeddings that the graph holds."""
MAX_DIMENSIONS = 1100
VARIANCE_FLOOR = 10.0
"""As a multiple of the mean variance: only the strongest directions are whitened."""
KERNEL_SCALE, RIDGE_PENALTY = 2.0, 0.1


class Novelty(nn.Module):
    """The cosine distance to the nearest training image, plus one minus the top class score.

    The distance detects images far from all classes. The scores, from kernel ridge regression,
    detect images between classes. Features are first whitened by their within-class covariance,
    which discounts the directions in which images of one class vary.
    """

    mean: Tensor
    whitening: Tensor
    memory: Tensor
    coefficients: Tensor

    def __init__(self, features: Floats, labels: Ints) -> None:
        super().__init__()
        features = _compress(torch.from_numpy(features)).numpy()
        mean, axes = features.mean(0), np.eye(features.shape[1])
        if len(axes) > MAX_DIMENSIONS:  # Unlike PCA, a random projection keeps unseen directions.
            axes = np.random.default_rng(0).normal(size=(len(axes), MAX_DIMENSIONS))
        embeddings, membership = (features - mean) @ axes, np.eye(labels.max() + 1)[labels]
        residuals = embeddings - (normalize_rows(membership.T) @ embeddings)[labels]
        variances, directions = np.linalg.eigh(residuals.T @ residuals / len(residuals))
        whitening = directions / np.sqrt(variances + VARIANCE_FLOOR * variances.mean() + 1e-9)
        memory = l2_normalize_rows(embeddings @ whitening)
        kernel = np.exp(KERNEL_SCALE * (memory @ memory.T - 1))
        kernel += RIDGE_PENALTY * np.eye(len(memory))
        buffers = {"mean": mean, "whitening": axes @ whitening, "memory": memory.T}
        buffers["coefficients"] = scipy.linalg.solve(kernel, membership, assume_a="pos")
        for name, values in buffers.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32))

    def forward(self, features: Tensor) -> Tensor:
        embeddings = (_compress(features) - self.mean) @ self.whitening
        norms = ((embeddings * embeddings).sum(1, keepdim=True) + 1e-12).sqrt()
        distances = 1 - (embeddings / norms) @ self.memory
        scores = (-KERNEL_SCALE * distances).exp() @ self.coefficients
        return distances.amin(1) + (1 - scores.amax(1)).relu()


def _compress(features: Tensor) -> Tensor:
    """A signed square root, which keeps a few strong channels from dominating distances."""
    return features / (features.abs() + 1e-4).sqrt()
