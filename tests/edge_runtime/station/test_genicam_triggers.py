"""A triggered station on emulated GenICam cameras."""

import os
import time

import cv2
import msgspec
import numpy as np
import pytest
import zmq

from edge_runtime.camera.camera_file import CameraFile
from edge_runtime.camera.controls import Controls
from edge_runtime.client import Link, Search
from edge_runtime.protocol.replies import Triggered
from edge_runtime.protocol.sockets import connect
from tests.support.camera_line import create_emulated_station, find_mismatch
from tests.support.emulator import write_emulator_camera_file
from tests.support.gige import SERIAL, GigENetwork
from tests.support.processes import wait_until
from tests.support.stations import LONG_DEADLINE, Station
from tests.support.tiny_model import TIMEOUT_S

WINDOW_MS = 600

long_fault_run = pytest.mark.skipif(
    "EDGE_INSPECT_KILLS" not in os.environ, reason="part of `make test-faults`"
)


def test_software_trigger_exposes_one_frame_on_each_camera(tmp_path):
    """The second camera's first three buffers fail."""
    pytest.importorskip("pypylon")
    with create_emulated_station(tmp_path, 2, *LONG_DEADLINE) as station:
        features = ["ForceFailedBufferCount=3", "ForceFailedBuffer"]
        write_emulator_camera_file(
            tmp_path / "camera1.json", tmp_path / "camera1", features=features
        )
        client = station.start().client
        results = [client.trigger(index) for index in range(30)]
    assert [(r.verdict, r.reason, r.camera) for r in results[:3]] == 3 * [
        ("fault", "lost_frame", "camera1")
    ]
    assert [find_mismatch(results[index], index) for index in range(3, 30)] == 27 * [None]
    assert find_mismatch(results[4], 5)


def test_queued_trigger_is_exposed_while_an_earlier_part_waits(tmp_path):
    """The second camera's delay keeps part 0 at the head of the queue for a second."""
    pytest.importorskip("pypylon")
    options = ["--deadline-ms", 15_000, "--trigger-window-ms", 700]
    with create_emulated_station(tmp_path, 2, *options) as station:
        with (tmp_path / "station.toml").open("a") as file:
            file.write("\ntrigger_delay_ms = 1000")
        with connect(zmq.DEALER, station.start().link.control) as plc:
            plc.rcvtimeo = 1000 * TIMEOUT_S
            for _ in range(2):
                plc.send_multipart([b"", b'{"request": "trigger", "trigger_id": 0}'])
                time.sleep(0.1)
            replies = [plc.recv_multipart()[1] for _ in range(2)]
    results = [msgspec.json.decode(reply, type=Triggered).result for reply in replies]
    assert [find_mismatch(result, index) for index, result in enumerate(results)] == [None, None]


@long_fault_run
def test_hardware_trigger_survives_packet_loss_and_pulled_link(tmp_path):
    """The fake camera's first pixel advances by one level for each exposure."""
    controls = Controls(64, 48, "Mono8", exposure=10_000, frame_rate=200, trigger_source="Line0")
    camera_file = CameraFile(width=64, height=48, controls=controls)
    (tmp_path / "camera.json").write_bytes(msgspec.json.encode(camera_file))
    options = ["--camera", f"genicam:{SERIAL}", "--camera-file", "camera.json", "--collect"]
    triggered = ["--triggered", "--trigger-window-ms", WINDOW_MS, "--deadline-ms", 5000]
    link = Link(f"ipc://{tmp_path}/p", f"ipc://{tmp_path}/c")
    with (
        GigENetwork(tmp_path) as network,
        Station(tmp_path, *options, prefix=[network.python], link=link) as station,
    ):
        client = station.start(*triggered).client

        def send_part(pulse_count=1, packet_loss=0):
            time.sleep(0.2)
            network.set_packet_loss(packet_loss)
            for _ in range(pulse_count):
                network.pulse_trigger_line()
            return client.trigger(0)

        def read_level(result) -> int:
            search = Search(with_image=True)
            wait_until(
                lambda: result in [hit.result for hit in client.search(search).hits],
                "the image is archived",
            )
            content = client.image(result.seq)[1]
            return int(cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_GRAYSCALE)[0, 0])

        first_level, exposure_count = read_level(send_part()), 1
        for pulse_count, packet_loss, reason in [
            (1, 1, "lost_frame"),
            (0, 0, "lost_frame"),
            (2, 0, "extra_frame"),
        ]:
            assert send_part(pulse_count, packet_loss).reason == reason
            exposure_count += pulse_count + 1
            assert read_level(send_part()) == (first_level + exposure_count - 1) % 255

        network.set_link("down")
        station.wait_for_heartbeat(ready=False, alarms=["camera"])
        assert client.trigger(0).reason == "no_frame"
        network.set_link("up")
        station.wait_for_heartbeat(ready=True, state="running", alarms=[])
        assert send_part().reason == "no_model"

        station.stop()  # Without a PLC, each frame is a part.
        station.start("--jsonl").wait_for_heartbeat(state="running")
        for packet_loss in (0, 1, 0):
            network.set_packet_loss(packet_loss)
            network.pulse_trigger_line()
            time.sleep(0.1)
        reasons = [station.running.wait_for_message()["reason"] for _ in range(3)]
        assert reasons == ["no_model", "lost_frame", "no_model"]
