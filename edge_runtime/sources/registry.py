"""Chooses the source class for the text of --camera or --source."""

from pathlib import Path

from edge_runtime.camera.controls import NO_CONTROLS, Controls
from edge_runtime.common.images import SUFFIXES, find_images, format_path
from edge_runtime.errors import UserError
from edge_runtime.sources.base import Frames, FrameSource
from edge_runtime.sources.driver import Timing
from edge_runtime.sources.files import read_image_frames, read_video_frames
from edge_runtime.sources.live_source import LiveSource, read_live_frames
from edge_runtime.sources.prefetch import PrefetchSource
from edge_runtime.sources.target import get_public_name, is_url, require_stream_delay


def open_frame_source(
    text: str,
    *,
    is_camera: bool,
    controls: Controls,
    timeout_s: float,
    is_triggered: bool = False,
    trigger_delay_ms: int | None = None,
    ignore_timestamps: bool = False,
    loop: bool = False,
) -> FrameSource:
    """Open a station's source. `is_camera` tells whether `text` is --camera or --source."""
    if is_camera:
        require_live(text)
    elif not is_live(text):
        return PrefetchSource(open_source(text, loop), format_path(Path(text).absolute().name))
    timing: Timing = "newest"
    if is_triggered:
        require_stream_delay(text, trigger_delay_ms)
        timing = "arrival" if ignore_timestamps else "timestamps"
    return LiveSource(text, controls, timeout_s, timing)


def open_camera(camera: str, timeout_s: float = 1.0, controls: Controls = NO_CONTROLS) -> Frames:
    """Open a camera by index, device path, csi:N or genicam:SERIAL, a URL or a pipeline."""
    require_live(camera)
    return read_live_frames(LiveSource(camera, controls, timeout_s))


def require_live(camera: str) -> None:
    if _is_recording(camera):
        raise UserError(f"{camera} is a file or directory, not a camera. Give it as --source.")


def is_live(source: str) -> bool:
    """Return whether a --source is live or a recording. One that is neither is an error."""
    if _is_recording(source):
        return False
    if is_url(source) or "appsink" in source or source.startswith("/dev/"):
        return True
    raise UserError(
        f"{get_public_name(source)} does not exist. --source takes a directory, a file, a stream "
        "URL or a GStreamer pipeline that ends in appsink; for a camera, use --camera."
    )


def open_source(
    source: str, loop: bool = False, timeout_s: float = 1.0, controls: Controls = NO_CONTROLS
) -> Frames:
    """Open a directory, an image, a video, a device, a stream URL or a GStreamer pipeline."""
    if is_live(source):
        return open_camera(source, timeout_s, controls)
    path = Path(source)
    if path.is_dir():
        if not (paths := find_images(path)):
            raise UserError(f"No images in {path}. Expected one of {', '.join(sorted(SUFFIXES))}.")
        return read_image_frames(paths, path, loop)
    if path.suffix.lower() in SUFFIXES:
        return read_image_frames([path], path.parent, loop)
    return read_video_frames(path, loop)


def _is_recording(text: str) -> bool:
    try:
        return bool(text) and (Path(text).is_dir() or Path(text).is_file())
    except PermissionError:
        raise
    except OSError:  # A pipeline can be longer than any file name.
        return False
