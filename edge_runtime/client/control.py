"""The client of one station's control socket."""

import math
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager
from datetime import datetime
from pathlib import Path
from typing import TypeVar

import msgspec
import zmq

from edge_runtime.common.users import get_user_name
from edge_runtime.errors import UserError
from edge_runtime.protocol import replies, requests
from edge_runtime.protocol.audit import AuditEvent
from edge_runtime.protocol.messages import DEFAULT_CONTROL, Context, Result
from edge_runtime.protocol.replies import Bucket, Found, Picture, Refused, Status
from edge_runtime.protocol.sockets import Socket, connect

R = TypeVar("R", bound=replies.Reply)

DEPLOY_TIMEOUT_S = 1800.0
"""A TensorRT engine may have to be built."""

_decode_reply = msgspec.json.Decoder(replies.Reply).decode


class NoReply(UserError):
    """The station did not reply in time. Unless `sent` is false, it may have acted."""

    def __init__(self, message: str, sent: bool) -> None:
        super().__init__(message)
        self.sent = sent


class Missing(msgspec.Struct, frozen=True, tag="missing", tag_field="event"):
    """The station no longer has the results `first` to `last`, or never used those numbers."""

    station: str
    first: int
    last: int


class Client(AbstractContextManager["Client"]):
    """Every method raises `NoReply` or `Refused` if it fails. Give each thread its own client."""

    def __init__(
        self, control: str = DEFAULT_CONTROL, keys: Path | None = None, timeout_s: float = 5.0
    ) -> None:
        self._address, self._keys, self._timeout_s = control, keys, timeout_s
        self._socket: Socket = connect(zmq.REQ, control, keys)

    def trigger(
        self,
        trigger_id: int,
        product: str | None = None,
        context: Context | None = None,
        retries: int = 1,
        *,
        raised_at: float | None = None,
        serial: str | None = None,
    ) -> Result:
        """Inspect one part. Each call is a new part; a retry only requests the result again.

        `raised_at` is the earliest `time.monotonic()` at which the part can have arrived, by
        default the time of this call. The deadline and the exposure window start there.
        """
        raised_at = time.monotonic() if raised_at is None else raised_at
        request = requests.Trigger(
            trigger_id=trigger_id,
            request_id=uuid.uuid4().hex,
            product=product,
            context=context,
            serial=serial,
        )
        for _ in range(retries):
            try:
                return self._send_request(request, replies.Triggered, raised_at=raised_at)[0].result
            except NoReply as error:
                if not error.sent and not request.retry:
                    raise
                request.retry = True
        return self._send_request(request, replies.Triggered, raised_at=raised_at)[0].result

    def status(self) -> Status:
        return self.ask(requests.GetStatus(), Status)

    def replay(self, after: int = 0, through: int | None = None) -> Iterator[Result | Missing]:
        """Account for each seq above `after` in order, up to `through` or else the latest."""
        while through is None or after < through:
            page = self.ask(requests.Replay(after=after, through=through), replies.Page)
            gaps = {first: Missing(page.station, first, last) for first, last in page.missing}
            items: dict[int, Result | Missing] = {**gaps, **{r.seq: r for r in page.results}}
            yield from (items[seq] for seq in sorted(items))
            after, through = page.through, page.latest if through is None else through
            if after >= page.latest:
                return

    def select(self, product: str, *, by: str | None = None, reason: str | None = None) -> Status:
        """Change over, after the queued triggers. The audit trail records `by` and `reason`."""
        request = requests.Select(product=product, by=by, reason=reason, user=get_user_name())
        return self.ask(request, Status)

    def set_context(self, context: Context) -> Status:
        return self.ask(requests.SetContext(context=context), Status)

    def deploy(
        self,
        path: Path | str,
        product: str | None = None,
        shadow: bool = False,
        *,
        camera: str | None = None,
        by: str | None = None,
        reason: str | None = None,
    ) -> Status:
        """Switch to the model at `path`, an absolute path on the station's machine."""
        request = requests.Deploy(path=str(path), product=product, camera=camera, shadow=shadow)
        request.by, request.reason, request.user = by, reason, get_user_name()
        return self._send_request(request, Status, DEPLOY_TIMEOUT_S)[0]

    def rollback(
        self,
        product: str | None = None,
        shadow: bool = False,
        *,
        camera: str | None = None,
        by: str | None = None,
        reason: str | None = None,
    ) -> Status:
        request = requests.Rollback(product=product, camera=camera, shadow=shadow)
        request.by, request.reason, request.user = by, reason, get_user_name()
        return self._send_request(request, Status, DEPLOY_TIMEOUT_S)[0]

    def history(self, seq: int | None = None) -> list[AuditEvent]:
        """Return the audit trail, oldest first, or the event whose configuration produced `seq`."""
        return self.ask(requests.GetHistory(seq=seq), replies.History).events

    def preview(
        self, longest: int = 640, live: bool = False, camera: str | None = None
    ) -> tuple[Picture, bytes]:
        """Return the last inspected frame as JPEG; with `live`, a newer one between triggers."""
        return self._send_request(
            requests.Preview(longest=longest, live=live, camera=camera), Picture
        )

    def search(self, search: requests.Search) -> Found:
        """Return one page of hits. For the next, search again with the reply's `cursor`."""
        return self.ask(search, Found)

    def counts(self, since: datetime, until: datetime, bucket_minutes: int = 10) -> list[Bucket]:
        request = requests.GetCounts(since=since, until=until, bucket_minutes=bucket_minutes)
        return self.ask(request, replies.Counts).buckets

    def count_lots(self, since: datetime, until: datetime) -> list[replies.LotCounts]:
        return self.ask(requests.GetLots(since=since, until=until), replies.Lots).lots

    def image(
        self, seq: int, overlay: bool = False, longest: int | None = None, camera: str | None = None
    ) -> tuple[Picture, bytes]:
        """Return an archived image: the lossless PNG, or a JPEG with the heatmap."""
        request = requests.GetImage(seq=seq, overlay=overlay, longest=longest, camera=camera)
        return self._send_request(request, Picture)

    def keep(self, seq: int, keep: bool = True) -> None:
        self.ask(requests.Keep(seq=seq, keep=keep), replies.Done)

    def ask(self, request: requests.Request, kind: type[R]) -> R:
        """Send any request once, and return its reply of this kind."""
        return self._send_request(request, kind)[0]

    def close(self) -> None:
        self._socket.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send_request(
        self,
        request: requests.Request,
        kind: type[R],
        extra_timeout_s: float = 0,
        raised_at: float = math.inf,
    ) -> tuple[R, bytes]:
        start_time = time.monotonic()
        deadline = start_time + self._timeout_s + extra_timeout_s
        sent, frames = False, None
        try:
            if not self._socket.poll(round(1000 * self._timeout_s), zmq.POLLOUT):
                raise zmq.Again
            if isinstance(request, requests.Trigger):
                raised_at = min(raised_at, start_time - request.waited_ms / 1000)
                waited_ms = math.ceil(1000 * (time.monotonic() - raised_at))
                request = msgspec.structs.replace(request, waited_ms=waited_ms)
            self._socket.send(msgspec.json.encode(request), zmq.DONTWAIT)
            sent = True
            self._socket.set(zmq.RCVTIMEO, max(0, round(1000 * (deadline - time.monotonic()))))
            frames = self._socket.recv_multipart()
        except UnicodeEncodeError as error:
            raise Refused("bad_request", f"{error.object!a} is not valid UTF-8.") from error
        except zmq.Again:
            pass
        finally:
            if frames is None:  # On a new socket, a late reply cannot answer the next request.
                self._socket.close()
                self._socket = connect(zmq.REQ, self._address, self._keys)
        if frames is None:
            raise NoReply(
                f"No reply from {self._address}. Check that the station runs, and that "
                "--control and --keys match its own.",
                sent,
            )
        try:
            reply = _decode_reply(frames[0])
            if isinstance(reply, replies.Error):
                raise Refused(reply.code, reply.message)
            if not isinstance(reply, kind):
                raise msgspec.DecodeError(f"expected {kind.__name__}")
        except msgspec.DecodeError as error:
            message = f"{self._address} is not a station of this release: {error}."
            raise Refused("failed", message) from error
        return reply, b"".join(frames[1:])
