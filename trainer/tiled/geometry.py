"""The scale, tile size and cell grid of a tiled model.

A tile is a core with MARGIN pixels of context on each side. Evidence covers the core only.
"""

import math

import msgspec
import numpy as np
from torch import Tensor
from torch.nn import functional

from calibration.stats.arrays import Ints
from edge_runtime.inspection.tiles import Size, get_tile_side
from edge_runtime.model.input_spec import InputSpec, Tiling

CELL = 4
"""The stride of the evidence, in pixels."""
PATCH = 16
"""The stride of the coarse features and of the memory bank's distances."""
MARGIN = 24
"""An odd multiple of PATCH / 2, so that a coarse cell is centred on each patch of the core."""
TOP_CELL_COUNT = 4
MAX_CORE = 768


def list_scales(sizes: Ints, max_pixel_count: int) -> list[float]:
    """Return halvings in ascending order, up to 1, for frames of `sizes` (N, 2).

    The first is the largest at which the median frame has at most `max_pixel_count` pixels.
    """
    excess = max(1.0, float(np.median(sizes.prod(1))) / max_pixel_count)
    return [0.5**exponent for exponent in range(math.ceil(math.log(excess, 4)), -1, -1)]


def choose_tile_size(sizes: Ints) -> Size:
    """Return the tile size that covers model inputs of `sizes` (N, 2) with the fewest pixels."""
    cores = np.arange(2 * PATCH, MAX_CORE + 1, PATCH)
    sides = np.array([get_tile_side(core, MARGIN) for core in cores.tolist()])
    heights, widths = (np.ceil(sizes[:, axis, None] / cores) * sides for axis in (0, 1))
    row, column = np.unravel_index((heights.T @ widths).argmin(), (len(cores), len(cores)))
    return int(sides[row]), int(sides[column])


def create_input_spec(pixel_format: InputSpec, sizes: Ints, scale: float) -> InputSpec:
    """Return a tiled spec for frames of `sizes`, with the channels and bits of `pixel_format`."""
    scaled_sizes = np.ceil(sizes * scale).astype(int)
    height, width = choose_tile_size(scaled_sizes)
    largest = int(scaled_sizes.prod(1).max())
    tiling = Tiling(
        scale=scale, patch=CELL, margin=MARGIN, strongest=TOP_CELL_COUNT, largest=largest
    )
    return msgspec.structs.replace(pixel_format, height=height, width=width, tiling=tiling)


def describe_tiling(input_spec: InputSpec) -> str:
    percent = 100 * (input_spec.tiling.scale if input_spec.tiling else 1)
    return f"at {percent:g}% of the resolution, in {input_spec.width}×{input_spec.height} tiles"


def get_extent(tiles: Tensor) -> Tensor:
    """Return (N, 1, h, w): 1 for each patch of the core that is in the image, 0 for padding.

    `edge_runtime.inspection.tiles.mark_extent` makes the first pixel of the former non-zero.
    """
    core = slice(MARGIN, -MARGIN - 1, PATCH)
    return tiles.float()[:, core, core, :1].permute(0, 3, 1, 2).clamp(max=1)


def upsample(maps: Tensor, factor: int) -> Tensor:
    upsampled: Tensor = functional.interpolate(maps, scale_factor=factor, mode="bilinear")
    return upsampled
