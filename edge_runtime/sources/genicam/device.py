"""The interface that each GenICam library implements."""

from typing import NamedTuple, Protocol

BUFFER_COUNT = 16


class DeviceInfo(NamedTuple):
    serial: str
    model: str
    library: str

    def __str__(self) -> str:
        return f"genicam:{self.serial} ({self.model}, through {self.library})"


class Buffer(NamedTuple):
    """One frame as the camera sent it. Only `data` is valid if the frame is incomplete."""

    data: bytes | bytearray | None
    """None if the frame is incomplete."""
    frame_id: int = 0
    width: int = 0
    height: int = 0
    row_padding: int = 0


class Device(Protocol):
    """An open camera. Features go by their SFNC names; a failure raises the library's exception."""

    is_emulator: bool

    def has_feature(self, name: str) -> bool: ...

    def read_feature(self, name: str) -> str:
        """Read the value from the camera, not from a cache."""

    def list_choices(self, name: str) -> list[str]:
        """List the valid values of an enumeration; empty for any other type."""

    def write_feature(self, name: str, value: str) -> None: ...

    def execute_command(self, name: str) -> None: ...

    def wait_for_trigger_ready(self, timeout_s: float) -> None:
        """A camera ignores a trigger while it is starting or reading out."""

    def start_acquisition(self) -> None: ...

    def stop_acquisition(self) -> None:
        """Stop, and discard every frame that is queued or in transit."""

    def pop_buffer(self, timeout_s: float) -> Buffer | None: ...

    def close(self) -> None: ...


class Library(Protocol):
    """A module that finds and opens cameras. Importing it raises ImportError without its extra."""

    def list_devices(self) -> list[DeviceInfo]: ...

    def open_device(self, serial: str) -> Device: ...
