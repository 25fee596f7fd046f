"""The training images as a model takes them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from calibration.stats.arrays import Ints
from edge_runtime.common.images import Image, read_image
from edge_runtime.model.input_spec import InputSpec, to_model_input
from trainer.data.row_file import RowFile

REFERENCE_PIXEL_COUNT = 200**2


@dataclass(frozen=True)
class ModelInputs:
    """Whole-frame tiles come from their file. A tiled model's inputs are read on demand."""

    input_spec: InputSpec
    paths: Sequence[Path]
    tiles: RowFile | None
    rows: Ints

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Image]:
        for row in self.rows:
            if self.tiles is None:
                yield to_model_input(read_image(self.paths[row]), self.input_spec)
            else:
                yield self.tiles[np.array([row])][0]

    def without_scaling(self) -> "ModelInputs":
        """Return the same inputs with a scale of 1, so that resizing them again is a no-op."""
        tiling = self.input_spec.tiling and msgspec.structs.replace(
            self.input_spec.tiling, scale=1.0
        )
        spec = msgspec.structs.replace(self.input_spec, tiling=tiling)
        return ModelInputs(spec, self.paths, self.tiles, self.rows)


def scale_image_count(count: int, spec: InputSpec) -> int:
    """Return how many inputs of `spec` cost about as much as `count` whole-frame tiles."""
    pixels = spec.tiling.largest if spec.tiling else 0
    return max(count // 16, count * REFERENCE_PIXEL_COUNT // max(pixels, REFERENCE_PIXEL_COUNT))
