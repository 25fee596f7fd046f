"""Taking frames from a source for calibration, where a missing one is an error."""

import time
from collections.abc import Iterator
from contextlib import closing

from edge_runtime.camera.controls import Controls
from edge_runtime.common.images import Image
from edge_runtime.errors import UserError
from edge_runtime.sources import Frame, Frames, open_camera, open_source

WARM_UP_FRAME_COUNT = 10
"""A camera's first frames were exposed before its new settings took effect."""
TIMEOUT_S = 10.0


def open_frames(camera: str | None, source: str | None, controls: Controls) -> Frames:
    if source:
        return open_source(source, timeout_s=TIMEOUT_S, controls=controls)
    return open_camera(camera or "", TIMEOUT_S, controls)


def sample_frames(frames: Frames, interval_s: float = 0) -> Iterator[tuple[Frame, Image]]:
    """Yield all of a recording, or a settled live source's frames at least `interval_s` apart."""
    deadline = 0.0
    with closing(frames):
        for frame in filter(None, frames):
            if frame.image is None:
                raise UserError(
                    f"{frame.source} gave no frame ({frame.fault}). Check it, or leave it out."
                )
            # Each wired trigger is a part, and a GenICam camera needs no warm-up.
            is_wired = frame.controls and frame.controls.has_hardware_trigger
            is_due = frame.number >= WARM_UP_FRAME_COUNT and time.monotonic() >= deadline
            if not frame.live or is_wired or is_due:
                deadline = time.monotonic() + interval_s
                yield frame, frame.image
