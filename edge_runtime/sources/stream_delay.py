"""Measures a source's constant delay by filming a display that this process switches."""

import random
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edge_runtime.errors import UserError
from edge_runtime.sources.base import Frames

SWITCH_COUNT = 10
MIN_CONTRAST = 8
"""The smallest change of mean grey level that counts as a switch of the display."""
MAX_SPREAD_S = 0.25


class StreamDelay(NamedTuple):
    min_s: float
    median_s: float
    max_s: float


def measure_stream_delay(
    frames: Frames, set_display: Callable[[bool], None], max_delay_s: float
) -> StreamDelay:
    """Switch the display between black and white, and time each switch's arrival in `frames`."""
    delays = []
    set_display(False)
    _, levels = _record_brightness(frames, 2 * max_delay_s)  # Drains the start-up backlog.
    for index in range(SWITCH_COUNT):
        is_white = index % 2 == 0
        set_display(is_white)
        switch_time, previous_level = time.monotonic(), levels[-1]
        # A random duration keeps the switches out of phase with the frames and the scene.
        times, levels = _record_brightness(frames, max_delay_s * random.uniform(1, 1.3))
        change = (levels - previous_level) * (1 if is_white else -1)
        if change[-1] >= MIN_CONTRAST:
            # The exposure that a switch interrupts shows only part of the change.
            delays.append(float(times[np.argmax(change >= change.max() / 2)]) - switch_time)
    if len(delays) < SWITCH_COUNT:
        raise UserError(
            f"The camera saw {len(delays)} of {SWITCH_COUNT} switches of the display. Fill its "
            "view with this terminal, turn its automatic exposure off, or raise --max-delay-ms "
            f"({1000 * max_delay_s:.0f})."
        )
    if max(delays) - min(delays) > max(MAX_SPREAD_S, min(delays)):
        raise UserError(
            f"The delay varies from {1000 * min(delays):.0f} to {1000 * max(delays):.0f} ms. "
            "Keep the camera and the light still, and check the network."
        )
    return StreamDelay(min(delays), statistics.median(delays), max(delays))


def _record_brightness(
    frames: Frames, duration_s: float
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return arrival times and mean grey levels, for `duration_s` from the first frame."""
    times: list[float] = []
    levels: list[float] = []
    for frame in filter(None, frames):
        if frame.image is None:
            raise UserError(f"{frame.source} stopped delivering frames ({frame.fault}).")
        times.append(frame.captured)
        levels.append(float(frame.image[::8, ::8].mean()))
        if times[-1] - times[0] >= duration_s:
            break
    return np.array(times), np.array(levels)
