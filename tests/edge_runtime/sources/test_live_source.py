"""Live sources: a real stream on loopback, and real GStreamer pipelines."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path
from threading import Event, Thread

import lazy_loader
import msgspec
import pytest

from edge_runtime.camera.controls import NO_CONTROLS
from edge_runtime.errors import UserError
from edge_runtime.sources.live_source import LiveSource
from edge_runtime.sources.target import SINK, parse_target
from tests.support.processes import has_ended, wait_until
from tests.support.tiny_model import ROOT, TIMEOUT_S


def assert_frame_numbers_are_contiguous(results):
    observed = [result for result in results if result["reason"] != "no_frame"]
    assert observed[0]["skipped_before"] == observed[0]["frame"]
    for earlier, later in pairwise(observed):
        assert later["frame"] == earlier["frame"] + 1 + later["skipped_before"]


def test_slow_station_gets_the_newest_frame(serve, infer, url):
    serve()
    station = infer("--source", url, "--fps", 4)
    station.wait_for_message(verdict="reject")
    station.wait_for_message(verdict="reject")
    results = [result for result in station.messages if result["verdict"] != "fault"]
    assert sum(result["skipped_before"] for result in results) > len(results)
    for result in results:
        assert result["label"] == ("good" if result["frame"] < 25 else "rust")
    assert_frame_numbers_are_contiguous(station.messages)


@pytest.mark.parametrize("outage", [signal.SIGKILL, signal.SIGSTOP], ids=["stopped", "frozen"])
def test_disconnected_stream_faults_until_reconnected(serve, infer, url, outage):
    server = serve()
    station = infer("--source", url, "--camera-timeout-ms", 700)
    station.wait_for_message(verdict="reject")
    [capture_process] = station.children()
    server.send_signal(outage)
    wait_until(
        lambda: not capture_process.is_running(), "the station has stopped its capture process"
    )
    lost = len(station.lines)
    wait_until(lambda: len(station.lines) >= lost + 2, "more results come")
    assert {(m["verdict"], m["reason"]) for m in station.messages[lost:]} == {("fault", "no_frame")}

    server.kill()
    wait_until(lambda: has_ended(server), "the port is free")
    serve()
    while station.wait_for_message(reason=None)["seq"] <= lost:
        pass
    assert_frame_numbers_are_contiguous(station.messages)
    assert [m["seq"] for m in station.messages][:lost] == list(range(1, lost + 1))


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 0), (signal.SIGTERM, 0), (signal.SIGKILL, -9)]
)
def test_signal_stops_hung_capture_process(serve, infer, url, number, status):
    server = serve()
    station = infer("--source", url, "--camera-timeout-ms", 600_000)
    station.wait_for_message()
    [capture_process] = station.children()
    server.suspend()
    station.process.send_signal(number)
    assert ("Stopped" in station.finish(status).log) == (status == 0)
    wait_until(lambda: has_ended(capture_process), "the capture process has ended")


def test_password_is_neither_logged_nor_published(serve, infer, url):
    secret = url.replace("//", "//admin:hunter2@") + "?token=hunter2"
    environment = {**os.environ, "OPENCV_LOG_LEVEL": "DEBUG", "OPENCV_VIDEOIO_DEBUG": "1"}
    failed_run = infer("--source", secret, env=environment).finish(1)
    assert f"No frame from {url}. Check" in failed_run.log

    server = serve()
    station = infer(env={**os.environ, "EDGE_INSPECT_SOURCE": secret})
    assert station.wait_for_message()["source"] == url
    assert "hunter2" not in str(
        [(child.cmdline(), child.environ()) for child in station.children()]
    )
    server.kill()
    wait_until(lambda: "opening it again" in station.log, "the station reopens the stream")
    assert "hunter2" not in failed_run.log + station.log + "".join(station.lines)


def test_absent_camera_is_named(infer, tmp_path):
    station = infer("--camera", tmp_path / "video9").finish(1)
    assert f"No frame from {tmp_path / 'video9'}" in station.log


READ_PIPELINE = """
import json, sys
from edge_runtime.sources import open_source
for frame in filter(None, open_source(sys.argv[1], timeout_s=0.3)):
    image = frame.image
    observed = None if image is None else [*image.shape, *image[0, 0].round(-2).tolist()]
    print(json.dumps({"source": frame.source, "observed": observed}), flush=True)
"""


@pytest.fixture
def read_pipeline(start, tmp_path):
    """Run the sources in the system's Python, whose OpenCV has GStreamer."""
    python = Path("/usr/bin/python3")
    probe = "import cv2; assert cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER)"
    if not python.exists() or subprocess.run([python, "-c", probe], capture_output=True).returncode:
        pytest.skip("the system has no python3-opencv with GStreamer")
    cache_tag = subprocess.check_output(
        [python, "-c", "import sys; print(sys.implementation.cache_tag)"], text=True
    ).strip()
    if cache_tag != sys.implementation.cache_tag:
        pytest.skip(f"the system's Python ({cache_tag}) cannot load this environment's msgspec")
    for package in (lazy_loader, msgspec):
        (tmp_path / package.__name__).symlink_to(Path(package.__file__).parent)
    environment = {**os.environ, "PYTHONPATH": f"{ROOT}:{tmp_path}"}
    return lambda text, script=READ_PIPELINE: start(python, "-c", script, text, env=environment)


