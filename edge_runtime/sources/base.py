"""The interface between the station and every source of frames."""

import math
import time
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from edge_runtime.camera.controls import Controls
from edge_runtime.common.images import Image

POLL_S = 0.1

TriggerMode = Literal["free_run", "software", "hardware"]
"""What starts an exposure: the camera's own clock, each `read_frame`, or a wired input."""


@dataclass(frozen=True)
class Frame:
    """Times are monotonic. The exposure began between `exposed` and `captured`."""

    source: str
    number: int
    image: Image | None
    fault: str = "no_frame"
    """The fault reason if `image` is None."""
    skipped_before: int = 0
    captured: float = field(default_factory=time.monotonic)
    controls: Controls | None = None
    """The values read back from a live source."""
    exposed: float = math.inf
    interval_s: float = 0.0
    """The median time between a free-running camera's frames."""
    max_wait_s: float = 0.0
    """The longest time from any instant to the arrival of the first frame exposed after it."""
    is_frozen: bool = False
    """Whether the sensor is frozen, so that `image` may show an earlier part."""
    may_repeat: bool = False
    """Whether the image comes from a file, so that an exact repeat is no fault."""

    @property
    def live(self) -> bool:
        return self.controls is not None


Frames = Generator[Frame | None, None, None]
"""A source that is waiting yields None several times a second."""


class FrameSource(Protocol):
    """Reads return None after `timeout_s`, or as soon as one of `wake_fds` is readable."""

    name: str
    is_live: bool

    @property
    def is_ready(self) -> bool: ...

    @property
    def trigger_mode(self) -> TriggerMode: ...

    def read_frame(
        self, timeout_s: float, exposed_after: float = -math.inf, wake_fds: Sequence[int] = ()
    ) -> Frame | None:
        """Return the next frame or fault. Raises EOFError at the end of a recording.

        A triggered live source returns its first frame exposed after `exposed_after`, or after
        that of an earlier call that is still unanswered. With a hardware trigger it returns every
        frame in order.
        """

    def read_idle_frame(self, timeout_s: float, wake_fds: Sequence[int] = ()) -> Frame | None:
        """Supervise the source between parts, without requesting a part's frame.

        Returns a fault, a free-running camera's current frame, or the reply to an earlier read.
        """

    def schedule_exposure(self, exposure_time: float) -> None:
        """With a software trigger, expose the frame of a later read on time. Thread-safe."""

    def get_wait_fds(self) -> list[int]:
        """Return descriptors that become readable when a requested frame has arrived."""

    def apply_controls(self, controls: Controls) -> None: ...

    def close(self) -> None:
        """Release the source. A live source reconnects if it is read again."""
