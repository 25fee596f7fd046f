"""Puts a simulated V4L2 camera behind `cv2.VideoCapture`, in any Python with this on its path.

The file DEVICE.state says what goes wrong. After `unplugged` it returns, but takes no settings.
Like a driver, it retains its exposure and gain between processes if DEVICE.values exists. In the
state `idle`, each read stands for an hour's wait for a wired trigger.
"""

import json
import os
import time
from pathlib import Path

import cv2
import numpy as np

RETAINED = cv2.CAP_PROP_AUTO_EXPOSURE, cv2.CAP_PROP_EXPOSURE, cv2.CAP_PROP_GAIN
SIZES = {b"YUYV": {64: 48}, b"MJPG": {64: 48, 128: 96}}


class Camera:
    def __init__(self, device, backend, parameters=()):
        self._state, self._random = Path(f"{device}.state"), np.random.default_rng(0)
        self._frame = None
        self._values = {
            cv2.CAP_PROP_FOURCC: int.from_bytes(b"YUYV", "little"),
            cv2.CAP_PROP_FRAME_WIDTH: 64,
            cv2.CAP_PROP_AUTO_EXPOSURE: 3,
            cv2.CAP_PROP_EXPOSURE: 100,
            cv2.CAP_PROP_GAIN: 0,
        }
        self._values_path = Path(f"{device}.values")
        if self._values_path.exists():
            self._values |= dict(json.loads(self._values_path.read_text()))

    def _is_in_state(self, state):
        return self._state.exists() and self._state.read_text() == state

    def get(self, key):
        return float(self._values.get(key, -1))

    def set(self, key, value):
        """Like a driver, it silently keeps or clamps what it cannot do."""
        sizes = SIZES[self._values[cv2.CAP_PROP_FOURCC].to_bytes(4, "little")]
        is_supported = {
            cv2.CAP_PROP_FOURCC: int(value).to_bytes(4, "little") in SIZES,
            cv2.CAP_PROP_FRAME_WIDTH: value in sizes,
            cv2.CAP_PROP_EXPOSURE: self._values[cv2.CAP_PROP_AUTO_EXPOSURE] == 1,
        }
        if is_supported.get(key, True) and not self._is_in_state("unplugged"):
            self._values[key] = int(min(value, 32) if key == cv2.CAP_PROP_GAIN else value)
        if self._values_path.exists():
            self._values_path.write_text(json.dumps([(k, self._values[k]) for k in RETAINED]))
        return True

    def release(self):
        self._state.with_suffix(".released").touch()

    def read(self):
        time.sleep(0.01)
        if self._is_in_state("unplugged") and self._frame is not None:
            return False, None
        if (
            self._is_in_state("idle")
            and int(os.getenv("OPENCV_VIDEOIO_V4L_SELECT_TIMEOUT", "10")) < 3600
        ):
            return False, None
        if not self._is_in_state("frozen"):
            width = 32 if self._is_in_state("smaller") else self._values[cv2.CAP_PROP_FRAME_WIDTH]
            light = np.multiply((30, 200, 30), self._values[cv2.CAP_PROP_EXPOSURE] / 100)
            noisy = self._random.normal(light, 4, (width * 3 // 4, width, 3))
            self._frame = noisy.clip(0, 255).astype(np.uint8)
        return True, self._frame


cv2.VideoCapture = Camera
