"""A station's only output path: a result is numbered, journalled, then published."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta, timezone
from typing import Any, TypeVar

import msgspec

from edge_runtime.common.images import format_path
from edge_runtime.inspection.part_verdict import find_deciding_camera
from edge_runtime.inspection.verdicts import create_fault
from edge_runtime.protocol.bus import Publisher
from edge_runtime.protocol.messages import (
    Alarm,
    AlarmKind,
    CameraResult,
    Disagreement,
    Finding,
    Heartbeat,
    Result,
    Verdict,
)
from edge_runtime.protocol.replies import Triggered
from edge_runtime.station.pending_part import PendingPart, Respond
from edge_runtime.station.products import Products
from edge_runtime.station.runtime import ProductRuntime
from edge_runtime.storage.result_store import ResultStore
from edge_runtime.storage.state_directory import StateDirectory

log = logging.getLogger(__name__)

Notice = TypeVar("Notice", Heartbeat, Alarm, Disagreement)
MAX_WAITING_RETRIES = 16


class ResultDispatcher:
    """Thread-safe: the inspection loop completes parts, and the control thread expires them."""

    def __init__(
        self,
        station: str,
        source_names: Mapping[str, str],
        products: Products,
        publisher: Publisher,
        state: StateDirectory,
        result_store: ResultStore,
    ) -> None:
        self._station, self._products = station, products
        self._publisher, self._state, self._result_store = publisher, state, result_store
        self._lock = threading.RLock()
        self._last_frames = {camera: (source, -1) for camera, source in source_names.items()}
        """Each camera's last source and frame number, which a fault without a frame repeats."""
        self.alarms: dict[AlarmKind, str] = dict.fromkeys(
            sorted(products.running.get_drift_alarms()), "raised before the restart"
        )
        self.verdict_counts: Counter[Verdict] = Counter()
        self.skipped_count = 0
        self.last_result: Result | None = None
        self.observers: list[Callable[[Result], object]] = []
        """Called with each result in order. They must not block."""

    @property
    def seq(self) -> int:
        return self._state.seq

    def complete_part(
        self,
        part: PendingPart,
        findings: Mapping[str, Finding],
        runtime: ProductRuntime,
        processing_s: float = 0,
    ) -> Result:
        """Journal and publish the result of `part`. Idempotent: later calls return the first."""
        with self._lock:
            if part.result is None:
                result = self._create_result(part, findings, runtime, processing_s)
                body = self._journal_result(result)
                if result.verdict != "fault" and time.monotonic() > part.deadline:
                    # The journal write overran the deadline. The fault replaces that row.
                    result = self._create_result(part, findings, runtime, processing_s)
                    body = self._journal_result(result)
                self._publish_result(part, result, body)
            part.frames = {}
            assert part.result is not None
            return part.result

    def fail_part(self, part: PendingPart, reason: str) -> None:
        runtime = self._products.running
        self.complete_part(part, dict.fromkeys(runtime.cameras, create_fault(reason)), runtime)

    def reply_with_result(self, part: PendingPart, respond: Respond) -> None:
        """Reply with the part's result, now or when it has one."""
        with self._lock:
            if part.result is not None:
                is_late = time.monotonic() > part.deadline
                respond(Triggered(result=msgspec.structs.replace(part.result, replayed=is_late)))
            else:
                part.responders = [*part.responders, respond][-MAX_WAITING_RETRIES:]

    def set_alarm(self, kind: AlarmKind, raised: bool, detail: str) -> None:
        """Publish and log the alarm if `raised` changes its state."""
        if raised == (kind in self.alarms):
            return
        state, detail = "raised" if raised else "cleared", format_path(detail)
        with self._lock:
            others = {name: text for name, text in self.alarms.items() if name != kind}
            self.alarms = others | {kind: detail} if raised else others
            self.publish_notice(Alarm, alarm=kind, state=state, detail=detail)
        level = logging.WARNING if raised else logging.INFO
        log.log(level, "Alarm %s %s: %s.", kind, state, detail)

    def create_notice(self, message_type: type[Notice], **fields: Any) -> Notice:
        """Add the fields that every message about the station has."""
        model = self._products.running.first_camera.model_digest
        fields = {"model": model, "seq": self.seq} | fields
        return message_type(station=self._station, sent_at=datetime.now(timezone.utc), **fields)

    def publish_notice(self, message_type: type[Notice], **fields: Any) -> Notice:
        with self._lock:  # So that no heartbeat has a seq that is not published yet.
            message = self.create_notice(message_type, **fields)
            self._publisher.send(message_type, msgspec.json.encode(message))
        return message

    def count_subscribers(self) -> int:
        with self._lock:
            return self._publisher.count_subscribers()

    def _create_result(
        self,
        part: PendingPart,
        findings: Mapping[str, Finding],
        runtime: ProductRuntime,
        processing_s: float,
    ) -> Result:
        now, trigger, frames = time.monotonic(), part.trigger, part.frames
        camera = find_deciding_camera(findings)
        if now > part.deadline and findings[camera].verdict != "fault":
            findings = dict.fromkeys(findings, create_fault("deadline"))
        camera_fields: dict[str, dict[str, Any]] = {}
        for name, finding in findings.items():
            if frame := frames.get(name):
                self._last_frames[name] = frame.source, frame.number
            source, number = self._last_frames[name]
            origin = {"source": source, "frame": number, **runtime.cameras[name].digests}
            camera_fields[name] = msgspec.structs.asdict(finding) | origin
        frame = frames.get(camera)
        age_s = now - frame.captured if frame else 0
        return Result(
            **camera_fields[camera],
            camera=camera or None,
            cameras={n: CameraResult(**f) for n, f in camera_fields.items()} if camera else None,
            station=self._station,
            seq=self._state.next_seq(),
            trigger_id=trigger.trigger_id if trigger else None,
            request_id=trigger.request_id if trigger else None,
            serial=part.serial,
            skipped_before=frame.skipped_before if frame and not trigger else 0,
            product=runtime.product,
            context=part.context or None,
            captured_at=datetime.now(timezone.utc) - timedelta(seconds=age_s),
            processing_ms=round(1000 * processing_s, 3),
            latency_ms=round(1000 * (now - part.start_time), 3),
        )

    def _journal_result(self, result: Result) -> bytes:
        """Append `result` to the journal, and return the JSON to publish."""
        if self._result_store.append(result.seq, body := msgspec.json.encode(result)):
            return body
        result.journalled = False
        return msgspec.json.encode(result)

    def _publish_result(self, part: PendingPart, result: Result, body: bytes) -> None:
        self._state.commit_seq(result.seq)
        self._publisher.send(Result, body)
        part.result = self.last_result = result
        self.verdict_counts[result.verdict] += 1
        self.skipped_count += result.skipped_before
        for observer in self.observers:
            observer(result)
        while part.responders:
            part.responders.pop()(Triggered(result=result))
