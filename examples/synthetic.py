"""Draws synthetic brushed-metal surfaces, with and without defects."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from edge_runtime.common.images import Image

CLASSES = "good", "pits", "scratch", "stain"


def draw_surface(label: str, random: np.random.Generator, side: int = 128) -> Image:
    grain = cv2.blur(random.normal(0, 14, (side, side)), (9, 1))
    light = cv2.resize(random.normal(140, 7, (3, 3)), (side, side), interpolation=cv2.INTER_CUBIC)
    marks = np.zeros((side, side))

    def draw_position() -> list[int]:
        return [int(value) for value in random.integers(side // 8, side * 7 // 8, 2)]

    if label == "pits":
        for _ in range(random.integers(8, 20)):
            cv2.circle(marks, draw_position(), int(random.integers(2, 4)), [-70], -1)
    elif label == "scratch":
        for _ in range(random.integers(2, 4)):
            cv2.line(
                marks,
                (draw_position()[0], 0),
                (draw_position()[0], side),
                [60],
                int(random.integers(1, 3)),
            )
    elif label == "stain":
        for _ in range(3):
            radii = [int(value) for value in random.integers(side // 10, side // 4, 2)]
            cv2.ellipse(marks, draw_position(), radii, random.uniform(0, 180), 0, 360, [-45], -1)
    softened = cv2.GaussianBlur(marks, (0, 0), 2 if label == "stain" else 0.7)
    return np.clip(grain + light + softened, 0, 255).astype(np.uint8)


def write_dataset(
    directory: Path,
    count: int,
    wrong: float,
    seed: int,
    side: int = 128,
    classes: Sequence[str] = CLASSES,
) -> None:
    """Write `count` images of each class, named after it; the fraction `wrong` is mislabelled."""
    random = np.random.default_rng(seed)
    for label in classes:
        for index in range(count):
            others = [other for other in classes if other != label]
            class_directory = directory / (
                random.choice(others) if index < wrong * count else label
            )
            class_directory.mkdir(parents=True, exist_ok=True)
            content = cv2.imencode(".png", draw_surface(label, random, side))[1]
            (class_directory / f"{label}_{index}.png").write_bytes(content.tobytes())
