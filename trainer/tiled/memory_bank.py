"""A memory bank of good patches, and the distance of a patch from it.

As in PatchCore (Roth et al., 2022), the bank is a greedy coreset of patch descriptors. Here the
descriptors are whitened, and the distance of x is |x| (1 - cos a), with a the angle to the nearest
entry. That ignores contrast along a known direction, so a strong but familiar patch stays close.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from calibration.stats.arrays import Floats, Ints
from trainer.output.progress import track_progress
from trainer.tiled.feature_store import FeatureStore
from trainer.tiled.geometry import CELL, MARGIN, PATCH, TOP_CELL_COUNT, upsample
from trainer.tiled.trunk import FeatureMaps

MAX_IMAGE_COUNT = 800
SAMPLE_COUNT = 100_000
"""Descriptors from which the whitening is estimated, and from which the coreset is drawn."""
ENTRY_COUNT, PILOT_ENTRY_COUNT = 4096, 2048
MAX_DIMENSION_COUNT, CORESET_DIMENSION_COUNT = 256, 48
SHRINKAGE = 0.01
OUTLIER_DEVIATIONS = 4.0
MAX_OUTLIER_FRACTION = 0.1


def compute_descriptors(features: FeatureMaps) -> Tensor:
    """Return (N, D, h, w) for the patches of the core: both depths, each of unit length."""
    pooled = [
        functional.avg_pool2d(features.middle, 3, 2, 1),
        functional.avg_pool2d(features.coarse, 3, 1, 1),
    ]
    core = slice((MARGIN + PATCH // 2) // PATCH, -(MARGIN + PATCH // 2) // PATCH)
    return torch.cat([maps / _compute_norms(maps) for maps in pooled], 1)[:, :, core, core]


def _compute_norms(maps: Tensor) -> Tensor:
    return ((maps * maps).sum(1, keepdim=True) + 1e-12).sqrt()


def create_convolution(weights: Tensor, bias: Tensor | None = None) -> nn.Conv2d:
    """Return the frozen 1×1 convolution with `weights` (outputs, inputs)."""
    layer = nn.Conv2d(weights.shape[1], weights.shape[0], 1, bias=bias is not None)
    layer.weight = nn.Parameter(weights[:, :, None, None].contiguous(), requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def _apply_convolution(layer: nn.Conv2d, points: Tensor) -> Tensor:
    return functional.linear(points, layer.weight.flatten(1), layer.bias)


class MemoryBank(nn.Module):
    def __init__(self, whitening: nn.Conv2d, entries: Tensor) -> None:
        """`entries` (M, D) are descriptors of good patches."""
        super().__init__()
        self.whitening = whitening
        whitened = _apply_convolution(whitening, entries)
        self.entries = create_convolution(functional.normalize(whitened, dim=1))

    def forward(self, features: FeatureMaps, extent: Tensor) -> Tensor:
        """Return the distance (N, 1, h, w) of each patch of the core; zero for padding."""
        whitened = self.whitening(compute_descriptors(features))
        distances = _compute_norms(whitened) - self.entries(whitened).amax(1, keepdim=True)
        masked: Tensor = distances * extent
        return masked


@dataclass(frozen=True)
class FittedBank:
    bank: MemoryBank
    distance_maps: dict[int, Floats]
    """(1, h, w) at stride PATCH for each scored row, from the entries of the other folds."""
    outlier_limit: float
    """A good image with a pooled distance above this looks defective, and has no entries."""


def pool_distances(distance_map: Floats) -> float:
    """Return an image's distance, pooled as the station pools evidence."""
    cells = upsample(torch.from_numpy(distance_map)[None], PATCH // CELL).flatten()
    return float(cells.topk(TOP_CELL_COUNT).values.mean())


def compute_outlier_limit(values: Floats) -> float:
    """Return the value whose logarithm is OUTLIER_DEVIATIONS above the median's.

    The deviation comes from the upper quartile, which 10% of contamination hardly moves.
    """
    logarithms = np.log(values.clip(1e-3))
    median, quartile, cap = np.quantile(logarithms, [0.5, 0.75, 1 - MAX_OUTLIER_FRACTION])
    deviation = max((quartile - median) / 0.6745, 0.05)
    return float(np.exp(max(median + OUTLIER_DEVIATIONS * deviation, cap)))


def fit_whitening(descriptors: Tensor) -> nn.Conv2d:
    """Return the PCA whitening of `descriptors` (P, D), shrunk towards the mean variance."""
    mean = descriptors.mean(0)
    variances, axes = torch.linalg.eigh(torch.cov(descriptors.T.double()))
    scales = (variances.clamp(min=0) + SHRINKAGE * variances.mean() + 1e-8).rsqrt()
    weights = (axes * scales).T[-MAX_DIMENSION_COUNT:].float()
    return create_convolution(weights, -weights @ mean)


def select_coreset(points: Tensor, count: int, generator: torch.Generator) -> Ints:
    """Return the indices of up to `count` of `points` (P, D), by farthest-point sampling."""
    projection = torch.randn(points.shape[1], CORESET_DIMENSION_COUNT, generator=generator)
    # At the root of their length, the few long descriptors do not take all the entries.
    projected = (points / points.norm(dim=1, keepdim=True).sqrt()) @ projection.to(points.device)
    squares = projected.square().sum(1)
    distances = torch.full_like(squares, torch.inf)
    indices = [0]
    for _ in range(min(count, len(points)) - 1):
        last = indices[-1]
        current = torch.addmv(squares + squares[last], projected, projected[last], alpha=-2)
        indices.append(int(torch.minimum(distances, current, out=distances).argmax()))
    return np.array(indices)


@torch.no_grad()
def fit_memory_bank(
    store: FeatureStore, good_rows: Ints, scored_rows: Ints, folds: Ints, seed: int
) -> FittedBank:
    """Fit a bank to `good_rows`, and score `scored_rows`, which include them, out of fold.

    `folds` is indexed by row, and is -1 for a row that is in no fold. A defective image among
    `good_rows` would hide its own kind of defect, and a coreset prefers exactly such patches. So a
    pilot bank of random patches, which rarely holds one, screens the images first.
    """
    generator = torch.Generator().manual_seed(seed)
    rows = np.random.default_rng(seed).permutation(good_rows)[:MAX_IMAGE_COUNT]
    per_image = -(-SAMPLE_COUNT // len(rows))

    def draw_sample(descriptors: Tensor, count: int) -> Tensor:
        return descriptors[torch.randperm(len(descriptors), generator=generator)[:count]]

    progress = track_progress(rows.tolist(), "Extracting patch features", len(rows))
    samples = [draw_sample(_read_descriptors(store, row), per_image) for row in progress]
    sample, sample_rows = _concatenate(samples, rows)
    whiten = partial(_apply_convolution, fit_whitening(sample))

    pilot_count = -(-PILOT_ENTRY_COUNT // len(rows))
    pilot, pilot_rows = _concatenate([own[:pilot_count] for own in samples], rows)
    pilot = functional.normalize(whiten(pilot), dim=1)
    candidates, statistics = [], []
    for row, own in zip(rows.tolist(), samples, strict=True):
        points = whiten(descriptors := _read_descriptors(store, row))
        norms, others = points.norm(dim=1), pilot[folds[pilot_rows] != folds[row]]
        distances = norms - torch.cat([(batch @ others.T).amax(1) for batch in points.split(4096)])
        farthest = distances.topk(min(len(points), per_image // 2 + 1)).indices
        candidates.append(torch.cat([descriptors[farthest], own[: per_image // 2]]))
        statistics.append([float(distances.max()), float(norms.mean())])
    is_screened = np.any([v > compute_outlier_limit(v) for v in np.array(statistics).T], axis=0)
    usable_rows, fold_indices = rows[~is_screened], np.unique(folds[rows[~is_screened]])

    points, point_rows = _concatenate(candidates, rows)
    is_entry = np.zeros(len(points), bool)
    for fold in fold_indices:
        members = np.flatnonzero(np.isin(point_rows, usable_rows[folds[usable_rows] == fold]))
        count = ENTRY_COUNT // len(fold_indices)
        is_entry[members[select_coreset(whiten(points[members]), count, generator)]] = True

    def create_bank(bank_rows: Ints) -> MemoryBank:
        whitening = fit_whitening(sample[np.flatnonzero(np.isin(sample_rows, bank_rows))])
        entries = points[np.flatnonzero(is_entry & np.isin(point_rows, bank_rows))]
        return MemoryBank(whitening, entries)

    banks = {f: create_bank(usable_rows[folds[usable_rows] != f]) for f in np.unique(folds)}
    progress = track_progress(scored_rows.tolist(), "Scoring images out of fold", len(scored_rows))
    maps = {row: store.compute_map(row, banks[folds[row]], PATCH) for row in progress}
    scores = np.array([pool_distances(maps[row]) for row in good_rows.tolist()])
    limit = compute_outlier_limit(scores)
    return FittedBank(
        create_bank(np.setdiff1d(usable_rows, good_rows[scores > limit])), maps, limit
    )


def _read_descriptors(store: FeatureStore, row: int) -> Tensor:
    """Return (P, D) for the patches of an image."""
    return torch.cat(
        [
            compute_descriptors(features)[0].flatten(1).T[extent.flatten() > 0]
            for features, extent in store.iterate_tiles(row)
        ]
    )


def _concatenate(groups: Sequence[Tensor], rows: Ints) -> tuple[Tensor, Ints]:
    """Join one group of points for each of `rows`, and return the row of each point too."""
    return torch.cat(list(groups)), np.repeat(rows, [len(group) for group in groups])
