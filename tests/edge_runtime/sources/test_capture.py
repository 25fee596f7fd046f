"""Exposure times, frozen sensors, stream delay and credentials of live sources."""

import subprocess
import sys
import time
from bisect import bisect

import cv2
import numpy as np
import psutil
import pytest

from edge_runtime import UserError
from edge_runtime.sources import Frame, opencv, stream_delay
from edge_runtime.sources.exposure_clock import ExposureClock
from edge_runtime.sources.noise_monitor import NoiseMonitor
from edge_runtime.sources.target import require_stream_delay


@pytest.mark.parametrize("fps", [10, 30, 120])
def test_exposure_clock_allows_for_local_readout(fps):
    clock, latency_s = ExposureClock(is_local=True), 1 / fps + 0.04
    estimates = [
        clock.estimate_exposure(index / fps + latency_s, index / fps) for index in range(20)
    ]
    assert all(estimate <= index / fps for index, estimate in enumerate(estimates))
    assert estimates[-1] > 18 / fps - 0.011
    assert clock.interval_s == pytest.approx(1 / fps)


def test_stream_decoder_uses_one_thread(record):
    assert opencv.open_capture(f"file://{record('clip.mkv')}").get(cv2.CAP_PROP_N_THREADS) == 1


@pytest.mark.parametrize(
    "options",
    ["-preset ultrafast -b:v 500k -maxrate 500k -bufsize 500k", "-preset veryfast -crf 20"],
)
def test_noise_monitor_detects_frozen_sensor_behind_h264(ffmpeg, tmp_path, options):
    random = np.random.default_rng(0)
    scene = cv2.resize(random.uniform(60, 200, (32, 32)), (256, 256))
    live = (scene + random.normal(0, 3, (60, 256, 256))).astype(np.uint8)
    sensor = np.concatenate([live[:30], live[[29] * 60], live[30:]])
    source = "-f rawvideo -pix_fmt gray -s 256x256 -r 15 -i - -pix_fmt yuvj420p"
    codec = f"-c:v libx264 -threads 1 -tune zerolatency -g 15 {options}"
    command = [*ffmpeg, *source.split(), *codec.split(), tmp_path / "stream.ts"]
    subprocess.run(command, input=sensor.tobytes(), check=True)
    capture, monitor = cv2.VideoCapture(str(tmp_path / "stream.ts")), NoiseMonitor()
    images = [capture.read()[1] for _ in sensor]
    states = [(monitor.check_frozen(image), monitor.is_suspect) for image in images]
    is_frozen = [state[0] for state in states]
    assert sum(not any(state) for state in states[30:90]) <= 3
    assert sum(any(state) for state in states[8:30]) <= 2
    assert not any(is_frozen[8:30] + is_frozen[100:])
    assert all(is_frozen[38:90])

    after_reconnect = NoiseMonitor(monitor.resume_noise)
    assert all(map(after_reconnect.check_frozen, images[45:90]))


def test_noise_monitor_accepts_moving_scene_without_noise():
    scene = cv2.resize(
        np.random.default_rng(0).integers(256, size=(8, 64), dtype=np.uint8), (999, 99)
    )
    monitor = NoiseMonitor()
    is_frozen = [monitor.check_frozen(scene[:, x : x + 99]) for x in range(0, 100, 10)]
    assert is_frozen == [True] + 9 * [False]


@pytest.mark.parametrize(
    "source",
    ["rtsp://u:secret@camera/1", "http://127.0.0.1:81/", "udp://10.0.0.1:5", "udpsrc ! appsink"],
)
def test_triggered_network_stream_requires_delay(source):
    with pytest.raises(UserError, match="edge-ctl delay") as error:
        require_stream_delay(source, None)
    assert "secret" not in str(error.value)
    require_stream_delay(source, 0)


@pytest.mark.parametrize("source", ["0", "csi:0", "v4l2src ! appsink", "udp://127.0.0.1:5000"])
def test_local_source_requires_no_delay(source, caplog):
    require_stream_delay(source, None)
    assert ("taken as 0" in caplog.text) == source.startswith("udp")


@pytest.mark.parametrize(("delay_s", "contrast"), [(0.05, 100), (0.7, 20), (0.2, 0), (1.6, 100)])
def test_stream_delay_is_measured_or_rejected(monkeypatch, delay_s, contrast):
    now, switch_times = [0.0], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(stream_delay.random, "uniform", np.random.default_rng(0).uniform)

    def film_display():
        while True:
            now[0] += 0.04
            is_white = max(0, bisect(switch_times, now[0] - delay_s) - 1) % 2
            yield Frame("camera", 0, np.full((8, 8), 50 + contrast * is_white), captured=now[0])

    arguments = film_display(), lambda _: switch_times.append(now[0]), 1.0
    if contrast and delay_s < 1:
        assert delay_s <= stream_delay.measure_stream_delay(*arguments).median_s <= delay_s + 0.041
    else:
        with pytest.raises(UserError, match="of 10 switches"):
            stream_delay.measure_stream_delay(*arguments)


def test_command_line_is_masked():
    script = (
        "import sys; from edge_runtime.common.credentials import mask_command_line;"
        "mask_command_line(); print(sys.argv[1:], flush=True); input()"
    )
    secrets = ["--source=rtsp://u:hunter2@cam", "rtspsrc user-pw=hunter2 ! appsink"]
    command = [sys.executable, "-c", script, secrets[0], "", "tcp://127.0.0.1:5", secrets[1]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        arguments = process.stdout.readline().decode()
        visible = psutil.Process(process.pid).cmdline()[3:]
        process.communicate(b"\n")
    assert arguments.count("hunter2") == 2
    assert visible == [len(secrets[0]) * "*", "", "tcp://127.0.0.1:5", len(secrets[1]) * "*"]
