"""Selects the images to archive, and encodes and writes them on a background thread."""

import queue
import threading
import time
from collections.abc import Callable, Mapping
from typing import get_args

from edge_runtime.common.images import encode_image
from edge_runtime.common.priority import lower_priority
from edge_runtime.inspection.heatmap import Inspection, overlay
from edge_runtime.model.frame_spec import stamp_png
from edge_runtime.protocol.messages import Result, Verdict
from edge_runtime.storage.error_latch import ErrorLatch
from edge_runtime.storage.image_store import EncodedImage, ImageStore

IMAGES_PER_SECOND, BURST_IMAGES = 20, 500
"""The rate limit of `pass` and `fault` images. Those of `reject` and `review` have none."""
PRIORITY_VERDICTS = "reject", "review"
BACKLOG_BYTES = 24 * 2**20
"""The backlog of a rate-limited verdict, and the one above which the writer does not sleep."""
PRIORITY_BACKLOG_BYTES = 128 * 2**20
MIN_IMAGE_BYTES = 2**16
"""The minimum size counted for a queued image, which covers its result and heat map."""
DROP_ALARM_S = 60.0
RETRY_S = 0.5
OVERLAY_SIDE = 1024

Views = Mapping[str | None, Inspection]
"""Inspections by camera name, or by None on a station with one camera."""


class _RateLimiter:
    """A token bucket and a backlog limit for one verdict, so that it cannot starve the others."""

    def __init__(self, has_priority: bool) -> None:
        self.queued_count = self.written_count = 0
        self._has_priority = has_priority
        self._tokens, self._refill_time = float(BURST_IMAGES), time.monotonic()

    def try_acquire(self, size_bytes: int) -> bool:
        now = time.monotonic()
        self._tokens, self._refill_time = (
            min(BURST_IMAGES, self._tokens + IMAGES_PER_SECOND * (now - self._refill_time)),
            now,
        )
        backlog_count = self.queued_count - self.written_count
        if self._has_priority:
            is_full = backlog_count * max(size_bytes, MIN_IMAGE_BYTES) > PRIORITY_BACKLOG_BYTES
        else:
            is_full = backlog_count * size_bytes > BACKLOG_BYTES
        if (is_full and backlog_count >= 2) or (self._tokens < 1 and not self._has_priority):
            return False
        self._tokens -= 1
        self.queued_count += 1
        return True


class Archive:
    def __init__(
        self, image_store: ImageStore, pass_interval: int, on_written: Callable[[int], object]
    ) -> None:
        self.error_latch = ErrorLatch()
        self.dropped = 0
        self._image_store, self._pass_interval, self._on_written = (
            image_store,
            pass_interval,
            on_written,
        )
        self._inspection_s = 0.0
        self._last_throttle = time.monotonic(), 0.0
        self._sample_counts = {"pass": 0, "fault": 0}
        self._limiters = {v: _RateLimiter(v in PRIORITY_VERDICTS) for v in get_args(Verdict)}
        self._queue: queue.SimpleQueue[tuple[Result, Views, int] | None] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run_writer, name="archive", daemon=True)
        self._thread.start()

    def offer_views(self, result: Result, views: Views) -> None:
        """Never blocks: an image that cannot be queued is dropped, counted and alarmed."""
        self._inspection_s += result.processing_ms / 1000
        views = {camera: view for camera, view in views.items() if view.picture is not None}
        if not views:
            return
        is_sample = result.verdict == "pass" or result.reason == "no_part"
        if is_sample:
            self._sample_counts[result.verdict] += 1
            if (
                not self._pass_interval
                or (self._sample_counts[result.verdict] - 1) % self._pass_interval
            ):
                return
        size_bytes = sum(view.picture.nbytes for view in views.values() if view.picture is not None)
        if self._limiters[result.verdict].try_acquire(size_bytes):
            self._queue.put((result, views, size_bytes))
        else:
            self.dropped += 1
            if not is_sample:
                self.error_latch.record_error(
                    f"the {result.verdict} image of result {result.seq} was dropped, because "
                    "images arrive faster than they are written",
                    DROP_ALARM_S,
                )

    def close(self) -> None:
        self._closing.set()
        self._queue.put(None)
        self._thread.join()

    def _run_writer(self) -> None:
        lower_priority()
        for result, views, size_bytes in iter(self._queue.get, None):
            start_time = time.thread_time()
            self._write_images(result, views)
            del views  # Free the frames before sleeping.
            self._limiters[result.verdict].written_count += 1
            if self._queue.qsize() * max(size_bytes, MIN_IMAGE_BYTES) <= BACKLOG_BYTES:
                self._throttle(time.thread_time() - start_time)

    def _write_images(self, result: Result, views: Views) -> None:
        """Retry while the disk fails, which keeps the alarm raised and the backlog queued."""
        try:
            images = {camera: _encode_inspection(view) for camera, view in views.items()}
        except Exception as error:  # OpenCV's errors too: the next image may be valid.
            self.dropped += 1
            self.error_latch.record_error(f"an image cannot be encoded: {error}", DROP_ALARM_S)
            return
        while True:
            try:
                self._image_store.write(result.verdict, result.seq, images)
                self._on_written(result.seq)
                return
            except OSError as error:
                self.error_latch.record_error(f"an image cannot be written: {error}")
                if self._closing.wait(RETRY_S):
                    return

    def _throttle(self, cpu_s: float) -> None:
        """Use at most half of one core, and a tenth while inspection takes over half the time."""
        self._closing.wait(cpu_s)
        now, inspection_s = time.monotonic(), self._inspection_s
        if inspection_s - self._last_throttle[1] > (now - self._last_throttle[0]) / 2:
            self._closing.wait(8 * cpu_s)
        self._last_throttle = now, inspection_s


def _encode_inspection(inspection: Inspection) -> EncodedImage:
    assert inspection.picture is not None
    original = stamp_png(encode_image(inspection.picture, ".png"), inspection.camera_stamp)
    return EncodedImage(original, encode_image(overlay(inspection, OVERLAY_SIDE), ".jpg"))
