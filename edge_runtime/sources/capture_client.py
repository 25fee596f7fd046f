"""The station's end of one capture process."""

import math
import multiprocessing
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from io import FileIO

import numpy as np

from edge_runtime.sources import capture_process
from edge_runtime.sources.base import Frame
from edge_runtime.sources.capture_process import HEARTBEAT, PIXELS_OFFSET, Reply
from edge_runtime.sources.driver import DriverConfig
from edge_runtime.sources.target import is_network_stream

OPEN_TIMEOUT_S = 15.0
MAX_SILENT_TIMEOUTS = 3
HEARTBEAT_TIMEOUT_S = 1.5


class CaptureClient:
    def __init__(self, config: DriverConfig, is_quiet: bool) -> None:
        self._config = config
        self._memory = FileIO(os.memfd_create("frame"))
        self._connection, child_connection = multiprocessing.Pipe()
        child_triggers, self._triggers = multiprocessing.Pipe(duplex=False)
        os.set_blocking(self._triggers.fileno(), False)
        self._trigger_lock, self._last_exposure_time = threading.Lock(), -math.inf
        fds = child_connection.fileno(), child_triggers.fileno(), self._memory.fileno()
        environment = {**os.environ, "OPENCV_LOG_LEVEL": "WARNING"}
        environment.pop("EDGE_INSPECT_SOURCE", None)  # `ps e` would show its password.
        output = subprocess.DEVNULL if is_quiet else sys.__stderr__
        script = f"from {capture_process.__name__} import main; main()"
        with child_connection, child_triggers:
            self._process = subprocess.Popen(
                [sys.executable, "-c", script, *map(str, fds)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,  # Camera drivers print; the station's stdout is for results.
                stderr=output,
                pass_fds=fds,
                start_new_session=True,  # Ctrl-C is for the station, which then stops the child.
            )
            self._connection.send(config)
        self._start_time = time.monotonic()
        self._request_time: float | None = None
        self._has_failed = False
        self._previous_number = -1
        self.state = config.state
        self.is_open = False
        self.error = ""
        """The driver's explanation of a failure, if it gave one."""
        self.is_user_error = False

    def fileno(self) -> int:
        return self._connection.fileno()

    def schedule_exposure(self, exposure_time: float) -> None:
        """Queue one software trigger for each distinct time. -inf always exposes at once."""
        if self._config.trigger_mode == "software":
            with self._trigger_lock, suppress(OSError):
                if exposure_time > self._last_exposure_time or exposure_time == -math.inf:
                    self._triggers.send(exposure_time)
                    self._last_exposure_time = max(self._last_exposure_time, exposure_time)

    def request_frame(self, exposed_after: float) -> None:
        """Send a request, unless an earlier one is still unanswered."""
        if self._request_time is None:
            self._request_time = time.monotonic()
            self.schedule_exposure(exposed_after)
            with suppress(OSError):
                self._connection.send(exposed_after)

    def receive_frame(self, deadline: float, wake_fds: Sequence[int]) -> Frame | None:
        """Return the requested frame, with `skipped_before` set, or None if there is none yet."""
        while not self._has_failed:
            timeout_s = max(0, deadline - time.monotonic())
            if self.fileno() not in select.select([self.fileno(), *wake_fds], [], [], timeout_s)[0]:
                break
            try:
                reply: Reply = self._connection.recv()
            except (EOFError, OSError):
                reply = Reply(self.state, error="")
            self.state, self.error = reply.state, reply.error or ""
            self.is_user_error = reply.is_user_error
            self._has_failed, self.is_open = reply.error is not None, reply.error is None
            if reply.frame:
                self._request_time = None
                return self._complete_frame(reply.frame, reply)
        return None

    def is_disconnected(self) -> bool:
        timeout_s = MAX_SILENT_TIMEOUTS * self._config.timeout_s
        if self._previous_number < 0:
            timeout_s = max(OPEN_TIMEOUT_S, self._config.timeout_s)
        if not self.is_open:
            return self._has_failed or time.monotonic() - self._start_time > timeout_s
        is_overdue = self._request_time and time.monotonic() - self._request_time > timeout_s
        is_hung = bool(is_overdue) and self._config.trigger_mode != "hardware"
        return is_hung or self._is_heartbeat_overdue()

    def close(self) -> None:
        self._connection.close()
        with self._trigger_lock:
            self._triggers.close()
        # A local camera that still responds is restored and released first.
        if not is_network_stream(self._config.target.address) and not self._is_heartbeat_overdue():
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(capture_process.SHUTDOWN_TIMEOUT_S + 0.5)
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # A kernel driver can delay even SIGKILL.
            self._process.wait(0.5)
        self._memory.close()

    def _complete_frame(self, frame: Frame, reply: Reply) -> Frame | None:
        is_newest = self._config.timing == "newest" and self._config.trigger_mode == "free_run"
        if is_newest and time.monotonic() - frame.captured > self._config.timeout_s:
            return None  # It waited while the station paused, and the camera has stopped since.
        image = np.empty(reply.shape, reply.dtype) if reply.shape else None
        if image is not None:
            os.preadv(self._memory.fileno(), [image.data], PIXELS_OFFSET)
        skipped_count = frame.number - self._previous_number - 1
        self._previous_number = frame.number
        return replace(frame, image=image, skipped_before=skipped_count)

    def _is_heartbeat_overdue(self) -> bool:
        if not (self.is_open and self._config.target.is_genicam):
            return False
        (heartbeat_time,) = HEARTBEAT.unpack(os.pread(self._memory.fileno(), HEARTBEAT.size, 0))
        return bool(time.monotonic() - heartbeat_time > HEARTBEAT_TIMEOUT_S)
