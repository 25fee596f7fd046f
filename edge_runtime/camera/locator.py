"""Finding a part's position and angle in a frame, from a template of its reference pose.

A correlation over all angles at a coarse scale gives candidates, which Gauss-Newton steps on the
template's edges refine (inverse compositional alignment; Baker and Matthews, 2004). Points are
complex numbers x + iy in full-resolution pixels, so a rotation is a product.
"""

import cmath
import math
from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.camera.camera_file import PartReference, Region
from edge_runtime.common.images import Image, encode_image
from edge_runtime.errors import FrameError, UserError

FINE_DIAMETER, MIDDLE_DIAMETER, SEARCH_DIAMETER = 256, 88, 22
"""The part's largest diameter, in pixels, at the three scales of the search."""
SEARCH_ANGLES = np.radians(np.arange(-180, 180, 15))
POLAR_ANGLE_COUNT = 180
EDGE_POINT_COUNT = 400
MAX_ITERATIONS = 10
MIN_CORRELATION = 0.6
SYMMETRIC_CORRELATION = 0.8
"""A part is nearly symmetric if a rotation of its template correlates with it this well."""
WINDOW_MARGIN = 0.08


class Pose(NamedTuple):
    """The centre of the part, and its clockwise rotation from the reference."""

    center: complex
    angle_rad: float


def create_reference(image: Image, outline: Image) -> PartReference:
    """Describe the part within the convex polygon `outline` (N, 2) of the corrected `image`."""
    points = outline.round().astype(np.int32)
    diameter = 2 * cv2.minEnclosingCircle(points)[1]
    level, margin = count_halvings(diameter, FINE_DIAMETER), math.ceil(WINDOW_MARGIN * diameter)
    left, top = (points.min(0) - margin).clip(min=0).tolist()
    right, bottom = np.minimum(points.max(0) + margin + 1, image.shape[1::-1]).tolist()
    window = Region(left, top, right - left, bottom - top)
    template = encode_image(reduce_image(image[window.slices], level), ".png")
    return PartReference([(x, y) for x, y in points.tolist()], window, template, level)


def count_halvings(size: float, max_size: float) -> int:
    return max(0, math.ceil(math.log2(size / max_size)))


