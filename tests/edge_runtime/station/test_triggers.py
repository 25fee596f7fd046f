"""Triggers on live sources, and when the camera or the network fails them."""

import json
import math
import socket
import time
from contextlib import closing

import psutil
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

from edge_runtime.camera.controls import NO_CONTROLS
from edge_runtime.client import Client, Refused, Subscriber
from edge_runtime.protocol.messages import Alarm, Heartbeat
from edge_runtime.protocol.sockets import connect
from edge_runtime.sources.exposure_clock import ExposureClock
from edge_runtime.sources.live_source import LiveSource
from edge_runtime.sources.target import find_stable_path
from tests.support.processes import wait_until
from tests.support.stations import (
    DIRECTORY_SOURCE,
    HANGING_BACKEND,
    LONG_DEADLINE,
    USB,
    Station,
    collect_events_until,
)
from tests.support.tiny_model import TIMEOUT_S

PERIOD_S = 0.04


@given(
    stalls=st.dictionaries(st.integers(50, 250), st.floats(0, 3), max_size=3),
    drain_rate=st.floats(0.001, 1),
    initial_backlog=st.integers(0, 40),
    frames_per_timestamp=st.sampled_from([1, 2]),
)
def test_exposure_estimate_is_a_lower_bound(
    stalls, drain_rate, initial_backlog, frames_per_timestamp
):
    """A stream that starts with a burst, stalls, and catches up at any pace or not at all."""
    clock, arrived, ages = ExposureClock(), initial_backlog * PERIOD_S, []
    for index in range(300):
        exposed = index * PERIOD_S
        pace = drain_rate if index > 45 else 0.001
        arrived = max(exposed, arrived + pace * PERIOD_S) + stalls.get(index, 0)
        ages.append(
            exposed
            - clock.estimate_exposure(
                arrived, 1000 + (index - index % frames_per_timestamp) * PERIOD_S
            )
        )
    assert min(ages) > 0
    assert ages[-1] < 2 * frames_per_timestamp * PERIOD_S


def test_burst_without_timestamps_does_not_advance_estimate():
    clock = ExposureClock()
    steady = [clock.estimate_exposure(index * PERIOD_S, 0) for index in range(50)]
    assert steady[0] == -math.inf
    assert steady[-1] == 48 * PERIOD_S
    burst = [clock.estimate_exposure(3 + index / 1000, 0) for index in range(25)]
    assert set(burst) == {steady[-1]}


def test_buffered_stream_frames_answer_no_trigger(serve, url, tmp_path):
    serve()
    options = [
        "--source",
        url,
        *LONG_DEADLINE,
        "--trigger-delay-ms",
        400,
        "--camera-timeout-ms",
        9000,
    ]
    with Station(tmp_path, *options) as station, connect(zmq.REQ, station.link.control) as plc:
        before, reply_time = station.start().client.trigger(1), time.monotonic()
        assert before.latency_ms >= 400
        [reader] = station.running.children()
        reader.suspend()
        time.sleep(0.6)  # Frames accumulate in the connection.
        plc.send_json({"request": "trigger", "trigger_id": 2})
        earliest = before.frame + (time.monotonic() - reply_time + 0.4) / PERIOD_S
        time.sleep(0.5)
        reader.resume()
        assert plc.poll(1000 * TIMEOUT_S)
        result = plc.recv_json()["result"]
        assert (result["verdict"], result["skipped_before"]) == ("reject", 0)
        assert result["frame"] >= earliest - 2


