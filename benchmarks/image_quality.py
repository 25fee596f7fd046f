"""The image quality checks alone: false faults, detection of degraded images, and time.

python -m benchmarks.image_quality
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable

import cv2
import numpy as np

from benchmarks.datasets import SETS, Benchmark
from benchmarks.figures import markdown
from calibration.quality_limits import fit_quality_limits
from edge_runtime.common.images import Image, read_image
from edge_runtime.diagnostics.drift import DriftDetector
from edge_runtime.inspection.image_quality import (
    History,
    QualityLimits,
    find_quality_fault,
    measure_quality,
)
from edge_runtime.model.input_spec import InputSpec, to_model_input
from edge_runtime.protocol.messages import Finding
from trainer.data.input_sizes import SizePolicy

DEGRADED_PER_FOLD = 40
DEFAULT_SIDE = 299
RANDOM = np.random.default_rng(0)


def add_sensor_noise(light: Image, noise: float = 2) -> Image:
    """Quantize `light` with Gaussian noise of `noise` grey levels."""
    noisy = light + noise * RANDOM.standard_normal(light.shape, np.float32)
    pixels: Image = np.clip(noisy, 0, 255).round().astype(np.uint8)
    return pixels


def render_blank(image: Image, falloff: float = 0) -> Image:
    """No part, at the part's brightness, vignetted as cos⁴: 0.1 takes 30% off the corners."""
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in image.shape), indexing="ij")
    light: Image = image.mean() / (1 + falloff * (x * x + y * y)) ** 2
    return light


def defocus_image(image: Image, fraction: float) -> Image:
    """Blurred with a standard deviation of `fraction` of the image's side."""
    return cv2.GaussianBlur(image, (0, 0), fraction * image.size**0.5)


def erase_rows(image: Image, level: int) -> Image:
    """A tenth of the rows lost to one level."""
    top, erased = int(RANDOM.integers(len(image) * 9 // 10)), image.copy()
    erased[top : top + len(image) // 10] = level
    return erased


def compress_jpeg(image: Image) -> Image:
    jpeg = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, 80])[1]
    return np.array(cv2.imdecode(jpeg, cv2.IMREAD_GRAYSCALE))


DEGRADATIONS: dict[str, Callable[[Image], Image]] = {
    "lens cap": lambda image: add_sensor_noise(np.full(image.shape, 6.0), 3),
    "light at 5%": lambda image: add_sensor_noise(0.05 * image),
    "glare, 8 times the light": lambda image: add_sensor_noise(8.0 * image),
    "green frame": lambda image: np.full((*image.shape, 3), (0, 135, 0), np.uint8),
    "blank, noise 3": lambda image: add_sensor_noise(render_blank(image), 3),
    "blank, noise 10": lambda image: add_sensor_noise(render_blank(image), 10),
    "blank, vignetted": lambda image: add_sensor_noise(render_blank(image, 0.1), 4),
    "blank, vignetted, JPEG": lambda image: compress_jpeg(
        add_sensor_noise(render_blank(image, 0.1), 4)
    ),
    "a tenth lost to black": lambda image: erase_rows(image, 0),
    "a tenth lost to grey": lambda image: erase_rows(image, 128),
    "blur 8%": lambda image: add_sensor_noise(defocus_image(image, 0.08)),
    "blur 4%": lambda image: add_sensor_noise(defocus_image(image, 0.04)),
    "blur 4%, JPEG": lambda image: compress_jpeg(add_sensor_noise(defocus_image(image, 0.04))),
    "blur 2%": lambda image: add_sensor_noise(defocus_image(image, 0.02)),
    "blur 1%": lambda image: add_sensor_noise(defocus_image(image, 0.01)),
}
REAL, FROZEN = "real test images", "frozen"


def is_fault(tile: Image, limits: QualityLimits, history: History | None = None) -> bool:
    return bool(
        find_quality_fault(measure_quality(tile), limits) or (history and history.repeats(tile))
    )


def count_faults(data: Benchmark, images: list[Image], input_spec: InputSpec) -> dict[str, str]:
    """Fit on each fold's training images and try its test images, as they are and degraded."""
    tiles = [to_model_input(image, input_spec) for image in images]
    fault_counts: Counter[str] = Counter()
    trial_counts: Counter[str] = Counter()
    for train, test in data.folds:
        limits, history = fit_quality_limits(tiles[row] for row in train), History()
        outcomes = {REAL: [is_fault(tiles[row], limits) for row in test]}
        sample_rows = RANDOM.choice(test, DEGRADED_PER_FOLD, replace=False)
        for name, degrade in DEGRADATIONS.items():
            outcomes[name] = [
                is_fault(to_model_input(degrade(images[row]), input_spec), limits)
                for row in sample_rows
            ]
        twice = [is_fault(tiles[row], limits, history) for row in sample_rows.repeat(2)]
        outcomes[FROZEN] = twice[1::2]
        fault_counts.update({name: sum(flags) for name, flags in outcomes.items()})
        trial_counts.update({name: len(flags) for name, flags in outcomes.items()})
    cells = {name: f"{fault_counts[name]}/{trial_counts[name]}" for name in trial_counts}
    cells[REAL] += f" ({fault_counts[REAL] / trial_counts[REAL]:.2%})"
    return cells | {"time, ms": f"{measure_time_ms(tiles):.3f}"}


def measure_time_ms(tiles: list[Image]) -> float:
    """What the checks and the drift detector add to a frame: the median of five rounds' means."""
    limits, rounds = fit_quality_limits(tiles[:100]), []
    drift = DriftDetector(["good", "bad"], reject_run=20)
    finding = Finding(verdict="pass", label="good", novelty=1.0, brightness=100.0)
    for _ in range(5):
        history, start_time = History(), time.perf_counter()
        for tile in tiles[:300]:
            history.require_same_size(tile)
            is_fault(tile, limits, history)
            drift.observe_finding(finding)
        rounds.append(1000 * (time.perf_counter() - start_time) / 300)
    return statistics.median(rounds)


def main() -> None:
    columns = {}
    for load in SETS.values():
        data = load()
        images = [read_image(path) for path in data.paths]
        images = [i if i.ndim == 2 else cv2.cvtColor(i, cv2.COLOR_BGR2GRAY) for i in images]
        height, width = np.median([image.shape for image in images], axis=0)
        sizes = SizePolicy(DEFAULT_SIDE, is_searched=True).list_sizes(height, width)
        for input_spec in (InputSpec(*size, 1) for size in (sizes[-1], sizes[0])):
            columns[f"{data.name} {input_spec.width}×{input_spec.height}"] = count_faults(
                data, images, input_spec
            )
    rows = [[name, *(c[name] for c in columns.values())] for name in next(iter(columns.values()))]
    print(markdown(["Faults among", *columns], rows))


if __name__ == "__main__":
    main()
