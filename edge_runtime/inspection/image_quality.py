"""Image quality checks, so that a failed camera or light never passes a part."""

from functools import lru_cache
from typing import Annotated, NamedTuple

import cv2
import msgspec
import numpy as np

from edge_runtime.camera.repeat_detector import RepeatDetector
from edge_runtime.common.images import Image
from edge_runtime.errors import FrameError

QUALITY_FAULT_REASONS = frozenset({"dark", "saturated", "flat", "blurred", "frozen", "resolution"})
"""The fault reasons that are determined from the image, before the network runs."""

CLIPPED_FROM = 250
BLANK_WINDOW = np.ones((9, 9), np.uint8)
TOLERATED_BLANK_PIXELS = 32
"""Compression leaves a few windows of one level in real images."""

Limit = Annotated[float, msgspec.Meta(ge=0)]


class QualityMetrics(NamedTuple):
    brightness: float
    """The mean grey level, 0 to 255."""
    clipped: float
    """The fraction of pixels that are white."""
    contrast: float
    """The standard deviation of the grey levels."""
    structure: float
    """The residual without noise and shading. Like the next two, relative to brightness."""
    medium: float
    """Detail of about 4 pixels."""
    fine: float
    """Detail of about 2 pixels."""
    clarity: float
    """Fine detail relative to that of single pixels. A sensor's noise alone gives 0.15 to 0.3."""
    blank: float = 0.0
    """The fraction of pixels in noise-free areas of one level, not white, as in a lost region."""


class QualityLimits(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The metrics of the training images, and the range in which a tile is still inspected."""

    low: QualityMetrics
    typical: QualityMetrics
    high: QualityMetrics
    min_brightness: Limit
    max_clipped: Limit
    min_structure: Limit
    min_medium: Limit
    min_fine: Limit
    min_clarity: Limit
    max_blank: Limit = 1.0


def measure_quality(tile: Image) -> QualityMetrics:
    """Measure a uint8 tile (H, W, C), grey or RGB."""
    grey = cv2.cvtColor(tile, cv2.COLOR_RGB2GRAY) if tile.shape[2] == 3 else tile[..., 0]
    brightness, contrast = (value.item() for value in cv2.meanStdDev(grey))
    white = grey >= CLIPPED_FROM
    clipped = int(np.count_nonzero(white)) / grey.size
    varied = np.logical_or(cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, BLANK_WINDOW), white)
    blank = max(0, grey.size - int(np.count_nonzero(varied)) - TOLERATED_BLANK_PIXELS) / grey.size
    pyramid: list[Image] = [grey.astype(np.float32)]
    for _ in range(3):
        pyramid.append(cv2.pyrDown(pyramid[-1]))
    strengths = *map(_measure_detail, pyramid[:3]), _measure_structure(pyramid[3])
    grain, fine, medium, structure = (round(s / max(brightness, 1), 6) for s in strengths)
    clarity = fine / max(grain, 1e-6)
    return QualityMetrics(brightness, clipped, contrast, structure, medium, fine, clarity, blank)


def _measure_detail(level: Image) -> float:
    """Return the RMS of the finest octave, scaled so that white noise gives its own std.

    A second Laplacian narrows the band, so that neither shading nor a blurred edge leaks in.
    """
    band = _crop_border(cv2.Laplacian(cv2.Laplacian(level, -1), -1), 3)
    return float(cv2.norm(band) / (26 * band.size**0.5))


def _measure_structure(level: Image) -> float:
    """Return the RMS distance from the nearest smooth surface, such as a lamp's shading."""
    inner = _crop_border(level, 1)
    surfaces, pixels = _get_polynomial_basis(*inner.shape), inner.ravel()
    return float(np.linalg.norm(pixels - surfaces @ (pixels @ surfaces)) / pixels.size**0.5)


@lru_cache(maxsize=8)
def _get_polynomial_basis(height: int, width: int) -> Image:
    """Return an orthonormal basis (pixels, 15) of the polynomials in x and y up to degree 4."""
    y, x = np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
    terms = [(x**i * y**j).ravel() for i in range(5) for j in range(5 - i)]
    return np.linalg.qr(np.transpose(terms))[0]


def _crop_border(level: Image, margin: int) -> Image:
    """Remove the margin, where a filter's mirrored border turns a slope into an edge."""
    height, width = level.shape
    margin = min(margin, (min(height, width) - 1) // 2)
    return level[margin : height - margin, margin : width - margin]


def find_quality_fault(metrics: QualityMetrics, limits: QualityLimits | None) -> str | None:
    """Return why a tile cannot be inspected, or None. One colour is a fault without limits too."""
    if limits is None:
        return None if metrics.contrast else "flat"
    if metrics.brightness < limits.min_brightness:
        return "dark"
    if metrics.clipped > limits.max_clipped:
        return "saturated"
    if not metrics.contrast or metrics.structure < limits.min_structure:
        return "flat"
    # Noise counts as detail in a defocused image, but then dominates the finest octave.
    is_noise_dominated = metrics.clarity < limits.min_clarity
    if is_noise_dominated or metrics.fine < limits.min_fine or metrics.medium < limits.min_medium:
        return "blurred"
    return "flat" if metrics.blank > limits.max_blank else None


class History:
    """The size and recent images of one live source. A recording may repeat and mix sizes."""

    def __init__(self) -> None:
        self._size: tuple[int, ...] | None = None
        self._repeat_detector = RepeatDetector()

    def require_same_size(self, image: Image) -> None:
        self._size = self._size or image.shape[:2]
        if image.shape[:2] != self._size:
            raise FrameError(
                "resolution",
                f"The camera changed from {self._size[1]}×{self._size[0]} to "
                f"{image.shape[1]}×{image.shape[0]}. Set it back, or restart the station.",
            )

    def repeats(self, tile: Image) -> bool:
        """Record `tile`, and return whether it equals a recent one."""
        return self._repeat_detector.check_repeat(tile)
