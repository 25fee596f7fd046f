"""The child process that runs a camera driver, so that a read that hangs can be killed.

It receives a `DriverConfig`, then one request for each frame: the monotonic time after which the
frame must have been exposed. The times of software triggers arrive on a pipe of their own, so that
no exposure waits for an earlier request. Pixels and a heartbeat travel in a shared memory file,
everything else on the connection. It restores the camera and exits when the connection closes.
"""

import math
import os
import signal
import struct
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn

from edge_runtime.camera.repeat_detector import RepeatDetector
from edge_runtime.errors import UserError
from edge_runtime.sources.base import Frame
from edge_runtime.sources.driver import (
    CameraDriver,
    CarriedState,
    DriverConfig,
    open_driver,
)

HEARTBEAT = struct.Struct("=d")
"""At offset 0 of the shared memory: the monotonic time at which the camera last responded."""
HEARTBEAT_INTERVAL_S = 0.2
PIXELS_OFFSET = 64
BUFFER_BYTES, BUFFER_FRAMES = 128 * 2**20, 1024
"""Frames are buffered for triggers that wait while the station inspects the previous part."""
SHUTDOWN_TIMEOUT_S = 1.5
POLL_S = 0.05


class Reply(NamedTuple):
    """Sent for each request, once when the camera has opened, and once if it fails."""

    state: CarriedState
    frame: Frame | None = None
    """Without its image, which is in the shared memory if `shape` is not empty."""
    shape: tuple[int, ...] = ()
    dtype: str = ""
    error: str | None = None
    """Not None if the driver has failed."""
    is_user_error: bool = False


class _CaptureServer:
    """The main thread serves requests, and the capture thread fills the buffer."""

    def __init__(self, connection: Connection, triggers: Connection, memory_fd: int) -> None:
        self._connection, self._triggers, self._memory_fd = connection, triggers, memory_fd
        self._config: DriverConfig = connection.recv()
        self._mode = self._config.trigger_mode
        self._driver: CameraDriver | None = None
        self._send_lock, self._exit_lock = threading.Lock(), threading.Lock()
        self._changed, self._stopping = threading.Condition(), threading.Event()
        self._frames: deque[Frame] = deque()
        self._evicted_exposure = -math.inf
        self._frame_count = 0
        self._repeat_detector = RepeatDetector()

    def run(self) -> NoReturn:
        capture_thread = threading.Thread(target=self._capture_frames, daemon=True)
        capture_thread.start()
        try:
            while True:
                self._send_frame(self._wait_for_frame(self._connection.recv()))
        except Exception as error:
            self._stopping.set()
            capture_thread.join(SHUTDOWN_TIMEOUT_S)
            self._exit(error)

    def _capture_frames(self) -> None:
        try:
            self._driver = open_driver(self._config)
            os.pwrite(self._memory_fd, HEARTBEAT.pack(time.monotonic()), 0)
            threading.Thread(target=self._send_heartbeats, args=[self._driver], daemon=True).start()
            with self._changed:
                self._send_reply(Reply(self._config.state))
                self._changed.notify()
            while not self._stopping.is_set():
                if self._mode == "software" and not self._wait_for_trigger():
                    break
                if frame := self._read_frame(self._driver):
                    self._buffer_frame(frame)
        except Exception as error:
            self._exit(error)

    def _wait_for_trigger(self) -> bool:
        """Return True at the time of the next software trigger, or False at shutdown."""
        try:
            delay_s = self._triggers.recv() - time.monotonic()
        except EOFError:
            return False
        return delay_s <= 0 or not self._stopping.wait(delay_s)

    def _send_heartbeats(self, driver: CameraDriver) -> None:
        while not self._stopping.wait(HEARTBEAT_INTERVAL_S):
            with suppress(Exception):  # The client notices the missing heartbeat.
                driver.check_connection()
                os.pwrite(self._memory_fd, HEARTBEAT.pack(time.monotonic()), 0)

    def _read_frame(self, driver: CameraDriver) -> Frame | None:
        """Number the driver's next frame, and check it for an exact repeat."""
        if (frame := driver.read_frame()) is None:
            return None
        number, self._frame_count = self._frame_count, self._frame_count + 1
        controls, is_repeat = driver.controls, False
        if (image := frame.image) is not None:
            controls = replace(controls, width=image.shape[1], height=image.shape[0])
            rows = image[:: max(1, len(image) // 64)]
            is_repeat = not driver.may_repeat and self._repeat_detector.check_repeat(rows)
        is_buffered = self._mode == "free_run" and self._config.timing != "newest"
        if is_buffered and (is_repeat or image is None):
            return None  # The next frame can still answer the trigger.
        return replace(
            frame,
            number=number,
            controls=controls,
            is_frozen=frame.is_frozen or is_repeat,
            may_repeat=driver.may_repeat,
        )

    def _buffer_frame(self, frame: Frame) -> None:
        size = 1 if frame.image is None else frame.image.nbytes
        capacity = max(2, min(BUFFER_FRAMES, BUFFER_BYTES // size))
        with self._changed:
            if self._mode == "hardware":  # Each frame is a part, so none may vanish.
                if len(self._frames) >= capacity:
                    frame = replace(frame, image=None, fault="overload")
            elif self._config.timing == "newest":
                self._frames.clear()
            elif len(self._frames) >= capacity:
                self._evicted_exposure = self._frames.popleft().exposed
            self._frames.append(frame)
            self._changed.notify()

    def _wait_for_frame(self, exposed_after: float) -> Frame:
        """Raises EOFError if the client closes the connection meanwhile."""
        with self._changed:
            while True:
                while self._frames:
                    frame = self._frames.popleft()
                    if self._mode == "hardware" or self._config.timing == "newest":
                        return frame
                    if frame.exposed >= exposed_after:
                        is_missed = self._evicted_exposure >= exposed_after > -math.inf
                        return replace(frame, image=None, fault="overload") if is_missed else frame
                if self._connection.poll():
                    raise EOFError
                self._changed.wait(POLL_S)

    def _send_frame(self, frame: Frame) -> None:
        reply = Reply(self._config.state, replace(frame, image=None))
        if (image := frame.image) is not None:
            if os.pwrite(self._memory_fd, image.data, PIXELS_OFFSET) < image.nbytes:
                raise OSError("short write to shared memory")  # The rest shows an earlier part.
            reply = reply._replace(shape=image.shape, dtype=image.dtype.str)
        self._send_reply(reply)

    def _send_reply(self, reply: Reply) -> None:
        with self._send_lock:
            self._connection.send(reply)

    def _exit(self, error: Exception) -> NoReturn:
        with self._exit_lock:
            try:
                with suppress(OSError):
                    reply = Reply(self._config.state, error=str(error))
                    self._send_reply(reply._replace(is_user_error=isinstance(error, UserError)))
                if self._driver:
                    self._driver.close()
            finally:
                os._exit(0)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd signals the station too.
    connection_fd, trigger_fd, memory_fd = map(int, sys.argv[1:])
    _CaptureServer(Connection(connection_fd), Connection(trigger_fd), memory_fd).run()
