"""Assigns the frames of a hardware-triggered camera to parts, by time."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from edge_runtime.sources.base import Frame
from edge_runtime.station.exposure_window import ExposureWindow

MAX_BUFFERED_FRAMES = 32
MISSING_FRAME_TIMEOUT_S = 0.1
"""The wait for the capture process after a window that has no frame."""


class HardwareMatcher:
    """A part gets a frame only if no other part can own it and the part can own no other."""

    def __init__(self) -> None:
        self.frames: deque[Frame] = deque(maxlen=MAX_BUFFERED_FRAMES)
        """Each frame's `skipped_before` counts the frame ids that are missing before it."""
        self._gap_count = 0
        self._miss_count = 0
        """Parts without a frame since the last part with one. Each explains one missing id."""

    @property
    def has_unexplained_gap(self) -> bool:
        return bool(self.frames) and self.frames[0].skipped_before > self._miss_count

    def add_frame(self, frame: Frame) -> None:
        if frame.exposed == -math.inf:  # Stands for a missing frame id.
            self._gap_count += 1
        else:
            self.frames.append(replace(frame, skipped_before=self._gap_count))
            self._gap_count = 0

    def record_miss(self) -> None:
        self._miss_count += 1

    def discard_frames(self, captured_before: float, captured_after: float = -math.inf) -> None:
        kept = [f for f in self.frames if not captured_after <= f.captured < captured_before]
        self.frames = deque(kept, MAX_BUFFERED_FRAMES)

    def get_decision_time(self, window: ExposureWindow, claim_delay_s: float) -> float:
        """Return the time at which every frame and trigger that bears on `window` is known.

        Another trigger can claim a frame until `claim_delay_s` after its exposure.
        """
        frames = [frame for frame in self.frames if window.contains_frame(frame)]
        has_ended = bool(self.frames) and self.frames[-1].captured > window.end
        if not frames:
            return -math.inf if has_ended else window.end + MISSING_FRAME_TIMEOUT_S
        return max(window.end, frames[0].exposed + claim_delay_s)

    def match_frame(
        self, window: ExposureWindow, other_windows: Sequence[ExposureWindow]
    ) -> Frame | str:
        """Return the only frame in `window`, or else a fault reason."""
        frames = [frame for frame in self.frames if window.contains_frame(frame)]
        if not frames:
            self.record_miss()
            is_late = window.start > window.end or any(map(window.overlaps_frame, self.frames))
            return "late_frame" if is_late else "lost_frame"
        frame, miss_count, self._miss_count = frames[0], self._miss_count, 0
        if len(frames) > 1:
            return "extra_frame"
        # In either case this part's own frame may be lost, and `frame` be its neighbour's.
        if frame.skipped_before > miss_count or any(w.contains_frame(frame) for w in other_windows):
            return "lost_frame"
        return replace(frame, skipped_before=0)
