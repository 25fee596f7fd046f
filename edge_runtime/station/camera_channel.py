"""One camera of a station: its source, its health, and the matching of its frames to triggers."""

import logging
import math
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from edge_runtime.camera.controls import Controls
from edge_runtime.common.images import Image
from edge_runtime.common.log_filter import RepeatFilter
from edge_runtime.errors import UserError, explain_import_error
from edge_runtime.inspection.heatmap import Inspection
from edge_runtime.inspection.image_quality import History
from edge_runtime.inspection.verdicts import create_fault
from edge_runtime.protocol.messages import Result
from edge_runtime.sources.base import Frame, FrameSource
from edge_runtime.station.exposure_window import (
    MIN_DEFAULT_WINDOW_MS,
    ExposureWindow,
    TriggerTime,
    compute_default_window_ms,
    create_window,
)
from edge_runtime.station.hardware_matcher import HardwareMatcher
from edge_runtime.station.settings import Camera

log = logging.getLogger(__name__)
log.addFilter(RepeatFilter())

PART_FAULTS = ("overload", "lost_frame", "extra_frame")
"""Faults that concern one part, and say nothing about the source."""
TRANSFER_TIMEOUT_S = 0.002
LAG_MARGIN_S = 0.03
PERSISTENCE_S = 1.0
"""How long a free-running source must lag or be frozen before that counts as its fault."""


class Snapshot(NamedTuple):
    """An image for previews. A frame read between triggers has no result."""

    inspection: Inspection
    result: Result | None
    captured: float


