"""Frame sources: directories, video files and live cameras."""

from edge_runtime.sources.base import Frame, Frames, FrameSource
from edge_runtime.sources.registry import (
    is_live,
    open_camera,
    open_frame_source,
    open_source,
    require_live,
)

__all__ = [
    "Frame",
    "FrameSource",
    "Frames",
    "is_live",
    "open_camera",
    "open_frame_source",
    "open_source",
    "require_live",
]
