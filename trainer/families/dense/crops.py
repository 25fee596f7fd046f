"""Augmented training crops: defects, hard negatives, pasted defects and synthetic defects."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor

from calibration.stats.arrays import Floats, Ints
from edge_runtime.common.images import Image
from trainer.families.dense.segmentation import CropTargets
from trainer.tiled.geometry import CELL

CROP_CORE, CROP_MARGIN = 128, 8
CROP_SIDE = CROP_CORE + 2 * CROP_MARGIN + 1
MAX_SHIFT = 40
DEFECT_COUNT, SYNTHETIC_COUNT, HARD_COUNT, RANDOM_COUNT = 7, 1, 5, 3
"""The composition of a batch."""
PASTE_PROBABILITY = 0.2
PEAK_COUNT = 3


@dataclass(frozen=True)
class Peaks:
    """The strongest, well separated locations of an image's score map, strongest first."""

    centres: Floats
    """(PEAK_COUNT, 2) as x, y in pixels."""
    scores: Floats


def find_peaks(score_map: Floats) -> Peaks:
    remaining, centres, scores = score_map.astype(np.float32), [], []
    lowest = float(remaining.min())
    for _ in range(PEAK_COUNT):
        _, score, _, location = cv2.minMaxLoc(remaining)
        cv2.circle(remaining, location, MAX_SHIFT // CELL, (lowest,), -1)
        centres.append(location)
        scores.append(score)
    return Peaks((np.array(centres) + 0.5) * CELL, np.array(scores))


@dataclass(frozen=True)
class CropSampler:
    """Arrays are indexed by data set row. A row with a weight of zero is never drawn."""

    get_image: Callable[[int], Image]
    get_mask: Callable[[int], Image | None]
    """uint8 from 0 to 255 at the image's size, or None if the defect's outline is unknown."""
    peaks: dict[int, Peaks]
    folds: Ints
    labels: Ints
    """The index among the defect classes."""
    defect_weights: Floats
    good_weights: Floats
    hard_weights: Floats
    synthetic_label: int
    flips: bool

    def draw_batch(self, rng: np.random.Generator) -> tuple[Tensor, ...]:
        """Return the crops (B, H, W, C), their folds (B,) and the fields of CropTargets."""
        samples = [
            *(self._draw_defect(rng) for _ in range(DEFECT_COUNT)),
            *(self._draw_synthetic(rng) for _ in range(SYNTHETIC_COUNT)),
            *(
                self._draw_good(rng, index < HARD_COUNT)
                for index in range(HARD_COUNT + RANDOM_COUNT)
            ),
        ]
        crops, masks, rows, labels = zip(*samples, strict=True)
        targets = CropTargets(
            coverage=torch.from_numpy(np.stack([_compute_coverage(mask) for mask in masks])),
            has_mask=torch.tensor([mask is not None for mask in masks]),
            is_defect=torch.tensor([mask is None or bool(mask.any()) for mask in masks]),
            labels=torch.tensor(labels),
        )
        exposed = np.stack([np.atleast_3d(_vary_exposure(crop, rng)) for crop in crops])
        return torch.from_numpy(exposed), torch.from_numpy(self.folds[list(rows)]), *targets

    def _draw_defect(self, rng: np.random.Generator) -> tuple[Image, Image | None, int, int]:
        row = _draw_index(self.defect_weights, rng)
        image, mask, label = self.get_image(row), self.get_mask(row), int(self.labels[row])
        if mask is None:
            warp = _draw_warp(self._draw_peak(row, rng), self.flips, rng)
            return _crop(image, warp), None, row, label
        points = cv2.findNonZero(mask).reshape(-1, 2)
        warp = _draw_warp(points[rng.integers(len(points))], self.flips, rng)
        crop, mask = _crop(image, warp), _crop(mask, warp)
        # The background must be of the same fold, or the head that it is held out from sees it.
        weights = self.good_weights * (self.folds == self.folds[row])
        if rng.random() < PASTE_PROBABILITY and mask.mean() < 32 and weights.any():
            background = self._crop_anywhere(_draw_index(weights, rng), rng)
            return paste_defect(crop, mask, background), mask, row, -1
        return crop, mask, row, label

    def _draw_good(self, rng: np.random.Generator, is_hard: bool) -> tuple[Image, Image, int, int]:
        row = _draw_index(self.hard_weights if is_hard else self.good_weights, rng)
        if is_hard:
            crop = _crop(
                self.get_image(row), _draw_warp(self._draw_peak(row, rng), self.flips, rng)
            )
        else:
            crop = self._crop_anywhere(row, rng)
        return crop, np.zeros(crop.shape[:2], np.uint8), row, -1

    def _draw_synthetic(self, rng: np.random.Generator) -> tuple[Image, Image, int, int]:
        row = _draw_index(self.good_weights, rng)
        crop, mask = add_synthetic_defect(self._crop_anywhere(row, rng), rng)
        return crop, mask, row, self.synthetic_label

    def _draw_peak(self, row: int, rng: np.random.Generator) -> Floats:
        peaks = self.peaks[row]
        centre: Floats = peaks.centres[_draw_index(np.exp(peaks.scores - peaks.scores[0]), rng)]
        return centre

    def _crop_anywhere(self, row: int, rng: np.random.Generator) -> Image:
        image = self.get_image(row)
        return _crop(image, _draw_warp(rng.random(2) * image.shape[1::-1], self.flips, rng))


def paste_defect(source: Image, mask: Image, background: Image) -> Image:
    """Blend the masked region of `source` into `background`, matching the mean around it."""
    dilated = cv2.dilate(mask, np.ones((5, 5), np.uint8))
    ring = cv2.dilate(dilated, np.ones((7, 7), np.uint8)) > dilated
    if not ring.any():
        return source
    matched = source + (background[ring].mean(0) - source[ring].mean(0))
    return _blend(background, matched, cv2.GaussianBlur(dilated, (0, 0), 1))


def add_synthetic_defect(crop: Image, rng: np.random.Generator) -> tuple[Image, Image]:
    """Return `crop` with a darker or brighter spot or scratch, and the mask of that."""
    mask = np.zeros(crop.shape[:2], np.uint8)
    centre = CROP_SIDE // 2 + rng.integers(-MAX_SHIFT, MAX_SHIFT + 1, 2)
    size = np.exp(rng.uniform(np.log(2), np.log(14)))
    if rng.random() < 0.5:
        points = centre + np.cumsum(rng.normal(rng.normal(0, size / 2, 2), size / 2, (5, 2)), 0)
        polyline = np.vstack([centre, points]).astype(np.int32)
        cv2.polylines(mask, [polyline], False, (255,), int(rng.integers(1, 4)), cv2.LINE_AA)
    else:
        axes = 2 * size, 2 * size * rng.uniform(0.5, 1)
        cv2.ellipse(mask, (centre.tolist(), axes, rng.uniform(0, 180)), (255,), -1, cv2.LINE_AA)
    level = crop[mask > 0].mean()
    contrast = rng.uniform(20, 70) + 2 * crop[mask > 0].std()
    sign = 1 if level < contrast or (level + contrast < 255 and rng.random() < 0.4) else -1
    return _blend(crop, crop + np.float32(sign * contrast), mask), mask


def _blend(background: Image, foreground: Floats, alpha: Image) -> Image:
    weights = alpha[..., None] / np.float32(255)
    blended: Image = (background * (1 - weights) + foreground * weights).clip(0, 255)
    return blended.astype(np.uint8)


def _draw_index(weights: Floats, rng: np.random.Generator) -> int:
    return int(rng.choice(len(weights), p=weights / weights.sum(dtype=float)))


def _draw_warp(centre: Floats, flips: bool, rng: np.random.Generator) -> Floats:
    """Return an affine matrix (2, 3) that puts `centre` within MAX_SHIFT of the crop's centre.

    Half of the matrices need no interpolation, so that the head also sees the sensor's sharpness.
    """
    linear = np.diag(rng.choice([-1.0, 1.0], 2)) if flips else np.eye(2)
    if rng.random() < 0.5:
        rotation = cv2.getRotationMatrix2D((0, 0), rng.uniform(-10, 10), 1)[:, :2]
        linear = linear @ rotation * np.exp(rng.uniform(-0.25, 0.25, 2))
    target = CROP_SIDE // 2 + rng.uniform(-MAX_SHIFT, MAX_SHIFT, 2)
    return np.column_stack([linear, np.round(target - linear @ centre)])


def _crop(image: Image, warp: Floats) -> Image:
    """Outside the image the crop is black, as a tile's padding is."""
    crop = cv2.warpAffine(image, warp, (CROP_SIDE, CROP_SIDE))
    return crop.reshape(CROP_SIDE, CROP_SIDE, *image.shape[2:])


def _vary_exposure(crop: Image, rng: np.random.Generator) -> Image:
    gain, gamma = np.exp(rng.uniform(-0.3, 0.3)), np.exp(rng.uniform(-0.15, 0.15))
    table = (255 * gain * np.linspace(0, 1, 256) ** gamma).round().clip(0, 255).astype(np.uint8)
    return cv2.LUT(crop, table)


def _compute_coverage(mask: Image | None) -> Floats:
    """Return the fraction of each cell of the core that `mask` covers."""
    cell_count = CROP_CORE // CELL
    if mask is None:
        return np.zeros((cell_count, cell_count), np.float32)
    core = mask[CROP_MARGIN : -CROP_MARGIN - 1, CROP_MARGIN : -CROP_MARGIN - 1]
    coverage: Floats = core.reshape(cell_count, CELL, cell_count, CELL).mean((1, 3), np.float32)
    return coverage / 255
