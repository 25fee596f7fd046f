"""Requests to one triggered station, which all the tests here share."""

import json
import re
import shutil
import subprocess
import time
import urllib.request
from datetime import datetime, timedelta, timezone
from typing import get_args

import cv2
import jsonschema
import msgspec
import numpy as np
import psutil
import pytest
import zmq
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from edge_runtime.client import Refused, Replayed, Search, Subscriber
from edge_runtime.protocol import replies, requests
from edge_runtime.protocol.audit import AuditEvent, CameraConfiguration
from edge_runtime.protocol.messages import MESSAGE_TYPES, CameraResult, Defect, Heartbeat, Result
from edge_runtime.protocol.schema import generate_json_schema
from edge_runtime.protocol.sockets import connect
from tests.support.processes import find_free_port, wait_until
from tests.support.stations import DIRECTORY_SOURCE, LONG_DEADLINE, Station, collect_events_until
from tests.support.tiny_model import ROOT, TIMEOUT_S, draw_part

NAME = 'li"ne\\1'
SCHEMA = json.loads(generate_json_schema())


@pytest.fixture(scope="module")
def metrics_port():
    return find_free_port()


@pytest.fixture(scope="module")
def station(tmp_path_factory, metrics_port):
    options = [*DIRECTORY_SOURCE, *LONG_DEADLINE, "--metrics", metrics_port, "--archive-passes", 0]
    with Station(tmp_path_factory.mktemp("shared"), *options, name=NAME) as station:
        yield station.start()


@pytest.fixture(scope="module")
def send_request(station):
    """Send frames as they are, and return the reply, which must follow the schema."""
    validator = jsonschema.Draft202012Validator({**SCHEMA, "anyOf": [{"$ref": "#/$defs/Reply"}]})

    def send_request(*frames, **fields):
        socket.send_multipart(frames or [json.dumps(fields).encode()])
        validator.validate(reply := json.loads(socket.recv_multipart()[0]))
        return reply

    with connect(zmq.REQ, station.link.control) as socket:
        socket.rcvtimeo = 1000 * TIMEOUT_S
        yield send_request


def trigger_until_reject(station, **options):
    """Trigger until a part is rejected, and wait for its image."""
    while (result := station.client.trigger(1, **options)).verdict != "reject":
        pass
    newest = Search(with_image=True, limit=1)
    wait_until(
        lambda: [hit.result for hit in station.client.search(newest).hits] == [result],
        "the image is archived",
    )
    return result


def test_retry_returns_first_result_and_repeated_id_is_new_part(send_request):
    trigger = {"request": "trigger", "trigger_id": 65535, "request_id": "a"}
    first = send_request(**trigger)["result"]
    assert (first["trigger_id"], first["request_id"]) == (65535, "a")
    assert send_request(**trigger, retry=True)["result"] == first

    wrapped = send_request(**trigger)["result"]
    assert (wrapped["seq"], wrapped["frame"]) == (first["seq"] + 1, first["frame"] + 1)
    assert send_request(**trigger, retry=True)["result"] == wrapped

    for unknown in [{"request_id": "b"}, {"trigger_id": 0}]:
        lost = send_request(**trigger | unknown, retry=True)["result"]
        assert (lost["verdict"], lost["reason"], lost["frame"]) == (
            "fault",
            "lost",
            wrapped["frame"],
        )


def test_trigger_latency_includes_station_stall(station):
    process = psutil.Process(station.running.process.pid)
    with connect(zmq.REQ, station.link.control) as plc:
        plc.rcvtimeo = 1000 * TIMEOUT_S
        plc.send_json({"request": "status"})
        plc.recv()
        process.suspend()
        try:
            wait_until(
                lambda: process.status() == psutil.STATUS_STOPPED, "the station is suspended"
            )
            plc.send_json({"request": "trigger", "trigger_id": 1})
            time.sleep(0.3)
        finally:
            process.resume()
        assert plc.recv_json()["result"]["latency_ms"] >= 300


