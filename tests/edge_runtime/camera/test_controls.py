"""A live camera that freezes, changes size or rejects its controls. The camera is simulated."""

import json
import os
import time
from contextlib import closing
from itertools import repeat
from pathlib import Path

import cv2
import psutil
import pytest

from edge_runtime import History, UserError, load_correction, open_inspector, read_image
from edge_runtime.camera.controls import NO_CONTROLS, Controls
from edge_runtime.sources.live_source import LiveSource
from edge_runtime.sources.target import parse_target
from tests.support.processes import BIN
from tests.support.tiny_model import TIMEOUT_S, add_sensor_noise, draw_part

USB = {"PYTHONPATH": str(Path(__file__).parents[2] / "support/usb_camera")}


@pytest.fixture
def calibrate(start):
    return lambda *arguments: start(BIN / "edge-calibrate", *arguments, env=os.environ | USB)


def test_frozen_or_resized_camera_faults_until_it_recovers(infer, tmp_path):
    station = infer("--camera", "usb", env=os.environ | USB)
    station.wait_for_message(verdict="pass")
    for state, reason in [("frozen", "frozen"), ("smaller", "resolution")]:
        (tmp_path / "usb.state").write_text(state)
        station.wait_for_message(reason=reason)
        assert "pass" not in {station.wait_for_message()["verdict"] for _ in range(10)}
        (tmp_path / "usb.state").write_text("")
        station.wait_for_message(verdict="pass")
    assert station.log.count("The camera changed from 64×48 to 32×24") == 1


def test_history_detects_cycle_of_stale_buffers(model):
    inspector, history = open_inspector(model, "cpu"), History()
    buffers = [add_sensor_noise(draw_part("good"), seed) for seed in range(4)]
    reasons = [inspector.inspect(image, history).reason for image in 2 * buffers]
    assert reasons == 4 * [None] + 4 * ["frozen"]


def test_controls_are_written_read_back_and_enforced(calibrate, infer, tmp_path):
    settings = ["--resolution", "128x96", "--pixel-format", "mjpg", "--exposure", 80, "--gain", 4]
    done = calibrate("camera", "--camera", "usb", *settings).finish()
    assert "width 128, height 96, pixel format MJPG, exposure 80.0, gain 4.0" in done.lines[0]

    options = ["--camera", "usb", "--camera-file", "camera.json"]
    calibrate("capture", "raw", *options, "--count", 2, "--every-ms", 0).finish()
    raw = read_image(tmp_path / "raw/00002.png")
    assert (raw.shape, round(raw[..., 1].mean(), -1)) == ((96, 128, 3), 160)

    station = infer(*options, "--camera-timeout-ms", 200, env=os.environ | USB)
    digest = load_correction(tmp_path / "camera.json").digest
    assert station.wait_for_message(verdict="pass")["camera_file"] == digest
    (tmp_path / "usb.state").write_text("unplugged")
    assert station.wait_for_message(reason="camera_settings")["verdict"] == "fault"


def test_rejected_controls_are_named(calibrate, tmp_path):
    done = calibrate("camera", "--camera", "usb", "--resolution", "128x96", "--gain", 99).finish(1)
    assert "width is 64 instead of 128; height is 48 instead of 96; gain is 32.0" in done.log
    assert not (tmp_path / "camera.json").exists()


