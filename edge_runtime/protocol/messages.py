"""What a station publishes. docs/protocol.md describes each field."""

from datetime import datetime
from typing import Annotated, Literal

import msgspec

from edge_runtime.errors import UserError

SCHEMA = 1
HEARTBEAT_MS = 500
DEFAULT_PUBLISH = "tcp://127.0.0.1:5555"
DEFAULT_CONTROL = "tcp://127.0.0.1:5556"
MAX_INTEGER = 2**53 - 1
"""The largest integer that every JSON parser represents exactly."""

Verdict = Literal["pass", "reject", "review", "fault"]
Condition = Literal["waiting", "running", "fault", "stopped"]
AlarmKind = Literal[
    "novelty", "brightness", "class_mix", "rejects", "camera", "stalled", "journal", "archive"
]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=64)]
Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_INTEGER)]
ContextValue = (
    Annotated[str, msgspec.Meta(max_length=256)]
    | Annotated[int, msgspec.Meta(ge=-MAX_INTEGER, le=MAX_INTEGER)]
    | float
)
Context = Annotated[dict[Name, ContextValue], msgspec.Meta(max_length=16)]
Box = tuple[int, int, int, int]
"""Left, top, width and height, in pixels."""
Serial = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]


class Defect(msgspec.Struct, kw_only=True):
    """One connected defect. A size that cannot be measured is null."""

    label: str
    box: Box
    area_px: float | None = None
    length_px: float | None = None
    area_mm2: float | None = None
    length_mm: float | None = None
    score: float
    zone: str | None = None
    image_box: Box | msgspec.UnsetType = msgspec.UNSET


class Finding(msgspec.Struct, kw_only=True):
    """The outcome for one image."""

    verdict: Verdict
    reason: str | None = None
    label: str | None = None
    code: int | None = None
    confidence: float | None = None
    probabilities: dict[str, float] | None = None
    novelty: float | None = None
    brightness: float | None = None
    box: Box | None = None
    score: float | msgspec.UnsetType = msgspec.UNSET
    defect_score: float | None = None
    defects: list[Defect] = []
    pose: tuple[float, float, float] | msgspec.UnsetType = msgspec.UNSET
    rule: str | None = None


class CameraResult(Finding, kw_only=True):
    """One camera's finding, on a station with several cameras."""

    model: str | None
    camera_file: str | None = None
    rules: str | None = None
    source: str
    frame: int


class Result(Finding, kw_only=True):
    """The outcome for one frame or trigger."""

    schema: int = SCHEMA
    station: str
    model: str | None
    camera_file: str | None = None
    rules: str | None = None
    seq: int
    source: str
    frame: int
    trigger_id: int | None = None
    request_id: str | None = None
    serial: str | None = None
    skipped_before: int
    product: str | None = None
    context: dict[str, str | int | float] | None = None
    captured_at: datetime
    processing_ms: float
    latency_ms: float
    journalled: bool = True
    replayed: bool = False
    camera: str | None = None
    cameras: dict[str, CameraResult] | None = None


class _Notice(msgspec.Struct, kw_only=True):
    """A message about the station. Its `seq` is that of the last result."""

    schema: int = SCHEMA
    station: str
    model: str | None
    seq: int
    sent_at: datetime


class Heartbeat(_Notice, kw_only=True):
    """The state of the inspection loop."""

    state: Condition
    reason: str | None = None
    ready: bool = False
    triggered: bool = False
    run: str = ""
    product: str | None = None
    alarms: list[AlarmKind] = []
    interval_ms: int


class Alarm(_Notice, kw_only=True):
    """An alarm has been raised or cleared."""

    alarm: AlarmKind
    state: Literal["raised", "cleared"]
    detail: str


class Disagreement(_Notice, kw_only=True):
    """A shadow model gave result `seq` another verdict or class than the running one."""

    camera: str | None = None
    shadow_model: str
    running: Finding
    shadow: Finding


Message = Result | Heartbeat | Alarm | Disagreement
MESSAGE_TYPES: dict[str, type[Message]] = {
    "result": Result,
    "heartbeat": Heartbeat,
    "alarm": Alarm,
    "disagreement": Disagreement,
}
"""Each message's type, by the first segment of its topic."""


def format_topic(message_type: str, station: str) -> bytes:
    if not 0 < len(station) <= 64 or "/" in station or not station.isprintable():
        raise UserError(f"The station name {station!r} must be 1 to 64 characters, with no slash.")
    return f"{message_type}/{station}/".encode()
