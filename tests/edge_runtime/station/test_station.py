"""`edge-infer` on recorded sources, and its subscribers."""

import json
import os
import re
import socket
import sys
from datetime import datetime, timedelta

import cv2
import msgspec
import numpy as np
import pytest
import zmq

from edge_runtime import load_model
from edge_runtime.common.limits import MAX_PIXELS
from tests.support.processes import BIN, hide_module, wait_until
from tests.support.tiny_model import ROOT, TIMEOUT_S, draw_part


def get_column(running, field):
    return [message[field] for message in running.messages]


def test_directory_results_reach_every_subscriber_type(infer, ctl, start, parts, model, address):
    watch = ctl("watch", "--count", 4)
    example = start(sys.executable, ROOT / "examples/subscriber.py", address)
    with zmq.Context() as context, context.socket(zmq.SUB) as plain:
        plain.rcvtimeo, plain.linger = 1000 * TIMEOUT_S, 0
        plain.connect(address)
        plain.subscribe("")
        station = infer("--source", parts, "--station", "line1", "--wait-for-subscribers", 3)
        received = [plain.recv_multipart()]
        while json.loads(received[-1][1]).get("state") != "stopped":
            received.append(plain.recv_multipart())
    station.finish()

    assert get_column(station, "source") == ["part1.png", "part2.png", "part10.png", "part11.png"]
    assert get_column(station, "verdict") == ["pass", "reject", "reject", "pass"]
    assert get_column(station, "code") == [1, 2, 3, 1]
    assert get_column(station, "seq") == [1, 2, 3, 4]
    assert set(get_column(station, "model")) == {load_model(model).digest}
    captured = msgspec.convert(station.messages[0]["captured_at"], datetime)
    assert captured.utcoffset() == timedelta(0)

    results = [json.loads(body) for topic, body in received if topic == b"result/line1/"]
    assert results == station.messages == watch.finish().messages
    assert received[-1][0] == b"heartbeat/line1/"
    assert json.loads(received[-1][1])["seq"] == 4
    wait_until(lambda: len(example.lines) == 4, "the example has printed four results")
    assert example.lines[1] == "2 part2.png reject rust\n"


def test_watch_filters_by_station(infer, ctl, parts):
    other = ctl("watch", "--station", "line1")
    matching = ctl("watch", "--station", "line10", "--heartbeats")
    infer("--source", parts, "--station", "line10", "--loop", "--fps", 50)
    matching.wait_for_message(state="running")
    matching.wait_for_message(state="running")
    assert matching.wait_for_message(verdict="reject")["station"] == "line10"
    assert other.lines == []


def test_invalid_files_give_faults_and_inspection_continues(infer, tmp_path):
    directory = tmp_path / "mixed"
    directory.mkdir()
    good = cv2.imencode(".jpg", draw_part("good", 200, 200))[1].tobytes()
    (directory / "1 cut.jpg").write_bytes(good[:-200])
    (directory / "2 empty.png").touch()
    (directory / "3 gone.png").symlink_to("nowhere")
    cv2.imwrite(str(directory / "4 deep.png"), draw_part("good").astype(np.uint16) * 256)
    cv2.imwrite(str(directory / "5 flat.png"), np.full((9, 9, 3), (0, 255, 0), np.uint8))
    # Only a header: OpenCV must refuse it for its size, before it reads any pixel.
    (directory / "6 vast.pgm").write_bytes(b"P5 16384 %d 255 " % (MAX_PIXELS // 16384 + 1))
    (directory / os.fsdecode(b"7 \xff.JPG")).write_bytes(good)
    (directory / "8 größe.jpg").write_bytes(good)
    (directory / "Thumbs.db").touch()

    station = infer("--source", directory).finish()
    assert get_column(station, "verdict") == 6 * ["fault"] + 2 * ["pass"]
    reasons = 3 * ["unreadable"] + ["pixel_format", "flat", "unreadable"]
    assert get_column(station, "reason")[:6] == reasons
    assert get_column(station, "probabilities")[:6] == 6 * [None]
    assert get_column(station, "source")[6:] == ["7 \\xff.JPG", "8 größe.jpg"]
    assert "1 cut.jpg: the JPEG is truncated" in station.log
    assert "6 vast.pgm: more than the limit" in station.log


def test_video_is_inspected_completely_and_in_order(infer, record):
    station = infer("--source", record("12:30.mp4", "-c:v", "mpeg4").name).finish()
    assert get_column(station, "frame") == list(range(50))
    assert get_column(station, "verdict") == 25 * ["pass"] + 25 * ["reject"]


def test_state_directory_is_locked(infer, parts):
    first = infer("--source", parts, "--wait-for-subscribers", 1)
    wait_until(lambda: "Waiting for 1" in first.log, "the first station waits")
    any_port = "tcp://127.0.0.1:*"
    second = infer("--source", parts, "--publish", any_port, "--control", any_port).finish(1)
    assert "Another station is using" in second.log
    first.process.terminate()
    assert first.finish().lines == second.lines == []


@pytest.mark.parametrize("option", ["--publish", "--control"])
def test_port_in_use_is_named(infer, parts, option):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        station = infer("--source", parts, option, address).finish(1)
    assert f"on {address}: Address already in use. Give {option}" in station.log


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "Give either --camera"),
        (["--source", "parts", "--model", "absent"], 1, "No model at absent"),
        (["--source", "parts", "--station", "a/b"], 1, "with no slash"),
        (["--source", "parts", "--state", "parts/part1.png"], 1, "part1.png"),
        (["--source", "model/model.onnx"], 1, "not a video format"),
    ],
)
def test_invalid_input_exits_with_message(infer, parts, arguments, status, message):
    station = infer(*arguments).finish(status)
    assert message in station.log
    assert station.lines == []


def test_missing_library_names_its_extra(start, model, parts, address):
    arguments = ["--source", parts, "--publish", address]
    station = start(*hide_module("cv2", "infer"), *arguments).finish(1)
    assert "cv2 is not installed" in station.log
    assert 'pip install ".[cpu]"' in station.log


def test_station_imports_no_pytorch(infer, parts):
    environment = {**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}
    station = infer("--source", parts, env=environment).finish()
    imported = set(re.findall(r"\| +(\w+)", station.log))
    assert "onnxruntime" in imported
    assert not imported & {"torch", "timm", "sklearn", "trainer", "export"}


def test_health_reflects_heartbeat(infer, ctl, start, parts, address, tmp_path):
    assert "No heartbeat" in ctl("health", "--timeout-ms", 100).finish(1).log

    station = infer("--source", parts, "--loop", "--fps", 20)
    station.wait_for_message()
    timeout_option = ["--timeout-ms", 1000 * TIMEOUT_S]
    environment = {**os.environ, "EDGE_INSPECT_PUBLISH": address}
    healthy = start(BIN / "edge-ctl", "health", *timeout_option, env=environment).finish()
    assert get_column(healthy, "state") == ["running"]

    parts.rename(tmp_path / "unplugged")
    station.wait_for_message(verdict="fault")
    assert "fault (unreadable)" in ctl("health", *timeout_option).finish(1).log


def test_watch_reads_address_from_environment(infer, start, parts, address, monkeypatch):
    monkeypatch.setenv("EDGE_INSPECT_PUBLISH", address)
    watch = start(BIN / "edge-ctl", "watch", "--count", 1)
    infer("--source", parts, "--loop", "--fps", 20)
    assert watch.wait_for_message()["station"] == "station"


def test_health_rejects_overflowing_timeout(ctl):
    assert "Invalid value" in ctl("health", "--timeout-ms", 10**20).finish(2).log
