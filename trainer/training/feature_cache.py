"""Running frozen layers over the tiles once, and caching their outputs on disk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from calibration.stats.arrays import Floats, Ints
from trainer.data.row_file import RowFile, compute_cache_key
from trainer.output.progress import track_progress
from trainer.training.backbone import slice_layers
from trainer.training.distributed import first_process_first

BATCH_PIXELS = {"cpu": 320_000, "cuda": 8_000_000}
"""A CPU is fastest while a batch's activations fit its cache."""
FLOAT16_LIMIT = 60_000


@dataclass(frozen=True)
class FeatureCache:
    """`directory` belongs to one data set. In each method, `key` identifies the weights."""

    directory: Path
    device: torch.device

    def get_pooled_features(
        self, trunk: nn.Sequential, key: str, tiles: RowFile, rows: Ints, depths: Sequence[int]
    ) -> list[Floats]:
        """Return the spatial mean (N, C) of the output of each layer count in `depths`."""

        def compute_means(maps: Tensor) -> list[Tensor]:
            means = {}
            for depth, layer in enumerate(list(trunk)[: max(depths)], 1):
                maps = layer(maps)
                if depth in depths:
                    means[depth] = maps.mean((2, 3))
            return [means[depth] for depth in depths]

        self.move_to_device(trunk)
        keys = [("pooled", key, depth) for depth in depths]
        files = self.get_outputs(compute_means, keys, tiles, rows, "Computing features")
        return [file[np.arange(len(rows))] for file in files]

    def get_feature_maps(
        self, trunk: nn.Sequential, key: str, tiles: RowFile, rows: Ints, depth: int
    ) -> RowFile:
        """Return the output (N, h, w, C) of the first `depth` layers, as float16."""
        frozen = slice_layers(trunk, 0, depth)

        def compute_maps(batch: Tensor) -> list[Tensor]:
            return [frozen(batch).permute(0, 2, 3, 1).clamp(-FLOAT16_LIMIT, FLOAT16_LIMIT).half()]

        self.move_to_device(trunk)
        keys = [("maps", key, depth)]
        return self.get_outputs(compute_maps, keys, tiles, rows, "Caching the frozen layers")[0]

    @torch.no_grad()
    def compute_pooled_features(
        self, layers: nn.Module, load_inputs: Callable[[Ints], Tensor], rows: Ints, tiles: RowFile
    ) -> Floats:
        """Return the spatial mean (N, C) of the output of trainable `layers`, without caching."""
        self.move_to_device(layers)
        starts = range(0, len(rows), size := self._get_batch_size(tiles))
        batches = track_progress(
            (load_inputs(rows[start : start + size]) for start in starts),
            "Computing features",
            len(starts),
        )
        return np.concatenate([layers(batch).mean((2, 3)).cpu().numpy() for batch in batches])

    def move_to_device(self, layers: nn.Module) -> None:
        layers.eval().to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.no_grad()
    def get_outputs(
        self,
        function: Callable[[Tensor], list[Tensor]],
        keys: Sequence[object],
        tiles: RowFile,
        rows: Ints,
        title: str,
    ) -> list[RowFile]:
        """Return one file for each output of `function`, computing only the missing rows."""

        def compute_batch(batch: Ints) -> list[Floats]:
            outputs = function(torch.from_numpy(tiles[batch]).to(self.device))
            return [output.cpu().numpy() for output in outputs]

        paths = [self.directory / compute_cache_key(key, tiles.shape, rows) for key in keys]
        samples, size = compute_batch(rows[:1]), self._get_batch_size(tiles)
        with first_process_first():
            files = [
                RowFile(path, sample.shape[1:], sample.dtype)
                for path, sample in zip(paths, samples, strict=True)
            ]
            for file in files:
                file.check_disk_space(len(rows))
            # Resuming at a batch boundary keeps the results bit-identical.
            cached = min(map(len, files))
            starts = range(
                cached if cached == len(rows) else cached // size * size, len(rows), size
            )
            title = f"{title} at {tiles.shape[1]}×{tiles.shape[0]}"
            for start in track_progress(starts, title, len(starts)):
                outputs = compute_batch(rows[start : start + size])
                for file, output in zip(files, outputs, strict=True):
                    file.write_rows(start, output)
        return files

    def _get_batch_size(self, tiles: RowFile) -> int:
        return max(1, BATCH_PIXELS[self.device.type] // (tiles.shape[0] * tiles.shape[1]))