class CameraChannel:
    """Other threads than the inspection loop's only read attributes and schedule exposures."""

    def __init__(self, source: FrameSource, camera: Camera, window_ms: int | None) -> None:
        self.source = source
        self.read_serial = _import_code_reader() if camera.read_code else None
        self.source_fault: str | None = None
        """Why a live source delivers no frames."""
        self.window_ms = window_ms or MIN_DEFAULT_WINDOW_MS
        self.history = History()
        self.matcher = HardwareMatcher()
        self.inspected_frame: Snapshot | None = None
        self.idle_frame: Snapshot | None = None
        self._delay_ms, self._has_fixed_window = camera.trigger_delay_ms or 0, bool(window_ms)
        self._unused_frame: Frame | None = None
        """A frame that has been read and may answer the next trigger."""
        self._frame_number = -1
        self._lag_start_time = self._freeze_start_time = math.inf

    @property
    def is_ready(self) -> bool:
        return self.source.is_ready and not self.source_fault

    @property
    def is_hardware(self) -> bool:
        return self.source.trigger_mode == "hardware"

    def apply_controls(self, controls: Controls) -> None:
        self.source.apply_controls(controls)
        self.history, self.matcher, self._unused_frame = History(), HardwareMatcher(), None

    def read_frame(self, timeout_s: float, exposed_after: float = -math.inf) -> Frame | None:
        return self._track_source(self.source.read_frame(timeout_s, exposed_after))

    def prefetch_frames(self) -> None:
        if not self.source.is_live:  # A live frame would be stale by the time that it is used.
            self.source.read_idle_frame(0)

    def poll_source(self) -> None:
        """Check the source between parts, so that a fault is known before a part needs a frame."""
        read_frame = self.source.read_frame if self.is_hardware else self.source.read_idle_frame
        for _ in range(2):  # The second call requests the frame that the next poll collects.
            frame = self._track_source(read_frame(0))
            self._buffer_frame(frame)
            if frame and frame.image is not None:
                inspection = Inspection(create_fault("no_frame"), frame.image)
                self.idle_frame = Snapshot(inspection, None, frame.captured)

    def discard_frames_before(self, trigger_time: TriggerTime) -> None:
        if self.matcher.frames:
            self.matcher.discard_frames(min(self._create_window(trigger_time)))

    def discard_part_frames(self, trigger_time: TriggerTime) -> None:
        window = self._create_window(trigger_time)
        self.matcher.discard_frames(window.end, window.start)

    def get_first_part_time(self) -> float:
        """Return when the part of the oldest buffered hardware frame arrived, or infinity."""
        frames = self.matcher.frames
        return frames[0].captured - self._delay_ms / 1000 if frames else math.inf

    def get_start_time(self, trigger_time: TriggerTime) -> float:
        """Return the time from which `read_part_frame` can be called for this trigger."""
        return -math.inf if self.is_hardware else self._create_window(trigger_time).start

    def schedule_exposure(self, trigger_time: TriggerTime) -> None:
        self.source.schedule_exposure(self.get_start_time(trigger_time))

    def read_part_frame(
        self, trigger_time: TriggerTime, other_triggers: Iterable[TriggerTime], timeout_s: float
    ) -> Frame | None:
        """Return the trigger's frame, a frame without an image that names a fault, or None."""
        if not self.source.is_live:
            return self.read_frame(timeout_s)
        timeout_s = 0 if self.source_fault else timeout_s
        if self.is_hardware:
            frame = self._match_only_frame(trigger_time, other_triggers, timeout_s)
        else:
            frame = self._match_first_frame(trigger_time, timeout_s)
        return self.create_fault(self.source_fault) if self.source_fault else frame

    def create_fault(self, reason: str) -> Frame:
        return Frame(self.source.name, self._frame_number, None, reason)

    def _match_first_frame(self, trigger_time: TriggerTime, timeout_s: float) -> Frame | None:
        if self._unused_frame is None:
            self._buffer_frame(self.read_frame(timeout_s, self.get_start_time(trigger_time)))
        if (frame := self._unused_frame) is None:
            return None
        position = self._create_window(trigger_time).classify_frame(frame)
        if position == "late":
            return self.create_fault("late_frame")
        self._unused_frame = None
        return frame if position == "inside" else None

    def _match_only_frame(
        self, trigger_time: TriggerTime, other_triggers: Iterable[TriggerTime], timeout_s: float
    ) -> Frame | None:
        window, frames = self._create_window(trigger_time), self.matcher.frames
        claim_delay_s = (self.window_ms - self._delay_ms) / 1000
        wait_s = self.matcher.get_decision_time(window, claim_delay_s) - time.monotonic()
        if wait_s > 0 or not (frames and frames[-1].captured > window.end):
            frame = self.read_frame(max(TRANSFER_TIMEOUT_S, min(timeout_s, wait_s)))
            self._buffer_frame(frame)
            if frame or wait_s > 0:
                return None
        match = self.matcher.match_frame(window, [*map(self._create_window, other_triggers)])
        if match == "extra_frame":
            log.warning(
                "%s exposed several frames within %d ms of one trigger. Debounce the trigger "
                "input or, if parts are that close, shorten --trigger-window-ms.",
                self.source.name,
                self.window_ms,
                extra={"subject": self.source.name},
            )
        return self.create_fault(match) if isinstance(match, str) else match

    def _buffer_frame(self, frame: Frame | None) -> None:
        if frame is None or self.source_fault:
            return
        if self.is_hardware:
            self.matcher.add_frame(frame)
        elif frame.exposed > -math.inf:
            self._unused_frame = frame
            if self.source.trigger_mode == "free_run":
                self._check_lag(frame)

    def _check_lag(self, frame: Frame) -> None:
        """Reconnect a source that stays so far behind its timestamps that triggers miss frames."""
        max_age_s = max(
            frame.max_wait_s + LAG_MARGIN_S, self.window_ms / 1000 - frame.interval_s - LAG_MARGIN_S
        )
        age_s = frame.captured - frame.exposed
        is_lagging = age_s > max_age_s
        self._lag_start_time = min(self._lag_start_time, frame.captured) if is_lagging else math.inf
        if frame.captured - self._lag_start_time > PERSISTENCE_S:
            log.warning("Frames of %s are up to %.2f s old; reconnecting.", self.source.name, age_s)
            self._lag_start_time = math.inf
            self.source.close()

    def _track_source(self, frame: Frame | None) -> Frame | None:
        is_free_running = self.source.trigger_mode == "free_run"
        if frame and self.source.is_live:
            self._frame_number, freeze_time = frame.number, self._freeze_start_time
            is_frozen = frame.is_frozen and is_free_running
            self._freeze_start_time = min(freeze_time, frame.captured) if is_frozen else math.inf
            if frame.image is None and frame.fault not in PART_FAULTS:
                self.source_fault = frame.fault
            else:
                is_persistent = frame.captured - self._freeze_start_time > PERSISTENCE_S
                self.source_fault = "frozen" if is_persistent else None
            if frame.image is not None and not self._has_fixed_window:
                self.window_ms = compute_default_window_ms(frame)
        elif not is_free_running and self.source.is_ready:
            self.source_fault = None  # A reopened camera is silent until the next part.
        return frame

    def _create_window(self, trigger_time: TriggerTime) -> ExposureWindow:
        return create_window(trigger_time, self._delay_ms, self.window_ms, self.is_hardware)


def _import_code_reader() -> Callable[[Image], str]:
    try:
        from edge_runtime.inspection.code_reader import read_serial
    except ImportError as error:
        raise UserError(explain_import_error(error, "codes")) from error
    return read_serial
