"""Detects a frozen sensor behind a video encoder, whose decoded frames never repeat exactly."""

from collections import deque

import cv2
import numpy as np

from edge_runtime.common.images import Image

SAMPLE_SIDE, BLOCK_GRID = 96, (12, 12)
WINDOW_FRAMES, QUORUM_FRAMES, HISTORY_FRAMES = 5, 3, 300
MOTION_LEVELS, MOTION_BLOCKS = 12, 3
"""The scene has moved if this many blocks change their mean by this many grey levels."""
FREEZE_FRACTION, FREEZE_RANGE = 0.25, (0.02, 1.0)
RESUME_FRACTION, MIN_RESUME_NOISE = 0.75, 0.5


class NoiseMonitor:
    """Tracks temporal noise: the mean squared difference between consecutive frames.

    An encoder keeps refining a frozen image, but far less than a working sensor's noise changes
    it. A stream counts as frozen until its noise exceeds `resume_noise` or the scene moves.
    """

    def __init__(self, resume_noise: float = 0.0) -> None:
        self.resume_noise = max(resume_noise, MIN_RESUME_NOISE)
        self._freeze_noise = FREEZE_RANGE[0]
        self._is_frozen = True
        self._previous: Image | None = None
        self._window: deque[float] = deque(maxlen=WINDOW_FRAMES)
        self._live_noise: deque[float] = deque(maxlen=HISTORY_FRAMES)

    @property
    def is_suspect(self) -> bool:
        """Whether the last frame lacked noise, as the first frames after a freeze do."""
        return not self._is_frozen and bool(self._window) and self._window[-1] < self._freeze_noise

    def check_frozen(self, image: Image) -> bool:
        """Record the next frame of the stream, and return whether the sensor is frozen."""
        height, width = image.shape[:2]
        # An odd stride samples every position within the encoder's blocks.
        sample = image[:: height // SAMPLE_SIDE | 1, :: width // SAMPLE_SIDE | 1]
        sample = (sample[..., 1] if sample.ndim == 3 else sample).astype(np.float32)
        previous, self._previous = self._previous, sample
        if previous is None or previous.shape != sample.shape:
            return self._is_frozen
        difference = sample - previous
        block_means = cv2.resize(difference, BLOCK_GRID, interpolation=cv2.INTER_AREA)
        if np.count_nonzero(np.abs(block_means) > MOTION_LEVELS) >= MOTION_BLOCKS:
            self._is_frozen = False
            self._window.clear()
            return False
        self._window.append(float(np.square(difference).mean()))
        if self._is_frozen:
            self._is_frozen = sum(n > self.resume_noise for n in self._window) < QUORUM_FRAMES
        else:
            self._is_frozen = sum(n < self._freeze_noise for n in self._window) >= QUORUM_FRAMES
        if not self._is_frozen:
            self._update_thresholds(self._window[-1])
        return self._is_frozen

    def _update_thresholds(self, noise: float) -> None:
        self._live_noise.append(noise)
        baseline = sorted(self._live_noise)[len(self._live_noise) // 3]
        self._freeze_noise = min(max(FREEZE_FRACTION * baseline, FREEZE_RANGE[0]), FREEZE_RANGE[1])
        self.resume_noise = max(RESUME_FRACTION * baseline, MIN_RESUME_NOISE)
