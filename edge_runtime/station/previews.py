"""Images for a screen: previews of the latest frame, and thumbnails."""

import time
from collections.abc import Mapping
from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.common.images import encode_image
from edge_runtime.inspection.heatmap import Inspection, overlay
from edge_runtime.inspection.verdicts import create_fault
from edge_runtime.protocol.replies import Picture, Refused
from edge_runtime.protocol.requests import Preview
from edge_runtime.station.camera_channel import CameraChannel, Snapshot

RENDER_INTERVAL_S = 0.1
HOLD_S = 1.0
"""How long a live preview shows an inspected frame before it returns to the camera's image."""
MAX_CACHE_ENTRIES = 16


class _CacheEntry(NamedTuple):
    render_time: float
    snapshot: Snapshot
    jpeg: bytes


class Previews:
    """However many clients ask, each camera and size is rendered at most ten times a second."""

    def __init__(self, channels: Mapping[str, CameraChannel]) -> None:
        self._channels = channels
        self._cache: dict[tuple[str, int, bool], _CacheEntry] = {}

    def render_preview(self, request: Preview, default_camera: str | None) -> tuple[Picture, bytes]:
        camera = request.camera or default_camera or next(iter(self._channels))
        if (channel := self._channels.get(camera)) is None:
            raise Refused("not_found", f"There is no camera {camera!r}.")
        snapshot, idle, now = channel.inspected_frame, channel.idle_frame, time.monotonic()
        if request.live and idle and (not snapshot or idle.captured > snapshot.captured + HOLD_S):
            snapshot = idle
        if snapshot is None or snapshot.inspection.picture is None:
            raise Refused("not_found", "The station has no frame yet.")
        entry = self._cache.get(key := (camera, request.longest, request.live))
        if entry is None or (
            entry.snapshot is not snapshot and now > entry.render_time + RENDER_INTERVAL_S
        ):
            jpeg = encode_image(overlay(snapshot.inspection, request.longest), ".jpg")
            entry = _CacheEntry(now, snapshot, jpeg)
            self._cache = {k: e for k, e in self._cache.items() if now < e.render_time + HOLD_S}
            if len(self._cache) < MAX_CACHE_ENTRIES or key in self._cache:
                self._cache[key] = entry
        age_ms = round(1000 * (time.monotonic() - entry.snapshot.captured), 1)
        reply = Picture(media_type="image/jpeg", result=entry.snapshot.result, age_ms=age_ms)
        return reply, entry.jpeg


def shrink_jpeg(content: bytes, max_side: int) -> bytes:
    image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)
    if image is None:
        raise Refused("not_found", "The archived image is corrupt.")
    return encode_image(overlay(Inspection(create_fault("unreadable"), image), max_side), ".jpg")
