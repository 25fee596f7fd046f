"""Writing lossless images."""

import logging
from itertools import islice
from pathlib import Path

from calibration.camera.sampling import sample_frames
from edge_runtime.common.files import write_atomically
from edge_runtime.common.images import Image, encode_image
from edge_runtime.errors import UserError
from edge_runtime.model.frame_spec import stamp_png
from edge_runtime.sources import Frames

log = logging.getLogger(__name__)


def write_png(path: Path, image: Image, camera_stamp: str | None = None) -> None:
    """An identical file is left untouched, so that the caches of `trainer fit` stay valid."""
    content = stamp_png(encode_image(image, ".png"), camera_stamp)
    if not path.is_file() or path.read_bytes() != content:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)


def capture_frames(
    frames: Frames, output_directory: Path, max_count: int, interval_s: float
) -> int:
    """Save up to `max_count` raw frames, and return their count."""
    require_empty(output_directory)
    count = 0
    for count, (_, image) in enumerate(islice(sample_frames(frames, interval_s), max_count), 1):
        write_png(output_directory / f"{count:05}.png", image)
        log.info("Saved frame %d of %d.", count, max_count)
    return count


def require_empty(directory: Path) -> None:
    if directory.exists() and any(directory.iterdir()):
        raise UserError(f"{directory} is not empty. Name a new directory, to overwrite nothing.")