def test_csi_pipeline_delivers_bgr_and_is_reopened_when_it_ends(read_pipeline):
    # Stock elements stand in for NVIDIA's two; the rest of the pipeline is the real one.
    red = "videotestsrc is-live=true num-buffers=30 pattern=solid-color foreground-color=0xffc80000"
    pipeline = (
        parse_target("csi:1")
        .address.replace("nvarguscamerasrc sensor-id=1 tnr-mode=0", red)
        .replace("(memory:NVMM)", ",width=64,height=48")
        .replace("nvvidconv", "videoconvert")
    )
    capture_process = read_pipeline(pipeline)
    assert (
        capture_process.wait_for_message(observed=[48, 64, 3, 0, 0, 200])["source"]
        == "gstreamer:videotestsrc"
    )
    capture_process.wait_for_message(observed=None)
    capture_process.wait_for_message(observed=[48, 64, 3, 0, 0, 200])


def test_pipeline_shows_a_change_of_resolution(read_pipeline):
    black = "videotestsrc is-live=true pattern=black"
    capture_process = read_pipeline(
        "concat name=both ! videoconvert ! video/x-raw,format=BGR ! appsink sync=false "
        f"{black} num-buffers=30 ! video/x-raw,width=64,height=48 ! both. "
        f"{black} ! video/x-raw,width=32,height=24 ! both."
    )
    capture_process.wait_for_message(observed=[48, 64, 3, 0, 0, 0])
    capture_process.wait_for_message(observed=[24, 32, 3, 0, 0, 0])


def test_url_reports_resolution_change_on_system_opencv(read_pipeline, ffmpeg):
    def encode_clip(size):
        black = "-f", "lavfi", "-i", f"color=black:{size}:d=8", "-c:v", "mpeg2video", "-f", "mpegts"
        return subprocess.run([*ffmpeg, *black, "-"], capture_output=True, check=True).stdout

    large, small, shrunk, done = encode_clip("128x96"), encode_clip("64x48"), Event(), Event()

    class Stream(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            with suppress(OSError):
                while not done.wait(0.1):
                    self.wfile.write(small if shrunk.is_set() else large)

    with ThreadingHTTPServer(("127.0.0.1", 0), Stream) as server:
        Thread(target=server.serve_forever).start()
        try:
            capture_process = read_pipeline(f"http://127.0.0.1:{server.server_port}/a b!.ts")
            capture_process.wait_for_message(observed=[96, 128, 3, 0, 0, 0])
            shrunk.set()
            capture_process.wait_for_message(observed=[48, 64, 3, 0, 0, 0])
        finally:
            done.set()
            server.shutdown()
    assert "garbled" not in capture_process.log


def test_pipeline_start_failure_is_explained(read_pipeline):
    capture_process = read_pipeline("filesrc location=absent.raw ! videoconvert ! appsink")
    assert capture_process.process.wait(TIMEOUT_S) == 1
    assert "Resource not found" in capture_process.log
    assert "No frame from gstreamer:filesrc" in capture_process.log


TRIGGER_AFTER_A_STALL = """
import itertools, json, socket, sys, threading, time
from edge_runtime.camera.controls import NO_CONTROLS
from edge_runtime.sources.live_source import LiveSource

server, backlog, stalled = socket.create_server(("127.0.0.1", 0)), [], threading.Event()

def send_frames():
    client, start_time = server.accept()[0], time.monotonic()
    for number in itertools.count():
        time.sleep(max(0, start_time + number / 50 - time.monotonic()))
        backlog.append(number)
        while backlog and not stalled.is_set():
            client.sendall(backlog.pop(0).to_bytes(3, "big") * 64 * 48)

def read_triggered_index(camera):
    after = time.monotonic()
    stalled.clear()
    return int.from_bytes(camera.read_frame(60, after).image[0, 0].tobytes(), "big")

threading.Thread(target=send_frames, daemon=True).start()
source = f"tcpclientsrc host=127.0.0.1 port={server.getsockname()[1]}"
camera = LiveSource(f"{source} ! {sys.argv[1]}", NO_CONTROLS, 60, "timestamps")
read_triggered_index(camera)
stalled.set()
while len(backlog) < 30:
    time.sleep(0.01)
print(json.dumps({"backlog": backlog.copy(), "answer": read_triggered_index(camera)}))
camera.close()
"""


def test_pipeline_backlog_answers_no_trigger(read_pipeline):
    """Tiny frames pass in such a burst that several get one timestamp."""
    pipeline = f"rawvideoparse width=64 height=48 format=bgr framerate=50/1 ! {SINK}"
    observed = read_pipeline(pipeline, TRIGGER_AFTER_A_STALL).wait_for_message()
    assert observed["answer"] >= observed["backlog"][-1]


@pytest.mark.parametrize("sink", ["appsink", "appsink sync=false", "appsink drop=true async=false"])
def test_triggered_source_rejects_buffering_appsink(sink):
    with pytest.raises(UserError, match="End the pipeline in `appsink max-buffers=1 drop=true"):
        LiveSource(f"v4l2src ! videoconvert ! {sink}", NO_CONTROLS, 1, "timestamps")
