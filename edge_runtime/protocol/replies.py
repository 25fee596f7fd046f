"""The replies on the control socket. docs/protocol.md describes each field."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from edge_runtime.errors import UserError
from edge_runtime.protocol.audit import AuditEvent
from edge_runtime.protocol.messages import AlarmKind, Heartbeat, Result, Verdict

ErrorCode = Literal["bad_request", "refused", "not_found", "busy", "failed"]


class _Reply(Struct, kw_only=True, tag_field="reply"):
    pass


class Error(_Reply, kw_only=True, tag="error"):
    """The request changed nothing."""

    code: ErrorCode
    message: str


class Refused(UserError):
    """The `Error` reply as an exception, on both ends of the socket."""

    def __init__(self, code: ErrorCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class Done(_Reply, kw_only=True, tag="done"):
    pass


class Triggered(_Reply, kw_only=True, tag="triggered"):
    result: Result


class Shadow(Struct, kw_only=True):
    model: str
    compared: int
    disagreed: int


class CameraStatus(Struct, kw_only=True):
    source: str
    ready: bool
    model: str | None
    classes: dict[str, int]
    good: str | None
    trigger_window_ms: int | None


class Status(_Reply, kw_only=True, tag="status"):
    heartbeat: Heartbeat
    source: str
    uptime_s: float
    products: list[str]
    classes: dict[str, int]
    good: str | None
    context: dict[str, str | int | float]
    deadline_ms: int | None
    trigger_window_ms: int | None = None
    verdicts: dict[Verdict, int]
    skipped: int
    alarms: dict[AlarmKind, str]
    shadow: Shadow | None
    cameras: dict[str, CameraStatus] | None = None


class Page(_Reply, kw_only=True, tag="page"):
    """Each seq above the request's `after`, up to `through`, is in `results` or `missing`."""

    station: str
    results: list[Result]
    missing: list[tuple[int, int]]
    through: int
    latest: int


class Hit(Struct, kw_only=True):
    result: Result
    image: bool
    kept: bool


class Found(_Reply, kw_only=True, tag="found"):
    hits: list[Hit]
    cursor: str | None


class Bucket(Struct, kw_only=True):
    start: datetime
    verdicts: dict[Verdict, int]
    labels: dict[str, int]


class Counts(_Reply, kw_only=True, tag="counts"):
    buckets: list[Bucket]


class LotCounts(Struct, kw_only=True):
    lot: str | None
    verdicts: dict[Verdict, int]
    rejects: dict[str, int]


class Lots(_Reply, kw_only=True, tag="lots"):
    lots: list[LotCounts]


class History(_Reply, kw_only=True, tag="history"):
    events: list[AuditEvent]


class Picture(_Reply, kw_only=True, tag="picture"):
    """The image file itself follows in a second frame."""

    media_type: Literal["image/jpeg", "image/png"]
    result: Result | None
    age_ms: float | None = None


Reply = Error | Done | Triggered | Status | Page | Found | Counts | Lots | History | Picture
