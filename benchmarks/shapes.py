"""Synthetic data sets of shapes that no default was tuned on."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from benchmarks.datasets import WORK
from edge_runtime.common.images import Image


@dataclass(frozen=True)
class Shape:
    images: int
    classes: int
    height: int
    width: int
    colour: bool

    def __str__(self) -> str:
        format_name = "colour JPEG" if self.colour else "grey PNG"
        return f"{self.images} × {self.width}×{self.height} {format_name}, {self.classes} classes"

    @property
    def directory(self) -> Path:
        return WORK / "shapes" / f"{self.images}-{self.classes}-{self.width}x{self.height}"

    def draw(self, label: int, random: np.random.Generator) -> Image:
        """A weave whose direction, pitch and tint are those of its class."""
        own = np.random.default_rng(label)
        angle, turns = np.pi * label / self.classes, own.uniform(6, 24)
        y, x = (
            np.linspace(0, 2 * np.pi * turns, n, dtype=np.float32)
            for n in (self.height, self.width)
        )
        weave = np.sin(np.add.outer(y * np.sin(angle), x * np.cos(angle)) + random.uniform(0, 7))
        blotches = cv2.resize(random.normal(120, 12, (40, 40)), (self.width, self.height))
        light = (blotches + 25 * weave + random.integers(-6, 7, weave.shape))[..., None]
        tint = own.uniform(0.6, 1.2, 3 if self.colour else 1)
        return np.asarray(np.clip(light * tint, 0, 255), np.uint8)

    def write(self) -> list[Path]:
        """Write `photos/`, with a tenth of the labels drawn at random, and return the files."""
        random = np.random.default_rng(0)
        for number in range(0 if self.directory.exists() else self.images):
            label = number % self.classes
            filed = random.integers(self.classes) if random.random() < 0.1 else label
            directory = self.directory / "photos" / (f"weave{filed}" if filed else "good")
            directory.mkdir(parents=True, exist_ok=True)
            name = f"{number}.{'jpg' if self.colour else 'png'}"
            cv2.imwrite(str(directory / name), self.draw(label, random))
        return sorted(self.directory.glob("photos/*/*"))


SHAPES = {
    "small": Shape(60, 2, 112, 160, False),
    "tenfold": Shape(600, 2, 112, 160, False),
    "classes": Shape(600, 50, 144, 144, True),
    "large": Shape(40, 4, 1944, 2592, True),
}
