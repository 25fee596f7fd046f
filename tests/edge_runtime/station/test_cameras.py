"""One verdict from several cameras, and serial numbers read from a frame."""

import itertools
import math
import time
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_runtime import load_model
from edge_runtime.client import Refused, Search
from edge_runtime.inspection.part_verdict import SEVERITY, find_deciding_camera
from edge_runtime.model.model_file import Thresholds
from edge_runtime.protocol.messages import Finding
from edge_runtime.sources.base import Frame
from edge_runtime.station.audit_recorder import AuditRecorder, Author
from edge_runtime.station.camera_channel import CameraChannel
from edge_runtime.station.inspection_loop import InspectionLoop
from edge_runtime.station.products import Products
from edge_runtime.station.result_dispatcher import ResultDispatcher
from edge_runtime.station.settings import Camera, Settings
from edge_runtime.station.work_queue import WorkQueue
from edge_runtime.storage.result_store import ResultStore
from edge_runtime.storage.state_directory import StateDirectory
from tests.support.conveyor import Conveyor
from tests.support.processes import wait_until
from tests.support.spot_model import create_spot_model
from tests.support.stations import LONG_DEADLINE, Station
from tests.support.tiny_model import draw_part, write_model

FINDINGS = st.builds(
    Finding,
    verdict=st.sampled_from(list(SEVERITY)),
    defect_score=st.none() | st.floats(-50, 50),
)


@given(st.dictionaries(st.sampled_from("abcd"), FINDINGS, min_size=1))
def test_part_passes_only_if_every_camera_passes(findings):
    verdict = findings[find_deciding_camera(findings)].verdict
    verdicts = {finding.verdict for finding in findings.values()}
    assert (verdict == "pass") == (verdicts == {"pass"})
    assert (verdict == "fault") == ("fault" in verdicts)


def test_cameras_with_one_model_share_a_batch_until_a_deploy(tmp_path, monkeypatch):
    model_path = write_model(tmp_path / "model.onnx")
    cameras = {name: Camera(source="parts") for name in "abc"}
    settings = Settings(model=model_path, cameras=cameras, backend="cpu", threads=1)
    audit = AuditRecorder(settings, SimpleNamespace(directory=tmp_path, seq=0))
    products = Products(settings, tmp_path, lambda *_: None, audit)
    backend, batch_sizes = products.running.first_camera.inspector.backend, []
    run = backend.run
    monkeypatch.setattr(backend, "run", lambda tiles: batch_sizes.append(len(tiles)) or run(tiles))
    images = dict(zip("abc", map(draw_part, ["good", "rust", "good"]), strict=True))

    def inspect_verdicts():
        inspections = products.running.inspect_images(images, dict.fromkeys(images))
        return [inspections[name].finding.verdict for name in "abc"]

    assert (inspect_verdicts(), batch_sizes) == (["pass", "reject", "pass"], [3])
    strict_path = write_model(tmp_path / "strict.onnx", thresholds=Thresholds(pass_at=1))
    products.deploy_model(strict_path, None, "c", False, Author())
    assert (inspect_verdicts(), batch_sizes) == (["pass", "reject", "review"], [3, 2])


def test_one_trigger_gives_one_result_from_all_cameras(tmp_path):
    with Conveyor() as top, Conveyor() as side:
        tables = "".join(
            f'[cameras.{name}]\nsource = "{conveyor.url}"\ntrigger_delay_ms = {delay_ms}\n'
            for name, conveyor, delay_ms in [("top", top, 0), ("side", side, 100)]
        )
        (tmp_path / "station.toml").write_text(tables)
        options = ["--config", "station.toml", *LONG_DEADLINE, "--camera-timeout-ms", 1000]
        with Station(tmp_path, *options) as station:
            client = station.start().client
            for top.label, side.label in itertools.product(["good", "rust"], repeat=2):
                result = client.trigger(1)
                labels = {name: camera.label for name, camera in result.cameras.items()}
                assert labels == {"top": top.label, "side": side.label}
                assert (result.verdict == "pass") == (top.label == side.label == "good")
                assert result.cameras[result.camera].verdict == result.verdict
                assert result.latency_ms >= 100

            top.label = "good"
            result = client.trigger(2)
            assert (result.camera, result.source, result.seq) == ("side", side.url, 5)
            newest = Search(with_image=True, limit=1)
            wait_until(
                lambda: [hit.result for hit in client.search(newest).hits] == [result],
                "the images are archived",
            )
            for camera, label in [("top", "good"), (None, "rust")]:
                for _, content in (client.image(5, camera=camera), client.preview(camera=camera)):
                    image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)
                    assert image[-1, -1].argmax() == draw_part(label)[-1, -1].argmax()

            path = write_model(tmp_path / "new.onnx", temperature=2)
            digest = load_model(path).digest
            assert client.deploy(path, camera="side").cameras["side"].model == digest
            with pytest.raises(Refused, match="Give --camera, one of: top, side"):
                client.rollback()
            side.label = "good"
            result = client.trigger(3)
            assert [c.model == digest for c in result.cameras.values()] == [False, True]
            assert client.history(result.seq)[0].action == "deploy"

            side.state = "stopped"
            station.wait_for_heartbeat(ready=False, alarms=["camera"])
            result = client.trigger(4)
            assert (result.verdict, result.reason, result.camera) == ("fault", "no_frame", "side")
            assert result.cameras["top"].verdict == "pass"