def test_query_burst_does_not_block_trigger(station):
    with connect(zmq.DEALER, station.link.control) as screen:
        screen.rcvtimeo = 1000 * TIMEOUT_S
        for index in range(300):
            screen.send_multipart([b"", b'{"request": "preview", "longest": %d}' % (16 + index)])
        assert station.client.trigger(1).verdict != "fault"
        responses = [json.loads(screen.recv_multipart()[1]) for _ in range(300)]
    assert {response.get("code") for response in responses} <= {None, "busy", "not_found"}
    assert station.client.preview()[0].media_type == "image/jpeg"


def test_context_is_published_journalled_and_searchable_as_text(station):
    sql_text = "'; DROP TABLE entries; --%"
    status = station.ctl("context", "lot=007", "metres=12.5", "shift=2").messages[0]
    assert status["context"] == {"lot": "007", "metres": 12.5, "shift": 2}
    result = station.client.trigger(5, context={"shift": 3, sql_text: sql_text})
    assert result.context == {"lot": "007", "metres": 12.5, "shift": 3, sql_text: sql_text}
    with pytest.raises(Refused, match="not valid UTF-8"):
        station.client.set_context({"lot": "\udcff"})
    station.client.set_context({})
    assert station.client.trigger(6).context is None
    for context, expected in [
        ({sql_text: sql_text}, [result]),
        ({"shift": "3", "metres": 12.5}, [result]),
        ({"lot": 7}, []),
        ({sql_text: "%"}, []),
    ]:
        assert [
            hit.result for hit in station.client.search(Search(context=context)).hits
        ] == expected


