"""Measuring a lens's distortion from images of a chessboard (Zhang, 2000)."""

from collections.abc import Sequence

import cv2
import numpy as np

from edge_runtime.camera.camera_file import Lens, Region
from edge_runtime.common.images import Image
from edge_runtime.errors import UserError

MIN_VIEW_COUNT = 3
MAX_ERROR_PX = 1.0
# Few parameters, as a board that always lies flat on the belt constrains no more.
RADIAL_ONLY = cv2.CALIB_FIX_ASPECT_RATIO | cv2.CALIB_ZERO_TANGENT_DIST | cv2.CALIB_FIX_K3


def find_corners(image: Image, board: tuple[int, int]) -> Image | None:
    """Return the (columns × rows, 2) inner corners of a chessboard that is wholly in view."""
    grey = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) if image.shape[2:] == (3,) else image
    grey = cv2.convertScaleAbs(grey, alpha=255 / max(1, int(grey.max())))
    is_found, corners = cv2.findChessboardCornersSB(grey, board)
    return corners.reshape(-1, 2) if is_found else None


def fit_lens(
    views: Sequence[Image], board: tuple[int, int], size: tuple[int, int]
) -> tuple[Lens, float]:
    """Return the lens and its root mean square error in pixels. `size` is width, height."""
    columns, rows = board
    if len(views) < MIN_VIEW_COUNT:
        raise UserError(
            f"Found a chessboard with {columns}x{rows} inner corners in {len(views)} images, "
            f"and need {MIN_VIEW_COUNT}. Check --corners, and keep the board in view and sharp."
        )
    grid = np.array([(x, y, 0) for y in range(rows) for x in range(columns)], np.float32)
    # OpenCV's own first guess at the focal length divides by the boards' tilt, which may be 0.
    guess = np.array([[max(size), 0, size[0] / 2], [0, max(size), size[1] / 2], [0, 0, 1]])
    flags = RADIAL_ONLY | cv2.CALIB_USE_INTRINSIC_GUESS
    error, matrix, distortion, *_ = cv2.calibrateCamera(
        [grid] * len(views), views, size, guess, np.zeros(5), flags=flags
    )
    if not error <= MAX_ERROR_PX or not matrix[0, 0] > 0:
        raise UserError(
            f"The lens model misses the chessboard's corners by {error:.1f} px, and "
            f"{MAX_ERROR_PX:g} is allowed. Use a flat, rigid board, and hold it still. "
            "Fisheye lenses are not supported."
        )
    k1, k2 = distortion.ravel()[:2].tolist()
    return Lens(float(matrix[0, 0]), (float(matrix[0, 2]), float(matrix[1, 2])), k1, k2), error


def compute_coverage(views: Sequence[Image], region: Region) -> float:
    """The fraction of the region that lies among the corners seen. Elsewhere it extrapolates."""
    mask = np.zeros((region.height, region.width), np.uint8)
    points = np.concatenate(views) - (region.x, region.y)
    cv2.fillConvexPoly(mask, cv2.convexHull(points.astype(np.int32)), [1])
    return float(mask.mean())
