"""Rendered parts with spots of known size at a known pose, and a model that finds dark spots."""

from typing import NamedTuple

import cv2
import numpy as np

OUTLINE = np.array([(23, 30), (77, 30), (77, 54), (58, 54), (58, 70), (23, 70)]) / 100
"""An L-shaped bracket, in fractions of the frame's side."""
SUPERSAMPLING = 4


class Spot(NamedTuple):
    x: float
    y: float
    length: float
    aspect_ratio: float = 1.0
    angle_deg: float = 0.0
    contrast: float = -70.0


def create_transform(side, shift=(0, 0), angle_deg=0):
    """The matrix that turns the part clockwise about the frame's centre, then shifts it."""
    matrix = cv2.getRotationMatrix2D((side / 2, side / 2), -angle_deg, 1)
    matrix[:, 2] += shift
    return matrix


def sample_transform(random, side):
    return create_transform(side, random.uniform(-0.1, 0.1, 2) * side, random.uniform(-15, 15))


def sample_spots(random, side, count):
    """Elliptical spots of 7 to 30 px, at least 10 px from each other and 6 px from the edge."""
    spots = []
    while len(spots) < count:
        x, y = random.uniform(0, side, 2)
        spot = Spot(x, y, *random.uniform((7, 0.6, 0, -90), (30, 1, 180, -45)))
        depth = cv2.pointPolygonTest(np.float32(OUTLINE * side), (x, y), True)
        gaps = [np.hypot(x - o.x, y - o.y) - (spot.length + o.length) / 2 for o in spots]
        if depth > spot.length / 2 + 6 and min(gaps, default=10) >= 10:
            spots.append(spot)
    return spots


def _draw_coverage(points, transform, side):
    """The fraction of each pixel that lies inside a polygon."""
    canvas = np.zeros((side * SUPERSAMPLING,) * 2, np.uint8)
    corners = (cv2.transform(np.float64(points)[None], transform) + 0.5) * SUPERSAMPLING - 0.5
    cv2.fillPoly(canvas, np.int32(corners * 256), 255, shift=8)
    return cv2.resize(canvas, (side, side), interpolation=cv2.INTER_AREA) / np.float32(255)


def render_part(side, spots=(), transform=None, seed=0, outline=OUTLINE):
    """Return a grey frame and the mask of its spots. The part's texture depends on `seed` alone."""
    transform = create_transform(side) if transform is None else transform
    random = np.random.default_rng(seed)
    grain = cv2.blur(random.normal(0, 10, (side, side)).astype(np.float32), (7, 2))
    surface = random.uniform(150, 180) + cv2.warpAffine(grain, transform, (side, side))
    mask = np.zeros((side, side), np.uint8)
    for spot in spots:
        angles = np.linspace(0, 2 * np.pi, 48)
        rim = (np.cos(angles) + 1j * spot.aspect_ratio * np.sin(angles)) * spot.length / 2
        rim = rim * np.exp(1j * np.radians(spot.angle_deg)) + complex(spot.x, spot.y)
        coverage = _draw_coverage(np.c_[rim.real, rim.imag], transform, side)
        surface += spot.contrast * coverage
        mask[coverage > 0.5] = 255
    light = 60 + (surface - 60) * _draw_coverage(outline * side, transform, side)
    noise = np.random.default_rng([seed, *np.frombuffer(transform, np.uint32)]).normal(
        0, 2, light.shape
    )
    frame = cv2.GaussianBlur(light, (0, 0), 0.7) + noise
    return frame.round().clip(0, 255).astype(np.uint8), mask