def test_commands_trigger_and_replay(station):
    [result] = station.ctl("trigger", "--id", 9, "--product", "other", "--serial", "007").messages
    assert (result["trigger_id"], result["serial"], result["reason"]) == (9, "007", "wrong_product")
    assert station.ctl("replay", "--after", result["seq"] - 1).messages == [
        result | {"replayed": True}
    ]
    assert "There is no earlier model" in station.ctl("rollback", status=1).log


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([b"\x80\x04cos\nsystem\n."], "malformed"),
        ([b'{"request": "status"}', b"more"], "one frame"),
        ([b'{"request": "status"}' + 70_000 * b" "], "65,536 bytes"),
        ([b'{"x":' + 30_000 * b"["], "."),
        ([b'{"request": "explode"}'], "explode"),
        ([b'{"request": "trigger", "trigger_id": -1}'], "trigger_id"),
        ([b'{"request": "trigger", "trigger_id": 1, "produkt": "a"}'], "produkt"),
        ([b'{"request": "trigger", "trigger_id": 1, "retry": true}'], "request_id"),
        ([b'{"request": "context", "context": {"a": [1]}}'], "context"),
        ([b'{"request": "context", "context": {"a": "\xff"}}'], "."),
        ([b'{"request": "search", "since": "2027-01-01T00:00:00"}'], "timezone"),
        ([b'{"request": "search", "cursor": "x"}'], "earlier page"),
        ([b'{"request": "image", "seq": "../seq.json"}'], "seq"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_returns_error_and_changes_nothing(send_request, frames, message):
    before = send_request(request="status")
    reply = send_request(*frames)
    assert reply["code"] == "bad_request"
    assert message in reply["message"]
    after = send_request(request="status")
    assert (after["verdicts"], after["context"]) == (before["verdicts"], before["context"])


TIMES = st.datetimes(timezones=st.just(timezone(timedelta(hours=-5)))).map(datetime.isoformat)
VALUES = st.integers() | st.text(max_size=5) | st.booleans() | TIMES | st.none()


@settings(max_examples=60)
@given(st.data())
def test_queries_never_fail_the_station(send_request, data):
    request_types = [requests.Search, requests.GetCounts, requests.GetImage, requests.Replay]
    message_type = data.draw(st.sampled_from(request_types))
    names = st.sampled_from(message_type.__struct_fields__)
    fields = data.draw(st.dictionaries(names, VALUES, max_size=2))
    if "since" in message_type.__struct_fields__:
        fields = {"since": data.draw(TIMES), "until": data.draw(TIMES)} | fields
    assert (
        send_request(request=message_type.__struct_config__.tag, **fields).get("code") != "failed"
    )


def test_archived_image_is_lossless_and_can_be_kept(station):
    result, client = trigger_until_reject(station), station.client
    reply, content = client.image(result.seq)
    assert (reply.media_type, reply.result) == ("image/png", result)
    assert (cv2.imdecode(np.frombuffer(content, np.uint8), -1) == draw_part(result.label)).all()
    thumbnail = client.image(result.seq, overlay=True, longest=32)[1]
    assert cv2.imdecode(np.frombuffer(thumbnail, np.uint8), -1).shape == (24, 32, 3)

    client.keep(result.seq)
    assert [hit.result for hit in client.search(Search(kept=True)).hits] == [result]
    assert client.image(result.seq)[1] == content
    client.keep(result.seq, False)
    assert client.search(Search(kept=True)).hits == []
    with pytest.raises(Refused, match="no image") as refusal:
        client.keep(result.seq + 1)
    assert refusal.value.code == "not_found"


def test_preview_shows_last_part(station):
    result = trigger_until_reject(station)
    wait_until(lambda: station.client.preview(32)[0].result == result, "the preview is renewed")
    image = cv2.imdecode(np.frombuffer(station.client.preview(32)[1], np.uint8), -1)
    assert image.shape == (24, 32, 3)


def test_counts_and_metrics_agree_with_the_status(station, metrics_port):
    station.client.trigger(1, product="other")
    verdicts, now = station.client.status().verdicts, datetime.now(timezone.utc)
    [bucket] = station.client.counts(now - timedelta(hours=1), now, bucket_minutes=100)
    assert bucket.verdicts == verdicts

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{metrics_port}/metrics") as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    samples = {
        (sample.name.removeprefix("edge_inspect_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    assert {name: samples["results_total", NAME, name] for name in verdicts} == verdicts
    assert samples["latency_seconds_count", NAME] == sum(verdicts.values())
    assert samples["faults_total", "wrong_product", NAME] >= 1


def test_late_subscriber_replays_then_receives_live_results(station):
    earlier = [station.client.trigger(index) for index in range(3)]
    with Subscriber(station.link, after={NAME: earlier[0].seq}) as subscriber:
        events = collect_events_until(subscriber, lambda event: isinstance(event, Heartbeat))
        expected = [msgspec.structs.replace(result, replayed=True) for result in earlier[1:]]
        assert [e.result for e in events if isinstance(e, Replayed)] == expected
        result = station.client.trigger(3)
        assert (
            collect_events_until(subscriber, lambda event: isinstance(event, Result))[-1] == result
        )
    for message in (result, events[-1]):
        jsonschema.validate(json.loads(msgspec.json.encode(message)), SCHEMA)


def test_c_subscriber_replays_then_receives_live_results(station, start, tmp_path):
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    source, program = ROOT / "examples/subscriber.c", tmp_path / "subscriber"
    build = ["cc", "-Wall", "-Werror", source, "-o", program, "-lzmq", "-lcjson"]
    built = subprocess.run(build, capture_output=True, text=True)
    if "No such file" in built.stderr:
        pytest.skip("libzmq3-dev and libcjson-dev are not installed")
    assert built.returncode == 0, built.stderr

    missed = station.client.trigger(1)
    subscriber = start(program, station.link.publish, station.link.control, missed.seq - 1)
    wait_until(lambda: subscriber.lines, "it has replayed")
    live = station.client.trigger(2)
    wait_until(lambda: len(subscriber.lines) == 2, "it has followed")
    assert subscriber.lines == [
        f"replayed {missed.seq} {missed.verdict}\n",
        f"live {live.seq} {live.verdict}\n",
    ]


def test_published_schema_is_current():
    published = json.loads((ROOT / "docs/protocol.schema.json").read_text())
    assert published == SCHEMA, "run: edge-ctl schema > docs/protocol.schema.json"


def test_protocol_page_documents_every_field():
    documented = set(re.findall(r'[`"](\w+)[`"]', (ROOT / "docs/protocol.md").read_text()))
    nested = [
        replies.Hit,
        replies.Bucket,
        replies.Shadow,
        replies.CameraStatus,
        replies.LotCounts,
        AuditEvent,
        CameraConfiguration,
        Defect,
        CameraResult,
    ]
    for message_type in [
        *MESSAGE_TYPES.values(),
        *get_args(requests.Request),
        *get_args(replies.Reply),
        *nested,
    ]:
        assert set(message_type.__struct_fields__) <= documented, message_type
