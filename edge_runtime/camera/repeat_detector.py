"""Detects an image that has occurred before, which a working sensor's noise rules out."""

from collections import deque

from edge_runtime.common.images import Image

HISTORY_FRAME_COUNT = 256
"""A stuck driver can cycle through its buffers, and a stuck encoder through a group of frames."""


class RepeatDetector:
    def __init__(self) -> None:
        self._hashes: deque[int] = deque(maxlen=HISTORY_FRAME_COUNT)

    def check_repeat(self, image: Image) -> bool:
        """Record `image`, and return whether it equals one of the recent distinct images."""
        if (key := hash(image.tobytes())) in self._hashes:
            return True
        self._hashes.append(key)
        return False
