"""The invariant that ties a verdict to its part.

A trigger is known to have been raised within an interval, and a frame to have been exposed within
another. The frame may answer the trigger only if, for every pair of times in those intervals,

    trigger + delay <= exposure <= trigger + delay + window.

An earlier frame may show the previous part, and a later one the next. No stall of the camera, the
station or a bridge can break this: a stall widens an interval, and so gives a fault.

A hardware trigger can expose its frame before the PLC reports the part. Its window therefore
starts at trigger + delay - window, and must contain exactly one frame.
"""

from typing import Literal, NamedTuple

from edge_runtime.sources.base import Frame

TRIGGER_JITTER_MS = 60
"""Allowance in the default window for a PLC's poll interval and for scheduling."""
MIN_DEFAULT_WINDOW_MS = 100


class TriggerTime(NamedTuple):
    """Monotonic bounds on the time at which a trigger was raised."""

    earliest: float
    latest: float


class ExposureWindow(NamedTuple):
    start: float
    end: float

    def classify_frame(self, frame: Frame) -> Literal["early", "inside", "late"]:
        if not frame.exposed >= self.start:
            return "early"
        return "inside" if frame.captured <= self.end else "late"

    def contains_frame(self, frame: Frame) -> bool:
        return self.classify_frame(frame) == "inside"

    def overlaps_frame(self, frame: Frame) -> bool:
        return frame.captured >= self.start and frame.exposed <= self.end


def create_window(
    trigger_time: TriggerTime, delay_ms: int, length_ms: int, is_hardware: bool
) -> ExposureWindow:
    start_ms = delay_ms - length_ms if is_hardware else delay_ms
    return ExposureWindow(
        trigger_time.latest + start_ms / 1000, trigger_time.earliest + (delay_ms + length_ms) / 1000
    )


def compute_default_window_ms(frame: Frame) -> int:
    """Return the longest wait for a frame of a healthy source, plus one frame and jitter."""
    wait_ms = round(1000 * (frame.max_wait_s + frame.interval_s))
    return max(MIN_DEFAULT_WINDOW_MS, wait_ms + TRIGGER_JITTER_MS)
