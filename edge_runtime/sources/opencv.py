"""V4L2 devices, stream URLs and GStreamer pipelines, read through OpenCV."""

import os
from dataclasses import replace

import cv2

from edge_runtime.camera.controls import NO_CONTROLS, Controls
from edge_runtime.sources.base import Frame
from edge_runtime.sources.driver import DriverConfig
from edge_runtime.sources.exposure_clock import ExposureClock
from edge_runtime.sources.noise_monitor import NoiseMonitor
from edge_runtime.sources.target import (
    is_device,
    is_network_stream,
    is_pipeline,
)

READ_TIMEOUT_S = 20 * 86400
"""Replaces OpenCV's 10 or 30 s, which would disconnect a camera that waits for a wired trigger."""
MANUAL_EXPOSURE = 1
"""V4L2_EXPOSURE_MANUAL. OpenCV passes V4L2's values through unscaled."""
PERSISTENT_PROPERTIES = cv2.CAP_PROP_AUTO_EXPOSURE, cv2.CAP_PROP_EXPOSURE, cv2.CAP_PROP_GAIN
"""A V4L2 driver retains these after the device is closed. OpenCV resets the others."""


class OpenCvDriver:
    may_repeat = False

    def __init__(self, config: DriverConfig) -> None:
        self._config, address = config, config.target.address
        self._capture = open_capture(address)
        is_stream = is_network_stream(address)
        self._clock = ExposureClock(is_local=not is_stream)
        self._noise_monitor = NoiseMonitor(config.state.resume_noise) if is_stream else None
        self.controls = NO_CONTROLS
        if is_device(address):
            self._restore_properties()  # What a killed predecessor left behind.
            self._write_controls(config.target.controls)
            self.controls = self._read_controls()

    def read_frame(self) -> Frame:
        is_read, image = self._capture.read()
        if not is_read:
            raise EOFError
        frame = Frame(self._config.target.name, 0, image)
        if monitor := self._noise_monitor:
            frame = replace(frame, is_frozen=monitor.check_frozen(image))
            self._config.state.resume_noise = monitor.resume_noise
            if monitor.is_suspect and self._config.timing != "newest":
                frame = replace(frame, image=None)  # The trigger waits for the next frame.
        has_timestamps = self._config.timing == "timestamps"
        timestamp_ms = self._capture.get(cv2.CAP_PROP_POS_MSEC) if has_timestamps else 0
        return self._clock.stamp_frame(frame, timestamp_ms / 1000)

    def check_connection(self) -> None:
        """OpenCV has no such message: the flow of frames shows that the source works."""

    def close(self) -> None:
        self._restore_properties()
        if is_pipeline(self._config.target.address):
            self._capture.release()  # The Argus daemon can hang if its client only exits.

    def _write_controls(self, controls: Controls) -> None:
        """The pixel format goes first, as it determines the available sizes and rates."""
        name = controls.pixel_format
        for key, value in [
            (cv2.CAP_PROP_FOURCC, name and int.from_bytes(name.encode().ljust(4)[:4], "little")),
            (cv2.CAP_PROP_FRAME_WIDTH, controls.width),
            (cv2.CAP_PROP_FRAME_HEIGHT, controls.height),
            (cv2.CAP_PROP_FPS, controls.frame_rate or None),
            (cv2.CAP_PROP_AUTO_EXPOSURE, None if controls.exposure is None else MANUAL_EXPOSURE),
            (cv2.CAP_PROP_EXPOSURE, controls.exposure),
            (cv2.CAP_PROP_GAIN, controls.gain),
        ]:
            if value is not None:
                if key in PERSISTENT_PROPERTIES:
                    self._config.state.undo_log.append((key, self._capture.get(key)))
                self._capture.set(key, float(value or 0))

    def _restore_properties(self) -> None:
        while self._config.state.undo_log:
            self._capture.set(*self._config.state.undo_log.pop())

    def _read_controls(self) -> Controls:
        def read_property(key: int) -> float | None:
            return value if (value := self._capture.get(key)) >= 0 else None

        code = int(read_property(cv2.CAP_PROP_FOURCC) or 0).to_bytes(4, "little")
        # An automatic exposure may equal the requested one now, and differ in the next frame.
        is_manual = read_property(cv2.CAP_PROP_AUTO_EXPOSURE) in (MANUAL_EXPOSURE, None)
        return Controls(
            pixel_format=code.decode(errors="replace").strip("\0 ") or None,
            exposure=read_property(cv2.CAP_PROP_EXPOSURE) if is_manual else None,
            gain=read_property(cv2.CAP_PROP_GAIN),
            frame_rate=read_property(cv2.CAP_PROP_FPS),
        )


def open_capture(address: str) -> cv2.VideoCapture:
    if is_device(address):
        os.environ["OPENCV_VIDEOIO_V4L_SELECT_TIMEOUT"] = str(READ_TIMEOUT_S)
        if address.isdecimal():
            return cv2.VideoCapture(int(address), cv2.CAP_V4L2)
        return cv2.VideoCapture(address, cv2.CAP_V4L2)
    backend = cv2.CAP_GSTREAMER if is_pipeline(address) else cv2.CAP_FFMPEG
    if not hasattr(cv2, "CAP_PROP_N_THREADS"):  # OpenCV before 4.7 rejects both parameters.
        return cv2.VideoCapture(address, backend)
    if is_pipeline(address):
        timeout = [cv2.CAP_PROP_READ_TIMEOUT_MSEC, 1000 * READ_TIMEOUT_S]
        return cv2.VideoCapture(address, backend, timeout)
    # Each additional decoder thread delays the output by one frame, which no timestamp shows.
    return cv2.VideoCapture(address, backend, [cv2.CAP_PROP_N_THREADS, 1])
