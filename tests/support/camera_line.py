"""A station on emulated cameras whose images identify the camera and the exposure."""

from functools import cache
from pathlib import Path

import cv2
import numpy as np

from edge_runtime.protocol.messages import Result
from tests.support.emulator import write_emulator_camera_file
from tests.support.stations import Station
from tests.support.tiny_model import add_sensor_noise, draw_part

SEQUENCE_LENGTHS = [7, 9, 10, 11]
"""Coprime, so that the combination of the cameras' images repeats only after 6,930 triggers."""
BRIGHTNESS_STEP = 3


def draw_exposure(camera_index: int, trigger_index: int, height=48, width=64) -> np.ndarray:
    """Image 0 of each sequence is defective. The brightness encodes the index in the sequence."""
    index = trigger_index % SEQUENCE_LENGTHS[camera_index]
    image = add_sensor_noise(draw_part("good" if index else "rust", height, width), camera_index)
    return cv2.add(image, np.full_like(image, BRIGHTNESS_STEP * index))


def create_emulated_station(directory: Path, camera_count: int, *options, size=(48, 64)) -> Station:
    tables = ["triggered = true"]
    for camera_index in range(camera_count):
        image_directory = directory / f"camera{camera_index}"
        image_directory.mkdir(parents=True)
        for index in range(SEQUENCE_LENGTHS[camera_index]):
            image = draw_exposure(camera_index, index, *size)
            cv2.imwrite(
                str(image_directory / f"{index:02}.png"), image, [cv2.IMWRITE_PNG_COMPRESSION, 0]
            )
        path = image_directory.with_suffix(".json")
        write_emulator_camera_file(path, image_directory, *size[::-1])
        tables += [
            f"[cameras.camera{camera_index}]",
            f'camera = "genicam:0815-{camera_index:04}"',
            f'camera_file = "{path.name}"',
        ]
    (directory / "station.toml").write_text("\n".join(tables))
    environment = {"PYLON_CAMEMU": str(camera_count)}
    return Station(directory, "--config", "station.toml", *options, env=environment)


@cache
def compute_brightness(camera_index: int, index: int) -> float:
    return cv2.cvtColor(draw_exposure(camera_index, index), cv2.COLOR_BGR2GRAY).mean()


def find_mismatch(result: Result, trigger_index: int) -> str | None:
    """Return how `result` differs from that of each camera's exposure number `trigger_index`."""
    for camera_index, (name, camera) in enumerate(result.cameras.items()):
        expected = compute_brightness(camera_index, trigger_index % SEQUENCE_LENGTHS[camera_index])
        if camera.frame != trigger_index or abs((camera.brightness or 0) - expected) > 1:
            return f"{name} of trigger {trigger_index}: expected brightness {expected}: {camera}"
    is_good = all(trigger_index % length for length in SEQUENCE_LENGTHS[: len(result.cameras)])
    if result.verdict != ("pass" if is_good else "reject"):
        return f"trigger {trigger_index} has the verdict {result.verdict} ({result.reason})"
    return None
