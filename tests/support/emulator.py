"""Basler's camera emulator playing image files. PYLON_CAMEMU=N gives genicam:0815-0000 and up."""

from pathlib import Path

import msgspec

from edge_runtime.camera.camera_file import CameraFile
from edge_runtime.camera.controls import Controls


def create_emulator_controls(
    image_directory: Path, width: int = 64, height: int = 48, features=(), **controls
) -> Controls:
    """Each exposure shows the next file of `image_directory`, in name order and in a loop."""
    playback = "TestImageSelector=Off", "ImageFileMode=On", f"ImageFilename={image_directory}"
    defaults = {"pixel_format": "BGR8Packed", "exposure": 100.0}
    return Controls(width, height, features=(*playback, *features), **defaults | controls)


def write_emulator_camera_file(path: Path, image_directory: Path, *size: int, **controls) -> Path:
    controls = create_emulator_controls(image_directory, *size, **controls)
    camera = CameraFile(width=controls.width, height=controls.height, controls=controls)
    path.write_bytes(msgspec.json.encode(camera))
    return path
