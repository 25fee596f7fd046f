"""Training one segmentation head for each fold, on crops that share one pass of the trunk."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from calibration.stats.arrays import Floats
from trainer.families.dense.crops import CROP_MARGIN, CropSampler
from trainer.families.dense.segmentation import CropTargets, SegmentationHead, compute_loss
from trainer.output.progress import track_progress
from trainer.tiled.feature_store import FeatureStore, use_bfloat16
from trainer.tiled.geometry import CELL
from trainer.tiled.trunk import FeatureMaps

LEARNING_RATE, WEIGHT_DECAY = 1e-2, 0.05
WARMUP_FRACTION = 0.05


class FoldHeads(nn.ModuleList):
    """Head f is trained on every fold but f."""

    def forward(
        self, features: FeatureMaps, _extent: Tensor | None = None, fold: int = -1
    ) -> Tensor:
        """Return the output of the head for `fold`, or the mean of all heads if that is -1."""
        heads = list(self) if fold < 0 else [self[fold]]
        return torch.stack([head(features) for head in heads]).mean(0)

    def compute_map(self, store: FeatureStore, row: int, fold: int) -> Floats:
        return store.compute_map(row, partial(self.eval(), fold=fold), CELL)


def create_heads(store: FeatureStore, fold_count: int, class_count: int, seed: int) -> FoldHeads:
    torch.manual_seed(seed)
    features = store.run_trunk(torch.zeros(1, 97, 97, 1, dtype=torch.uint8, device=store.device))
    channel_counts = [maps.shape[1] for maps in features]
    heads = FoldHeads(SegmentationHead(channel_counts, class_count) for _ in range(fold_count))
    return heads.to(store.device, memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]


def train_heads(
    heads: FoldHeads, store: FeatureStore, sampler: CropSampler, steps: range, seed: int, title: str
) -> float:
    """Train `heads` in place through one cosine schedule, and return the mean loss."""
    optimizer = torch.optim.AdamW(heads.train().parameters(), weight_decay=WEIGHT_DECAY)
    losses = []
    for step in track_progress(steps, title, len(steps)):
        progress = (step - steps.start + 0.5) / len(steps)
        factor = min(1, progress / WARMUP_FRACTION) * (1 + math.cos(math.pi * progress)) / 2
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * factor
        batch = sampler.draw_batch(np.random.default_rng([seed, step]))
        crops, folds, *targets = (tensor.to(store.device) for tensor in batch)
        features = store.run_trunk(crops)
        optimizer.zero_grad()
        for fold, head in enumerate(heads):
            if len(indices := (folds != fold).nonzero()[:, 0]):
                with use_bfloat16(store.device):
                    outputs = head(FeatureMaps(*(maps[indices] for maps in features)), CROP_MARGIN)
                loss = compute_loss(outputs.float(), CropTargets(*(t[indices] for t in targets)))
                loss.mean().backward()
                nn.utils.clip_grad_norm_(head.parameters(), 5.0)
                losses.append(loss.detach().mean())
        optimizer.step()
    return float(torch.stack(losses).mean())
