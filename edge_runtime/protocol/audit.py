"""The events of a station's audit trail, as stored and as sent on the control socket."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

from edge_runtime.protocol.messages import Result

AUDIT_FORMAT = 1

AuditAction = Literal["start", "deploy", "rollback", "select"]


class CameraConfiguration(Struct, kw_only=True):
    """What inspects one camera's frames. Files are named by the digests that results carry."""

    camera: str | None = None
    model: str | None
    camera_file: str | None = None
    rules: str | None = None
    thresholds: dict[str, Any] = {}


class AuditEvent(Struct, kw_only=True):
    """One change, with the complete configuration of `product` after it."""

    format: int = AUDIT_FORMAT
    number: int = 0
    time: datetime
    action: AuditAction
    after_seq: int
    product: str | None = None
    cameras: list[CameraConfiguration]
    settings: dict[str, Any] = {}
    client: str | None = None
    by: str | None = None
    reason: str | None = None


def find_audit_event(events: Sequence[AuditEvent], result: Result) -> AuditEvent | None:
    """Return the event whose configuration produced `result`. `events` are in stored order.

    Digests are compared as well as `seq`, because a part that is being inspected during a change
    completes with the previous configuration.
    """
    views = result.cameras.values() if result.cameras else [result]
    digests = {(view.model, view.camera_file, view.rules) for view in views}
    for event in reversed(events):
        if (
            event.after_seq < result.seq
            and event.product == result.product
            and digests == {(c.model, c.camera_file, c.rules) for c in event.cameras}
        ):
            return event
    return None
