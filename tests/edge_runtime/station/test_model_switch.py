"""Changing a running station's model and product."""

import errno
import getpass
import threading
import time
from types import SimpleNamespace

import msgspec
import pytest
import zmq

from edge_runtime import UserError, load_model
from edge_runtime.camera.camera_file import CameraFile
from edge_runtime.camera.controls import Controls
from edge_runtime.client import Client, Refused, Subscriber
from edge_runtime.model.model_file import ClassInfo, Thresholds
from edge_runtime.protocol.messages import Disagreement, Heartbeat
from edge_runtime.protocol.sockets import connect
from edge_runtime.station import deployments
from edge_runtime.station.audit_recorder import AuditRecorder, Author
from edge_runtime.station.products import Products, require_same_codes
from edge_runtime.station.settings import Product, Settings
from tests.support.stations import (
    DIRECTORY_SOURCE,
    LONG_DEADLINE,
    USB,
    Station,
    collect_events_until,
)
from tests.support.tiny_model import (
    CLASSES,
    TIMEOUT_S,
    build_tiny_graph,
    build_tiny_metadata,
    write_model,
)

STRICT = Thresholds(pass_at=1)
"""Sends a good part to review."""


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"classes": [*CLASSES[:2], ClassInfo("stain", 4)]}, "stain the code 4 instead of 3"),
        ({"classes": [*CLASSES[:2], ClassInfo("dent", 3)]}, "code 3 to dent instead of stain"),
        ({"good": "rust"}, "good class rust instead of good"),
    ],
)
def test_deploy_may_change_classes_but_not_codes(changes, message):
    running = build_tiny_metadata()
    require_same_codes(running, build_tiny_metadata(classes=[*CLASSES[:2], ClassInfo("dent", 4)]))
    with pytest.raises(UserError, match=message):
        require_same_codes(running, build_tiny_metadata(**changes))


def test_model_is_shadowed_deployed_persisted_and_rolled_back(tmp_path):
    with (
        Station(tmp_path, *DIRECTORY_SOURCE, *LONG_DEADLINE) as station,
        Subscriber(station.link) as subscriber,
    ):
        client, old = station.start().client, load_model(tmp_path / "model").digest
        path = write_model(tmp_path / "new/model.onnx", thresholds=STRICT)
        new = load_model(path).digest

        (tmp_path / "cut.onnx").write_bytes(path.read_bytes()[:500])
        write_model(tmp_path / "altered.onnx", build_tiny_graph(gain=1))
        write_model(tmp_path / "recoded.onnx", classes=[ClassInfo("good", 9), *CLASSES[1:]])
        for name, message in [("cut", "corrupt"), ("altered", "reference"), ("recoded", "code 9")]:
            with pytest.raises(Refused, match=message):
                client.deploy(tmp_path / f"{name}.onnx")

        collect_events_until(subscriber, lambda event: isinstance(event, Heartbeat))
        client.deploy(path, shadow=True)
        result = client.trigger(0)
        assert (result.model, result.verdict) == (old, "pass")
        report = collect_events_until(subscriber, lambda event: isinstance(event, Disagreement))[-1]
        assert (report.seq, report.shadow_model, report.shadow.verdict) == (1, new, "review")
        assert client.status().shadow.disagreed == 1
        assert client.rollback(shadow=True).shadow is None

        results = []

        def send_triggers():
            with Client(station.link.control, timeout_s=TIMEOUT_S) as plc:
                while len(results) < 3 or results[-3].model != new:
                    results.append(plc.trigger(len(results)))
                    threading.Event().wait(0.005)

        parts = threading.Thread(target=send_triggers, daemon=True)
        parts.start()
        [status] = station.ctl("deploy", "new", "--by", "QA", "--reason", "ECN 7").messages
        assert status["heartbeat"]["model"] == new
        parts.join(TIMEOUT_S)
        assert [r.frame for r in results] == list(range(1, len(results) + 1))
        good = [(r.model, r.verdict) for r in results if r.label == "good"]
        assert good == sorted(good, key=lambda response: response[0] == new)
        assert set(good) == {(old, "pass"), (new, "review")}

        station.stop()
        path.unlink()
        assert station.start().client.trigger(0).model == new
        assert client.rollback().heartbeat.model == old
        client.deploy(write_model(path, thresholds=STRICT))
        events = station.ctl("history").messages
        assert [(e["action"], e["cameras"][0]["model"], e["by"], e["reason"]) for e in events] == [
            ("start", old, None, None),
            ("deploy", new, "QA", "ECN 7"),
            ("rollback", old, None, None),
            ("deploy", new, None, None),
        ]
        assert {event["client"] for event in events} == {getpass.getuser()}
        assert [client.history(seq)[0].number for seq in (1, results[-1].seq)] == [1, 2]
        assert load_model(station.state / f"audit/{old}.onnx").digest == old
        station.stop()

        (station.state / f"models/{new}.onnx").write_bytes(b"corrupt")
        assert "is missing or corrupt. Delete" in station.launch().finish(1).log
        other = write_model(tmp_path / "other.onnx", temperature=2)
        assert station.start("--model", other).client.trigger(0).model == load_model(other).digest
        assert f"overrides the deployed model {new}" in station.running.log


