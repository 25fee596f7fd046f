"""Estimates the earliest exposure time of a free-running camera's frames, despite buffering."""

import math
import statistics
from collections import deque
from dataclasses import replace

from edge_runtime.sources.base import Frame

CLOCK_TOLERANCE = 0.002
"""How much slower a camera's clock may run than the host's: 29.97 frames for 30 is half of this."""
MIN_STEADY_FRAMES = 3
WARM_UP_S = 1.0
INTERVAL_SAMPLES = 15
MIN_READOUT_S = 0.05
"""Lower bound on the time allowed for a local camera's readout, transfer and decoding."""


class ExposureClock:
    """A frame counts as exposed after the scheduled arrival of the previous one.

    A local camera exposes a frame while it still transfers the previous one, so its estimate is
    `readout_s` earlier. A network stream's constant delay is part of the trigger delay instead.
    """

    def __init__(self, is_local: bool = False) -> None:
        self._is_local = is_local
        self._intervals: deque[float] = deque(maxlen=INTERVAL_SAMPLES)
        self.interval_s = self.readout_s = 0.0
        self._first_arrival = self._arrival = self._scheduled_arrival = self._timestamp = math.nan
        self._frame_count = self._steady_count = 0
        self._exposure_time, self._has_timestamps = -math.inf, False

    def stamp_frame(self, frame: Frame, timestamp_s: float) -> Frame:
        exposed = self.estimate_exposure(frame.captured, timestamp_s)
        max_wait_s = 2 * self.interval_s + self.readout_s
        return replace(frame, exposed=exposed, interval_s=self.interval_s, max_wait_s=max_wait_s)

    def estimate_exposure(self, arrival: float, timestamp: float) -> float:
        """`arrival` is on the host's clock; `timestamp` on the source's, or constant."""
        step, gap = timestamp - self._timestamp, arrival - self._arrival
        if step == 0 and self._has_timestamps:  # GStreamer can give two frames one timestamp.
            return self._exposure_time
        previous_scheduled, self._scheduled_arrival = self._scheduled_arrival, arrival
        self._has_timestamps = step > 0
        if not self._frame_count:
            self._first_arrival, is_steady = arrival, False
        elif step > 0:
            # Timestamps reveal a backlog: a frame is scheduled one step after the previous one.
            expected_arrival = previous_scheduled + step * (1 + CLOCK_TOLERANCE)
            self._scheduled_arrival = min(arrival, expected_arrival)
            # A frame well ahead of its schedule shows that the earlier ones were delayed.
            is_steady = expected_arrival - arrival < step / 2
        else:
            elapsed_s = arrival - self._first_arrival
            mean_gap = elapsed_s / self._frame_count
            is_steady = elapsed_s > WARM_UP_S and mean_gap / 2 < gap < 2 * mean_gap
        self._arrival, self._timestamp = arrival, timestamp
        self._frame_count += 1
        self._steady_count = self._steady_count + 1 if is_steady else 0
        if is_steady:
            self._intervals.append(step if step > 0 else gap)
            self.interval_s = statistics.median(self._intervals)
            self.readout_s = max(self.interval_s, MIN_READOUT_S) if self._is_local else 0.0
        if self._steady_count >= MIN_STEADY_FRAMES:
            self._exposure_time = max(self._exposure_time, previous_scheduled - self.readout_s)
        return self._exposure_time
