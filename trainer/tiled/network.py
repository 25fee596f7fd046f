"""The exported graph of a tiled model."""

import torch
from torch import Tensor, nn

from trainer.tiled.geometry import TOP_CELL_COUNT, get_extent
from trainer.tiled.trunk import FeatureMaps, Trunk


class TiledHead(nn.Module):
    """Adds the extent and the pooling to `scorer`, which maps features to evidence and novelty."""

    offsets: Tensor

    def __init__(self, scorer: nn.Module, offsets: Tensor) -> None:
        super().__init__()
        self.scorer = scorer
        self.register_buffer("offsets", offsets.float())

    def forward(self, tiles: Tensor, features: FeatureMaps) -> tuple[Tensor, Tensor, Tensor]:
        evidence, novelty = self.scorer(features, get_extent(tiles))
        logits = evidence.flatten(2).topk(TOP_CELL_COUNT, 2).values.mean(2) + self.offsets
        return logits, evidence, novelty.amax((1, 2, 3))


class TiledNetwork(nn.Module):
    """Maps uint8 tiles to logits, evidence and novelty. Export keeps `head` in FP32."""

    def __init__(self, trunk: Trunk, scorer: nn.Module, offsets: tuple[float, ...]) -> None:
        super().__init__()
        self.trunk, self.head = trunk, TiledHead(scorer, torch.tensor(offsets))
        self.cpu().eval().requires_grad_(False)

    def forward(self, tiles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        outputs: tuple[Tensor, Tensor, Tensor] = self.head(tiles, self.trunk(tiles))
        return outputs