def reduce_image(image: Image, level: int) -> Image:
    """Return `image` in grey, halved `level` times."""
    for _ in range(level):
        even = image[: image.shape[0] // 2 * 2, : image.shape[1] // 2 * 2]
        image = cv2.resize(even, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) if image.shape[2:] == (3,) else image


class _Band:
    """An image without sensor noise and uneven lighting, at `zoom` times the full resolution."""

    def __init__(self, image: Image, zoom: float, origin: complex = 0) -> None:
        smooth = cv2.GaussianBlur(image.astype(np.float32), (5, 5), 1)
        self.pixels: Image = smooth - cv2.blur(smooth, (9, 9))
        self.zoom, self._offset = zoom, (0.5 + 0.5j - origin) * zoom - (0.5 + 0.5j)

    def to_band(self, point: complex) -> complex:
        return point * self.zoom + self._offset

    def from_band(self, point: complex) -> complex:
        return (point - self._offset) / self.zoom

    def sample(self, offsets: Image, pose: Pose) -> Image:
        """Interpolate at `offsets` (rows, columns) from the pose, given in this band's pixels."""
        points = offsets * cmath.rect(1, pose.angle_rad) + self.to_band(pose.center)
        coordinates = points.astype(np.complex64).view(np.float32).reshape(*points.shape, 2)
        return cv2.remap(self.pixels, coordinates, None, cv2.INTER_LINEAR)


class _Template:
    """The strongest edges of the reference at one scale, for refining a pose."""

    def __init__(self, band: _Band, outline: Image, center: complex) -> None:
        corners = np.array([band.to_band(complex(x, y)) for x, y in outline]).round()
        mask = np.zeros(band.pixels.shape, np.uint8)
        cv2.fillPoly(mask, [np.stack([corners.real, corners.imag], 1).astype(np.int32)], [1])
        self.mask = cv2.dilate(mask, np.ones((5, 5), np.uint8))
        rows, columns = np.nonzero(self.mask)
        offsets = columns + 1j * rows - band.to_band(center)
        self.radius = float(np.abs(offsets).max())
        dx, dy = (cv2.Scharr(band.pixels, -1, *order, scale=1 / 32) for order in ((1, 0), (0, 1)))
        gradients, values = (dx + 1j * dy)[rows, columns], band.pixels[rows, columns]
        turns = (gradients * np.conj(1j * offsets)).real / self.radius
        # Half of the points are chosen for the angle, which a round part's edge says nothing about.
        chosen = np.union1d(*(np.argsort(-abs(v))[:EDGE_POINT_COUNT] for v in (gradients, turns)))
        self._offsets, self._values = offsets[None, chosen], _normalize(values[chosen])
        norm = max(float(values[chosen].std()) * len(chosen) ** 0.5, 1e-6)
        self._jacobian = np.stack([gradients.real, gradients.imag, turns])[:, chosen] / norm
        self._damping = np.eye(3) * (1e-3 * np.square(self._jacobian).sum() + 1e-12)

    def refine_pose(self, band: _Band, pose: Pose, tolerance: float) -> tuple[float, Pose]:
        """Return the correlation and the locally best pose; stop at a step below `tolerance`."""
        for _ in range(MAX_ITERATIONS):
            values = _normalize(band.sample(self._offsets, pose)[0])
            correlation = float(values @ self._values)
            errors = values - correlation * self._values
            # Cauchy weights keep a defect from pulling the pose.
            variance = max(1 - correlation**2, 1e-6) / len(errors)
            weighted = self._jacobian / (1 + errors * errors / (4 * variance))
            step = np.linalg.solve(weighted @ self._jacobian.T + self._damping, weighted @ errors)
            dx, dy, turn = (step / max(correlation, 0.5)).tolist()
            shift = complex(dx, dy) * cmath.rect(1 / band.zoom, pose.angle_rad)
            pose = Pose(pose.center - shift, pose.angle_rad - turn / self.radius)
            if math.hypot(dx, dy, turn) < tolerance:
                break
        return correlation, pose


def _normalize(values: Image) -> Image:
    centered: Image = values - values.sum() / values.size
    return centered / max(float(np.vdot(centered, centered)) ** 0.5, 1e-6)


class Locator:
    """Finds one part in frames of `shape` (height, width)."""

    def __init__(self, reference: PartReference, shape: tuple[int, int]) -> None:
        content = np.frombuffer(reference.template or b"\0", np.uint8)
        image = cv2.imdecode(content, cv2.IMREAD_ANYDEPTH)
        outline = np.array(reference.outline, np.float32)
        moments = cv2.moments(outline)
        if image is None or moments["m00"] < 1:
            raise UserError("The camera file's `part` is corrupt. Give --locate again.")
        self.center = complex(moments["m10"], moments["m01"]) / moments["m00"]
        """The centre of the part in the reference pose."""
        diameter = 2 * cv2.minEnclosingCircle(outline)[1]
        self._level, self._search_zoom = reference.level, min(1, SEARCH_DIAMETER / diameter)
        self._middle_level = max(self._level, count_halvings(diameter, MIDDLE_DIAMETER))
        origin = complex(reference.window.x, reference.window.y)
        middle, coarse = self._create_bands(image, origin)
        self._middle = _Template(middle, outline, self.center)
        self._symmetry = _Symmetry.detect(middle, self._middle, self.center)
        if self._symmetry:
            self.center = self._symmetry.center
            self._middle = _Template(middle, outline, self.center)
        self._fine = _Template(_Band(image, 0.5**self._level, origin), outline, self.center)

        coarse.pixels *= _Template(coarse, outline, self.center).mask
        self._dft_size = [cv2.getOptimalDFTSize(int(side * coarse.zoom) + 3) for side in shape]
        rows, columns = (np.fft.fftfreq(side, 1 / side) for side in self._dft_size)
        offsets = columns + 1j * rows[:, None]  # The centre is wrapped to the origin.
        rotated = (coarse.sample(offsets, Pose(self.center, -angle)) for angle in SEARCH_ANGLES)
        self._spectra = [cv2.dft(_normalize(template)) for template in rotated]

    def find_pose(self, image: Image) -> Pose:
        """Raise FrameError if nothing in `image` resembles the part."""
        reduced = reduce_image(image, self._level)
        middle, coarse = self._create_bands(reduced)
        refined = [self._middle.refine_pose(middle, pose, 0.1) for pose in self._search(coarse)]
        correlation, pose = max(refined, key=lambda result: result[0])
        if self._symmetry:
            pose = Pose(pose.center, self._symmetry.find_angle(middle, pose.center))
            correlation, pose = self._middle.refine_pose(middle, pose, 0.1)
        if not correlation >= MIN_CORRELATION:
            raise FrameError(
                "no_part",
                "Nothing in the frame matches the camera file's reference part with a correlation "
                f"of {MIN_CORRELATION}. Check the part and the light, or give --locate again.",
            )
        scale, radius = 2**self._level, int(self._fine.radius) + 10
        left, top = (max(0, int(v / scale) - radius) for v in (pose.center.real, pose.center.imag))
        if not (crop := reduced[top : top + 2 * radius, left : left + 2 * radius]).size:
            return pose
        fine = _Band(crop, 1 / scale, complex(left, top) * scale)
        center, angle = self._fine.refine_pose(fine, pose, 0.05)[1]
        return Pose(center, math.remainder(angle, math.tau))

    def compute_transform(self, pose: Pose) -> Image:
        """The (2, 3) matrix that maps points of the reference to those of a part at `pose`."""
        turn = cmath.rect(1, pose.angle_rad)
        shift = pose.center - turn * self.center
        return np.array([[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag]])

    def _create_bands(self, reduced: Image, origin: complex = 0) -> tuple[_Band, _Band]:
        middle, zoom = (
            reduce_image(reduced, self._middle_level - self._level),
            0.5**self._middle_level,
        )
        factor = self._search_zoom / zoom
        coarse = cv2.resize(middle, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
        return _Band(middle, zoom, origin), _Band(coarse, self._search_zoom, origin)

    def _search(self, band: _Band) -> list[Pose]:
        """Return the best pose, and the best at a clearly different angle if it comes close."""
        padded, pixels = np.zeros(self._dft_size, np.float32), band.pixels
        # Limiting the contrast keeps a bright fixture from outweighing the part.
        energy = cv2.sqrt(cv2.blur(pixels * pixels, (9, 9)).clip(min=0))
        padded[: pixels.shape[0], : pixels.shape[1]] = pixels / (energy + energy.mean() + 1e-6)
        spectrum, peaks = cv2.dft(padded), []
        for angle, template in zip(SEARCH_ANGLES.tolist(), self._spectra, strict=True):
            product = cv2.mulSpectrums(spectrum, template, 0, conjB=True)
            _, peak, _, (x, y) = cv2.minMaxLoc(cv2.idft(product, flags=cv2.DFT_REAL_OUTPUT))
            peaks.append((peak, x, y, angle))
        best = max(peaks)
        other = max(peak for peak in peaks if math.cos(peak[3] - best[3]) < 0.7)
        is_close = other[0] > 0.8 * best[0] and not self._symmetry
        candidates = [best, other] if is_close else [best]
        return [Pose(band.from_band(complex(x, y)), angle) for _, x, y, angle in candidates]


class _Symmetry:
    """Resolves the angle of a nearly symmetric part from features too small for the search."""

    def __init__(self, band: _Band, template: _Template, center: complex) -> None:
        self.center = center
        self._angles = np.fft.fftfreq(POLAR_ANGLE_COUNT) * math.tau
        radii = np.arange(2, template.radius, 1.5)[:, None]
        self._offsets = radii * np.exp(1j * self._angles)
        rings = band.sample(self._offsets, Pose(center, 0))
        self._spectrum = np.conj(np.fft.rfft(rings * radii))
        self._autocorrelation = self._correlate(band, center)

    @staticmethod
    def detect(band: _Band, template: _Template, center: complex) -> "_Symmetry | None":
        """Return None unless a rotation by a third of a turn or more maps the part onto itself."""
        estimate = _Symmetry(band, template, center)
        scores = np.where(abs(estimate._angles) > 2, estimate._autocorrelation, -1)
        start = Pose(center, float(estimate._angles[scores.argmax()]))
        correlation, pose = template.refine_pose(band, start, 0.01)
        turn = cmath.rect(1, pose.angle_rad)
        if correlation < SYMMETRIC_CORRELATION or abs(1 - turn) < 1:
            return None
        return _Symmetry(band, template, (pose.center - turn * center) / (1 - turn))

    def find_angle(self, band: _Band, center: complex) -> float:
        """Return the smallest of the rotations that the frame does not tell apart."""
        scores = self._correlate(band, center)
        # A true feature costs a wrong angle as much as it does in the reference; noise costs less.
        expected = np.roll(self._autocorrelation, scores.argmax())
        equivalent = (scores >= (1 + expected) / 2 - 0.002) & (expected > SYMMETRIC_CORRELATION)
        return float(min(self._angles[equivalent].tolist(), key=abs, default=0))

    def _correlate(self, band: _Band, center: complex) -> Image:
        """The correlation with the reference at each angle, relative to the highest."""
        spectrum = np.fft.rfft(band.sample(self._offsets, Pose(center, 0)))
        scores: Image = np.fft.irfft((spectrum * self._spectrum).sum(0))
        return scores / max(float(scores.max()), 1e-9)
