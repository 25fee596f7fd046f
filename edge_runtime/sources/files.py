"""Directories and video files, delivered completely and in order."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

import cv2

from edge_runtime.common.images import Image, format_path, read_image
from edge_runtime.errors import FrameError, UserError
from edge_runtime.sources.base import Frame, Frames
from edge_runtime.sources.containers import check_truncated

log = logging.getLogger(__name__)

MAX_CONSECUTIVE_FAILURES = 1000


def read_image_frames(paths: list[Path], root: Path, loop: bool) -> Frames:
    for number, path in enumerate(itertools.cycle(paths) if loop else paths):
        name = format_path(path.relative_to(root).as_posix())
        try:
            frame = Frame(name, number, read_image(path))
        except FrameError as error:
            log.warning("%s", error)
            frame = Frame(name, number, None, error.reason)
        yield frame


def read_video_frames(path: Path, loop: bool) -> Frames:
    if format_path(path.absolute()) != str(path.absolute()):
        raise UserError(
            f"OpenCV cannot open {format_path(path)}: its name is not UTF-8. Rename it."
        )
    numbers = itertools.count()
    while True:
        for image in _decode_video(path):
            yield Frame(path.name, next(numbers), image, "unreadable")
        if not loop:
            return


def _decode_video(path: Path) -> Iterator[Image | None]:
    """Yield each frame, or None for one that is corrupt. A truncated file ends in a UserError."""
    # FFmpeg would take a relative name such as 12:30.mp4 for a protocol.
    capture = cv2.VideoCapture(str(path.absolute()))
    try:
        is_readable, image = capture.read()
        if not is_readable:
            raise UserError(f"{path} is corrupt, or not a video format that OpenCV reads.")
        frame_count, failure_count, position_ms = 1, 0, 0.0
        # A read fails for a corrupt frame as it does at the end of the file.
        while failure_count < MAX_CONSECUTIVE_FAILURES:
            is_readable, next_image = capture.read()
            if not is_readable:
                failure_count += 1
                continue
            yield image
            yield from [None] * failure_count
            image, frame_count, failure_count = next_image, frame_count + failure_count + 1, 0
            position_ms = capture.get(cv2.CAP_PROP_POS_MSEC)
        if (is_truncated := check_truncated(path)) is None:
            reached_count = max(frame_count, position_ms / 1000 * capture.get(cv2.CAP_PROP_FPS))
            is_truncated = reached_count < 0.98 * capture.get(cv2.CAP_PROP_FRAME_COUNT) - 2
    finally:
        capture.release()
    yield None if is_truncated else image  # The last frame may be only partly decoded.
    if is_truncated:
        raise UserError(
            f"{path} is truncated after {frame_count} frames; the rest was not inspected. "
            "Copy it again."
        )