@pytest.fixture
def camera(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", USB["PYTHONPATH"])
    with closing(LiveSource(str(tmp_path / "usb"), NO_CONTROLS, TIMEOUT_S)) as camera:
        yield camera


def read_next_frame(camera):
    return next(filter(None, map(camera.read_frame, repeat(TIMEOUT_S))))


def test_changeover_counts_as_skipped_frames(camera):
    before = read_next_frame(camera)
    camera.apply_controls(Controls(exposure=50))
    after = read_next_frame(camera)
    assert after.skipped_before == after.number - before.number - 1 > 0


@pytest.mark.parametrize("is_killed", [False, True])
def test_changeover_restores_controls_that_the_new_product_omits(camera, tmp_path, is_killed):
    (tmp_path / "usb.values").write_text("[]")
    original = read_next_frame(camera).controls
    camera.apply_controls(Controls(exposure=50, gain=4))
    assert read_next_frame(camera).image[..., 1].mean() == pytest.approx(100, abs=2)
    if is_killed:
        find_capture_process().kill()
    camera.apply_controls(NO_CONTROLS)
    frame = read_next_frame(camera)
    assert frame.controls == original
    assert frame.image[..., 1].mean() == pytest.approx(200, abs=2)

    camera.apply_controls(Controls(exposure=50))
    read_next_frame(camera)
    camera.close()
    assert dict(json.loads((tmp_path / "usb.values").read_text()))[cv2.CAP_PROP_EXPOSURE] == 100


def test_wired_trigger_outlasts_the_v4l2_timeout(camera, tmp_path):
    (tmp_path / "usb.state").write_text("idle")
    assert read_next_frame(camera).image is not None


def test_free_run_flags_a_frozen_frame_that_it_never_inspected(camera, tmp_path):
    assert not read_next_frame(camera).is_frozen
    (tmp_path / "usb.state").write_text("frozen")
    freeze_index = read_next_frame(camera).number
    while (frame := read_next_frame(camera)).number < freeze_index + 3:
        time.sleep(0.05)
    assert frame.is_frozen


def find_capture_process():
    [process] = [
        child for child in psutil.Process().children() if "sources" in str(child.cmdline())
    ]
    return process


def test_partially_written_frame_is_a_fault(camera):
    read_next_frame(camera)
    find_capture_process().rlimit(psutil.RLIMIT_FSIZE, (4096, 4096))
    assert read_next_frame(camera).image is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_camera_file_encoding_does_not_change_its_digest(tmp_path, encoding):
    path = tmp_path / "camera.json"
    path.write_text('{"format": 1, "width": 64, "height": 48}')
    expected = load_correction(path).digest
    path.write_text(path.read_text(), encoding)
    assert load_correction(path).digest == expected


@pytest.mark.parametrize(
    "content", ["[" * 100_000, '{"format": 1, "width": 32766, "height": 32766}'], ids=len
)
def test_oversized_camera_file_is_rejected(tmp_path, content):
    (tmp_path / "camera.json").write_text(content)
    with pytest.raises(UserError, match=r"recursion|exceeds"):
        load_correction(tmp_path / "camera.json")


def test_controls_go_into_csi_pipeline_and_are_rejected_for_streams():
    controls = Controls(1280, 720, exposure=5e6, gain=2, frame_rate=29.97)
    target = parse_target("csi:0", controls)
    assert 'exposuretimerange="5000000 5000000" gainrange="2 2"' in target.address
    assert "format=NV12,width=1280,height=720,framerate=2997/100 !" in target.address
    assert target.controls == Controls(1280, 720)
    with pytest.raises(UserError, match="Cannot set width 1280"):
        parse_target("rtsp://camera/main", controls)
    with pytest.raises(UserError, match="Cannot set trigger_source on 0: only a genicam"):
        parse_target("0", Controls(trigger_source="Line1"))


def test_pipeline_is_released_on_close(camera, tmp_path, monkeypatch):
    monkeypatch.setattr("edge_runtime.sources.live_source.adapt_target", lambda target: target)
    with closing(LiveSource(f"{tmp_path}/argus ! appsink", NO_CONTROLS, TIMEOUT_S)) as source:
        read_next_frame(source)
    assert (tmp_path / "argus ! appsink.released").exists()


def test_usb_frame_rate_is_written_and_read_back(camera):
    camera.apply_controls(Controls(frame_rate=15))
    assert read_next_frame(camera).controls.frame_rate == 15
