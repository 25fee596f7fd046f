"""Removing a lens's radial distortion from images and from coordinates."""

import cv2
import numpy as np

from edge_runtime.camera.camera_file import Lens, Region
from edge_runtime.common.images import Image
from edge_runtime.errors import UserError

MAX_STRETCH = 3


class Undistortion:
    """Maps `region` onto an image that is large enough to hold every one of its pixels."""

    def __init__(self, lens: Lens, region: Region) -> None:
        self._lens, self._center = lens, np.subtract(lens.centre, (region.x, region.y))
        right, bottom = region.width - 1, region.height - 1
        corners = np.array([(0, 0), (right, 0), (right, bottom), (0, bottom)])
        outline = subdivide_polygon(corners, 200) - self._center
        undistorted = _undistort_points(outline / lens.focal, lens) * lens.focal
        self._origin, end = np.floor(undistorted.min(axis=0)), np.ceil(undistorted.max(axis=0))
        width, height = (end - self._origin + 1).astype(int).tolist()
        self.shape = height, width
        source, target = (
            np.array([[lens.focal, 0, x], [0, lens.focal, y], [0, 0, 1]])
            for x, y in (self._center, -self._origin)
        )
        coefficients = np.array([lens.k1, lens.k2, 0, 0])
        self._maps = cv2.initUndistortRectifyMap(
            source, coefficients, np.eye(3), target, (width, height), cv2.CV_16SC2
        )

    def apply(self, image: Image) -> Image:
        # A black border would give a blank frame edges, which would pass the quality checks.
        return cv2.remap(image, *self._maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

    def undistort_points(self, points: Image) -> Image:
        """Map points (N, 2) inside the region to the undistorted image."""
        focal = self._lens.focal
        centered: Image = _undistort_points((points - self._center) / focal, self._lens) * focal
        return np.asarray(centered - self._origin)

    def distort_points(self, points: Image) -> Image:
        """The inverse of `undistort_points`."""
        centered, lens = points + self._origin, self._lens
        squares = np.square(centered / lens.focal).sum(1, keepdims=True)
        distorted: Image = centered * (1 + lens.k1 * squares + lens.k2 * squares**2) + self._center
        return distorted


def subdivide_polygon(corners: Image, count: int) -> Image:
    """Return `count` points along each edge, so that the edges can bend with a lens."""
    ends = np.roll(corners, -1, axis=0)
    return np.linspace(corners, ends, count, endpoint=False, axis=1).reshape(-1, 2)


def _undistort_points(points: Image, lens: Lens) -> Image:
    """Where points (N, 2), in focal lengths from the centre, would lie without distortion."""
    radii = np.maximum(np.hypot(*points.T), 1e-9)
    ideal = np.linspace(0, MAX_STRETCH * radii.max(), 4000)
    distorted = ideal * (1 + lens.k1 * ideal**2 + lens.k2 * ideal**4)
    end = int(np.argmax(distorted > radii.max())) + 1
    slopes = np.diff(distorted[:end]) / ideal[1]
    # Beyond its chessboards a fit can fold back, or compress so much that pixels are skipped.
    if end == 1 or slopes.min() < 1 / MAX_STRETCH or slopes.max() > 1.5:
        raise UserError(
            "The lens correction would lose pixels near the corners. Add images with the "
            "chessboard in the corners of the frame, or give a smaller --roi."
        )
    scaled: Image = points * (np.interp(radii, distorted[:end], ideal[:end]) / radii)[:, None]
    return scaled
