"""Model inputs and trunk features of the data set's images, cached in memory up to a limit."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from calibration.stats.arrays import Floats
from edge_runtime.common.images import Image, read_image
from edge_runtime.inspection.tiles import split_into_tiles, stitch_maps
from edge_runtime.model.input_spec import InputSpec, to_model_input
from trainer.tiled.geometry import PATCH, get_extent
from trainer.tiled.trunk import FeatureMaps, Trunk

IMAGE_CACHE_BYTES = 2**30
FEATURE_CACHE_BYTES = 2**31


class FeatureStore:
    """Images are cut into the tiles that the station uses, so scores here equal the station's."""

    def __init__(
        self, paths: Sequence[Path], input_spec: InputSpec, trunk: Trunk, device: torch.device
    ) -> None:
        self.input_spec, self.device, self._paths = input_spec, device, paths
        self.trunk = trunk.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._images: dict[int, Image] = {}
        self._features: dict[tuple[int, int], FeatureMaps] = {}
        self._image_bytes = self._feature_bytes = 0

    def get_image(self, row: int) -> Image:
        if row in self._images:
            return self._images[row]
        image = to_model_input(read_image(self._paths[row]), self.input_spec)
        if self._image_bytes < IMAGE_CACHE_BYTES:
            self._images[row] = image
            self._image_bytes += image.nbytes
        return image

    def iterate_tiles(self, row: int) -> Iterator[tuple[FeatureMaps, Tensor]]:
        """Yield the features and the extent (see `get_extent`) of each tile of an image."""
        for index, tile in enumerate(split_into_tiles(self.get_image(row), self.input_spec)):
            tiles = torch.tensor(tile[None], device=self.device)
            if (features := self._features.get((row, index))) is None:
                features = FeatureMaps(*(maps.half().cpu() for maps in self.run_trunk(tiles)))
                if self._feature_bytes < FEATURE_CACHE_BYTES:
                    self._features[row, index] = features
                    self._feature_bytes += sum(maps.nbytes for maps in features)
            features = FeatureMaps(*(maps.to(self.device).float() for maps in features))
            yield features, get_extent(tiles)

    @torch.no_grad()
    def compute_map(
        self, row: int, head: Callable[[FeatureMaps, Tensor], Tensor], stride: int
    ) -> Floats:
        """Apply `head`, whose output has `stride`, to every tile, and return the map (C, h, w).

        The map covers the image rounded up to whole patches.
        """
        maps = [head(*tile)[0].float().cpu().numpy() for tile in self.iterate_tiles(row)]
        height, width = (side + -side % PATCH for side in self.get_image(row).shape[:2])
        return np.ascontiguousarray(stitch_maps(maps, (height, width), stride))

    @torch.no_grad()
    def run_trunk(self, tiles: Tensor) -> FeatureMaps:
        with use_bfloat16(self.device):
            features: FeatureMaps = self.trunk(tiles)
        return features


def use_bfloat16(device: torch.device) -> torch.autocast:
    """Autocast on CPUs with bfloat16 instructions, where it halves the time of convolutions."""
    is_native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.autocast("cpu", torch.bfloat16, enabled=is_native)
