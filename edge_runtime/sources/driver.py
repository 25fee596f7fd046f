"""The interface of a camera driver. Drivers run only inside the capture process."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from edge_runtime.camera.controls import Controls
from edge_runtime.sources.base import Frame, TriggerMode
from edge_runtime.sources.target import Target

Timing = Literal["newest", "timestamps", "arrival"]
"""Whether only the newest frame is requested, or else what determines a frame's exposure time."""


@dataclass
class CarriedState:
    """What each capture process of a source passes on to its successor."""

    undo_log: list[tuple[Any, Any]] = field(default_factory=list)
    """Each camera property that was written, with its previous value."""
    resume_noise: float = 0.0


@dataclass(frozen=True)
class DriverConfig:
    target: Target
    timing: Timing
    timeout_s: float
    state: CarriedState = field(default_factory=CarriedState)

    @property
    def trigger_mode(self) -> TriggerMode:
        default = "Software" if self.target.is_genicam and self.timing != "newest" else "Off"
        source = self.target.controls.trigger_source or default
        return "free_run" if source == "Off" else "software" if source == "Software" else "hardware"


class CameraDriver(Protocol):
    """An open, configured camera. An exception from any method means that it is disconnected."""

    controls: Controls
    """The values read back from the camera."""
    may_repeat: bool

    def read_frame(self) -> Frame | None:
        """Wait for the next frame, or expose one by software trigger. None: call again."""

    def check_connection(self) -> None:
        """Exchange a message with a camera whose silence is normal. Called on its own thread."""

    def close(self) -> None:
        """Restore the camera's original controls, and release it."""


def open_driver(config: DriverConfig) -> CameraDriver:
    if config.target.is_genicam:
        from edge_runtime.sources.genicam.discovery import open_device
        from edge_runtime.sources.genicam.driver import GenICamDriver

        return GenICamDriver(open_device(str(config.target.serial)), config)
    from edge_runtime.sources.opencv import OpenCvDriver

    return OpenCvDriver(config)
