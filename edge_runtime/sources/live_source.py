"""A live source as the station sees it: a fresh frame, or a fault when none arrives."""

import logging
import math
import os
import select
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from edge_runtime.camera.controls import Controls, find_mismatches
from edge_runtime.errors import UserError
from edge_runtime.sources.base import POLL_S, Frame, Frames, TriggerMode
from edge_runtime.sources.capture_client import CaptureClient
from edge_runtime.sources.driver import DriverConfig, Timing
from edge_runtime.sources.target import (
    Target,
    adapt_target,
    find_stable_path,
    parse_target,
    require_true_timestamps,
)

log = logging.getLogger(__name__)

MIN_BACKOFF_S, MAX_BACKOFF_S = 0.25, 5.0
"""The delay before a disconnected source is reopened, which doubles with each failure."""
TRIGGER_ADVICE = (
    " Triggers also need a steady flow of frames that differ; if the source's timestamps are "
    "synthetic, give --ignore-timestamps."
)


class LiveSource:
    """A source that never worked is an error; one that disconnects later is reopened."""

    is_live = True

    def __init__(
        self, text: str, controls: Controls, timeout_s: float, timing: Timing = "newest"
    ) -> None:
        if not hasattr(os, "memfd_create"):
            raise UserError("Cameras and streams need Linux. Directories and videos work here.")
        if timing == "timestamps":
            require_true_timestamps(text)
        self._text, self._device_path = text, find_stable_path(text)
        self._config = DriverConfig(self._resolve_target(controls), timing, timeout_s)
        self.name = self._config.target.name
        self.is_ready = False
        self._client: CaptureClient | None = None
        self._number = -1
        self._has_worked = self._was_interrupted = False
        self._fault_time: float | None = None
        self._reopen_time, self._backoff_s = 0.0, MIN_BACKOFF_S

    @property
    def trigger_mode(self) -> TriggerMode:
        return self._config.trigger_mode

    def read_frame(
        self,
        timeout_s: float = POLL_S,
        exposed_after: float = -math.inf,
        wake_fds: Sequence[int] = (),
    ) -> Frame | None:
        return self._poll_client(timeout_s, exposed_after, wake_fds)

    def read_idle_frame(self, timeout_s: float, wake_fds: Sequence[int] = ()) -> Frame | None:
        is_free_running = self.trigger_mode == "free_run"
        return self._poll_client(timeout_s, time.monotonic() if is_free_running else None, wake_fds)

    def schedule_exposure(self, exposure_time: float) -> None:
        if client := self._client:
            client.schedule_exposure(exposure_time)

    def get_wait_fds(self) -> list[int]:
        return [self._client.fileno()] if self._client else []

    def apply_controls(self, controls: Controls) -> None:
        """Reopen the camera if `controls` differ from its current ones."""
        if (target := self._resolve_target(controls)) != self._config.target:
            self.close()
            self._was_interrupted |= self.is_ready
            self._config = replace(self._config, target=target)
            self.is_ready, self._reopen_time, self._fault_time = False, 0.0, None

    def close(self) -> None:
        client, self._client = self._client, None
        if client:
            client.close()
            self._config = replace(self._config, state=client.state)

    def _poll_client(
        self, timeout_s: float, exposed_after: float | None, wake_fds: Sequence[int]
    ) -> Frame | None:
        """Return a frame, or one fault for each camera timeout. None requests no frame."""
        deadline = time.monotonic() + timeout_s
        if self._client is None and time.monotonic() >= self._reopen_time:
            # OpenCV's log explains why a camera does not open, but would also print a password.
            is_quiet = self._config.target.may_contain_password or self._has_worked
            self._client = CaptureClient(self._config, is_quiet)
        if self._fault_time is None:
            self._fault_time = time.monotonic() + self._config.timeout_s
        if self._has_worked:
            deadline = min(deadline, self._fault_time)
        if (client := self._client) is None:
            select.select(wake_fds, [], [], max(0, deadline - time.monotonic()))
        else:
            if exposed_after is not None:
                client.request_frame(exposed_after)
            if frame := client.receive_frame(deadline, wake_fds):
                return self._accept_frame(frame)
            is_silence_normal = exposed_after is None or self.trigger_mode == "hardware"
            if client.is_disconnected():
                self._disconnect(client)
            elif client.is_open and is_silence_normal:
                self._mark_ready()
        if not self._has_worked or time.monotonic() < (self._fault_time or math.inf):
            return None
        self.is_ready, self._fault_time = False, time.monotonic() + self._config.timeout_s
        return Frame(self.name, self._number, None)

    def _accept_frame(self, frame: Frame) -> Frame:
        """Continue the numbering of earlier connections, and check the controls."""
        # The number of frames that passed during an interruption is unknown, but not zero.
        skipped_count = frame.skipped_before + self._was_interrupted
        self._number, self._was_interrupted = self._number + skipped_count + 1, False
        frame = replace(frame, number=self._number, skipped_before=skipped_count)
        assert frame.controls is not None
        if mismatches := find_mismatches(self._config.target.controls, frame.controls):
            if not self._has_worked:
                raise UserError(
                    f"{self.name} did not accept its controls: {'; '.join(mismatches)}. Give "
                    "`edge-calibrate camera` valid values; `v4l2-ctl --all` lists a USB camera's."
                )
            frame = replace(frame, image=None, fault="camera_settings")
        self._mark_ready()
        return frame

    def _mark_ready(self) -> None:
        self.is_ready = self._has_worked = True
        self._fault_time, self._backoff_s = None, MIN_BACKOFF_S

    def _resolve_target(self, controls: Controls) -> Target:
        target = adapt_target(parse_target(self._text, controls))
        return replace(target, address=self._device_path) if self._device_path else target

    def _disconnect(self, client: CaptureClient) -> None:
        name = f"camera {self.name}" if self.name.isdecimal() else self.name
        message = f"No frame from {name}{': ' if client.error else ''}{client.error.rstrip('.')}"
        is_buffered = self._config.timing != "newest" and self.trigger_mode == "free_run"
        advice = TRIGGER_ADVICE if is_buffered else ""
        self.close()
        if not self._has_worked and client.is_user_error:
            raise UserError(f"{message}.")
        if not self._has_worked:
            raise UserError(
                f"{message}. Check that it is connected, that the address is right and that no "
                f"other program is using it.{advice}"
            )
        advice = advice if self._backoff_s == MIN_BACKOFF_S else ""
        log.warning("%s; opening it again in %g s.%s", message, self._backoff_s, advice)
        if self.is_ready:
            self._fault_time = time.monotonic()
        self._reopen_time = time.monotonic() + self._backoff_s
        self._backoff_s = min(2 * self._backoff_s, MAX_BACKOFF_S)


def read_live_frames(source: LiveSource) -> Frames:
    if source.trigger_mode == "hardware":
        log.info("Waiting for the hardware trigger of %s.", source.name)
    with closing(source):
        while True:
            yield source.read_frame()
