"""The segmentation head that is trained on frozen features, and its loss."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.tiled.geometry import CELL, MARGIN, TOP_CELL_COUNT, upsample
from trainer.tiled.trunk import FeatureMaps

WIDTH = 64
INITIAL_LOGIT = -5.0
MIN_AREA = 24
"""Cells added to a mask's area when the pixel loss is normalised by it."""
LABEL_FLOOR = 0.05
"""Bounds the loss of a crop that is labelled as a defect, has no mask and shows none."""


class CropTargets(NamedTuple):
    coverage: Tensor
    """(B, h, w) the fraction of each cell inside the mask; zero if `has_mask` is false."""
    has_mask: Tensor
    """(B,) true for good crops too."""
    is_defect: Tensor
    labels: Tensor
    """(B,) the index among the defect classes, or -1 if there is no class to learn."""


def create_block(input_count: int, output_count: int, kernel_size: int) -> nn.Sequential:
    convolution = nn.Conv2d(input_count, output_count, kernel_size, padding=kernel_size // 2)
    return nn.Sequential(convolution, nn.BatchNorm2d(output_count), nn.ReLU())


class SegmentationHead(nn.Module):
    """Maps features to (N, 1 + C, h, w) at stride CELL: a defect logit, then C class logits."""

    def __init__(self, channel_counts: list[int], class_count: int) -> None:
        super().__init__()
        fine_count, middle_count, coarse_count = channel_counts
        self.coarse = create_block(coarse_count, WIDTH, 1)
        self.fine = create_block(fine_count, WIDTH // 2, 1)
        self.detail = create_block(WIDTH // 2 + middle_count, WIDTH, 1)
        self.context = nn.Sequential(create_block(WIDTH, WIDTH, 3), create_block(WIDTH, WIDTH, 3))
        self.merge = create_block(WIDTH, WIDTH // 2, 3)
        self.classes = nn.Conv2d(WIDTH, class_count, 1)
        self.defect = nn.Conv2d(WIDTH // 2, 1, 1)
        self.subcells = nn.Conv2d(WIDTH // 2, 4, 1, bias=False)
        nn.init.zeros_(self.subcells.weight)

    def forward(self, features: FeatureMaps, margin: int = MARGIN) -> Tensor:
        """The output covers the tile without `margin` pixels, a multiple of 8, on each side."""
        fine = functional.max_pool2d(self.fine(features.fine), 3, 2, 1)
        detail = self.detail(torch.cat([fine, features.middle], 1))
        coarse = self.coarse(features.coarse) + functional.max_pool2d(detail, 3, 2, 1)
        context = coarse + self.context(coarse)
        size = [int(side) for side in detail.shape[2:]]
        enlarged = functional.interpolate(context, size, mode="bilinear", align_corners=True)
        hidden = self.merge(detail + enlarged)
        defect = upsample(self.defect(hidden), 2) + functional.pixel_shuffle(
            self.subcells(hidden), 2
        )
        classes = upsample(self.classes(context), 4)
        # Cell 0 of an upsampled map starts half a source cell before pixel 0.
        start = margin // CELL + 1
        defect = defect[:, :, start:-start, start:-start] + INITIAL_LOGIT
        classes = classes[:, :, start + 1 : -start - 1, start + 1 : -start - 1]
        return torch.cat([defect, classes], 1)


def compute_loss(outputs: Tensor, targets: CropTargets) -> Tensor:
    """Return the loss (B,) of each crop from `outputs` (B, 1 + C, h, w).

    It is the sum of a pixel term where the mask is known, a multiple-instance term on the top
    cells (inside the mask, if there is one), and a class term on the defect's cells.
    """
    defect, classes = outputs[:, 0].flatten(1), outputs[:, 1:].flatten(2)
    coverage = targets.coverage.flatten(1)
    pixel_losses = functional.binary_cross_entropy_with_logits(defect, coverage, reduction="none")
    pixel_loss = pixel_losses.sum(1) / (coverage.sum(1) + MIN_AREA) * targets.has_mask

    top_indices = (defect.detach() + 1000 * (coverage > 0)).topk(TOP_CELL_COUNT, 1).indices
    score = defect.gather(1, top_indices).mean(1)
    bounded = -torch.log(LABEL_FLOOR + (1 - LABEL_FLOOR) * score.sigmoid())
    positive_loss = torch.where(targets.has_mask, functional.softplus(-score), bounded)
    instance_loss = torch.where(targets.is_defect, positive_loss, functional.softplus(score))

    weights = (defect.detach() / 2).softmax(1) * torch.where(
        targets.has_mask[:, None], coverage + 1e-6, 1
    )
    labels = targets.labels[:, None].expand_as(defect)
    class_losses = functional.cross_entropy(
        classes, labels, ignore_index=-1, reduction="none", label_smoothing=0.05
    )
    class_loss = (class_losses * weights).sum(1) / (weights.sum(1) + 1e-12)
    return pixel_loss + instance_loss + class_loss