def test_changeover_persists_across_restart(tmp_path):
    write_model(tmp_path / "etc/strict.onnx", thresholds=STRICT)
    dim = CameraFile(width=64, height=48, controls=Controls(exposure=50))
    (tmp_path / "etc/dim.json").write_bytes(msgspec.json.encode(dim))
    (tmp_path / "etc/station.toml").write_text(
        """
        camera = "usb"
        [products.bracket]
        model = "../model"
        [products."../hinge"]
        model = "strict.onnx"
        camera_file = "dim.json"
        """
    )
    timeout_option = ["--camera-timeout-ms", 9000]
    with Station(
        tmp_path, "--config", "etc/station.toml", *LONG_DEADLINE, *timeout_option, env=USB
    ) as station:
        client = station.start().client
        bright = client.trigger(0, "bracket")
        assert (bright.verdict, bright.camera_file) == ("pass", None)
        assert client.trigger(1, "../hinge").reason == "wrong_product"
        with pytest.raises(Refused, match=r"has: bracket, \.\./hinge"):
            client.select("bolt")
        # The changeover waits behind a trigger, so "the running product" is ambiguous.
        with connect(zmq.DEALER, station.link.control) as plc:
            plc.rcvtimeo = 1000 * TIMEOUT_S
            (tmp_path / "usb.state").write_text("frozen")
            time.sleep(0.1)
            for request in [
                {"request": "trigger", "trigger_id": 1},
                {"request": "select", "product": "../hinge"},
                {"request": "deploy", "path": str(tmp_path / "model")},
            ]:
                plc.send_multipart([b"", msgspec.json.encode(request)])
            assert b"A changeover is in progress" in plc.recv_multipart()[1]
            (tmp_path / "usb.state").unlink()
        assert client.select("../hinge").heartbeat.product == "../hinge"
        assert client.trigger(2, "bracket").reason == "wrong_product"
        result = client.trigger(3, "../hinge")
        assert (result.product, result.verdict) == ("../hinge", "review")
        assert result.brightness == pytest.approx(bright.brightness / 2, abs=2)
        station.stop()
        station.launch()
        station.wait_for_heartbeat(product="../hinge")


@pytest.fixture
def start_products(tmp_path):
    """Return a function that loads the products as a restarted station does."""
    model_directory = write_model(tmp_path / "model/model.onnx").parent

    def start_products(**options):
        settings = Settings(model=model_directory, backend="cpu", threads=1, **options)
        state = SimpleNamespace(directory=tmp_path / "state", seq=0)
        state.directory.mkdir(exist_ok=True)
        return Products(settings, state.directory, lambda *_: None, AuditRecorder(settings, state))

    return start_products


def test_restart_applies_recalibration_of_deployed_model(start_products, tmp_path):
    path = write_model(tmp_path / "new/model.onnx", temperature=2)
    deployed = load_model(path).digest
    start_products().deploy_model(path.parent, None, None, False, Author())
    recalibrated = load_model(write_model(path, temperature=2, thresholds=STRICT)).digest
    products = start_products()
    assert products.running.first_camera.model_digest == recalibrated

    products.roll_back_model(None, None, False, Author())
    assert start_products().running.first_camera.model_digest == deployed
    write_model(path, build_tiny_graph(gain=1))  # Another network needs an explicit deploy.
    assert start_products().running.first_camera.model_digest == deployed
    path.write_bytes(b"truncated")
    assert start_products().running.first_camera.model_digest == deployed


def test_collect_starts_without_model_and_keeps_deploy_history(start_products, tmp_path):
    path = write_model(tmp_path / "new.onnx", thresholds=STRICT)
    start_products().deploy_model(path, None, None, False, Author())
    collecting = start_products(collect=True)
    assert collecting.running.first_camera.model_digest is None
    collecting.deploy_model(tmp_path / "model", None, None, False, Author())
    assert collecting.running.first_camera.model_digest == load_model(tmp_path / "model").digest
    assert start_products(collect=True).running.first_camera.model_digest is None
    assert start_products().running.first_camera.model_digest == load_model(path).digest


def test_rollback_and_changeover_persist_on_full_disk(start_products, tmp_path, monkeypatch):
    def raise_disk_full(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    names = {name: Product(tmp_path / "model") for name in ("a", "b" * 64)}
    products = start_products(products=names)
    products.deploy_model(
        write_model(tmp_path / "new.onnx", thresholds=STRICT), "b" * 64, None, False, Author()
    )
    monkeypatch.setattr(deployments, "write_atomically", raise_disk_full)
    products.select_product("b" * 64, Author())
    products.roll_back_model(None, None, False, Author())
    running = start_products(products=names).running
    assert (running.product, running.first_camera.model_digest) == (
        "b" * 64,
        load_model(tmp_path / "model").digest,
    )
