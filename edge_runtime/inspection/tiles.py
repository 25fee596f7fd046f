"""Running the network on model inputs of any size, and joining their tiles into predictions.

A tile is a core with a margin of context around it. The cores do not overlap, and the network
gives evidence for the core only, so every cell is evaluated once and with its surroundings.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import cv2
import numpy as np
from msgspec import UNSET
from numpy.typing import NDArray

from edge_runtime.backends.base import Outputs
from edge_runtime.common.images import Image
from edge_runtime.inspection.verdicts import add_area_bias, compute_probabilities, is_empty_class
from edge_runtime.model.input_spec import InputSpec, Tiling
from edge_runtime.model.model_file import Metadata

Maps = NDArray[np.float32]
Size = tuple[int, int]
"""Height and width."""

BATCH_PIXELS = 2**20


class Prediction(NamedTuple):
    logits: list[float]
    novelty: float
    evidence: Maps
    """(K, h, w) class logits for each cell of the model input."""
    area_bias: float = 0.0
    """The area correction, for a model without `Tiling.offsets`; others have it in `logits`."""
    coverage: tuple[float, float] = (1.0, 1.0)
    """The height and width that the cells cover, relative to those of the model input."""


def cut_tiles(image: Image, core: Size, margin: int) -> Iterator[Image]:
    """Yield the tiles of `image` (H, W, C) row by row, padded with zeros.

    The far margin is one pixel wider, as layers of stride two need an odd size to be symmetric.
    """
    bottom, right = (
        -side % step + margin + 1 for side, step in zip(image.shape[:2], core, strict=True)
    )
    padded = cv2.copyMakeBorder(image, margin, bottom, margin, right, cv2.BORDER_CONSTANT)
    height, width = (get_tile_side(side, margin) for side in core)
    for top in range(0, image.shape[0], core[0]):
        for left in range(0, image.shape[1], core[1]):
            yield padded[top : top + height, left : left + width].reshape(height, width, -1)


def get_tile_side(core: int, margin: int) -> int:
    return core + 2 * margin + 1


def stitch_maps(maps: Sequence[Maps], size: Size, stride: int) -> Maps:
    """Join the maps (C, h, w) of the tiles of an image of `size`, without the cells outside it."""
    row_count, column_count = (math.ceil(side / stride) for side in size)
    step = math.ceil(column_count / maps[0].shape[2])
    joined = np.block([list(maps[start : start + step]) for start in range(0, len(maps), step)])
    return joined[:, :row_count, :column_count]


def split_into_tiles(model_input: Image, input_spec: InputSpec) -> Iterator[Image]:
    if (tiling := input_spec.tiling) is None:
        return iter([model_input])
    marked = mark_extent(model_input, tiling.patch)
    return cut_tiles(marked, _get_core_size(input_spec, tiling), tiling.margin)


def mark_extent(image: Image, patch: int) -> Image:
    """Return a copy in which the first pixel of every patch is at least 1.

    A graph excludes all-zero patches from its novelty. After this, only padding is all zero.
    """
    marked = image.copy()
    first_pixels = marked[::patch, ::patch]
    np.maximum(first_pixels, 1, out=first_pixels)
    return marked


def get_batch_size(input_spec: InputSpec) -> int:
    pixel_count = input_spec.height * input_spec.width
    return max(1, BATCH_PIXELS // pixel_count) if input_spec.tiling else 1


def pool_evidence(evidence: Maps, top_count: int, names: Sequence[str]) -> list[float]:
    """Return a logit for each class: the mean of its `top_count` highest cells in `evidence`.

    No single cell shows that the part is absent, so the class `empty` takes the mean of all cells.
    """
    cells = evidence.reshape(len(evidence), -1)
    first = max(0, cells.shape[1] - top_count)
    return [
        float(
            row.mean() if is_empty_class(name) else np.sort(np.partition(row, first)[first:]).mean()
        )
        for row, name in zip(cells, names, strict=True)
    ]


def predict_batch(
    run: Callable[[Image], Outputs], model_inputs: Sequence[Image], metadata: Metadata
) -> list[Prediction]:
    """Run the network on images from `to_model_input`. Their tiles share batches."""
    spec = metadata.input
    if not model_inputs:
        return []
    if (tiling := spec.tiling) is None:
        return [
            Prediction(logits.tolist(), novelty.item(), evidence)
            for logits, novelty, evidence in zip(*run(np.stack(model_inputs)), strict=True)
        ]
    tiles = chain.from_iterable(split_into_tiles(image, spec) for image in model_inputs)
    batches = iter(lambda: list(islice(tiles, get_batch_size(spec))), [])
    outputs = chain.from_iterable(zip(*run(np.stack(batch)), strict=True) for batch in batches)
    predictions, (core_height, core_width) = [], _get_core_size(spec, tiling)
    for height, width in (image.shape[:2] for image in model_inputs):
        tile_count = math.ceil(height / core_height) * math.ceil(width / core_width)
        _, novelties, maps = zip(*islice(outputs, tile_count), strict=True)
        evidence = stitch_maps(maps, (height, width), tiling.patch)
        novelty = float(np.max(novelties))
        predictions.append(_pool_tiles(evidence, novelty, (height, width), tiling, metadata))
    return predictions


def predict(run: Callable[[Image], Outputs], model_input: Image, metadata: Metadata) -> Prediction:
    return predict_batch(run, [model_input], metadata)[0]


def _get_core_size(input_spec: InputSpec, tiling: Tiling) -> Size:
    border = get_tile_side(0, tiling.margin)
    return input_spec.height - border, input_spec.width - border


def _pool_tiles(
    evidence: Maps, novelty: float, size: Size, tiling: Tiling, metadata: Metadata
) -> Prediction:
    height, width = size
    coverage = evidence.shape[1] * tiling.patch / height, evidence.shape[2] * tiling.patch / width
    logits = pool_evidence(evidence, tiling.strongest, metadata.names)
    log_area_ratio = math.log(max(1, height * width / tiling.largest))
    area_bias = tiling.growth * log_area_ratio
    if tiling.offsets is UNSET:
        # This graph does not discount the novelty of a recognised defect, so it is done here.
        probabilities = compute_probabilities(add_area_bias(logits, area_bias, metadata), 1)
        novelty *= probabilities[metadata.good_index or 0]
        return Prediction(logits, novelty, evidence, area_bias, coverage)
    logits = [
        logit + offset - (0 if name == metadata.good or is_empty_class(name) else area_bias)
        for logit, offset, name in zip(logits, tiling.offsets, metadata.names, strict=True)
    ]
    novelty /= 1 + (tiling.novelty_growth or 0) * log_area_ratio
    return Prediction(logits, novelty, evidence, 0.0, coverage)