def test_shared_hardware_trigger_gives_one_result_for_each_part(tmp_path):
    """`lost` leaves a gap in the frame ids, and `no_pulse` no trace."""

    def create_source(labels):
        frames = [
            Frame("camera", index, None, "lost_frame", exposed=-math.inf)
            if label == "lost"
            else Frame("camera", index, draw_part(label), captured=t, exposed=t, may_repeat=True)
            for index, (label, t) in enumerate(zip(labels, part_times, strict=True))
            if label != "no_pulse"
        ]
        return Mock(
            is_live=True,
            trigger_mode="hardware",
            read_frame=lambda *_: frames.pop(0) if frames else None,
            get_wait_fds=Mock(side_effect=EOFError),
        )

    parts = [
        ("good", "good", "pass"),
        ("lost", "good", "fault"),
        ("good", "rust", "reject"),
        ("good", "lost", "fault"),
        ("no_pulse", "good", "fault"),
        ("good", "good", "pass"),
        ("lost", "lost", "fault"),
        ("good", "good", "pass"),
    ]
    top_labels, side_labels, expected_verdicts = zip(*parts, strict=True)
    part_times = [time.monotonic() - 20 + index for index in range(len(parts))]
    sources = {"top": create_source(top_labels), "side": create_source(side_labels)}
    for name, source in sources.items():
        source.name = name
    cameras = dict.fromkeys(sources, Camera())
    settings = Settings(model=write_model(tmp_path / "model.onnx"), cameras=cameras, backend="cpu")
    channels = {name: CameraChannel(source, Camera(), None) for name, source in sources.items()}
    with (
        closing(StateDirectory(tmp_path)) as state,
        closing(ResultStore(tmp_path, 10**7, 10**7)) as store,
    ):
        products = Products(settings, tmp_path, lambda *_: None, AuditRecorder(settings, state))
        names = dict.fromkeys(sources, "camera")
        publisher = Mock(count_subscribers=lambda: 0)
        dispatcher = ResultDispatcher("line1", names, products, publisher, state, store)
        work_queue = WorkQueue(settings, dispatcher, [])
        with closing(work_queue.wakeup_socket):
            InspectionLoop(settings, channels, products, work_queue, dispatcher, Mock()).run(bool)
        results = store.read(0, 99, 99)[0]
    assert tuple(result.verdict for result in results) == expected_verdicts
    assert {result.reason for result in results} == {None, "lost_frame"}


def test_rules_apply_to_their_own_camera_and_are_audited(tmp_path):
    (tmp_path / "spots.onnx").write_bytes(create_spot_model().content)
    (tmp_path / "rules.toml").write_text('[[rule]]\nname = "pores"\nlabel = "pore"\nmax_count = 1')
    (tmp_path / "station.toml").write_text(
        """
        model = "spots.onnx"
        cameras.face = {source = "pore.png", rules = "rules.toml"}
        cameras.seal = {source = "pore.png"}
        """
    )
    image = np.full((128, 128), 170, np.uint8)
    cv2.imwrite(str(tmp_path / "pore.png"), cv2.circle(image, (50, 60), 6, 100, -1))
    with Station(tmp_path, "--config", "station.toml", "--loop") as station:
        assert "Give --triggered" in station.launch().finish(1).log
        result = station.start(*LONG_DEADLINE).client.trigger(1)
        [event] = station.client.history(result.seq)
    face, seal = result.cameras.values()
    assert (face.verdict, face.rule, len(face.defects)) == ("pass", "pores", 1)
    assert (seal.verdict, seal.rules, result.verdict) == ("reject", None, "reject")
    assert [camera.rules for camera in event.cameras] == [face.rules, None]
    stored_rules = (station.state / f"audit/{face.rules}.toml").read_text()
    assert stored_rules == (tmp_path / "rules.toml").read_text()


def test_serial_is_read_from_frame_and_checked_against_trigger(tmp_path):
    pytest.importorskip("zxingcpp")
    code = cv2.QRCodeEncoder.create().encode("SN 007")
    image = np.pad(
        cv2.resize(code, None, fx=4, fy=4, interpolation=cv2.INTER_NEAREST), 8, "maximum"
    )
    options = ["--source", "codes", "--loop", "--collect", "--read-code", *LONG_DEADLINE]
    (tmp_path / "codes").mkdir()
    for index, frame in enumerate([image, image, image, draw_part("good")]):
        cv2.imwrite(str(tmp_path / f"codes/{index}.png"), frame)
    with Station(tmp_path, *options) as station:
        client = station.start().client
        results = [client.trigger(1, serial=serial) for serial in (None, "SN 007", "SN 8", None)]
    assert [(result.serial, result.reason) for result in results] == [
        ("SN 007", "no_model"),
        ("SN 007", "no_model"),
        ("SN 8", "wrong_serial"),
        (None, "unreadable_code"),
    ]
