import json
import resource
import signal
from datetime import datetime, timezone

import pytest

from edge_runtime import Result, UserError
from edge_runtime.protocol.audit import AuditEvent, CameraConfiguration, find_audit_event
from edge_runtime.storage.audit_trail import RESERVE_BYTES, AuditTrail

NOW = datetime(2030, 5, 17, tzinfo=timezone.utc)


def create_event(action, model="a", after_seq=0, **fields):
    cameras = [CameraConfiguration(model=model, thresholds={"range": (0.1, 0.9)})]
    return AuditEvent(time=NOW, action=action, after_seq=after_seq, cameras=cameras, **fields)


def read_actions(state_directory):
    return [(event.number, event.action) for event in AuditTrail(state_directory).list_events()]


def test_start_is_recorded_only_with_a_changed_configuration(tmp_path):
    for event in [
        create_event("start"),
        create_event("start"),
        create_event("deploy", "b", by="night shift", reason="line\nbreak"),
        create_event("start", "b"),
        create_event("start", "b", settings={"deadline_ms": 50}),
    ]:
        AuditTrail(tmp_path).record_event(event, {f"{event.cameras[0].model}.onnx": b"model"})
    assert read_actions(tmp_path) == [(1, "start"), (2, "deploy"), (3, "start")]
    lines = (tmp_path / "audit/events.jsonl").read_text().strip().splitlines()
    assert [json.loads(line)["reason"] for line in lines] == [None, "line\nbreak", None]
    assert [path.read_bytes() for path in tmp_path.glob("audit/*.onnx")] == [b"model"] * 2


def test_partial_line_loses_no_other_event(tmp_path):
    path = tmp_path / "audit/events.jsonl"
    AuditTrail(tmp_path).record_event(create_event("start"), {})
    stored = path.read_bytes().rstrip(b" ") + b'{"format":1,"num'
    path.write_bytes(stored + b"   ")
    AuditTrail(tmp_path).record_event(create_event("rollback"), {})
    assert read_actions(tmp_path) == [(1, "start"), (3, "rollback")]
    assert path.read_bytes().startswith(stored)


def test_events_are_recorded_until_the_reserve_is_used_when_files_cannot_grow(tmp_path):
    trail = AuditTrail(tmp_path)
    trail.record_event(create_event("start"), {})
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    size = (tmp_path / "audit/events.jsonl").stat().st_size
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        trail.record_event(create_event("rollback"), {})
        with pytest.raises(OSError, match="the disk is full"):
            trail.record_event(create_event("deploy", reason="x" * RESERVE_BYTES), {})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    trail.record_event(create_event("select"), {})
    assert read_actions(tmp_path) == [(1, "start"), (2, "rollback"), (3, "select")]


def test_newer_format_is_refused(tmp_path):
    AuditTrail(tmp_path).record_event(create_event("start"), {})
    (tmp_path / "audit/events.jsonl").write_text('{"format": 2}\n')
    with pytest.raises(UserError, match=r"format 2.*Upgrade"):
        AuditTrail(tmp_path)


@pytest.mark.parametrize(
    ("seq", "model", "expected_index"),
    [(5, "a", None), (6, "a", 0), (11, "a", 0), (12, "b", 1), (21, "a", 3), (21, "c", None)],
)
def test_result_leads_to_the_event_that_configured_it(seq, model, expected_index):
    events = [
        create_event("start", "a", 5),
        create_event("deploy", "b", 10),
        create_event("deploy", "b", 11, product="other"),
        create_event("rollback", "a", 20),
    ]
    fields = {"source": "0", "frame": 0, "skipped_before": 0, "processing_ms": 1, "latency_ms": 1}
    result = Result(verdict="pass", station="s", seq=seq, model=model, captured_at=NOW, **fields)
    expected = None if expected_index is None else events[expected_index]
    assert find_audit_event(events, result) is expected