def test_queued_trigger_gets_first_frame_after_its_time(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", USB["PYTHONPATH"])
    with closing(LiveSource("usb", NO_CONTROLS, TIMEOUT_S, "arrival")) as camera:
        triggered = camera.read_frame(TIMEOUT_S, time.monotonic()).captured
        time.sleep(0.5)
        read_time = time.monotonic()
        first, second = (camera.read_frame(TIMEOUT_S, triggered) for _ in range(2))
    assert triggered <= first.exposed < first.captured < second.captured < read_time


def test_frozen_or_unplugged_camera_faults_and_recovers(tmp_path):
    options = ["--camera", "usb", *LONG_DEADLINE, "--camera-timeout-ms", 400]
    with Station(tmp_path, *options, env=USB) as station, Subscriber(station.link) as subscriber:
        client = station.start().client
        assert client.preview(live=True)[0].result is None
        collect_events_until(subscriber, lambda event: isinstance(event, Heartbeat))
        (tmp_path / "usb.state").write_text("frozen")
        assert client.trigger(1).reason == "no_frame"
        raised = collect_events_until(subscriber, lambda event: isinstance(event, Alarm))[-1]
        assert (raised.alarm, raised.state) == ("camera", "raised")

        (tmp_path / "usb.state").write_text("unplugged")
        wait_until(lambda: "again in 0.5 s" in station.running.log, "the station backs off")
        station.wait_for_heartbeat(state="fault", reason="no_frame", ready=False, alarms=["camera"])
        assert client.trigger(2).reason == "no_frame"
        (tmp_path / "usb.state").write_text("")
        station.wait_for_heartbeat(state="running", ready=True, alarms=[])
        assert client.trigger(3).verdict == "pass"


def test_camera_is_reopened_by_stable_path(tmp_path):
    (tmp_path / "v4l/by-path").mkdir(parents=True)
    for index in (1, 10):
        (tmp_path / f"v4l/by-path/usb-{index}").symlink_to(f"../../video{index}")
    assert find_stable_path("10", tmp_path) == str(tmp_path / "v4l/by-path/usb-10")
    assert find_stable_path("/dev/video1", tmp_path) == str(tmp_path / "v4l/by-path/usb-1")
    assert find_stable_path("2", tmp_path) is find_stable_path("csi:1", tmp_path) is None


def test_continuous_mode_faults_after_skipped_frame(tmp_path):
    options = ["--camera", "usb", "--continuous", "--fps", 20, "--jsonl"]
    with Station(tmp_path, *options, env=USB) as station:
        for _ in range(5):
            (station.running or station.launch()).wait_for_message(reason="skipped")
        for result in station.running.messages:
            assert (result["reason"] == "skipped") == (result["skipped_before"] > 0)
            assert result["verdict"] == "fault" or not result["skipped_before"]
        with pytest.raises(Refused, match="Start it with --triggered"):
            station.client.trigger(1)


def test_hung_backend_gives_faults_and_restarts_station(tmp_path):
    limits = ["--deadline-ms", 700, "--hang-timeout-ms", 3000, "--trigger-queue", 2, "--relearn"]
    environment = {
        **HANGING_BACKEND,
        "NOTIFY_SOCKET": f"@edge-inspect-test-{time.monotonic_ns()}",
    }
    with (
        Station(tmp_path, *DIRECTORY_SOURCE, "--triggered", *limits, env=environment) as station,
        connect(zmq.DEALER, station.link.control) as plc,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd,
    ):
        systemd.bind(environment["NOTIFY_SOCKET"].replace("@", "\0"))
        systemd.settimeout(TIMEOUT_S)
        first_run = station.start().client.status().heartbeat.run
        assert {b"READY=1", b"WATCHDOG=1"} == {systemd.recv(99) for _ in range(3)}

        # The good part's verdict comes late, and must not be published then.
        (tmp_path / "hang").touch()
        with Client(station.link.control, timeout_s=0.5) as retrying_client:
            assert retrying_client.trigger(0, retries=100).reason == "deadline"
        (tmp_path / "hang").unlink()
        assert (station.client.trigger(1).seq, station.client.status().verdicts) == (
            2,
            {"fault": 1, "reject": 1},
        )

        (tmp_path / "hang").write_text("permanent")
        plc.rcvtimeo = 1000 * TIMEOUT_S
        for index in range(4):
            plc.send_multipart([b"", b'{"request": "trigger", "trigger_id": %d}' % index])
        results = [json.loads(plc.recv_multipart()[1])["result"] for _ in range(4)]
        responses = [(result["trigger_id"], result["reason"]) for result in results]
        assert responses == [(2, "overload"), (3, "overload"), (0, "deadline"), (1, "deadline")]

        station.wait_for_heartbeat(state="fault", reason="stalled", ready=False, alarms=["stalled"])
        systemd.setblocking(False)
        with pytest.raises(BlockingIOError):
            while systemd.recv(99):
                pass
        wait_until(lambda: "Restarting the station" in station.running.log, "the station restarts")
        systemd.settimeout(TIMEOUT_S)
        assert [systemd.recv(99) for _ in range(2)].count(b"READY=1") == 1
        assert station.wait_for_heartbeat(ready=True).client.status().heartbeat.run != first_run
        result = station.client.trigger(4)
        assert (result.seq, result.verdict) == (7, "pass")
        arguments = psutil.Process(station.running.process.pid).cmdline()
        assert "--triggered" in arguments and "--relearn" not in arguments


def test_trigger_queued_during_startup_is_past_deadline(tmp_path):
    with Station(tmp_path, *DIRECTORY_SOURCE, "--triggered", "--deadline-ms", 150) as station:
        station.launch()
        result = station.client.trigger(1)
    assert (result.verdict, result.reason) == ("fault", "deadline")
    assert result.latency_ms > 150


def test_permanent_backend_error_restarts_the_station(tmp_path):
    with Station(tmp_path, *DIRECTORY_SOURCE, *LONG_DEADLINE, env=HANGING_BACKEND) as station:
        first_run = station.start().client.status().heartbeat.run
        (tmp_path / "error").write_text("once")
        assert station.client.trigger(1).reason == "error"
        assert station.client.trigger(2).verdict == "reject"
        assert station.client.status().heartbeat.run == first_run

        (tmp_path / "error").write_text("permanent")
        assert station.client.trigger(3).reason == "error"
        wait_until(lambda: "Restarting the station" in station.running.log, "the station restarts")
        assert "illegal memory access" in station.running.log
        wait_until(lambda: station.running.log.count("Taking triggers") == 2, "it has restarted")
        assert station.wait_for_heartbeat(ready=True).client.trigger(4).verdict == "pass"
