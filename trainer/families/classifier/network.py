"""The network that is trained and exported: pixels in, evidence for each patch and tile out."""

import torch
from torch import Tensor, nn

from trainer.labels.probe import Probe


class Head(nn.Module):
    """A linear classifier on standardized features, given as maps or already averaged."""

    mean: Tensor
    std: Tensor

    def __init__(self, feature_count: int, class_count: int) -> None:
        super().__init__()
        self.linear = nn.Linear(feature_count, class_count)
        self.register_buffer("mean", torch.zeros(feature_count))
        self.register_buffer("std", torch.ones(feature_count))
        self.penalty = 0.0

    @classmethod
    def from_probe(cls, probe: Probe) -> "Head":
        head = cls(*probe.weights.shape)
        arrays = {"linear.weight": probe.weights.T, "linear.bias": probe.bias}
        arrays |= {"mean": probe.mean, "std": probe.std}
        head.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
        head.penalty = probe.penalty
        return head

    def forward(self, features: Tensor) -> Tensor:
        with torch.autocast(features.device.type, enabled=False):
            pooled = features.float().mean((2, 3)) if features.dim() == 4 else features.float()
            logits: Tensor = self.linear((pooled - self.mean) / self.std)
            return logits

    def compute_evidence(self, maps: Tensor) -> Tensor:
        """The logits of each patch (N, K, h, w). Their mean is the tile's logits."""
        weight = self.linear.weight / self.std
        bias = self.linear.bias - weight @ self.mean
        return nn.functional.conv2d(maps, weight[:, :, None, None], bias)


class Network(nn.Module):
    def __init__(
        self, trunk: nn.Sequential, head: Head, novelty: nn.Module, novelty_depths: list[int]
    ) -> None:
        """`novelty` takes the pooled outputs of each layer count in `novelty_depths`."""
        super().__init__()
        self.trunk, self.head, self.novelty = trunk, head, novelty
        self._novelty_depths = novelty_depths

    def forward(self, tiles: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        maps, pooled = tiles, []
        for depth, layer in enumerate(self.trunk, 1):
            maps = layer(maps)
            if depth in self._novelty_depths:
                pooled.append(maps.mean((2, 3)))
        return self.head(maps), self.head.compute_evidence(maps), self.novelty(torch.cat(pooled, 1))
