"""Measuring the scale, the part's reference pose and the ignore mask from raw frames."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from edge_runtime.camera.camera_file import CameraFile, PartReference, Region
from edge_runtime.camera.correction import Correction
from edge_runtime.camera.locator import count_halvings, create_reference, reduce_image
from edge_runtime.common.images import Image, encode_image, read_image
from edge_runtime.errors import UserError

SEGMENTATION_SIDE = 512
MIN_PART_SIDE = 16
MAX_SCALE_SPREAD = 0.03


def measure_square_px(views: Sequence[Image], board: tuple[int, int], optics: Correction) -> float:
    """Return the side of a chessboard's squares in corrected pixels, from its raw corners."""
    sides = []
    for corners in views:
        grid = optics.map_from_frame(corners).reshape(board[1], board[0], 2)
        sides += [np.linalg.norm(np.diff(grid, axis=axis), axis=2).mean(axis) for axis in (0, 1)]
    low, side, high = np.quantile(np.concatenate(sides), [0, 0.5, 1])
    if high - low > 2 * MAX_SCALE_SPREAD * side:
        raise UserError(
            f"The chessboard's squares measure {low:.1f} to {high:.1f} px, so there is no single "
            "scale. Lay the board flat at the height of the part's surface, square to the camera "
            "and inside the --roi."
        )
    return float(side)


def measure_part(frame: Image, box: Region | None, optics: Correction) -> PartReference:
    """Describe the part in the raw `frame`: inside `box`, or else wherever it is."""
    image = optics.correct_optics(frame)
    if box is None:
        outline = find_outline(image)
    else:
        corners = np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * (box.width - 1, box.height - 1)
        outline = optics.map_from_reference(corners + np.array([box.x, box.y], float))
        outline = outline.clip(0, np.subtract(image.shape[1::-1], 1))
    if np.ptp(outline, axis=0).min() < MIN_PART_SIDE:
        raise UserError(f"The part spans under {MIN_PART_SIDE} pixels. Check --part and --roi.")
    return create_reference(image, outline)


def find_outline(image: Image) -> Image:
    """Return the convex hull (N, 2) of what differs from the background along the border."""
    level = count_halvings(max(image.shape[:2]), SEGMENTATION_SIDE)
    planes = [reduce_image(plane, level) for plane in cv2.split(image)]
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in planes[0].shape), indexing="ij")
    pixels = np.dstack([cv2.GaussianBlur(plane.astype(np.float32), (0, 0), 1) for plane in planes])
    terms = np.dstack([x**0, x, y, x * y, x * x + y * y])
    border = np.maximum(np.abs(x), np.abs(y)) > 0.94
    background = terms @ np.linalg.lstsq(terms[border], pixels[border], rcond=None)[0]
    difference = np.abs(pixels - background).max(2)
    threshold = max(8 * np.median(difference[border]), 0.25 * np.quantile(difference, 0.995), 2)
    labels, stats = cv2.connectedComponentsWithStats((difference > threshold).view(np.uint8))[1:3]
    areas = stats[:, cv2.CC_STAT_AREA] * (np.arange(len(stats)) > 0)
    foreground = (areas > max(30, 0.05 * areas.max()))[labels]
    if not foreground.any() or foreground[1:-1, 1:-1].sum() < foreground.sum():
        raise UserError(
            "--locate found no part that is surrounded by a plain background. "
            "Give the part's bounding box as --part X,Y,W,H."
        )
    hull = cv2.convexHull(cv2.findNonZero(foreground.view(np.uint8)))
    return np.asarray((hull.reshape(-1, 2) + 0.5) * 2.0**level - 0.5)


def encode_ignore_mask(areas: Sequence[Region | Path], camera: CameraFile) -> bytes:
    """Unite rectangles and the white pixels of mask images into one PNG of the frame's size."""
    mask = np.zeros((camera.height, camera.width), np.uint8)
    for area in areas:
        if isinstance(area, Region):
            if not mask[area.slices].size:
                raise UserError(f"--ignore at {area.x},{area.y} lies outside the frame.")
            mask[area.slices] = 255
            continue
        pixels = np.atleast_3d(read_image(area)).min(2)
        if pixels.shape != mask.shape:
            raise UserError(
                f"--ignore {area} has {pixels.shape[1]}×{pixels.shape[0]} pixels, and a raw frame "
                f"has {camera.width}×{camera.height}. Paint it on a copy of the reference frame."
            )
        white = pixels > pixels.max() // 2
        if np.mean((pixels > 0.1 * pixels.max()) & (pixels < 0.9 * pixels.max())) > 0.05:
            raise UserError(f"--ignore {area} has grey areas. Use white to ignore, black to keep.")
        mask[white] = 255
    return encode_image(mask, ".png", cv2.IMWRITE_PNG_BILEVEL, 1)
