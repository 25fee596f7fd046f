import socket

import cv2
import pytest

from edge_runtime.model.model_file import MAIN_FILE
from tests.support.emulator import write_emulator_camera_file
from tests.support.processes import hide_module
from tests.support.tiny_model import build_tiny_graph, draw_part, write_model


def get_details(verdict, doctor):
    return {m["name"]: m["detail"] for m in doctor.messages if m["verdict"] == verdict}


def test_doctor_passes_on_working_device(ctl, model, serve, url):
    serve()
    doctor = ctl("doctor", "--jsonl", "--backend", "cpu", "--camera", url).finish()
    ok = get_details("ok", doctor)
    assert list(ok) == ["versions", "backend", "camera", "ports", "model", "references", "timing"]
    assert "width 160, height 128" in ok["camera"]
    assert "on the camera's frame" in ok["timing"]


def test_doctor_reports_every_failure_in_one_run(ctl, model, tmp_path):
    write_model(model / MAIN_FILE, build_tiny_graph(gain=1))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        arguments = ["--camera", tmp_path / "video9", "--publish", address]
        doctor = ctl("doctor", "--jsonl", "--backend", "cpu", *arguments).finish(1)
    failed = get_details("fail", doctor)
    assert list(failed) == ["camera", "ports", "references"]
    assert "Check that it is connected" in failed["camera"]
    assert "Give --publish a free address" in failed["ports"]
    assert "Copy the model again" in failed["references"]
    assert "timing" in get_details("skip", doctor)


def test_doctor_fails_unreachable_frame_rate(ctl, model):
    doctor = ctl("doctor", "--backend", "cpu", "--fps", 1e9).finish(1)
    assert doctor.lines[-1].startswith("fail  timing")
    assert "too slow for --fps 1e+09" in doctor.lines[-1]


def test_doctor_lists_and_tests_genicam_camera_and_bridge(ctl, model, tmp_path, monkeypatch):
    pytest.importorskip("pypylon")
    monkeypatch.setenv("PYLON_CAMEMU", "2")
    (image_directory := tmp_path / "images").mkdir()
    cv2.imwrite(str(image_directory / "good.png"), draw_part("good"))
    path = write_emulator_camera_file(
        model / "camera.json", image_directory, trigger_source="Line1"
    )
    arguments = ["--camera", "genicam:0815-0001", "--camera-file", path, "--bridge", "s7 --bad"]
    doctor = ctl("doctor", "--jsonl", "--backend", "cpu", *arguments).finish(1)
    details = get_details("ok", doctor)
    assert "genicam:0815-0000 (Basler Emulation, through pylon), genicam:" in details["genicam"]
    assert "TriggerSource=Line1" in details["camera"]
    assert "on the camera's frame" in details["timing"]
    assert list(get_details("fail", doctor)) == ["bridge"]


def test_doctor_reports_missing_library(start, model, address):
    arguments = ["doctor", "--jsonl", "--publish", address]
    doctor = start(*hide_module("cv2", "ctl"), *arguments).finish(1)
    assert "cv2 is not installed" in get_details("fail", doctor)["versions"]
    assert "ports" in get_details("ok", doctor)
