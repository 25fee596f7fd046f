"""The frozen layers of a pretrained convolutional network, up to stride 16."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.training.backbone import Backbone, slice_layers

STRIDES = (4, 8, 16)
PROBE_SIDE = 97


class FeatureMaps(NamedTuple):
    """Cell i of a map with stride s is centred on pixel s * i of its tile."""

    fine: Tensor
    """Stride 4."""
    middle: Tensor
    """Stride 8."""
    coarse: Tensor
    """Stride 16."""


@torch.no_grad()
def find_stage_ends(backbone: Backbone) -> list[int]:
    """Return the number of layers up to the end of each stride in STRIDES.

    The list is empty if a stride is absent, as in a transformer.
    """
    if backbone.fixed_size:
        return []

    def list_heights(side: int) -> list[int]:
        maps = torch.zeros(1, side, PROBE_SIDE, 1)
        return [(maps := layer(maps)).shape[2] for layer in backbone.layers]

    pairs = zip(list_heights(PROBE_SIDE), list_heights(PROBE_SIDE + 32), strict=True)
    ends = {32 / max(large - small, 1): end for end, (small, large) in enumerate(pairs, 1)}
    return [ends[stride] for stride in STRIDES] if ends.keys() >= set(STRIDES) else []


class Trunk(nn.Module):
    """Maps uint8 tiles (N, H, W, C), with H and W of the form 16 k + 1, to FeatureMaps."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        stage_ends = find_stage_ends(backbone)
        bounds = zip([0, *stage_ends], stage_ends, strict=False)
        self.stages = nn.ModuleList(slice_layers(backbone.layers, *bound) for bound in bounds)
        self.eval().requires_grad_(False)

    def forward(self, tiles: Tensor) -> FeatureMaps:
        maps, outputs = tiles, []
        for stage, stride in zip(self.stages, STRIDES, strict=True):
            maps = stage(maps)
            outputs.append(_pad_to_stride(maps, tiles, stride))
        return FeatureMaps(*outputs)


def _pad_to_stride(maps: Tensor, tiles: Tensor, stride: int) -> Tensor:
    """Restore the border cells that unpadded convolutions, such as Inception's, remove."""
    rows, columns = (
        (int(tiles.shape[axis]) - 1) // stride + 1 - int(maps.shape[axis + 1]) for axis in (1, 2)
    )
    if not rows and not columns:
        return maps
    padding = columns // 2, columns - columns // 2, rows // 2, rows - rows // 2
    return functional.pad(maps, padding, mode="replicate")
