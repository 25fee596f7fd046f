"""Acquires frames from a GenICam camera: free-running, or by a software or hardware trigger."""

import math
import threading
import time
from collections import deque
from dataclasses import replace

from edge_runtime.sources.base import Frame
from edge_runtime.sources.driver import DriverConfig
from edge_runtime.sources.exposure_clock import MIN_READOUT_S, ExposureClock
from edge_runtime.sources.genicam.device import Buffer, Device
from edge_runtime.sources.genicam.features import FeatureWriter, read_controls
from edge_runtime.sources.genicam.pixel_formats import decode_buffer, parse_pixel_format

POLL_S = 0.02
FRAME_TIMEOUT_FRACTION = 0.5
"""Of the camera timeout, so that one lost frame is reported before the camera counts as silent."""
DEFAULT_BYTES_PER_S = 50e6
LINK_EFFICIENCY = 0.8
FRAME_ID_PERIOD = 65535
"""GigE Vision 1 counts from 1 to 65535 and wraps to 1."""
MAX_REPORTED_GAP = 1000


def count_missing_frames(previous_id: int, frame_id: int) -> int:
    """Return the number of ids between two frames; 1 if the camera's counter has jumped."""
    gap = frame_id - previous_id - 1 + (FRAME_ID_PERIOD if frame_id <= previous_id else 0)
    return gap if 0 <= gap <= MAX_REPORTED_GAP else 1


class GenICamDriver:
    def __init__(self, device: Device, config: DriverConfig) -> None:
        self._device, self._config, self._name = device, config, config.target.name
        self._lock = threading.Lock()
        """Serializes feature access, which is not thread-safe in Aravis."""
        self._writer = FeatureWriter(device, config.state.undo_log)
        self._clock = ExposureClock(is_local=True)
        self._queue: deque[Frame] = deque()
        self._previous_id: int | None = None
        self._incomplete_count = 0
        """Incomplete frames since `_previous_id`. Their own ids are unreliable."""
        self.may_repeat = device.is_emulator
        try:
            self._configure_device()
        except BaseException:
            self.close()
            raise

    def read_frame(self) -> Frame | None:
        if self._config.trigger_mode == "software":
            return self._trigger_frame()
        if not self._queue:
            self._receive_frames()
        return self._queue.popleft() if self._queue else None

    def check_connection(self) -> None:
        with self._lock:
            self._device.read_feature("Width")

    def close(self) -> None:
        with self._lock:
            self._device.stop_acquisition()
            self._writer.restore_features()
            self._device.close()

    def _configure_device(self) -> None:
        requested = self._config.target.controls
        default_source = "Software" if self._config.trigger_mode == "software" else "Off"
        self._writer.restore_features()  # What a killed predecessor left behind.
        self._writer.apply_controls(requested, requested.trigger_source or default_source)
        self.controls = replace(read_controls(self._device), features=requested.features)
        self._pixel_format = parse_pixel_format(self.controls.pixel_format or "")
        transfer_s = int(self._device.read_feature("PayloadSize")) / self._read_throughput()
        self._latency_s = (self.controls.exposure or 0) / 1e6 + MIN_READOUT_S + transfer_s
        self._idle_time = self._poll_time = self._resume_time = time.monotonic()
        self._device.start_acquisition()

    def _read_throughput(self) -> float:
        """Return a lower bound in bytes per second, from the link's limit if one is in force."""
        device, mode = self._device, "DeviceLinkThroughputLimitMode"
        if not (device.has_feature(mode) and device.read_feature(mode) == "On"):
            return DEFAULT_BYTES_PER_S
        names = filter(device.has_feature, ["DeviceLinkThroughputLimit", "DeviceLinkSpeed"])
        rate = min((int(device.read_feature(name)) for name in names), default=0)
        return LINK_EFFICIENCY * rate or DEFAULT_BYTES_PER_S

    def _receive_frames(self) -> None:
        """Queue the next frame, preceded by a fault for each frame that was lost before it."""
        if (buffer := self._poll_buffer()) is None:
            return
        missing_count, frame = self._track_frame_id(buffer), self._decode_frame(buffer)
        if self._config.trigger_mode == "hardware":
            exposed = self._idle_time - self._latency_s
            frame = replace(frame, exposed=exposed, max_wait_s=self._latency_s + 2 * POLL_S)
        else:
            frame = self._clock.stamp_frame(frame, timestamp_s=0)
        self._queue += [replace(frame, image=None, exposed=-math.inf)] * missing_count
        self._queue.append(frame)

    def _poll_buffer(self) -> Buffer | None:
        """Wait up to POLL_S for a buffer, and record when the library's queue was last empty."""
        previous_time, self._poll_time = self._poll_time, time.monotonic()
        if self._poll_time - previous_time > 3 * POLL_S:
            self._resume_time = self._poll_time
        if buffer := self._device.pop_buffer(0):
            return buffer
        # Just after a stall, the library's own thread may not have received a waiting frame yet.
        if self._poll_time - self._resume_time > POLL_S / 2:
            self._idle_time = self._poll_time
        return self._device.pop_buffer(POLL_S)

    def _trigger_frame(self) -> Frame:
        """Expose one frame. Any irregularity restarts acquisition, so no frame answers late."""
        timeout_s = FRAME_TIMEOUT_FRACTION * self._config.timeout_s
        if self._device.pop_buffer(0):
            self._restart_acquisition()
            return Frame(self._name, 0, None, "extra_frame", exposed=time.monotonic())
        with self._lock:
            self._device.wait_for_trigger_ready(timeout_s)
            start_time = time.monotonic()
            self._device.execute_command("TriggerSoftware")
        trigger_time = time.monotonic()
        buffer = self._device.pop_buffer(timeout_s)
        if buffer is None or self._track_frame_id(buffer):
            self._restart_acquisition()
            frame = Frame(self._name, 0, None, "extra_frame" if buffer else "lost_frame")
        else:
            frame = self._decode_frame(buffer)
        return replace(frame, exposed=start_time, captured=trigger_time)

    def _restart_acquisition(self) -> None:
        with self._lock:
            self._device.stop_acquisition()
            self._device.start_acquisition()
        self._previous_id, self._incomplete_count = None, 0

    def _track_frame_id(self, buffer: Buffer) -> int:
        """Return the number of frames lost without a trace before `buffer`.

        It is negative if the library has reported one incomplete frame twice.
        """
        if buffer.data is None:
            self._incomplete_count += 1
            return 0
        previous_id, self._previous_id = self._previous_id, buffer.frame_id
        incomplete_count, self._incomplete_count = self._incomplete_count, 0
        if previous_id is None:
            return 0
        return count_missing_frames(previous_id, buffer.frame_id) - incomplete_count

    def _decode_frame(self, buffer: Buffer) -> Frame:
        captured = time.monotonic()
        image = decode_buffer(buffer, self._pixel_format)
        return Frame(self._name, 0, image, "lost_frame", captured=captured)
