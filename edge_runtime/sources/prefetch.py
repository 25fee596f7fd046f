"""A recording as a `FrameSource`: decoded a few frames ahead, while the network runs."""

import math
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress

from edge_runtime.camera.controls import Controls
from edge_runtime.common.priority import lower_priority
from edge_runtime.sources.base import Frame, Frames, TriggerMode

BATCH_BYTES, BATCH_FRAMES, BATCH_TIMEOUT_S = 4 * 2**20, 16, 0.02
"""Small frames are queued in batches, as waking a thread for each costs more than it saves."""
STALL_TIMEOUT_S = 5.0


class PrefetchSource:
    is_live = False
    trigger_mode: TriggerMode = "free_run"

    def __init__(self, frames: Frames, name: str) -> None:
        self.name = name
        self._queue: queue.Queue[list[Frame | Exception]] = queue.Queue(1)
        self._batch: list[Frame | Exception] = []
        self._is_closing = False
        self._empty_since = math.inf
        self._thread = threading.Thread(target=self._decode_frames, args=[frames], daemon=True)
        self._thread.start()

    @property
    def is_ready(self) -> bool:
        """False once a read has hung, as on a disconnected network drive."""
        return time.monotonic() - self._empty_since < STALL_TIMEOUT_S

    def read_frame(
        self, timeout_s: float, exposed_after: float = -math.inf, wake_fds: Sequence[int] = ()
    ) -> Frame | None:
        if (frame := self._peek_frame(timeout_s)) is None:
            return None
        self._batch.pop()
        return Frame(frame.source, frame.number, frame.image, frame.fault, may_repeat=True)

    def read_idle_frame(self, timeout_s: float, wake_fds: Sequence[int] = ()) -> None:
        """Let the next batch be decoded, and return at once."""
        self._peek_frame(0)

    def schedule_exposure(self, exposure_time: float) -> None:
        """A recording has no trigger."""

    def get_wait_fds(self) -> list[int]:
        return []

    def apply_controls(self, controls: Controls) -> None:
        """A recording already shows the controls that it was made with."""

    def close(self) -> None:
        self._is_closing = True
        with suppress(queue.Empty):
            self._queue.get_nowait()
        self._thread.join(timeout=5)

    def _peek_frame(self, timeout_s: float) -> Frame | None:
        if not self._batch:
            try:
                self._batch = self._queue.get(timeout=timeout_s)[::-1]
                self._empty_since = math.inf
            except queue.Empty:
                self._empty_since = min(self._empty_since, time.monotonic())
                return None
        if isinstance(item := self._batch[-1], Exception):
            raise item
        return item

    def _decode_frames(self, frames: Frames) -> None:
        lower_priority()
        batch: list[Frame | Exception] = []
        byte_count, deadline = 0, 0.0
        try:
            with closing(frames):
                for frame in filter(None, frames):
                    batch.append(frame)
                    byte_count += 0 if frame.image is None else frame.image.nbytes
                    is_full = byte_count >= BATCH_BYTES or len(batch) >= BATCH_FRAMES
                    if is_full or time.monotonic() >= deadline:
                        self._queue.put(batch)
                        batch, byte_count, deadline = [], 0, time.monotonic() + BATCH_TIMEOUT_S
                    if self._is_closing:
                        return
            raise EOFError
        except Exception as error:
            self._queue.put([*batch, error])
