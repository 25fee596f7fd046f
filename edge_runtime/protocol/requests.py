"""The requests on the control socket. docs/protocol.md describes each field."""

from datetime import datetime
from typing import Annotated, Literal

from msgspec import Meta, Struct

from edge_runtime.protocol.messages import Context, Count, Name, Serial, Verdict

MAX_REQUEST_BYTES = 65_536
MAX_BUCKETS = 2000

Time = Annotated[datetime, Meta(tz=True)]
Side = Annotated[int, Meta(ge=16, le=4096)]
Note = Annotated[str, Meta(max_length=1000)]
Text = Annotated[str, Meta(max_length=4096)]


# Unknown fields are refused: a misspelt `product` must not switch its check off.
class _Request(
    Struct, kw_only=True, tag_field="request", forbid_unknown_fields=True, omit_defaults=True
):
    pass


class _Change(_Request, kw_only=True):
    """A request that the audit trail records."""

    by: Note | None = None
    reason: Note | None = None
    user: Name | None = None


class Trigger(_Request, kw_only=True, tag="trigger"):
    """Inspect one part. The reply is `triggered`."""

    trigger_id: Count
    request_id: Name | None = None
    retry: bool = False
    product: Name | None = None
    context: Context | None = None
    serial: Serial | None = None
    waited_ms: Count = 0

    def __post_init__(self) -> None:
        if self.retry and self.request_id is None:
            raise ValueError("A retry needs the `request_id` of the first attempt")


class GetStatus(_Request, kw_only=True, tag="status"):
    """The reply is `status`."""


class Replay(_Request, kw_only=True, tag="replay"):
    """Fetch journalled results in order. The reply is `page`."""

    after: Count
    through: Count | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 1000


class Select(_Change, kw_only=True, tag="select"):
    """Change over to another product. The reply is `status`."""

    product: Name


class SetContext(_Request, kw_only=True, tag="context"):
    """Replace the context that every result carries. The reply is `status`."""

    context: Context


class Deploy(_Change, kw_only=True, tag="deploy"):
    """Check a model on the station's disk and switch to it. The reply is `status`."""

    path: Text
    product: Name | None = None
    camera: Name | None = None
    shadow: bool = False


class Rollback(_Change, kw_only=True, tag="rollback"):
    """Return to the model before the last deploy, or end a shadow. The reply is `status`."""

    product: Name | None = None
    camera: Name | None = None
    shadow: bool = False


class Preview(_Request, kw_only=True, tag="preview"):
    """The last inspected frame with its heatmap, as JPEG. The reply is `picture`."""

    longest: Side = 640
    live: bool = False
    camera: Name | None = None


class Search(_Request, kw_only=True, tag="search"):
    """Find the journalled results that meet every condition. The reply is `found`."""

    since: Time | None = None
    until: Time | None = None
    verdicts: Annotated[list[Verdict], Meta(max_length=4)] = []
    label: Text | None = None
    trigger_id: Count | None = None
    serial: Text | None = None
    context: Context = {}
    ignore_case: bool = False
    with_image: bool = False
    kept: bool | None = None
    order: Literal["newest", "doubtful"] = "newest"
    limit: Annotated[int, Meta(ge=1, le=1000)] = 50
    cursor: Name | None = None


class GetCounts(_Request, kw_only=True, tag="counts"):
    """Count results by verdict and class over time. The reply is `counts`."""

    since: Time
    until: Time
    bucket_minutes: Annotated[int, Meta(ge=1, le=10**6)] = 10

    def __post_init__(self) -> None:
        minutes = (self.until - self.since).total_seconds() / 60
        if not 0 <= minutes <= MAX_BUCKETS * self.bucket_minutes:
            raise ValueError(f"`until` must follow `since` by at most {MAX_BUCKETS} buckets")


class GetLots(_Request, kw_only=True, tag="lots"):
    """Count results by the context key `lot`. The reply is `lots`."""

    since: Time
    until: Time


class GetImage(_Request, kw_only=True, tag="image"):
    """Fetch an archived image: the lossless PNG or a JPEG overlay. The reply is `picture`."""

    seq: Count
    camera: Name | None = None
    overlay: bool = False
    longest: Side | None = None

    def __post_init__(self) -> None:
        if self.longest and not self.overlay:
            raise ValueError("`longest` applies to an overlay; the original is never resized")


class GetHistory(_Request, kw_only=True, tag="history"):
    """Fetch the audit trail, or the event behind result `seq`. The reply is `history`."""

    seq: Count | None = None


class Keep(_Request, kw_only=True, tag="keep"):
    """Keep an image and its result from the clean-up, or release them. The reply is `done`."""

    seq: Count
    keep: bool = True


Request = (
    Trigger
    | GetStatus
    | Replay
    | Select
    | SetContext
    | Deploy
    | Rollback
    | Preview
    | Search
    | GetCounts
    | GetImage
    | GetLots
    | GetHistory
    | Keep
)
